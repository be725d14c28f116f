"""The [network] table."""

from typing import Annotated, Literal

from pydantic import Field

from cofit.common.config.values import Duration, Section
from cofit.common.limits import MAX_TERMS

NamedTopology = Literal["exponential", "ring", "complete", "random", "alone"]


class NetworkConfig(Section):
    """The topology and the timing of rounds."""

    topology: NamedTopology | list[list[list[float]]] = Field(
        "exponential", description="exponential, ring, complete, random, alone, or a list of weight matrices."
    )
    graph_seed: int = Field(0, ge=0, description="The seed of the random topology's graphs.")
    steps_per_round: Literal["auto"] | Annotated[int, Field(ge=1, le=1 << 40)] = Field(
        "auto", description="Steps of a file to learn per round. auto is 1% of the steps so far."
    )
    period: Duration | None = Field(None, description="Wall time for a round. Default: none for files, 1s live.")
    settle: bool = Field(True, description="When all sources have ended, bring every agent to the pooled estimate.")
    capacity: int | None = Field(None, ge=1, le=MAX_TERMS, description="The initial capacity of the matrix, in terms.")
    align: Literal["auto", "time", "start"] = Field(
        "auto", description="Align sources by timestamp or at their starts. auto is time if timestamps overlap."
    )
    deadline: Duration = Field(2.0, description="The timeout for an unresponsive peer.")
    patience: Duration = Field(60.0, description="The timeout for an absent agent at the start or end of a run.")
