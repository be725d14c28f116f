"""The [output] table. It is local configuration, which a broker never sends to an agent."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from cofit.common.address import LOOPBACK, Address
from cofit.common.config.values import Names, Section, parse_duration, wrap_in_list
from cofit.common.errors import InputError

AlarmKind = Literal["outlier", "silent", "frozen", "drift"]
StepsOrDuration = Annotated[int, Field(ge=1)] | str
"""A number of steps, or a duration."""
PATH_KEYS = ("forecasts", "estimates", "alarms", "trace", "save", "report")
_FILE_SUFFIXES = (".csv", ".jsonl", ".ndjson")
_DESTINATION_HELP = "a .csv or .jsonl file, or mqtt://HOST/TOPIC. {agent} is replaced by the agent's name."


def is_mqtt(destination: str) -> bool:
    return destination.startswith(("mqtt://", "mqtts://"))


class OutputConfig(Section):
    """The destinations of forecasts, estimates and alarms, and the alarm thresholds."""

    forecasts: Names = Field([], description=f"Send forecasts with their intervals to {_DESTINATION_HELP}")
    estimates: Names = Field([], description=f"Send the coefficients, as they change, to {_DESTINATION_HELP}")
    alarms: Names = Field(
        [], description=f"Send each alarm, when it is raised and when it is cleared, to {_DESTINATION_HELP}"
    )
    serve: str | None = Field(None, description="Serve forecasts, estimates and alarms over HTTP, at [HOST:]PORT.")
    trace: str | None = Field(
        None, description="Save each row's prediction to this .csv or .jsonl file, and the coefficient paths beside it."
    )
    save: str | None = Field(None, description="Save the model to this JSON file, for `cofit predict` and Python.")
    report: str | None = Field(None, description="Write a report to this HTML file.")
    level: float = Field(0.95, ge=0.5, le=0.999, description="The coverage probability of the forecast intervals.")
    every: StepsOrDuration | None = Field(
        None, description="Steps or a duration between estimates. Default: 5% of the rows; live, at most a minute."
    )
    watch: Annotated[list[AlarmKind | Literal["none"]], BeforeValidator(wrap_in_list)] = Field(
        ["outlier", "silent", "frozen", "drift"],
        description="An alarm kind to enable: outlier, silent, frozen, drift, or none. Default: all four.",
    )
    outlier: float = Field(
        8.0, gt=0, description="The outlier threshold for prediction errors, in standard deviations."
    )
    drift: float = Field(7.0, gt=0, description="The drift threshold for a persistent offset, in standard errors.")
    silent: StepsOrDuration | None = Field(
        None, description="Steps or a duration without a value that raise an alarm. Default: from the column's history."
    )
    frozen: StepsOrDuration | None = Field(
        None, description="Steps or a duration of one value that raise an alarm. Default: from the column's history."
    )

    @property
    def address(self) -> Address | None:
        return None if self.serve is None else _parse_address(self.serve)

    @field_validator("forecasts", "estimates", "alarms")
    @classmethod
    def _validate_destinations(cls, destinations: list[str]) -> list[str]:
        for destination in destinations:
            if not (is_mqtt(destination) or _is_file(destination)):
                raise ValueError(
                    f"can't tell how to write to {destination!r}; name a .csv or .jsonl file, or mqtt://HOST/TOPIC"
                )
        return list(dict.fromkeys(destinations))

    @field_validator("trace")
    @classmethod
    def _validate_trace_path(cls, path: str | None) -> str | None:
        if path is not None and not _is_file(path):
            raise ValueError(f"can't tell how to write {path!r}; name a .csv or .jsonl file")
        return path

    @field_validator("serve", mode="before")
    @classmethod
    def _validate_address(cls, value: Any) -> Any:
        if isinstance(value, int | str):
            _parse_address(value := str(value))
        return value

    @field_validator("every", "silent", "frozen", mode="before")
    @classmethod
    def _parse_steps_or_duration(cls, value: Any) -> Any:
        if isinstance(value, str) and value.strip().isdecimal():
            return int(value)
        if isinstance(value, str) and parse_duration(value) <= 0:
            raise ValueError("the duration must be above 0")
        return value


def _is_file(destination: str) -> bool:
    return destination.lower().endswith(_FILE_SUFFIXES) and "://" not in destination


def _parse_address(value: str) -> Address:
    """Parse `value` as [HOST:]PORT, with loopback as the default host. Raises ValueError if it is invalid."""
    try:
        address = Address.from_string(f"{LOOPBACK}:{value}" if value.isdecimal() else value.removeprefix("http://"), -1)
        if address.port >= 0:
            return address
    except InputError:
        pass
    raise ValueError(f'{value!r} is not an address; write a port, or one like "{LOOPBACK}:9100"')
