"""The description of a source that an agent sends to the broker."""

from pydantic import BaseModel, ConfigDict, Field


class SourceMetadata(BaseModel):
    """A source's kind, identity and time axis. It contains no readings."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    live: bool = False
    """Readings arrive in real time. If false, they are replayed at the rate of the rounds."""

    identity: str | None = Field("", max_length=128)
    """Equal for sources that return the same readings from their start; None if the source can't be reread.

    An agent that lost its journal replaces its old rows if this is unchanged, and adds to them otherwise.
    """

    start: float | None = None
    """The Unix timestamp of step 0; None without timestamps, or before a live source's first reading."""

    interval: float | None = Field(None, gt=0)
    """Seconds per step; None without timestamps."""

    length: int | None = Field(None, ge=0, le=1 << 53)
    """The last step plus one; None if that is not known in advance."""
