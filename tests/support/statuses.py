"""Builders of the status messages and members that the broker's unit tests need."""

from cofit.broker.core.membership import Members
from cofit.common.config.network_file import NetworkFile
from cofit.common.protocol.messages import Evictions, Status, compute_fingerprint
from cofit.common.protocol.source_metadata import SourceMetadata


def build_network_file(names=(), model=None, **network):
    """Return a config that lists the agents `names`, with extra `model` and `network` keys."""
    return NetworkFile.model_validate(
        {
            "model": {"outputs": ["y"], "inputs": ["u"], "order": 1} | (model or {}),
            "network": {"deadline": 2.0, "patience": 10.0} | network,
            "agents": {name: {} for name in names},
        }
    )


def build_status(name, **fields):
    """Return the first status of agent `name`, which replays 100 steps, with `fields` overridden."""
    defaults = {
        **dict.fromkeys(["start_count", "round", "step", "generation"], 0),
        **dict.fromkeys(["has_run", "has_readings", "ended"], False),
        **dict.fromkeys(["offset", "plan", "final", "report"]),
        "incarnation": f"{name}-1",
        "journal": f"{name}-journal",
        "address": f"inproc://{name}",
        "model": compute_fingerprint(build_network_file().model),
        "source": SourceMetadata(length=100),
        "evictions": Evictions(),
        "counters": {},
    }
    return Status(name=name, **defaults | fields)


def build_members(*statuses, listed_names=()):
    """Return Members with a failure timeout of 3 s that received `statuses` at time 0."""
    members = Members(2.0, listed_names)
    for status in statuses:
        members.record_status(status, f"{status.name}-key", 0.0)
    return members
