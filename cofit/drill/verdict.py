"""Computes the fault-free result that a drilled network must reach, and each agent's distance from it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from cofit.agent.sources import open_source
from cofit.broker.core.document import build_result
from cofit.broker.core.state_machine import Broker
from cofit.common.config.network_file import NetworkFile
from cofit.common.config.source import is_live
from cofit.common.errors import InputError
from cofit.common.protocol.document import ResultDocument
from cofit.common.protocol.report import Report
from cofit.runners.in_process import InProcessNetwork

RELATIVE_TOLERANCE = 1e-8
STANDARD_ERROR_TOLERANCE = 3.0
"""In standard errors, for models whose rows depend on the current estimate and therefore on the fault timing."""


@dataclass(frozen=True)
class AgentVerdict:
    """One agent's entry in the drill's JSON output."""

    passed: bool
    rows_used: int | None
    """None if the broker's state has no entry for the agent."""
    pooled_rows_used: int
    distance: float | None
    """None if the agent is missing or its terms differ from the pooled result's."""


def compute_pooled_result(config: NetworkFile, evicted: Collection[str]) -> tuple[ResultDocument, int]:
    """Fit `config` in this process without the agents in `evicted`, and return (result, step count).

    Raises InputError if a source has no known length, or if no agent has a usable row.
    """
    unpaced_config = config.model_copy(update={"network": config.network.model_copy(update={"period": None})})
    broker = Broker(unpaced_config, {"evictions": {"serial": 1, "names": sorted(evicted)}} if evicted else None)
    network = InProcessNetwork(broker)
    with ExitStack() as stack:
        for name in config.agents:
            if is_live(source_config := config.get_source_config(name)):
                raise _create_unbounded_source_error(name)
            stack.callback((source := open_source(source_config, config.model.columns, name)).close)
            if source.metadata.length is None:
                raise _create_unbounded_source_error(name)
            network.start(name, source)
        network.run(until=lambda: broker.progress.finished)
        for process in network.processes.values():
            broker.members.by_name[process.name].report = process.agent.create_report()
    result = build_result(broker)
    agents = {name: agent for name, agent in result.agents.items() if name not in evicted}
    if not any(agent.rows_used for agent in agents.values()):
        raise InputError("no agent has a usable row, so a drill would verify nothing; `cofit check` shows why")
    assert broker.total_steps is not None
    return result.model_copy(update={"agents": agents}), broker.total_steps


def _create_unbounded_source_error(name: str) -> InputError:
    return InputError(
        f"agents.{name}: its source has no known end, and a drill must compute the expected result in advance; "
        "give it a file of past readings"
    )


def is_exact(config: NetworkFile) -> bool:
    """Return whether the model is plain least squares, whose result does not depend on the fault timing."""
    return not config.model.is_filtered and config.model.loss == "squared"


def verify_agents(agents: Mapping[str, Report], pooled: ResultDocument, exact: bool) -> dict[str, AgentVerdict]:
    """Compare the row count and coefficients of each agent in `pooled` with its entry in `agents`.

    If `exact` is False, the distance is in standard errors, and connected agents must also match each other.
    """
    verdicts = {}
    first_agent = next((agents[name] for name in pooled.agents if name in agents), None)
    is_connected = pooled.topology is None or pooled.topology.kind != "alone"
    for name, expected in pooled.agents.items():
        if (actual := agents.get(name)) is None:
            verdicts[name] = AgentVerdict(False, None, expected.rows_used, None)
            continue
        if exact:
            distance = _compute_relative_distance(actual, expected, include_intercept=True)
            is_close = distance <= RELATIVE_TOLERANCE
        else:
            distance = _compute_standardized_distance(actual, expected)
            is_close = distance <= STANDARD_ERROR_TOLERANCE
            if first_agent and is_connected:
                disagreement = _compute_relative_distance(actual, first_agent, include_intercept=False)
                is_close &= disagreement <= RELATIVE_TOLERANCE
        verdicts[name] = AgentVerdict(
            passed=is_close and actual.rows_used == expected.rows_used,
            rows_used=actual.rows_used,
            pooled_rows_used=expected.rows_used,
            distance=distance if math.isfinite(distance) else None,
        )
    return verdicts


def _compute_relative_distance(actual: Report, expected: Report, include_intercept: bool) -> float:
    """Return the maximum of |error| / (|expected value| + standard error); the latter scales near-zero values."""
    errors = _generate_errors(actual, expected, include_intercept)
    return _compute_max_ratio((error, magnitude + stderr) for error, magnitude, stderr in errors)


def _compute_standardized_distance(actual: Report, expected: Report) -> float:
    """Return the maximum coefficient error in standard errors."""
    errors = _generate_errors(actual, expected, include_intercept=False)
    return _compute_max_ratio((error, stderr) for error, _, stderr in errors)


def _generate_errors(actual: Report, expected: Report, include_intercept: bool) -> Iterator[tuple[float, float, float]]:
    """Yield (|error|, |expected value|, standard error) per unequal coefficient. The error is inf if one is absent."""
    for output, expected_terms in expected.coefficients.items():
        actual_terms = actual.coefficients[output]
        comparisons = [
            (actual_terms.get(term), expected_terms.get(term), expected.stderr[output].get(term))
            for term in {*expected_terms, *actual_terms}
        ]
        if include_intercept:
            comparisons.append(
                (actual.intercept[output], expected.intercept[output], expected.intercept_stderr[output])
            )
        for value, expected_value, stderr in comparisons:
            if value != expected_value:
                error = math.inf if value is None or expected_value is None else abs(value - expected_value)
                yield error, abs(expected_value or 0.0), stderr or 0.0


def _compute_max_ratio(pairs: Iterable[tuple[float, float]]) -> float:
    return max((error / scale if scale else math.inf for error, scale in pairs), default=0.0)
