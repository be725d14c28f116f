// Formats numbers, name lists and agent states for display.

const integerFormat = new Intl.NumberFormat("en");
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

export const formatCount = (value) => (value == null ? "–" : integerFormat.format(value));
export const formatCompact = (value) => compactFormat.format(value);
export const formatPlural = (value, noun) => `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;
export const truncateText = (text, maxLength) =>
  [...text].length > maxLength ? `${[...text].slice(0, maxLength - 1).join("")}…` : text;

export function formatNumber(value, digits = 3) {
  if (value == null) return "–";
  const magnitude = Math.abs(value);
  if (magnitude === Infinity) return "∞";
  if (magnitude === 0) return "0";
  if (magnitude >= 1e6 || magnitude < 1e-4)
    return useMinusSign(value.toExponential(digits > 3 ? 2 : 1).replace("e+", "e"));
  return useMinusSign(
    magnitude >= 10 ** digits - 0.5 ? integerFormat.format(Math.round(value)) : value.toPrecision(digits),
  );
}

const useMinusSign = (text) => text.replaceAll("-", "−");

/** Returns the first `maxCount` of `names`, followed by the count of the rest. */
export function formatNameList(names, maxCount = 3) {
  return names.length > maxCount
    ? `${names.slice(0, maxCount).join(", ")} and ${formatCount(names.length - maxCount)} more`
    : names.join(", ");
}

/** Returns the state of `agent` in run `phase`, which is also its CSS class. */
export function getAgentState(agent, phase) {
  if (!agent.joined) return "absent";
  if (!agent.live && !(phase === "finished" && agent.ended)) return "down";
  if (agent.evicted) return "evicted";
  if (agent.quarantined) return "quarantined";
  if (agent.alarms.length) return "alarm";
  return agent.ended ? "ended" : "live";
}

export const sumCounts = (pairs) => pairs.reduce((sum, [, value]) => sum + value, 0);
