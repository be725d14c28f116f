"""Measures the coverage of the 95% confidence intervals of a settled network."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cofit.common.config.model import ModelConfig
from cofit.common.config.order import Order
from cofit.common.errors import InputError
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.models import build_model
from cofit.common.models.solver import compute_covariances, solve_moments
from cofit.common.readings import Floats, Readings
from cofit.study.named.base import THREE_INPUTS, Panel, RepeatResult, Study
from cofit.study.outcome import Outcome
from cofit.study.settings import Settings
from cofit.study.systems import generate_white_inputs, simulate_open_loop

_Z_95 = 1.959964
_NOISE_RATIO = 3.0
_FIRST_TIME = 100
_TIME_COUNT = 5


class CoverageStudy(Study):
    """Measures coverage with equal and unequal noise, each with and without forgetting."""

    question = "Do the 95% intervals of a settled network hold the true coefficients 95% of the time?"
    defaults = {"agents": 6, "steps": 2000, "repeats": 1000, "order": 2, "truth": THREE_INPUTS, "noise": 0.5}
    defaults |= {"forgetting": 0.995}
    band = "the terms"

    def select_times(self, settings: Settings) -> list[int]:
        if Order.from_setting(settings.order[0]).grows:
            raise InputError("order: coverage truncates the true coefficients at a fixed order; give a number")
        if 2 * int(settings.order[0]) * settings.build_true_coefficients().shape[1] > settings.steps:
            raise InputError("order: intervals need two steps for each term; lower the order, or raise the steps")
        first_time = min(_FIRST_TIME, settings.steps // 2)
        return sorted({*np.geomspace(first_time, settings.steps, _TIME_COUNT).round().astype(int).tolist()})

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        is_covered = {}
        for name, unequal_noise, forgetting in (
            ("plain", False, 1.0),
            ("unequal_noise", True, 1.0),
            ("forgetting", False, settings.forgetting),
            ("both", True, settings.forgetting),
        ):
            readings, truth = simulate_sites(settings, seed, unequal_noise)
            fits = fit_settled_network(readings, int(settings.order[0]), forgetting, times)
            is_covered[name] = np.array([abs(theta - truth) < _Z_95 * stderr for theta, stderr in fits], float)
        return is_covered

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        return [Panel("Share of 95% intervals that hold the truth", list(outcome["series"]), False, (0.93, 0.95, 0.97))]

    def format_findings(self, outcome: Outcome) -> list[str]:
        return [
            f"{name}: {outcome.last(name):.1%} at the end; {band['low'][-1]:.1%} to {band['high'][-1]:.1%} by term."
            for name, band in outcome["bands"].items()
        ]


def simulate_sites(settings: Settings, seed: int, unequal_noise: bool) -> tuple[Floats, Floats]:
    """Return simulated readings and their true coefficients.

    If `unequal_noise`, the sites that excite the first input have _NOISE_RATIO times the noise.
    """
    generator, order = np.random.default_rng(seed), int(settings.order[0])
    truth = np.pad(settings.build_true_coefficients(), ((0, order), (0, 0)))[:order]
    inputs, site_indices = generate_white_inputs(generator, settings, truth), np.arange(settings.agents)
    scale = np.where(unequal_noise & (site_indices % max(2, inputs.shape[2]) == 0), _NOISE_RATIO, 1.0) * settings.noise
    readings = simulate_open_loop(truth, inputs, scale * generator.standard_normal(inputs.shape[:2]))
    readings[..., 0] += site_indices  # a different intercept for each site
    return readings, truth.ravel()


def fit_settled_network(
    readings: Floats, order: int, forgetting: float, times: Sequence[int]
) -> Iterator[tuple[Floats, Floats]]:
    """Yield the coefficients and standard errors of a settled network, fitted to the steps before each of `times`.

    They equal the result of `cofit.fit` on any graph.
    """
    step_count, agent_count, column_count = readings.shape
    column_names: dict[str, Any] = {"outputs": ["y"], "inputs": [f"u{number}" for number in range(1, column_count)]}
    model = build_model(ModelConfig(**column_names, order=order, forgetting=forgetting))
    accumulator = MomentAccumulator(forgetting, model.config.intercept)
    rows = [
        model.create_row_builder(order).build_rows(Readings(np.arange(step_count), readings[:, site]))
        for site in range(agent_count)
    ]
    site_moments, learned_row_count = [accumulator.create_empty(model.count_columns(order))] * agent_count, 0
    for t in times:
        if t > order:
            new_rows = [site_rows[learned_row_count : t - order] for site_rows in rows]
            site_moments = [
                accumulator.add_rows(site, site_rows.steps, site_rows.z)[0]
                for site, site_rows in zip(site_moments, new_rows, strict=True)
            ]
            learned_row_count = t - order
        estimate = solve_moments(
            model, accumulator.sum_weighted([(1 / agent_count, site) for site in site_moments]), agent_count, t
        )
        yield (
            estimate.coefficients[:, 0],
            np.sqrt(np.maximum(compute_covariances(model, estimate, site_moments)[0][0].diagonal(), 0)),
        )
