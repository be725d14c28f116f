"""The events that a driver passes to the state machine."""

from dataclasses import dataclass

from cofit.agent.learning.site import RebuildResult
from cofit.common.protocol.messages import HeartbeatResponse, PeerMessage, Plan, Refusal
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.source import Batch


@dataclass(frozen=True, slots=True)
class PeerMessageReceived:
    """A decoded `message` from the neighbour named `sender`."""

    sender: str
    message: PeerMessage


@dataclass(frozen=True, slots=True)
class BatchReceived:
    """The response to ReadSource, with the source's metadata after the read."""

    batch: Batch
    metadata: SourceMetadata


@dataclass(frozen=True, slots=True)
class AgentTimerExpired:
    """`Agent.next_timeout` has elapsed. It is also the first event after start-up."""


type AgentEvent = (
    Plan | HeartbeatResponse | Refusal | PeerMessageReceived | BatchReceived | RebuildResult | AgentTimerExpired
)
