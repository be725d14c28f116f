"""The wire messages, which docs/protocol.md specifies and the `wire` module encodes.

A new minor version may add fields, which older peers ignore. Any other change needs a new major version.
"""

from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cofit.common.config.model import ModelConfig
from cofit.common.config.network_file import AgentName
from cofit.common.limits import MAX_AGENTS
from cofit.common.protocol.matrix_codec import WireMoments
from cofit.common.protocol.report import Report
from cofit.common.protocol.source_metadata import SourceMetadata

VERSION = (1, 0)
LOCAL_KEYS = {"url", "options"}
"""Source keys that are never sent, so that a broker can't make an agent open a file or run code."""

Count = Annotated[int, Field(ge=0, lt=1 << 53)]
Offset = Annotated[int, Field(gt=-(1 << 53), lt=1 << 53)]
Token = Annotated[str, Field(max_length=256)]
Weight = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0)]
_MATRIX_NEUTRAL_KEYS = {"guard", "pooling"}  # may change between runs on the same state


def compute_digest(content: object) -> str:
    """Return a 64-bit hash of `repr(content)` in hexadecimal."""
    return blake2b(repr(content).encode(), digest_size=8).hexdigest()


def compute_fingerprint(model: ModelConfig) -> str:
    """Return a digest of `model` that is equal for models whose matrices may be mixed."""
    return compute_digest(model.model_dump_json(exclude_defaults=True, exclude=_MATRIX_NEUTRAL_KEYS))


def describe_model_difference(stored: ModelConfig, requested: ModelConfig) -> str | None:
    """Return why state of the `stored` model is incompatible with the `requested` model, or None if it is not."""
    if compute_fingerprint(stored) == compute_fingerprint(requested):
        return None
    key = next(key for key, value in stored if key not in _MATRIX_NEUTRAL_KEYS and value != getattr(requested, key))
    stored_text, requested_text = (
        "the default" if value is None else repr(value) for value in (getattr(stored, key), getattr(requested, key))
    )
    return (
        f"this is the state of another model, with {key} = {stored_text:.60} and not {requested_text:.60}; "
        "restore that model, or use another --state directory"
    )


class WireModel(BaseModel):
    """The base of messages and their nested values. A field's alias is its name on the wire."""

    model_config = ConfigDict(
        frozen=True, extra="ignore", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )


class Message(WireModel):
    """A top-level message, which carries the protocol version."""

    version: tuple[int, int] = VERSION


# Between an agent and the broker


class Evictions(WireModel):
    """The agents whose rows are excluded from the fit. Statuses echo it, so a broker without state recovers it."""

    serial: Count = 0
    names: frozenset[AgentName] = frozenset()


class Hello(Message):
    """An agent's first message to the broker, which responds with Welcome."""

    type: Literal["hello"] = "hello"
    name: AgentName
    incarnation: Token
    """A unique ID for each start of a process."""


class Welcome(Message):
    """The model and the network settings that an agent must use."""

    type: Literal["welcome"] = "welcome"
    model: ModelConfig
    source: dict[str, Any] = {}
    """Defaults for reading the agent's source, without LOCAL_KEYS."""
    steps_per_round: Literal["auto"] | Annotated[int, Field(ge=1)]
    capacity: Count | None
    settle: bool
    deadline: Seconds

    @property
    def heartbeat(self) -> float:
        return self.deadline / 4


class Refusal(Message):
    """The broker's response to a message that it rejects."""

    type: Literal["refusal"] = "refusal"
    reason: str


class Status(Message):
    """An agent's heartbeat, with all the state that a restarted broker needs."""

    type: Literal["status"] = "status"
    name: AgentName
    incarnation: Token
    journal: Token
    start_count: Count = Field(alias="life")
    """The number of times that an agent has started with this journal."""
    address: Token
    model: Token
    source: SourceMetadata
    offset: Offset | None
    plan: Token | None
    """The serial of the plan in use; None before the first."""
    has_run: bool
    """The agent has taken part in rounds, in this incarnation or an earlier one."""
    has_readings: bool
    round: Count
    step: Count
    generation: Count
    ended: bool
    final: Token | None
    """A digest that is set once the estimate is final. Agents with equal digests have the same estimate."""
    evictions: Evictions
    departed: list[AgentName] = []
    """Agents in the sender's ledger but not in its plan. A restarted broker may have no other record of them."""
    counters: dict[Token, Count]
    report: Report | None


