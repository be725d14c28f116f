"""The events that the broker's state machine consumes, and the effects that it returns to its driver."""

from dataclasses import dataclass
from typing import Any

from cofit.common.protocol.messages import Hello, Message, Status


@dataclass(frozen=True, slots=True)
class AgentMessageReceived:
    """Event: a message arrived from an agent."""

    message: Hello | Status
    key: str | None = None
    """The sender's authenticated public key; None on an unencrypted connection."""


@dataclass(frozen=True, slots=True)
class Evict:
    """Event: the operator evicts agent `name`, or readmits it if `undo` is true."""

    name: str
    undo: bool = False


@dataclass(frozen=True, slots=True)
class AllowListChanged:
    """Event: the set of enrolled keys changed."""

    names_by_key: dict[str, str]


@dataclass(frozen=True, slots=True)
class SendToAgent:
    """Effect: send `message` to the agent process with this `incarnation`."""

    incarnation: str
    message: Message


@dataclass(frozen=True, slots=True)
class Notice:
    """Effect: write `text` to the log and to the dashboard's event list."""

    kind: str
    agent: str | None
    text: str


@dataclass(frozen=True, slots=True)
class SaveState:
    """Effect: persist `state`, which a restarted Broker takes as `saved_state`."""

    state: dict[str, Any]


type Event = AgentMessageReceived | Evict | AllowListChanged | None
"""None means that the timer expired."""
type Effect = SendToAgent | Notice | SaveState
