"""Message framing: the header length, a msgpack header, and a body of float64 values."""

from typing import Annotated, Any

import msgpack
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from cofit.common.errors import PeerError
from cofit.common.limits import MAX_CONTROL_MESSAGE, MAX_MATRIX_MESSAGE
from cofit.common.protocol.matrix_codec import MessageBody
from cofit.common.protocol.messages import (
    VERSION,
    HeartbeatResponse,
    Hello,
    Message,
    PeerHeartbeat,
    Plan,
    Refusal,
    SnapshotRequest,
    SnapshotResponse,
    Status,
    Update,
    Welcome,
)

_MESSAGE_ADAPTER: TypeAdapter[Message] = TypeAdapter(
    Annotated[
        Hello
        | Welcome
        | Refusal
        | Status
        | Plan
        | HeartbeatResponse
        | Update
        | PeerHeartbeat
        | SnapshotRequest
        | SnapshotResponse,
        Field(discriminator="type"),
    ]
)


def encode(message: BaseModel) -> bytes:
    """Return `message` as one frame."""
    body = MessageBody()
    header = message.model_dump(context=body)
    if isinstance(message, Welcome):
        # Agents reject unknown model keys, so keys with default values are omitted for older agents.
        header["model"] = message.model.model_dump(exclude_defaults=True)
    packed = msgpack.packb(header, default=sorted)
    return b"".join([len(packed).to_bytes(4, "little"), packed, *body.chunks])


def decode(data: bytes | memoryview) -> Message:
    """Return the message in the frame `data`. Any invalid input raises PeerError, and no other exception."""
    header, body = split_frame(data)
    version = header.get("version")
    if not (isinstance(version, list) and version and isinstance(version[0], int)):
        raise PeerError("malformed", "no protocol version")
    # Refusal has the same format in every version, so that any peer can decode its reason.
    if version[0] != VERSION[0] and header.get("type") != "refusal":
        raise PeerError(
            "version",
            f"protocol version {version[0]} is incompatible with version {VERSION[0]}; "
            "run the same release of cofit on both",
        )
    try:
        return _MESSAGE_ADAPTER.validate_python(header, context=body)
    except ValidationError as validation_error:
        error = validation_error.errors(include_input=False)[0]
        raise PeerError("malformed", f"{'.'.join(map(str, error['loc']))}: {error['msg']}"[:300]) from None


def split_frame(data: bytes | memoryview) -> tuple[dict[str, Any], MessageBody]:
    """Return the unpacked header and the body of `data`. Raises PeerError if it is malformed or oversized."""
    header_end = 4 + int.from_bytes(data[:4], "little")
    if header_end > len(data):
        raise PeerError("malformed", "the header is truncated")
    if header_end > MAX_CONTROL_MESSAGE or len(data) > MAX_MATRIX_MESSAGE:
        raise PeerError("oversized", f"{len(data):,} bytes, of which {header_end:,} are the header")
    try:
        header = msgpack.unpackb(data[4:header_end])
    except ValueError, TypeError, OverflowError, msgpack.UnpackException:
        raise PeerError("malformed", "the header is not msgpack") from None
    if not isinstance(header, dict):
        raise PeerError("malformed", "the header is not a map")
    return header, MessageBody(data[header_end:])
