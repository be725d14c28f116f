"""The top-level schema of network.toml."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from cofit.common.config.model import Coefficients, ModelConfig
from cofit.common.config.network import NetworkConfig
from cofit.common.config.output import OutputConfig
from cofit.common.config.source import SourceConfig
from cofit.common.config.values import Section
from cofit.common.errors import format_suggestion
from cofit.common.limits import MAX_AGENTS, MAX_NAME

AgentName = Annotated[str, Field(min_length=1, max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f]+$")]


def _wrap_url_in_table(source: Any) -> Any:
    return {"url": source} if isinstance(source, str) else source


class AgentConfig(Section):
    """An [agents.NAME] table. A string as `source` is short for its `url`."""

    source: Annotated[SourceConfig, BeforeValidator(_wrap_url_in_table)] = SourceConfig()
    output: OutputConfig = OutputConfig()

    @field_validator("output")
    @classmethod
    def _reject_network_outputs(cls, output: OutputConfig) -> OutputConfig:
        if output.save or output.report:
            raise ValueError("`save` and `report` are about the whole network; put them under [output]")
        return output


class NetworkFile(Section):
    """All tables of network.toml."""

    model: ModelConfig
    network: NetworkConfig = NetworkConfig()
    source: SourceConfig = SourceConfig()
    output: OutputConfig = OutputConfig()
    agents: dict[AgentName, AgentConfig] = Field({}, max_length=MAX_AGENTS)
    truth: Coefficients = {}
    """The true coefficients by output and term, where they are known. Only reports use them."""

    @model_validator(mode="after")
    def _validate_port_range(self) -> Self:
        if (address := self.output.address) and address.port + len(self.agents) > 1 << 16:
            raise ValueError(f"output.serve: {len(self.agents)} agents need a port each from there on; start lower")
        return self

    @model_validator(mode="after")
    def _validate_truth(self) -> Self:
        for name in self.truth.keys() - self.model.outputs:
            raise ValueError(
                f"`truth` names {name!r}, which is not an output; {format_suggestion(name, self.model.outputs)}"
            )
        return self

    @property
    def sources(self) -> dict[str, SourceConfig]:
        return {name: self.get_source_config(name) for name in self.agents}

    def get_source_config(self, name: str) -> SourceConfig:
        """Return the source settings of agent `name`: its own keys over the [source] defaults."""
        agent_source = self.agents[name].source if name in self.agents else SourceConfig()
        return SourceConfig.model_validate(
            self.source.model_dump(exclude_unset=True) | agent_source.model_dump(exclude_unset=True)
        )

    def get_output_config(self, name: str) -> OutputConfig:
        """Return the output settings of agent `name`: its own keys over the [output] defaults.

        Agents get consecutive ports starting at `serve`, in the order of the file.
        """
        if name not in self.agents:
            return self.output
        defaults = self.output.model_dump(exclude_unset=True)
        if (address := self.output.address) and address.port:
            port = address.port + list(self.agents).index(name)
            defaults["serve"] = str(address._replace(port=port)).removeprefix("tcp://")
        return OutputConfig.model_validate(defaults | self.agents[name].output.model_dump(exclude_unset=True))
