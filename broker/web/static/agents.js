// The agent table, and the details of the selected agent.

import { findElement, createElement, renderChildren } from "./dom.js";
import { listWarnings } from "./events.js";
import { formatCount, formatNumber, getAgentState, formatPlural, sumCounts } from "./format.js";

const MIN_AGENTS_FOR_FILTER = 13;
const MAX_TABLE_ROWS = 300;

export function drawAgents(view) {
  const columns = [
    ["Round", "The last round that it reported", (agent) => formatCount(agent.round)],
    ["Rows", "Local rows learned", (agent) => formatCount(agent.rows)],
    ["RMSE", "Its prediction error so far", (agent) => formatNumber(agent.rmse), !view.controls],
    ["Baseline", "The error of repeating its last reading", (agent) => formatNumber(agent.baseline_rmse)],
    view.has_truth && ["Error", "How far its coefficients are from the truth", (agent) => formatNumber(agent.error)],
    view.has_truth && ["Alone", "The same, from its own rows only", (agent) => formatNumber(agent.alone_error)],
    ["Alarms", "Active alarms", (agent) => createHighlightedCount(agent.alarms.length)],
    [
      "Set aside",
      "Readings that the guard rejected as faults",
      (agent) => createHighlightedCount(sumCounts(agent.set_aside)),
    ],
  ].filter(Boolean);
  findElement("#filter").hidden = view.agents.length < MIN_AGENTS_FOR_FILTER;
  const query = findElement("#filter").value.trim().toLowerCase();
  const agents = view.agents.filter((agent) =>
    `${agent.name} ${getAgentState(agent, view.phase)}`.toLowerCase().includes(query),
  );
  const heading = createElement(
    "tr",
    {},
    createElement("th", {}, "Agent"),
    createElement("th", {}, "Status"),
    columns.map(([name, title, , showOnMobile]) =>
      createElement("th", { class: !showOnMobile && "wide", title }, name),
    ),
    view.controls && createElement("th", { "aria-label": "Actions" }),
  );
  const createRow = (agent) =>
    createElement(
      "tr",
      { class: agent.name === view.focus && "selected", "data-action": "select", "data-agent": agent.name },
      createElement(
        "td",
        {},
        createElement(
          "button",
          { class: "name", title: agent.name, "aria-pressed": String(agent.name === view.focus) },
          agent.name,
        ),
      ),
      createElement("td", {}, createStatusBadge(agent, view)),
      columns.map(([, , formatCell, showOnMobile]) =>
        createElement("td", { class: !showOnMobile && "wide" }, formatCell(agent)),
      ),
      view.controls &&
        createElement(
          "td",
          {},
          createActionButton("kill", "Kill", agent, agent.live),
          createActionButton("restart", "Restart", agent, true),
        ),
    );
  renderChildren(
    findElement("#agents .scroll"),
    createElement(
      "table",
      {},
      createElement("thead", {}, heading),
      createElement("tbody", {}, agents.slice(0, MAX_TABLE_ROWS).map(createRow)),
    ),
    agents.length > MAX_TABLE_ROWS &&
      createElement(
        "p",
        { class: "muted" },
        `${formatCount(agents.length - MAX_TABLE_ROWS)} more: filter to find them.`,
      ),
    !agents.length &&
      createElement(
        "p",
        { class: "muted" },
        query ? "No agent matches." : ["Start one with ", createElement("code", {}, "cofit agent"), "."],
      ),
  );
}

export function drawSelection(view) {
  const agent = view.agents.find(({ name }) => name === view.focus);
  if (!agent) {
    const hint = view.agents.length ? " Select an agent to follow it." : "";
    return renderChildren(
      findElement("#selection"),
      createElement(
        "span",
        { class: "muted" },
        `${formatPlural(view.edges.count, "edge")}, ${view.topology} topology.${hint}`,
      ),
    );
  }
  const controls = view.controls && [
    createActionButton("kill", "Kill", agent, agent.live),
    createActionButton("restart", "Restart", agent, true),
    agent.evicted
      ? createActionButton("readmit", "Readmit", agent, true)
      : createActionButton("evict", "Evict", agent, true),
  ];
  renderChildren(
    findElement("#selection"),
    createElement("b", {}, agent.name),
    createStatusBadge(agent, view),
    createElement("span", { class: "actions" }, controls, createActionButton("select", "Deselect", agent, true)),
    createElement(
      "ul",
      {},
      listWarnings(agent).map(([color, text]) =>
        createElement("li", {}, createElement("i", { class: `dot ${color}` }), createElement("span", {}, text)),
      ),
    ),
  );
}

const createHighlightedCount = (value) =>
  createElement("span", { class: value ? "flagged" : "muted" }, formatCount(value));

function createStatusBadge(agent, { phase }) {
  const state = getAgentState(agent, phase);
  return createElement("span", { class: `pill ${state}` }, state);
}

function createActionButton(action, label, agent, isEnabled) {
  const attributes = { "data-action": action, "data-agent": agent.name, "aria-label": `${label} ${agent.name}` };
  return createElement("button", { ...attributes, disabled: !isEnabled && "" }, label);
}
