"""The studies that compare a measured quantity with its bound in a theorem."""

from bisect import bisect_left

import numpy as np

from cofit.common.config.order import Order
from cofit.study import systems
from cofit.study.diffusion import estimates, iterate_diffused_moments, iterate_local_moments, solve_agents
from cofit.study.named.base import (
    COMMON_DEFAULTS,
    ONE_INPUT,
    TWO_INPUTS,
    Panel,
    RepeatResult,
    Study,
    describe_peaks,
    format_ratio,
    select_series,
)
from cofit.study.outcome import Outcome
from cofit.study.settings import Settings
from cofit.study.theory import Series, compute_regrets_by_order, quantities

_ORDER_RULES = ["log:1.5", "power:0.3"]
_FINITE_ENERGY_FADE = 0.6  # inputs that decay as k^-0.6 have finite energy


class ConvergenceStudy(Study):
    """Compares the estimation error with the bounds (30) and (38), for each order rule."""

    question = "Does the error stay under the bounds of Theorems 5.1, 5.3 and 5.4?"
    defaults = COMMON_DEFAULTS | {"agents": 4, "steps": 100_000, "repeats": 6, "order": _ORDER_RULES}
    defaults |= {"truth": TWO_INPUTS, "system": None}

    def select_times(self, settings: Settings) -> list[int]:
        """Return the default times, plus times just after an order increase, where the error peaks."""
        times = super().select_times(settings)
        for rule in map(Order.from_setting, settings.order):
            growth_times = {
                bisect_left(range(t), rule.get_order_at(t), key=rule.get_order_at) + 2
                for t in super().select_times(settings)
            }
            times += [t for t in growth_times if times[0] < t < settings.steps]
        return sorted(set(times))

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        base_trial, series = systems.simulate_split_inputs(settings, seed), Series()
        for rule in settings.order:
            trial = base_trial.but(order=rule)
            trial_series = quantities(trial, times)
            padding_errors = trial.compute_mean_errors(
                [
                    solve_agents(trial.model, agent_moments)
                    for agent_moments in iterate_diffused_moments(trial, times, padded=True)
                ]
            )
            trial_series |= {
                "error_over_30": trial_series["worst_error"] / trial_series["bound_30"],
                "error_over_38": trial_series["worst_error"] / trial_series["bound_38"],
                "zero_padding": padding_errors,
                "padding_over_38": padding_errors / trial_series["bound_38"],
            }
            series |= {f"{rule}/{name}": values for name, values in trial_series.items()}
        return series

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        plotted_names = ("error", "zero_padding", "bound_30", "bound_38")
        return [
            *(
                Panel(f"Order {rule}", [f"{rule}/{name}" for name in plotted_names])
                for rule in outcome["settings"]["order"]
            ),
            Panel("Error over the bound (38)", select_series(outcome, "error_over_38", "padding_over_38")),
        ]

    def format_findings(self, outcome: Outcome) -> list[str]:
        return [
            describe_peaks(outcome, name)
            for name in select_series(outcome, "error_over_30", "error_over_38", "padding_over_38")
        ]


class WeakExcitationStudy(Study):
    """Compares the error and the ratios (42) and (43) for slowly and rapidly decaying inputs."""

    question = "Do the estimates converge when the inputs fade, so that excitation is not persistent but (42) holds?"
    defaults = COMMON_DEFAULTS | {"agents": 4, "steps": 100_000, "repeats": 6, "truth": TWO_INPUTS, "fade": 0.2}

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        trial_series = quantities(systems.simulate_split_inputs(settings, seed), times)
        finite_energy_series = quantities(
            systems.simulate_split_inputs(settings.model_copy(update={"fade": _FINITE_ENERGY_FADE}), seed), times
        )
        return {
            **{name: trial_series[name] for name in ("error", "lambda_min", "ratio_42", "ratio_43")},
            "lambda_min_over_t": trial_series["lambda_min"] / times,
            "too_weak/error": finite_energy_series["error"],
            "too_weak/ratio_42": finite_energy_series["ratio_42"],
        }

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        return [
            Panel("Squared error", select_series(outcome, "error")),
            Panel("Not persistent: this tends to 0", ["lambda_min_over_t"]),
            Panel("The ratios (42) and (43)", select_series(outcome, "ratio_42", "ratio_43")),
        ]

    def format_findings(self, outcome: Outcome) -> list[str]:
        decade_index = int(np.abs(np.log(np.array(outcome["t"]) * 10 / outcome["t"][-1])).argmin())
        return [
            f"Since t = {outcome['t'][decade_index]:,}, {name} has gone from {outcome.array(name)[decade_index]:.3g} "
            f"to {outcome.last(name):.3g}."
            for name in ("lambda_min_over_t", "ratio_42", "error", "too_weak/ratio_42", "too_weak/error")
            if not np.isnan(outcome.last(name))
        ]


