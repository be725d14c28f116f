"""Options that several commands share, and a generated flag for each key of network.toml."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_origin

import click
from pydantic.fields import FieldInfo

from cofit.common.config.load import SECTIONS

_SINGULAR_FLAG_NAMES = {"outputs": "output", "inputs": "input"}
_NEGATION_PREFIX = "no__"
_STRING_ANNOTATIONS = (str, str | None, list[str])

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def add_key_options[Command: Callable[..., Any]](
    *tables: str, only: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag for each key of `tables`, or for the keys in `only` if it is not empty.

    `get_given_keys` converts the parsed flags to configuration values.
    """

    def decorate_command(command: Command) -> Command:
        fields = [(key, field) for key, field in _iterate_fields(tables) if key in only or not only]
        for key, field in reversed(fields):
            flag = _SINGULAR_FLAG_NAMES.get(key, key).replace("_", "-")
            if field.annotation is bool:
                command = click.option(f"--no-{flag}", _NEGATION_PREFIX + key, is_flag=True, hidden=True)(command)
            command = click.option(f"--{flag}", key, **_build_option_settings(field))(command)
        return command

    return decorate_command


def get_given_keys(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the configuration keys that are set in `flags`, with their values converted to TOML types."""
    fields = dict(_iterate_fields(tuple(SECTIONS)))
    values = {
        key: _parse_value(fields[key], text) for key, text in flags.items() if key in fields and text not in (None, ())
    }
    negated_flags = [key for key, is_set in flags.items() if key.startswith(_NEGATION_PREFIX) and is_set]
    return values | {key.removeprefix(_NEGATION_PREFIX): False for key in negated_flags}


def _iterate_fields(tables: tuple[str, ...]) -> Iterator[tuple[str, FieldInfo]]:
    return ((key, field) for table in tables for key, field in SECTIONS[table].model_fields.items() if key != "url")


def _build_option_settings(field: FieldInfo) -> dict[str, Any]:
    """Return the keyword arguments of `click.option` for the type of `field`."""
    settings: dict[str, Any] = {"help": field.description, "metavar": "VALUE", "default": None}
    if field.annotation is bool:
        return settings | {"is_flag": False, "flag_value": "true", "metavar": "true|false"}
    if get_origin(field.annotation) is dict:
        return settings | {"multiple": True, "metavar": "NAME=VALUE"}
    return settings | {"multiple": get_origin(field.annotation) is list or _is_union_with_list(field)}


def _is_union_with_list(field: FieldInfo) -> bool:
    return any(get_origin(member) is list for member in getattr(field.annotation, "__args__", ()))


def _parse_value(field: FieldInfo, text: str | tuple[str, ...]) -> Any:
    """Convert `text` to the type of `field`. `text` is a tuple for a flag that can be repeated."""
    if field.annotation in _STRING_ANNOTATIONS:
        return text if isinstance(text, str) else list(text)
    if isinstance(text, str):
        return _parse_literal(text)
    if get_origin(field.annotation) is dict and all("=" in item and item[0] != "{" for item in text):
        pairs = (item.partition("=") for item in text)
        has_string_values = field.annotation == dict[str, str]
        return {name: value if has_string_values else _parse_literal(value) for name, _, value in pairs}
    return _parse_literal(text[0]) if len(text) == 1 else [_parse_literal(item) for item in text]


def _parse_literal(text: str) -> Any:
    """Parse `text` as a TOML value or a comma-separated list of values. Return it unchanged if it is neither."""
    for candidate in (text, f"[{text}]"):
        try:
            return tomllib.loads(f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    return text
