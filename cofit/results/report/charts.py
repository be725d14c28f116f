"""The geometry of the report's charts, which the templates render as SVG."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cofit.common.forecasting.forecaster import Forecaster
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models.base import Model
from cofit.common.protocol.report import ByTerm
from cofit.common.readings import Floats, Readings
from cofit.results.report.axes import Axis, Tick, format_number, format_polyline
from cofit.results.result import AgentEntry, PlotData

_MAX_FIT_ROWS = 200
_MAX_PATH_TERMS = 6
_MAX_RESPONSE_INPUTS = 6
_RESPONSE_STEPS = 200
_NORMAL_QUANTILE_95 = 1.96


class Line(NamedTuple):
    """One SVG path of a chart."""

    tone: str
    """The CSS class."""
    label: str
    path: str


class Chart(NamedTuple):
    """A line chart with the ticks of both axes."""

    title: str
    across: list[Tick]
    up: list[Tick]
    lines: list[Line]


class Mark(NamedTuple):
    """An estimate and its 95% interval."""

    tone: str
    label: str
    place: float
    low: float
    high: float


class Strip(NamedTuple):
    """A strip plot of estimates. `zero` is the position of 0, if it is within the axis."""

    marks: list[Mark]
    zero: float | None


def build_fit_chart(plot_data: PlotData, output: str) -> Chart | None:
    """Return a chart of the last readings of `output` and their predictions, or None for fewer than 2."""
    if len(steps := plot_data.get("steps", [])[-_MAX_FIT_ROWS:]) < 2:
        return None
    actual, predicted, times = (
        plot_data["actual"][output][-_MAX_FIT_ROWS:],
        plot_data["predicted"][output][-_MAX_FIT_ROWS:],
        plot_data["times"],
    )
    x_axis, y_axis = Axis(steps[0], steps[-1]), Axis.from_values([*actual, *predicted])
    ticks = [
        Tick(x_axis.scale_value(steps[index]), format_time(times[index - len(steps)], steps[index]))
        for index in (0, len(steps) - 1)
    ]
    lines = [("actual", "measured", actual), ("shared", "predicted", predicted)]
    chart_lines = [
        Line(tone, label, format_polyline(x_axis, y_axis, steps, values, max_x_step=1)) for tone, label, values in lines
    ]
    return Chart(f"{output}, measured and predicted", ticks, y_axis.compute_ticks(), chart_lines)


def format_time(time: str | None, step: int) -> str:
    """Format the ISO timestamp `time` for display, or `step` if there is none."""
    return f"step {step:,}" if time is None else time.replace("T", " ").removesuffix("Z").removesuffix(":00")


def build_path_chart(plot_data: PlotData, output: str) -> Chart | None:
    """Return a chart of the first coefficients of `output` against log(step), or None for fewer than 3 points."""
    path = [point for point in plot_data.get("path", []) if point["step"] > 0]
    if len(path) < 3:
        return None
    terms = list(path[-1]["coefficients"][output])[:_MAX_PATH_TERMS]
    log_steps = [math.log10(point["step"]) for point in path]
    values = {term: [point["coefficients"][output].get(term) for point in path] for term in terms}
    # The y range excludes the first quarter of the estimates, whose large errors would compress the others.
    x_axis, y_axis = (
        Axis(log_steps[0], log_steps[-1]),
        Axis.from_values((value for series in values.values() for value in series[len(series) // 4 :]), 0.15),
    )
    decades = range(math.ceil(log_steps[0]), math.floor(log_steps[-1]) + 1)
    lines = [
        Line(f"hue{hue}", term, format_polyline(x_axis, y_axis, log_steps, values[term]))
        for hue, term in enumerate(terms)
    ]
    return Chart(
        "Coefficients by step",
        [Tick(x_axis.scale_value(power), f"{10**power:,}") for power in decades],
        y_axis.compute_ticks(),
        lines,
    )


def build_response_charts(
    model: Model, leader: AgentEntry, sites: Mapping[str, AgentEntry], tones: Mapping[str, str], output: str
) -> list[Chart]:
    """Return a chart per input of the unit step response of `output`, for the shared model and each site's own.

    Lagged regressors are collinear, so models with different coefficients may have nearly the same response.
    """
    if not model.is_lagged or model.is_direct:
        return []
    charts, output_index = [], model.config.outputs.index(output)
    for input_index, name in enumerate(model.config.inputs[:_MAX_RESPONSE_INPUTS]):
        if (shared := _compute_step_response(model, leader["coefficients"], input_index, output_index)) is None:
            continue
        unsettled_steps = np.flatnonzero(np.abs(shared - shared[-1]) > 0.02 * np.abs(shared).max())
        steps = list(range(min(max(12, int(1.5 * unsettled_steps.max(initial=0))), len(shared))))
        responses = [
            (tones[site], site, site_response[: len(steps)].tolist())
            for site, agent in sites.items()
            if (site_response := _compute_step_response(model, agent["alone"], input_index, output_index)) is not None
        ]
        responses.append(("shared", "the shared model", shared[: len(steps)].tolist()))
        max_magnitude = 10 * float(np.abs(shared).max()) or math.inf  # a site's own model may be unstable
        x_axis, y_axis = (
            Axis(0, steps[-1]),
            Axis.from_values(
                [0, *(value for *_, series in responses for value in series if abs(value) <= max_magnitude)]
            ),
        )
        lines = [Line(tone, label, format_polyline(x_axis, y_axis, steps, series)) for tone, label, series in responses]
        charts.append(Chart(name, x_axis.compute_ticks(), y_axis.compute_ticks(), lines))
    return charts


def _compute_step_response(model: Model, coefficients: ByTerm, input_index: int, output_index: int) -> Floats | None:
    """Return the unit step response, or None if the input has no identified term or the response overflows."""
    terms, outputs = model.list_terms(model.highest_order), model.config.outputs
    theta = np.array([[coefficients[output].get(term.name) for output in outputs] for term in terms], float)
    if np.isnan(theta[[term.column == len(outputs) + input_index for term in terms]]).all():
        return None
    zeros, order = np.zeros(len(outputs)), model.highest_order
    forecaster = Forecaster(model, SiteModel(order, np.nan_to_num(theta), intercept=zeros, noise=zeros))
    steps = np.arange(-max(1, model.get_max_lag(order)), _RESPONSE_STEPS)
    values = np.zeros((len(steps), len(model.config.columns)))
    values[:, : len(outputs)], values[:, len(outputs) + input_index] = np.nan, steps >= 0
    with np.errstate(all="ignore"):  # an unstable model diverges
        series = forecaster.simulate(Readings(steps, values)).mean[-_RESPONSE_STEPS:, output_index]
    return series if np.isfinite(series).all() else None


def build_strip_chart(
    term: str, output: str, leader: AgentEntry, sites: Mapping[str, AgentEntry], tones: Mapping[str, str]
) -> Strip:
    """Return a strip plot of one coefficient: each site's own estimate, and the shared one."""
    estimates = [
        (tones[name], name, agent["alone"][output].get(term), agent["alone_stderr"][output].get(term))
        for name, agent in sites.items()
    ]
    estimates.append(("shared", "shared", leader["coefficients"][output][term], leader["stderr"][output][term]))
    intervals = [
        (
            tone,
            f"{name}: {format_number(value, 4)} ± {format_number(error, 2)}",
            value,
            _NORMAL_QUANTILE_95 * (error or 0),
        )
        for tone, name, value, error in estimates
        if value is not None
    ]
    # The axis includes up to twice the median margin, so that sites that agree are drawn close together.
    median_margin = float(np.median([margin for *_, margin in intervals] or [0]))
    axis = Axis.from_values(
        value + side * min(margin, 2 * median_margin) for *_, value, margin in intervals for side in (-1, 1)
    )
    marks = [
        Mark(tone, label, axis.scale_value(value), axis.scale_value(value - margin), axis.scale_value(value + margin))
        for tone, label, value, margin in intervals
    ]
    return Strip(marks, axis.scale_value(0) if marks and axis.low < 0 < axis.high else None)
