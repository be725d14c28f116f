// A line chart by step. Its legend shows the values at the cursor, or else the last values.

import { createElement, renderChildren } from "./dom.js";
import { formatCount, formatNumber, formatCompact } from "./format.js";

const FONT = "11px system-ui, sans-serif";
const getColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export class Plot {
  #plot = null;
  #seriesSignature = "";
  #steps = [];
  #series = [];
  #infinityLevel = null;

  /** `scale` is "log", "count" or "linear". */
  constructor(section, scale) {
    this.scale = scale;
    this.legend = section.appendChild(createElement("div", { class: "legend" }));
    this.frame = section.appendChild(createElement("div", { class: "frame" }));
    new ResizeObserver(() => this.#plot?.setSize(this.#getSize())).observe(this.frame);
  }

  /**
   * Draws `seriesList` over `steps`. Each series has `values` and `color`, and optionally a legend `label`, `thin`,
   * `dashed` and `lowerBounds`. With `lowerBounds`, it is drawn as a band.
   */
  draw(steps, seriesList) {
    [this.#steps, this.#series] = [steps, seriesList];
    const seriesSignature = JSON.stringify([
      getColor("text"),
      seriesList.map((entry) => [entry.color, entry.thin, entry.dashed, !entry.lowerBounds]),
    ]);
    const columns = seriesList.flatMap((entry) =>
      entry.lowerBounds ? [entry.values, entry.lowerBounds] : [entry.values],
    );
    const data = [steps, ...(this.scale === "log" ? this.#convertToLogarithms(columns) : columns)];
    if (seriesSignature === this.#seriesSignature) this.#plot.setData(data);
    else {
      this.#plot?.destroy();
      [this.#plot, this.#seriesSignature] = [new uPlot(this.#buildOptions(), data, this.frame), seriesSignature];
    }
    this.#drawLegend(this.#plot.cursor.idx);
  }

  /** Returns log10 of `columns`, with infinity mapped to a top level. uPlot's log axis accepts neither 0 nor infinity. */
  #convertToLogarithms(columns) {
    const logarithms = columns.map((values) => values.map((value) => (value > 0 ? Math.log10(value) : null)));
    const finite = logarithms.flat().filter(Number.isFinite);
    const top = finite.length ? Math.ceil(Math.max(...finite)) + 1 : 1;
    this.#infinityLevel = logarithms.some((values) => values.includes(Infinity)) ? top : null;
    return logarithms.map((values) => values.map((value) => (value === Infinity ? top : value)));
  }

  #computeLogRange(low, high) {
    const bottom = Math.floor(2 * Math.min(low ?? -1, (this.#infinityLevel ?? Infinity) - 1)) / 2;
    const top = Math.max(high ?? 0, bottom + 1);
    return [bottom, top + Math.min(0.9, 0.05 * (top - bottom))];
  }

  /** Returns ticks at whole decades, counted from the top so that infinity has a label. A short axis adds 3 × 10^k. */
  #computeLogTicks(low, high) {
    if (this.#infinityLevel === null && high - low < 2.4) {
      const decades = [0, 1, 2, 3].map((index) => Math.floor(low) + index);
      return decades
        .flatMap((decade) => [decade, decade + Math.log10(3)])
        .filter((tick) => low <= tick && tick <= high);
    }
    const stride = Math.ceil((high - low) / 5);
    return Array.from(
      { length: Math.floor((Math.floor(high) - low) / stride) + 1 },
      (_, index) => Math.floor(high) - index * stride,
    ).reverse();
  }

  #getSize() {
    return { width: this.frame.clientWidth, height: this.frame.clientHeight };
  }

  #drawLegend(cursorIndex) {
    const index = cursorIndex ?? this.#steps.length - 1;
    const createLegendEntry = ({ label, color, dashed, values }) => {
      const value = values[index];
      const text = this.scale === "count" ? formatCount(value) : formatNumber(value);
      return createElement(
        "span",
        {},
        createElement("i", { class: `key ${color}${dashed ? " dashed" : ""}` }),
        createElement("span", {}, label),
        createElement("b", {}, text),
      );
    };
    const step =
      cursorIndex != null && createElement("span", { class: "at" }, `step ${formatCount(this.#steps[index])}`);
    renderChildren(this.legend, this.#series.filter((entry) => entry.label).map(createLegendEntry), step);
  }

  #buildOptions() {
    const [series, bands] = [[{}], []];
    for (const entry of this.#series) {
      const style = {
        stroke: getColor(entry.color) + (entry.thin ? "70" : ""),
        width: entry.lowerBounds ? 0 : entry.thin ? 1 : 2,
        dash: entry.dashed ? [5 * devicePixelRatio, 4 * devicePixelRatio] : undefined,
        points: { show: (plot) => plot.data[0].length === 1, size: 5 },
        ...(this.scale === "count" && { paths: uPlot.paths.stepped({ align: 1 }) }),
      };
      if (entry.lowerBounds)
        bands.push({ series: [series.length, series.length + 1], fill: `${getColor(entry.color)}30` });
      series.push(...(entry.lowerBounds ? [style, { ...style }] : [style]));
    }
    const axis = {
      stroke: getColor("muted"),
      font: FONT,
      ticks: { show: false },
      grid: { stroke: getColor("line"), width: 1 },
    };
    const integerIncrements = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11].flatMap((unit) => [
      unit,
      2 * unit,
      5 * unit,
    ]);
    const isLogScale = this.scale === "log";
    return {
      ...this.#getSize(),
      series,
      bands,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false }, sync: { key: "step" } },
      hooks: { setCursor: [(plot) => this.#drawLegend(plot.cursor.idx)] },
      scales: {
        x: { time: false, range: (_, low, high) => [low ?? 0, Math.max(high ?? 0, (low ?? 0) + 1)] },
        y: { range: (_, low, high) => (isLogScale ? this.#computeLogRange(low, high) : [0, 1.12 * high || 1]) },
      },
      axes: [
        {
          ...axis,
          grid: { show: false },
          size: 24,
          space: 64,
          incrs: integerIncrements,
          values: (_, ticks) => ticks.map(formatCompact),
        },
        {
          ...axis,
          size: 46,
          space: 26,
          ...(this.scale === "count" && { incrs: integerIncrements }),
          ...(isLogScale && { splits: (_, __, low, high) => this.#computeLogTicks(low, high) }),
          values: (_, ticks) =>
            ticks.map((tick) =>
              !isLogScale ? formatTick(tick) : tick === this.#infinityLevel ? "∞" : formatPowerOfTen(tick),
            ),
        },
      ],
    };
  }
}

function formatPowerOfTen(power) {
  const text = (10 ** power).toExponential(0);
  return Math.abs(power) > 3 ? text.replace("+", "").replace("-", "−") : String(Number(text));
}

const formatTick = (tick) => (tick && (tick < 1e-3 || tick >= 1e12) ? formatNumber(tick) : formatCompact(tick));
