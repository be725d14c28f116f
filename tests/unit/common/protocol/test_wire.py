"""Message encoding: round trips, and the rejection of invalid frames."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cofit.common.config.model import ModelConfig
from cofit.common.errors import PeerError
from cofit.common.limits import MAX_CONTROL_MESSAGE, MAX_TERMS
from cofit.common.protocol.messages import Hello, Refusal, Snapshot, SnapshotRequest, SnapshotResponse, Update, Welcome
from cofit.common.protocol.wire import decode, encode

from support.messages import build_frame, build_update, compute_moments, split_message

deterministic = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def get_drop_reason(data):
    with pytest.raises(PeerError) as caught:
        decode(data)
    return caught.value.reason


SAMPLE_MESSAGES = [
    build_update(),
    Hello(name="a", incarnation="i"),
    SnapshotRequest(incarnation="i", model="m", round=1, generation=1, versions={"a": (1, 2)}),
    Welcome(
        model=ModelConfig(outputs="y", inputs="u", order="log:1.5"),
        steps_per_round="auto",
        capacity=None,
        settle=True,
        deadline=2,
    ),
    SnapshotResponse(
        incarnation="i",
        model="m",
        round=2,
        more=False,
        snapshots=[Snapshot(name="a", stream="", generation=1, round=2, cut=True, moments=build_update().moments)] * 2,
    ),
]


@deterministic
@given(st.integers(0, 1 << 32), st.integers(1, 12), st.integers(2, 12), st.sampled_from([1.0, 0.5]))
def test_valid_moments_round_trip_exactly(seed, row_count, width, forgetting):
    generator = np.random.default_rng(seed)
    z = generator.standard_normal((row_count, width)) * 10.0 ** generator.integers(-9, 9, width)
    z[:, generator.integers(width)] = z[:, generator.integers(width)] * generator.integers(
        3
    )  # Makes the matrix singular.
    sent = compute_moments(z, forgetting)
    received = decode(encode(build_update(sent))).moments
    assert np.array_equal(received.scatter, sent.scatter)
    assert np.array_equal(received.mean, sent.mean)
    assert (received.step, received.count, received.weight) == (sent.step, sent.count, sent.weight)


def test_body_contains_mean_then_lower_triangle():
    sent = build_update().moments
    assert split_message(build_update())[1].tolist() == [*sent.mean, *sent.scatter[np.tril_indices(3)]]


def test_later_minor_version_with_unknown_fields_is_accepted():
    header, body = split_message(build_update())
    header |= {"version": [1, 7], "colour": {"deep": [1]}}
    header["moments"]["checksum"] = 5
    assert decode(build_frame(header, body)).round == 1


def test_other_major_version_is_rejected_except_for_refusals():
    assert get_drop_reason(build_frame({"version": [2, 0], "type": "anything"})) == "version"
    assert decode(build_frame({"version": [2, 0], "type": "refusal", "reason": "too old"})) == Refusal(
        version=(2, 0), reason="too old"
    )


@pytest.mark.parametrize("index", [0, 3, 4, 8])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e308])
def test_non_finite_and_overflowing_values_are_rejected(index, value):
    header, body = split_message(build_update())
    body[index] = value
    assert get_drop_reason(build_frame(header, body)) == "non-finite"


@pytest.mark.parametrize(("index", "value"), [(3, -1.0), (4, 1e3), (8, 0.0)])
def test_indefinite_matrix_is_rejected(index, value):
    header, body = split_message(build_update())
    body[index] = value
    assert get_drop_reason(build_frame(header, body)) == "indefinite"


def test_sizes_above_limits_are_rejected():
    header, body = split_message(build_update())
    assert get_drop_reason(build_frame(header, body[:-1])) == "malformed"
    assert (
        get_drop_reason(build_frame(header | {"moments": header["moments"] | {"width": 2 * MAX_TERMS}}, body))
        == "malformed"
    )
    assert get_drop_reason(build_frame(header | {"padding": bytes(MAX_CONTROL_MESSAGE)}, body)) == "oversized"


@deterministic
@given(st.binary(max_size=200), st.booleans())
def test_arbitrary_bytes_raise_peer_error(data, is_framed):
    assert get_drop_reason(len(data).to_bytes(4, "little") + data if is_framed else data) in ("malformed", "version")


@deterministic
@given(
    st.sampled_from(SAMPLE_MESSAGES),
    st.lists(st.tuples(st.integers(0, 1 << 20), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_corrupted_frame_is_valid_or_raises_peer_error(message, byte_edits):
    data = bytearray(encode(message))
    for index, value in byte_edits:
        data[index % len(data)] = value
    assert_valid_or_rejected(bytes(data))


msgpack_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(1 << 63), (1 << 64) - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@settings(deterministic, max_examples=1000)
@given(st.sampled_from(SAMPLE_MESSAGES), st.data(), msgpack_values)
def test_arbitrary_field_value_is_valid_or_raises_peer_error(message, data, value):
    header, body = split_message(message)
    container = header
    while True:
        key = data.draw(st.sampled_from(list(container) if isinstance(container, dict) else range(len(container))))
        if not (isinstance(container[key], dict | list) and container[key] and data.draw(st.booleans())):
            break
        container = container[key]
    container[key] = value
    assert_valid_or_rejected(build_frame(header, body))


def assert_valid_or_rejected(data):
    with suppress(PeerError):
        message = decode(data)
        for container in [message] if isinstance(message, Update) else getattr(message, "snapshots", []):
            scatter = container.moments.scatter
            assert np.isfinite(scatter).all()
            assert np.linalg.eigvalsh(scatter)[0] >= -1e-7 * scatter.trace() - 1e-290
