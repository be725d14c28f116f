// One agent's coefficients with 95% intervals, compared with its local fit and the true values.

import { findElement, createElement, renderChildren } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const Z95 = 1.96;

export function drawCoefficients({ terms, displayed_agent: agentName, output, dimension }) {
  const createLegendEntry = (style, text) =>
    createElement("span", {}, createElement("i", { class: `key ${style}` }), createElement("span", {}, text));
  const hasTruth = terms.some((term) => term.truth !== null);
  const caption = [
    "For ",
    createElement("b", {}, output),
    ", at ",
    createElement("b", {}, agentName),
    ", with 95% intervals.",
  ];
  renderChildren(findElement("#coefficients > p"), terms.length ? caption : "No estimate yet.");
  renderChildren(
    findElement("#coefficients .legend"),
    terms.length > 0 && [
      createLegendEntry("network", "Network"),
      createLegendEntry("alone", `${agentName} alone`),
      hasTruth && createLegendEntry("truth", "Truth"),
    ],
  );
  const toPosition = createScale(terms);
  renderChildren(
    findElement("#coefficients .scroll"),
    terms.map((term) =>
      createElement(
        "div",
        { class: "term", title: formatTooltip(term) },
        createElement("code", {}, term.name),
        createElement(
          "svg",
          { "aria-hidden": "true" },
          createElement("line", { class: "zero", x1: toPosition(0), x2: toPosition(0), y2: "100%" }),
          createIntervalMark("alone", term.alone, term.alone_stderr, "76%", toPosition),
          createIntervalMark("network", term.value, term.stderr, "40%", toPosition),
          term.truth !== null &&
            createElement("line", {
              class: "truth",
              x1: toPosition(term.truth),
              x2: toPosition(term.truth),
              y1: "12%",
              y2: "68%",
            }),
        ),
        term.value === null
          ? createElement("span", { class: "muted" }, "unidentified")
          : createElement(
              "span",
              {},
              formatNumber(term.value, countSignificantDigits(term)),
              createElement("small", {}, formatMargin(term.stderr)),
            ),
      ),
    ),
    dimension > terms.length &&
      createElement("p", { class: "muted" }, `${formatCount(dimension - terms.length)} more are in the JSON.`),
  );
}

/** Returns a map from value to x position that spans the network and true values. Local fits may be clipped. */
function createScale(terms) {
  const values = terms.flatMap((term) => [term.value ?? 0, term.truth ?? 0]);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  return (value) => `${Math.max(-10, Math.min(110, 6 + (88 * (value - low)) / (high - low || 1))).toFixed(2)}%`;
}

function createIntervalMark(color, value, stderr, y, toPosition) {
  if (value === null) return createElement("g", {});
  const halfWidth = Z95 * (stderr ?? 0);
  return createElement(
    "g",
    { class: color },
    createElement("line", { x1: toPosition(value - halfWidth), x2: toPosition(value + halfWidth), y1: y, y2: y }),
    createElement("circle", { cx: toPosition(value), cy: y, r: color === "network" ? 3.5 : 2.5 }),
  );
}

/** Returns the significant digits, from 1 to 6, that give `value` the precision of its margin. */
function countSignificantDigits({ value, stderr }) {
  const getExponent = (number) => Math.floor(Math.log10(Math.abs(number)));
  return value && stderr ? Math.max(1, Math.min(6, 2 + getExponent(value) - getExponent(Z95 * stderr))) : 3;
}

const formatMargin = (stderr) => (stderr === null ? "" : ` ± ${formatNumber(Z95 * stderr, 2)}`);

function formatTooltip(term) {
  const formatEstimate = (value, stderr) =>
    value === null ? "unidentified" : formatNumber(value, 6) + formatMargin(stderr);
  const truth = term.truth === null ? "" : `\ntruth: ${formatNumber(term.truth, 6)}`;
  return `${term.name}\nnetwork: ${formatEstimate(term.value, term.stderr)}\nalone: ${formatEstimate(term.alone, term.alone_stderr)}${truth}`;
}
