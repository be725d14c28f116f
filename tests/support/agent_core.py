"""Builds the parts of agent "a", which has one neighbour "b", for tests without a network."""

import numpy as np

from cofit.agent.core.effects import SendToPeers, StoredState
from cofit.agent.core.ingestion import Ingestor
from cofit.agent.core.rounds import Rounds
from cofit.common.config.model import ModelConfig
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.protocol import messages
from cofit.common.readings import Readings
from cofit.common.source import Batch

MODEL = ModelConfig(outputs=["y"], inputs=["u"], kind="linear", guard=False)
WELCOME = messages.Welcome(model=MODEL, steps_per_round=10, capacity=None, settle=True, deadline=2.0)
PEER_HEADER = {"incarnation": "b1", "model": messages.compute_fingerprint(MODEL)}
ACCUMULATOR = MomentAccumulator(1.0, "local")


def create_plan(**overrides):
    """Return a replay plan of 1,000 steps, with `overrides` applied."""
    return messages.Plan(
        serial="1",
        epoch="1",
        fresh=True,
        members=["a", "b"],
        cycle=[messages.Links(self_weight=0.5, sources={"b": 0.5}, targets=["b"])],
        peers={"b": messages.Peer(address="b", incarnation="b1")},
        propagation_rounds=2,
        unevenness=0.0,
        evictions=messages.Evictions(),
        period=None,
        interval=None,
        total_steps=1000,
        endless=False,
        offset=0,
        progress=messages.HeartbeatResponse(round=0, step=0, generation=0),
    ).model_copy(update=overrides)


def create_rounds(plan, reading_count=1000):
    """Return Rounds with `reading_count` readings queued, and the list that receives its effects."""
    effects, ingestor = [], Ingestor("a", MODEL, None)
    rounds = Rounds("a", "a1", WELCOME, plan, StoredState("j", {}, [], []), ingestor, False, ACCUMULATOR, effects)
    rounds.handle_plan(plan, 0.0)
    readings = Readings(np.arange(reading_count), np.random.default_rng(0).normal(size=(reading_count, 2)))
    rounds.learner.site.enqueue_readings(ingestor.ingest_batch(Batch(readings, reading_count, ended=False)))
    return rounds, effects


def create_snapshot(name="b", generation=0, round_=0, cut=True):
    moments = ACCUMULATOR.create_empty(2)
    return messages.Snapshot(name=name, stream="", generation=generation, round=round_, cut=cut, moments=moments)


def create_update(round_, ledger_digest, generation=0, width=2):
    moments = ACCUMULATOR.create_empty(width)
    return messages.Update(**PEER_HEADER, round=round_, generation=generation, ledger=ledger_digest, moments=moments)


def list_sent_messages(effects, message_type):
    messages_sent = (effect.message for effect in effects if isinstance(effect, SendToPeers))
    return [message for message in messages_sent if isinstance(message, message_type)]
