// Entry point: polls /api/view, draws each panel, and handles user actions.

import { drawAgents, drawSelection } from "./agents.js";
import { postAction, fetchView, storeTokenFromUrl } from "./api.js";
import { drawCharts } from "./charts.js";
import { drawCoefficients } from "./coefficients.js";
import { findElement } from "./dom.js";
import { drawWarnings, drawEvents } from "./events.js";
import { drawGraph } from "./graph.js";
import { drawHeader, drawTiles } from "./summary.js";

const RETRY_DELAY_MS = 1000;
const ACTIONS = {
  kill: (name) => postAction("kill", { name }),
  restart: (name) => postAction("restart", { name }),
  evict: (name) => postAction("evict", { name, undo: false }),
  readmit: (name) => postAction("evict", { name, undo: true }),
};

const selection = { agent: "", output: "" };
const PANEL_RENDERERS = [
  drawTiles,
  drawGraph,
  drawSelection,
  drawCharts,
  drawCoefficients,
  drawAgents,
  drawEvents,
  drawWarnings,
];
let view = null;
let pollCount = 0;
let retryTimer, toastTimer;

/** Fetches and draws the view. With `wait`, the broker responds after 1 s, or at once when the run finishes. */
async function pollView(wait = false) {
  clearTimeout(retryTimer);
  const pollId = ++pollCount;
  if (document.hidden && view) return;
  const newView = await fetchView({ ...selection, ...(wait && { wait: "" }) }).catch(() => null);
  if (pollId !== pollCount) return;
  if (newView) pollView(true);
  else retryTimer = setTimeout(pollView, RETRY_DELAY_MS);
  view = newView ?? view;
  const isDisconnected = !newView && view?.phase !== "finished";
  document.body.classList.toggle("disconnected", isDisconnected);
  drawHeader(view, isDisconnected);
  if (!newView) return;
  findElement("main").hidden = false;
  for (const drawPanel of PANEL_RENDERERS) drawPanel(view);
}

function showToast(text, isError) {
  Object.assign(findElement("#toast"), { textContent: text, hidden: false, className: isError ? "failed" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (findElement("#toast").hidden = true), 5000);
}

async function handleAction({ action, agent }) {
  if (action === "select") selection.agent = selection.agent === agent ? "" : agent;
  else {
    try {
      if (await ACTIONS[action](agent)) showToast(`Asked to ${action} ${agent}.`, false);
    } catch (error) {
      showToast(`Can't ${action} ${agent}: ${error.message}`, true);
    }
  }
  pollView();
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-action]");
  if (target) handleAction(target.dataset);
});
document.addEventListener("visibilitychange", () => pollView());
findElement("#output").addEventListener("change", (event) => {
  selection.output = event.target.value;
  pollView();
});
findElement("#help").addEventListener("click", () => findElement("#guide").showModal());
findElement("#filter").addEventListener("input", () => drawAgents(view));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => view && drawCharts(view));
addEventListener("hashchange", storeTokenFromUrl);
storeTokenFromUrl();
pollView();