class Links(WireModel):
    """One agent's edges in one round: its row of the paper's A_k, and the recipients of its matrix."""

    self_weight: Weight = Field(alias="keep")
    sources: dict[AgentName, Weight]
    targets: list[AgentName]


class Peer(WireModel):
    """The address, incarnation and public key of a neighbour."""

    address: Token
    incarnation: Token
    key: Token | None = None


class HeartbeatResponse(Message):
    """The broker's response to a status: the progress of the network."""

    type: Literal["pulse"] = "pulse"
    round: Count
    step: Count
    generation: Count
    ending: bool = False
    """Every live source has ended."""
    finished: bool = False


class Plan(Message):
    """One agent's schedule until the next plan. Round k uses `cycle[k % len(cycle)]`."""

    type: Literal["plan"] = "plan"
    serial: Token
    epoch: Token
    """Changes with the members and the evictions. A change triggers a rebase."""
    fresh: bool
    """No member has run before, so all start from round 0."""
    members: list[AgentName] = Field(min_length=1, max_length=MAX_AGENTS)
    cycle: list[Links] = Field(min_length=1)
    peers: dict[AgentName, Peer]
    enrolled: Token = ""
    """A digest of the allow-list. On a change, agents disconnect all subscribers, as one may hold a revoked key."""
    propagation_rounds: Count = Field(alias="flood")
    """The number of rounds for a message to propagate from any member to all others."""
    unevenness: Annotated[float, Field(ge=0)]
    """The excess of the newest rows' squared weights over 1/n, summed over rounds. It widens standard errors."""
    evictions: Evictions
    period: Seconds | None
    interval: Seconds | None
    total_steps: Count | None
    """The network step at which the replayed sources end."""
    endless: bool
    """Some source is live or of unknown length."""
    offset: Offset | None
    """The network step of this agent's step 0; None until its source has a first timestamp."""
    progress: HeartbeatResponse = Field(alias="pulse")


# Between agents


class Snapshot(WireModel):
    """The moments of all of one agent's local rows, at one version."""

    name: AgentName
    stream: Token
    generation: Count
    round: Count
    """The first round in which its agent's update includes it in the ledger digest."""
    cut: bool
    """Taken at the start of the generation, so it has exactly the rows that the generation's updates lack."""
    moments: WireMoments

    @cached_property
    def key(self) -> str:
        return f"{self.name}\0{self.stream}"

    @cached_property
    def version(self) -> tuple[int, int]:
        return self.generation, self.round

    @cached_property
    def digest(self) -> int:
        return int(compute_digest((self.key, self.version)), 16)


class PeerMessage(Message):
    """A message between agents, with the sender's incarnation and model fingerprint."""

    incarnation: Token
    model: Token


class Update(PeerMessage):
    """The paper's Step 1: an agent's matrix after it learned this round's rows."""

    type: Literal["update"] = "update"
    round: Count
    generation: Count
    ledger: int
    """A digest of the sender's ledger."""
    moments: WireMoments


class PeerHeartbeat(PeerMessage):
    """Tells neighbours that the sender is alive while it has no update to send."""

    type: Literal["alive"] = "alive"
    round: Count
    """The last round whose updates the sender has sent."""


class SnapshotRequest(PeerMessage):
    """Requests the snapshots that are newer than `versions`."""

    type: Literal["want"] = "want"
    round: Count
    generation: Count
    versions: dict[str, tuple[int, int]] = Field(alias="have")


class SnapshotResponse(PeerMessage):
    """The response to a SnapshotRequest. `more` is true if it was truncated."""

    type: Literal["snapshots"] = "snapshots"
    round: Count
    """The round of the corresponding SnapshotRequest."""
    snapshots: list[Snapshot]
    more: bool
