"""Builders of valid and malformed wire messages."""

import msgpack
import numpy as np

from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.protocol.messages import Update
from cofit.common.protocol.wire import encode


def compute_moments(z, forgetting=1.0):
    accumulator = MomentAccumulator(forgetting, "local")
    return accumulator.add_rows(accumulator.create_empty(z.shape[1]), np.arange(len(z)), z)[0]


def build_update(moments=None, **fields):
    moments = moments or compute_moments(np.random.default_rng(0).standard_normal((9, 3)))
    return Update(
        **{"incarnation": "i", "model": "m", "round": 1, "generation": 0, "ledger": 0} | fields, moments=moments
    )


def split_message(message):
    """Return the encoded `message` as its header dictionary and a writable array of its body."""
    data = encode(message)
    header_end = 4 + int.from_bytes(data[:4], "little")
    return msgpack.unpackb(data[4:header_end]), np.frombuffer(data[header_end:]).copy()


def build_frame(header, body=b""):
    """Return a frame of `header` and `body` without validating either."""
    packed = msgpack.packb(header)
    return len(packed).to_bytes(4, "little") + packed + bytes(body)
