"""msgpack serialization with numpy arrays, for an agent's stored state."""

from typing import Any

import msgpack
import numpy as np

_ARRAY_EXTENSION_CODE = 1


def pack_state(state: Any) -> bytes:
    return bytes(msgpack.packb(state, default=_pack_numpy))


def unpack_state(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_unpack_array)


def _pack_numpy(value: np.ndarray[Any, Any] | np.generic) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return msgpack.ExtType(_ARRAY_EXTENSION_CODE, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))


def _unpack_array(_code: int, data: bytes) -> np.ndarray[Any, Any]:
    dtype, shape, content = msgpack.unpackb(data)
    return np.frombuffer(content, dtype).reshape(shape).copy()