class RegretStudy(Study):
    """Compares the accumulated regret with its bounds when the inputs are not exciting."""

    question = "With no excitation, do predictions still meet Theorem 5.7, Corollary 5.9 and Theorem 5.10?"
    defaults = COMMON_DEFAULTS | {"agents": 3, "steps": 100_000, "repeats": 4, "order": _ORDER_RULES}
    defaults |= {"truth": ONE_INPUT, "system": None}

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        base_trial, series = systems.simulate_sinusoidal_inputs(settings, seed), Series()
        trials = [base_trial.but(order=rule) for rule in settings.order]
        for rule, trial, trial_series in zip(
            settings.order, trials, compute_regrets_by_order(trials, times), strict=True
        ):
            estimation_series = quantities(trial, times)
            trial_series |= {
                "regret_over_5_7": trial_series["regret"] / trial_series["bound_5_7"],
                "regret_over_5_9": trial_series["regret"] / trial_series["bound_5_9"],
                "synchronized_over_5_10": trial_series["synchronized"] / trial_series["bound_5_10"],
                "regret_per_row": trial_series["regret"] / times / trial.agent_count,
                "error": estimation_series["error"],
                "lambda_min": estimation_series["lambda_min"],
            }
            if trial.model.growth.rule == "power":  # Theorem 5.10 is about log growth
                del trial_series["bound_5_10"], trial_series["synchronized_over_5_10"]
            series |= {f"{rule}/{name}": values for name, values in trial_series.items()}
        return series

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        return [
            Panel("Accumulated regret", select_series(outcome, "regret", "synchronized")),
            Panel(
                "Regret over its bound",
                select_series(outcome, "regret_over_5_9", "regret_over_5_7", "synchronized_over_5_10"),
            ),
            Panel("Predictions converge, coefficients need not", select_series(outcome, "regret_per_row", "error")),
        ]

    def format_findings(self, outcome: Outcome) -> list[str]:
        names = select_series(outcome, "regret_over_5_7", "regret_over_5_9", "synchronized_over_5_10", "leverage")
        return [describe_peaks(outcome, name) for name in names]


class FeedbackStudy(Study):
    """Compares closed-loop identification with distinct controllers, a shared controller, and no diffusion."""

    question = "Can agents in closed loop, with no probing signal, identify the plant by having different controllers?"
    defaults = COMMON_DEFAULTS | {"agents": 4, "steps": 100_000, "repeats": 8, "truth": ONE_INPUT, "gain": 0.6}

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        trial, shared_gain_trial = (
            systems.simulate_closed_loop(settings, seed),
            systems.simulate_closed_loop(settings, seed, shared_gain=True),
        )
        trial_series = quantities(trial, times)
        return {
            "diffusion": trial_series["error"],
            "alone": trial.compute_mean_errors(
                [solve_agents(trial.model, local_moments, 1) for local_moments in iterate_local_moments(trial, times)]
            ),
            "same_controller": shared_gain_trial.compute_mean_errors(estimates(shared_gain_trial, times)),
            **{name: trial_series[name] for name in ("bound_38", "ratio_42", "ratio_43")},
            "error_over_38": trial_series["worst_error"] / trial_series["bound_38"],
        }

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        return [
            Panel("Squared error", ["diffusion", "alone", "same_controller", "bound_38"]),
            Panel("The ratios (42) and (43)", ["ratio_42", "ratio_43"]),
        ]

    def format_findings(self, outcome: Outcome) -> list[str]:
        shared_ratio = format_ratio(outcome, "same_controller", "diffusion")
        return [
            f"An agent alone ends at {format_ratio(outcome, 'alone', 'diffusion')} times the error of diffusion.",
            f"With one controller for all, the network ends at {shared_ratio} times.",
            describe_peaks(outcome, "error_over_38"),
        ]
