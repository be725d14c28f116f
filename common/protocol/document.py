"""The typed result of a run: the document that `--json` prints, and its extension that `GET /api/state` returns."""

from collections.abc import Mapping
from typing import Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, field_serializer

from cofit.common.config.model import ModelConfig
from cofit.common.protocol.report import Report

SCHEMA_VERSION = 1
type NetworkPhase = Literal["waiting", "running", "settled", "finished"]


class AgentResult(Report):
    """An agent's report, plus its coefficient errors if the true coefficients are configured."""

    error: float | None = None
    """The distance of `coefficients` from the true coefficients."""
    alone_error: float | None = None
    """The distance of `alone` from the true coefficients."""

    @classmethod
    def from_report(cls, report: Report, **extra_fields: Any) -> Self:
        """Return an instance with the fields of `report` and `extra_fields`, without validating them again."""
        return cast(Self, cls.model_construct(**vars(report), **extra_fields))

    @property
    def has_truth(self) -> bool:
        """Whether the true coefficients are known. `error` can be None even if they are."""
        return "error" in self.model_fields_set

    def document(self) -> dict[str, Any]:
        """Return the JSON object, which has the keys `error` and `alone_error` only if `has_truth`."""
        entry = super().document()
        if not self.has_truth:
            del entry["error"], entry["alone_error"]
        return entry


class AgentHealth(AgentResult):
    """An agent's result, plus its reachability and progress as the broker last saw them."""

    status: Literal["live", "down"]
    round: int
    ended: bool
    """Whether the agent has read its source to the end."""
    counters: dict[str, int]


class TopologySummary(BaseModel):
    """The kind of communication graph and its constants, which are None until the broker has planned one."""

    model_config = ConfigDict(frozen=True)

    kind: str
    delta: float | None
    """The smallest positive mixing weight."""
    L: int | None
    """The number of consecutive rounds whose graphs are jointly strongly connected."""


class ResultDocument(BaseModel):
    """The result of a run. `model_validate` parses the JSON form, and `to_dict` produces it."""

    model_config = ConfigDict(frozen=True)

    schema_version: int = Field(default=SCHEMA_VERSION, alias="schema")
    rounds: int
    model: ModelConfig
    interval: float | None
    """Seconds per step, or None if the readings have no timestamps."""
    topology: TopologySummary | None = None
    """None in the partial result of an agent process, because only the broker knows the whole graph."""
    evicted: list[str]
    agents: Mapping[str, AgentResult]

    @field_serializer("model")
    def _serialize_model(self, model: ModelConfig) -> dict[str, Any]:
        return model.model_dump(exclude_none=True)

    @property
    def contributing_agents(self) -> dict[str, AgentResult]:
        """The agents whose rows are in the fit: those that have learned a row and are not evicted."""
        return {name: agent for name, agent in self.agents.items() if agent.rows_used and name not in self.evicted}

    @property
    def reference_agent(self) -> AgentResult:
        """The most advanced contributing agent. Its estimate represents the network until all estimates are equal."""
        return max(self.contributing_agents.values(), key=lambda agent: (agent.order, agent.step, agent.rows_used))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object, with `agents` as its last key."""
        agents = {name: agent.document() for name, agent in self.agents.items()}
        return self.model_dump(by_alias=True, exclude={"agents"}) | {"agents": agents}


class StateDocument(ResultDocument):
    """The current result of a running network, plus its progress and the health of each agent."""

    phase: NetworkPhase
    step: int
    total_steps: int | None
    """None if a source has no known length."""
    generation: int
    agents: Mapping[str, AgentHealth]
