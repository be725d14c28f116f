// Defines the series of the four charts.

import { findElement } from "./dom.js";
import { Plot } from "./plot.js";

const errorPlot = new Plot(findElement("#error"), "log");
const predictionPlot = new Plot(findElement("#prediction"), "linear");
const excitationPlot = new Plot(findElement("#excitation"), "log");
const growthPlot = new Plot(findElement("#growth"), "count");

export function drawCharts(view) {
  const { history } = view;
  findElement("main").classList.toggle("no-truth", !view.has_truth);
  if (view.has_truth) errorPlot.draw(history.step, buildComparisonSeries(view, "error", "alone_error"));
  excitationPlot.draw(history.step, buildComparisonSeries(view, "excitation", "own_excitation"));
  predictionPlot.draw(history.step, [
    { label: "Model", color: "network", values: history.rmse },
    { label: "Baseline: no change", color: "muted", dashed: true, values: history.baseline_rmse },
  ]);
  growthPlot.draw(history.step, [
    { label: "Terms", color: "network", values: history.terms },
    { label: "Capacity", color: "muted", dashed: true, values: history.capacity },
  ]);
}

/** Returns the series of `networkMetric` and `localMetric`: one thin line per agent, or a band for many agents. */
function buildComparisonSeries({ history, agents, focus }, networkMetric, localMetric) {
  const createBand = (color, [lowerBounds, , values]) => ({ color, lowerBounds, values });
  const hasAllAgents = history.agents.length === agents.length;
  const selectedAgent = history.agents.find((agent) => agent.name === focus);
  return [
    createBand("network", history.spread[networkMetric]),
    ...(hasAllAgents
      ? history.agents.map((agent) => ({ color: "alone", thin: true, values: agent[localMetric] }))
      : [createBand("alone", history.spread[localMetric])]),
    { label: "Network", color: "network", values: history.spread[networkMetric][1] },
    {
      label: selectedAgent ? `${focus} alone` : "Alone, median",
      color: "alone",
      values: selectedAgent?.[localMetric] ?? history.spread[localMetric][1],
    },
  ];
}
