// Draws the agents on a circle with this round's directed edges. Positions don't depend on agent state.

import { findElement, createElement, renderChildren } from "./dom.js";
import { truncateText, formatNumber, getAgentState, formatPlural } from "./format.js";

const MAX_LABELS = 16;

export function drawGraph(view) {
  const { agents, edges } = view;
  const hasLabels = agents.length <= MAX_LABELS;
  const ringRadius = agents.length === 1 ? 0 : hasLabels ? 148 : 186;
  const radius = Math.max(
    1,
    Math.min(agents.length <= 8 ? 19 : 11, (0.72 * Math.PI * (ringRadius || 100)) / agents.length),
  );
  const positions = agents.map((_, index) => {
    const angle = (2 * Math.PI * index) / agents.length;
    return [ringRadius * Math.sin(angle), -ringRadius * Math.cos(angle)];
  });
  const focusIndex = agents.findIndex((agent) => agent.name === view.focus);
  const arrows = edges.drawn.map(([sender, receiver, weight]) =>
    createElement(
      "g",
      {
        class:
          focusIndex < 0 ? "edge" : sender === focusIndex || receiver === focusIndex ? "edge selected" : "edge faint",
      },
      createElement("title", {}, `${agents[sender].name} → ${agents[receiver].name}, weight ${formatNumber(weight)}`),
      createArrow(positions[sender], positions[receiver], radius, hasLabels),
    ),
  );
  const nodes = agents.map((agent, index) =>
    createNode(agent, getAgentState(agent, view.phase), positions[index], radius, index === focusIndex, hasLabels),
  );
  findElement("#graph").classList.toggle("dense", !hasLabels || edges.drawn.length > 60);
  renderChildren(
    findElement("#graph"),
    createElement("circle", { class: "orbit", r: ringRadius }),
    createElement("g", {}, arrows),
    createElement("g", {}, nodes),
    createElement("text", { class: "note" }, formatCenterNote(view)),
  );
}

function formatCenterNote({ agents, edges }) {
  if (!agents.length) return "No agent has joined yet";
  return edges.count && !edges.drawn.length
    ? `${formatPlural(edges.count, "edge")}: select an agent to see its own`
    : "";
}

function createNode(agent, state, [x, y], radius, isSelected, hasLabels) {
  const symbolSize = radius * 0.36;
  const symbolPaths = {
    down: `M${-symbolSize} ${-symbolSize}L${symbolSize} ${symbolSize}M${symbolSize} ${-symbolSize}L${-symbolSize} ${symbolSize}`,
    evicted: `M${-symbolSize} 0H${symbolSize}`,
    quarantined: `M${-symbolSize / 2} ${-symbolSize}V${symbolSize}M${symbolSize / 2} ${-symbolSize}V${symbolSize}`,
    alarm: `M0 ${-1.2 * symbolSize}V${0.2 * symbolSize}M0 ${1.2 * symbolSize}v0.01`,
  };
  return createElement(
    "g",
    {
      class: `node ${state}${isSelected ? " selected" : ""}`,
      transform: `translate(${x} ${y})`,
      "data-action": "select",
      "data-agent": agent.name,
    },
    createElement("title", {}, `${agent.name}: ${state}`),
    createElement("circle", { class: "halo", r: radius * 1.35 }),
    createElement("circle", { class: "core", r: radius }),
    createElement("path", {
      d: symbolPaths[state] ?? "M0 0v0.01",
      "stroke-width": radius * (symbolPaths[state] ? 0.16 : hasLabels ? 0.5 : 0),
    }),
    hasLabels &&
      createElement(
        "text",
        { y: y < -1 ? -radius * 1.35 - 6 : radius * 1.35 + 15 },
        truncateText(agent.name, Math.abs(x) > 100 ? 13 : 18),
      ),
  );
}

/** Returns an arrow that curves to the right, so that opposite edges don't overlap, and further inwards unless `isSparse`. */
function createArrow([x0, y0], [x1, y1], radius, isSparse) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const [mx, my] = [(x0 + x1) / 2, (y0 + y1) / 2];
  const inwardScale = isSparse ? 0.9 : 0.74;
  const controlPoint = [mx * inwardScale - dy * 0.09, my * inwardScale + dx * 0.09];
  const moveTowardsControlPoint = (x, y, distance) => {
    const length = Math.hypot(controlPoint[0] - x, controlPoint[1] - y) || 1;
    return [x + ((controlPoint[0] - x) * distance) / length, y + ((controlPoint[1] - y) * distance) / length];
  };
  const [gap, headLength] = [radius * 1.35 + 1, isSparse ? 11 : 5];
  const [start, tip, headBase] = [
    moveTowardsControlPoint(x0, y0, gap),
    moveTowardsControlPoint(x1, y1, gap),
    moveTowardsControlPoint(x1, y1, gap + headLength),
  ];
  const [ux, uy] = [(tip[1] - headBase[1]) * 0.42, (headBase[0] - tip[0]) * 0.42];
  return [
    createElement("path", { d: `M${start} Q${controlPoint} ${headBase}` }),
    createElement("polygon", {
      points: `${tip} ${headBase[0] + ux},${headBase[1] + uy} ${headBase[0] - ux},${headBase[1] - uy}`,
    }),
  ];
}
