// The page header and the summary tiles.

import { findElement, createElement, renderChildren } from "./dom.js";
import { formatCount, formatNumber, getAgentState, formatPlural, formatNameList, sumCounts } from "./format.js";

const PHASE_LABELS = { waiting: "Waiting for agents", running: "Running", settled: "Settled", finished: "Finished" };

export function drawHeader(view, isDisconnected) {
  const state = isDisconnected
    ? createElement("span", { class: "pill down" }, "Broker not responding")
    : createElement("span", { class: `pill ${view.phase}` }, PHASE_LABELS[view.phase]);
  const stepText =
    view && `step ${formatCount(view.step)}${view.total_steps ? ` of ${formatCount(view.total_steps)}` : ""}`;
  renderChildren(
    findElement("#progress"),
    createElement("span", {}, view && `round ${formatCount(view.round)} · ${stepText}`),
    state,
  );
  if (!view) return;
  const kind = ["linear", "features"].includes(view.kind) ? view.kind : view.kind.toUpperCase();
  const inputs = view.inputs.length > 0 && [" from ", createElement("b", {}, formatNameList(view.inputs, 6))];
  renderChildren(
    findElement("#model"),
    `${formatPlural(view.agents.length, "agent")} learning one ${kind} model of `,
    createElement("b", {}, formatNameList(view.outputs)),
    inputs,
  );
  renderChildren(
    findElement("#output"),
    view.outputs.map((name) => createElement("option", { value: name }, name)),
  );
  findElement("#output-choice").hidden = view.outputs.length < 2;
  const downCount = view.agents.filter((agent) => getAgentState(agent, view.phase) === "down").length;
  document.title = isDisconnected ? "No response · cofit" : downCount ? `${downCount} down · cofit` : "cofit";
}

export function drawTiles(view) {
  const { history, agents } = view;
  const [error, localError] = [history.spread.error[1].at(-1), history.spread.alone_error[1].at(-1)];
  const [rmse, baseline] = [history.rmse.at(-1), history.baseline_rmse.at(-1)];
  const rowCount = agents.reduce((sum, agent) => sum + (agent.evicted || agent.quarantined ? 0 : agent.rows), 0);
  const rejectedCount = sumCounts(agents.flatMap((agent) => agent.set_aside));
  const improvementPercent = rmse != null && baseline ? Math.round(100 * (1 - rmse / baseline)) : null;
  renderChildren(
    findElement("#tiles"),
    createAgentsTile(view),
    view.has_truth &&
      createTile(
        "Error against the truth",
        formatNumber(error),
        error && localError ? `an agent alone: ${formatNumber(localError)}` : "no estimate yet",
      ),
    createTile(
      "Prediction error",
      formatNumber(rmse),
      improvementPercent === null
        ? "no comparison yet"
        : `${formatCount(Math.abs(improvementPercent))}% ${improvementPercent < 0 ? "above" : "below"} the baseline`,
    ),
    createTile(
      "Terms",
      formatCount(history.terms.at(-1)),
      history.step.length ? `capacity ${formatCount(history.capacity.at(-1))}` : "no estimate yet",
    ),
    createTile(
      "Rows learned",
      formatCount(rowCount),
      rejectedCount
        ? createWarningsLink(`${formatPlural(rejectedCount, "reading")} set aside`)
        : "kept at their own sites",
    ),
  );
}

function createAgentsTile({ agents, phase }) {
  const states = agents.map((agent) => getAgentState(agent, phase));
  const countState = (state) => states.filter((other) => other === state).length;
  const notes = [
    ["down", "down"],
    ["absent", "not joined"],
    ["evicted", "evicted"],
    ["quarantined", "quarantined"],
    ["alarm", "in alarm"],
  ]
    .filter(([state]) => countState(state))
    .map(([state, text]) => `${formatCount(countState(state))} ${text}`)
    .join(", ");
  const value = [
    formatCount(agents.length - countState("down") - countState("absent")),
    createElement("small", {}, ` of ${formatCount(agents.length)}`),
  ];
  const note = notes ? createWarningsLink(notes) : agents.length ? "all healthy" : "none has joined yet";
  return createTile(
    phase === "finished" ? "Agents finished" : "Agents live",
    value,
    note,
    countState("down") > 0 && "down",
  );
}

const createWarningsLink = (text) => createElement("a", { href: "#attention" }, text);

function createTile(title, value, note, color) {
  return createElement(
    "div",
    { class: color },
    createElement("dt", {}, title),
    createElement("dd", { class: "value" }, value),
    createElement("dd", {}, note),
  );
}
