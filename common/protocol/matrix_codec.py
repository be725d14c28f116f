"""The wire encoding of Moments: scalar fields in the message header, and arrays in the message body."""

from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo
from scipy.linalg import blas, lapack

from cofit.common.errors import PeerError
from cofit.common.estimation.cholesky import is_positive_definite
from cofit.common.estimation.moments import Moments
from cofit.common.limits import MAX_OUTPUTS, MAX_TERMS
from cofit.common.readings import Floats

_MAX_MAGNITUDE = 1e280  # The sum of all agents' matrices must not overflow.
NonNegativeFloat = Annotated[float, Field(ge=0, le=1e18)]


class _MomentsHeader(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    step: int = Field(ge=0, lt=1 << 53)
    count: NonNegativeFloat
    weight: NonNegativeFloat
    squares: NonNegativeFloat
    width: int = Field(ge=2, le=MAX_TERMS + MAX_OUTPUTS)


_HEADER_FIELDS = tuple(_MomentsHeader.model_fields)


class MessageBody:
    """Little-endian float64 values: for each matrix in header order, its mean and then its lower triangle by rows."""

    def __init__(self, data: bytes | memoryview = b"") -> None:
        self.chunks: list[bytes] = []
        self._data = data
        self._offset = 0

    def read_floats(self, value_count: int) -> Floats:
        """Return a view of the next `value_count` values. Raises PeerError if the body is too short."""
        if self._offset + 8 * value_count > len(self._data):
            raise PeerError("malformed", "the body is shorter than the header declares")
        self._offset += 8 * value_count
        return np.frombuffer(self._data, "<f8", value_count, self._offset - 8 * value_count)


def _serialize_moments(moments: Moments, info: SerializationInfo) -> dict[str, float]:
    """Append the arrays of `moments` to the MessageBody in `info.context`, and return its header fields."""
    body = info.context
    assert isinstance(body, MessageBody)
    body.chunks += [
        array.astype("<f8", copy=False).tobytes() for array in (moments.mean, _pack_triangle(moments.scatter))
    ]
    return {name: getattr(moments, name) for name in _HEADER_FIELDS}


def _pack_triangle(scatter: Floats) -> Floats:
    packed: Floats = lapack.dtrttp(scatter.T)[0]
    return packed


def _deserialize_moments(value: Any, info: ValidationInfo) -> Moments:
    """Return the Moments with header `value`, reading its arrays from the MessageBody in `info.context`.

    Raises PeerError unless the scatter matrix is finite and positive semidefinite.
    """
    if isinstance(value, Moments):
        return value
    header, body = _MomentsHeader.model_validate(value), info.context
    assert isinstance(body, MessageBody)
    width = header.width
    values = body.read_floats(width * (width + 3) // 2)
    if not (blas.dasum(values) < _MAX_MAGNITUDE and blas.dasum(values, width) < _MAX_MAGNITUDE**0.45):
        raise PeerError("non-finite", "the matrix holds NaN, infinity or a number too large to add")
    scatter = values[width:].take(_compute_packed_indices(width))
    # Rounding, and underflow under forgetting, can make a valid scatter matrix slightly indefinite.
    if not (
        is_positive_definite(scatter) or is_positive_definite(scatter + np.diag(1e-8 * scatter.diagonal() + 1e-300))
    ):
        raise PeerError("indefinite", "the matrix is not positive semidefinite")
    return Moments(header.step, header.count, header.weight, header.squares, values[:width].copy(), scatter)


@lru_cache(maxsize=3)
def _compute_packed_indices(width: int) -> Any:
    """Return, for each entry of a symmetric `width` by `width` matrix, its index in the packed triangle."""
    index = np.arange(width)
    row = np.maximum.outer(index, index)
    return row * (row + 1) // 2 + np.minimum.outer(index, index)


WireMoments = Annotated[Moments, PlainValidator(_deserialize_moments), PlainSerializer(_serialize_moments)]
