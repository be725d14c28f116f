// The event list, and the list of active warnings.

import { findElement, createElement, renderChildren } from "./dom.js";
import { formatCount, getAgentState, formatPlural, formatNameList } from "./format.js";

const COLOR_BY_KIND = {
  joined: "live",
  returned: "live",
  restarted: "live",
  readmitted: "live",
  down: "down",
  refused: "down",
  revoked: "down",
  absent: "alarm",
  evicted: "evicted",
  quarantined: "quarantined",
  released: "live",
  rebase: "ended",
};
const MAX_WARNINGS = 200;
const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;
const compareSeverity = (first, second) =>
  Boolean(second.quarantined) - Boolean(first.quarantined) || second.alarms.length - first.alarms.length;
const timeFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dateFormat = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

export function drawEvents({ events }) {
  const today = new Date().toDateString();
  const entries = events.map(({ time, kind, agent, text, others, run }) => {
    const date = new Date(1000 * time);
    const timestamp =
      date.toDateString() === today ? timeFormat.format(date) : `${dateFormat.format(date)} ${timeFormat.format(date)}`;
    const content = others.length
      ? formatNameList([agent, ...others].sort(compareNames)) + text.slice(agent.length).replace(/^ is /, " are ")
      : text;
    const repeatNote = run > 1 && createElement("small", { class: "muted" }, ` (${formatCount(run)} in a row)`);
    return createListItem(
      COLOR_BY_KIND[kind] ?? "absent",
      [content, repeatNote],
      createElement("time", { datetime: date.toISOString() }, timestamp),
    );
  });
  renderChildren(
    findElement("#events ol"),
    entries.length ? entries : createElement("li", { class: "muted" }, "Nothing has happened yet."),
  );
}

export function drawWarnings({ agents, phase }) {
  const createGroupItems = (color, predicate, content) => {
    const names = agents.filter(predicate).map((agent) => agent.name);
    return names.length ? [createListItem(color, [createElement("b", {}, formatNameList(names, 8)), content])] : [];
  };
  const createAgentItems = (agent) =>
    listWarnings(agent).map(([color, text]) =>
      createListItem(color, [createElement("b", {}, agent.name), `: ${text}`]),
    );
  const warnings = [
    ...createGroupItems(
      "down",
      (agent) => getAgentState(agent, phase) === "down",
      ": down. The other agents continue, and keep its shared rows.",
    ),
    ...createGroupItems("absent", (agent) => !agent.joined, ": listed, but has not joined."),
    ...createGroupItems("evicted", (agent) => agent.evicted, ": evicted, and left out of every estimate."),
    ...agents.toSorted(compareSeverity).flatMap(createAgentItems),
  ];
  const overflowNote =
    warnings.length > MAX_WARNINGS &&
    createElement("li", { class: "muted" }, `${formatCount(warnings.length - MAX_WARNINGS)} more are in the JSON.`);
  const emptyNote = createElement(
    "li",
    { class: "muted" },
    "Nothing. Alarms, evictions, quarantines and readings that the guard sets aside show here.",
  );
  renderChildren(
    findElement("#attention ul"),
    warnings.length ? [warnings.slice(0, MAX_WARNINGS), overflowNote] : emptyNote,
  );
}

/** Returns an agent's quarantine, alarms, rejected readings, drops and undelivered records as [color, text] pairs. */
export function listWarnings({ quarantined, alarms, set_aside, dropped, undelivered }) {
  return [
    ...(quarantined ? [["quarantined", `quarantined: ${quarantined}`]] : []),
    ...alarms.map((text) => ["alarm", text]),
    ...set_aside.map(([column, occurrenceCount]) => [
      "alarm",
      `the guard set aside ${formatPlural(occurrenceCount, "reading")} of ${column}`,
    ]),
    ...dropped.map(([reason, occurrenceCount]) => [
      "absent",
      `the source dropped ${formatCount(occurrenceCount)} (${reason})`,
    ]),
    ...(undelivered ? [["absent", `${formatPlural(undelivered, "record")} not yet delivered`]] : []),
  ];
}

function createListItem(color, content, timestamp) {
  return createElement(
    "li",
    {},
    createElement("i", { class: `dot ${color}` }),
    createElement("span", {}, content),
    timestamp,
  );
}
