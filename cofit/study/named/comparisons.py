"""The studies that compare methods or graphs on the same readings."""

from typing import Any

import numpy as np

from cofit.common.readings import Floats
from cofit.study import systems
from cofit.study.baselines import evaluate_least_squares, evaluate_methods
from cofit.study.diffusion import estimates, iterate_local_moments, solve_central
from cofit.study.graphs import Graphs
from cofit.study.named.base import (
    COMMON_DEFAULTS,
    THREE_INPUTS,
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
from cofit.study.theory import quantities

_IDLE_ROUND_COUNT = 15
_LOSS_RATES = (0.01, 0.1, 0.3)
_TEST_POINT_COUNT = 1000
_BASELINES = ("central", "alone", "zero_padding", "fixed_order")


class CooperationStudy(Study):
    """Compares diffusion with all baselines when each agent excites only one input."""

    question = "When no agent is excited alone, how near does diffusion come to a central fit?"
    defaults = COMMON_DEFAULTS | {"agents": 6, "steps": 4000, "repeats": 6, "truth": THREE_INPUTS, "system": None}

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        return evaluate_methods(systems.simulate_split_inputs(settings, seed), times)

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        return [Panel("Squared error of the coefficients", list(outcome["series"]))]

    def format_findings(self, outcome: Outcome) -> list[str]:
        better_methods = [name for name in outcome["series"] if outcome.last(name) < outcome.last("diffusion")]
        return [
            f"Diffusion ends at {format_ratio(outcome, 'diffusion', 'central')} times the error of the central fit.",
            f"An agent alone ends at {format_ratio(outcome, 'alone', 'diffusion')} times the error of diffusion.",
            *(
                f"{name} wins: it ends at {format_ratio(outcome, name, 'diffusion')} times the error of diffusion."
                for name in better_methods
            ),
        ]


class NetworkStudy(Study):
    """Compares topologies and message loss rates by their distance from the central fit."""

    question = "What do the graph, its L, and lost messages cost?"
    defaults = COMMON_DEFAULTS | {"agents": 12, "steps": 3000, "repeats": 6, "truth": TWO_INPUTS, "system": None}

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        trial = systems.simulate_split_inputs(settings, seed)
        central_fits = [
            solve_central(trial.model, local_moments) for local_moments in iterate_local_moments(trial, times)
        ]
        series: dict[str, Any] = {"central/error": trial.compute_mean_errors(central_fits)}
        for name, graphs in self._build_graphs(settings, seed).items():
            thetas = estimates(trial.but(topology=graphs), times)
            distances = [
                ((theta - central_fit) ** 2).sum(axis=(1, 2)).mean()
                for theta, central_fit in zip(thetas, central_fits, strict=True)
            ]
            series[f"{name}/error"] = trial.compute_mean_errors(thetas)
            if name != "complete" or graphs.loss:  # a lossless complete graph equals the central fit up to rounding
                series[f"{name}/to_central"] = np.array(distances)
            if graphs.joint_rounds and not graphs.loss:
                mixing_rounds = trial.agent_count * graphs.joint_rounds
                series[f"{name}/L"], series[f"{name}/delta"] = float(graphs.joint_rounds), graphs.delta
                series[f"{name}/least_weight"] = float(graphs.weights(mixing_rounds + 1, 0).min())
                series[f"{name}/log10_bound_32"] = float(mixing_rounds * np.log10(graphs.delta))
        return series

    def _build_graphs(self, settings: Settings, seed: int) -> dict[str, Graphs]:
        """Return the graphs to compare by name: the standard and configured topologies, then one per loss rate."""
        agent_count, configured_topology = settings.agents, settings.topology
        topologies: dict[str, Any] = {name: name for name in ("complete", "exponential", "random", "ring")}
        idle_graphs = [np.eye(agent_count)] * _IDLE_ROUND_COUNT
        topologies["seldom"] = [
            graph for active_graph in Graphs("exponential", agent_count).cycle for graph in (active_graph, *idle_graphs)
        ]
        topologies[configured_topology if isinstance(configured_topology, str) else "yours"] = configured_topology
        graphs = {name: Graphs(topology, agent_count, 0.0, seed) for name, topology in topologies.items()}
        loss_rates = [settings.loss] if settings.loss else _LOSS_RATES
        return graphs | {f"loss:{loss:g}": Graphs(configured_topology, agent_count, loss, seed) for loss in loss_rates}

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        distance_names = select_series(outcome, "to_central")
        lossy_names = [name for name in distance_names if name.startswith("loss:")]
        return [
            Panel("Squared error", [name for name in select_series(outcome, "error") if not name.startswith("loss:")]),
            Panel("Squared distance to the central fit", [name for name in distance_names if name not in lossy_names]),
            Panel("The same with lost messages, unrepaired", lossy_names),
        ]

    def format_findings(self, outcome: Outcome) -> list[str]:
        lines, constants = [], outcome["constants"]
        for series in select_series(outcome, "error")[1:]:
            name = series.removesuffix("/error")
            lines.append(f"{name} ends at {format_ratio(outcome, series, 'central/error')} times the central error.")
            if f"{name}/L" in constants:
                lines[-1] += (
                    f" L = {constants[f'{name}/L']:g}, delta = {constants[f'{name}/delta']:.2g}; the weight that (32) "
                    f"bounds by 1e{constants[f'{name}/log10_bound_32']:.0f} is {constants[f'{name}/least_weight']:.2g}."
                )
        return lines


class NeuralStudy(Study):
    """Compares methods that learn the output weights of a fixed hidden layer (Example 2.2)."""

    question = "Can agents that each see a slice of the inputs learn one network's output weights (Example 2.2)?"
    defaults = COMMON_DEFAULTS | {
        "agents": 6,
        "steps": 20_000,
        "repeats": 6,
        "order": "power:0.45",
        "noise": 0.2,
        "beta": 10.0,
    }
    defaults |= {"truth": {"h": {"first": 1.0, "decay": -0.9}}, "layer": None, "activation": "tanh"}

    def run_repeat(self, settings: Settings, times: list[int], seed: int) -> RepeatResult:
        trial = systems.simulate_hidden_layer(settings, seed)
        teacher = trial.but(order=len(trial.truth)).model
        points = np.random.default_rng([seed, 2]).uniform(-1, 1, (_TEST_POINT_COUNT, trial.readings.shape[2] - 1))
        units = teacher.transform_inputs(points, len(trial.truth))
        target = units @ trial.truth

        def compute_test_error(theta: Floats) -> float:
            return float(((units[:, : theta.shape[1]] @ theta[..., 0].T - target) ** 2).mean())

        series = quantities(trial, times)
        weight_series = {"units": series["p"], "weight_error": series["error"], "ratio_42": series["ratio_42"]}
        return {**evaluate_least_squares(trial, times, compute_test_error), **weight_series}

    def build_panels(self, outcome: Outcome) -> list[Panel]:
        return [
            Panel("Squared error of the function, over all inputs", ["diffusion", *_BASELINES]),
            Panel("The weights' squared error, and the ratio (42)", ["weight_error", "ratio_42"]),
        ]

    def format_findings(self, outcome: Outcome) -> list[str]:
        return [
            *(
                f"{name} ends at {format_ratio(outcome, name, 'diffusion')} times the error of diffusion."
                for name in _BASELINES
            ),
            describe_peaks(outcome, "ratio_42"),
        ]
