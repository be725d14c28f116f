"""Loading and validation of network.toml. Each validation failure becomes one InputError with its location."""

import os
import re
import tomllib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from cofit.common.config.layer import load_hidden_layer
from cofit.common.config.model import ModelConfig
from cofit.common.config.network import NetworkConfig
from cofit.common.config.network_file import AgentConfig, NetworkFile
from cofit.common.config.output import PATH_KEYS, OutputConfig
from cofit.common.config.source import SourceConfig
from cofit.common.errors import InputError, format_suggestion

SECTIONS: dict[str, type[BaseModel]] = {
    "model": ModelConfig,
    "network": NetworkConfig,
    "source": SourceConfig,
    "output": OutputConfig,
}


def load_config(path: Path, options: Mapping[str, Any] = {}) -> NetworkFile:
    """Return the settings at `path` with absolute paths, overridden by `options` (keys without their table)."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: TOML must be UTF-8 text; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    if "model" in document:
        document["model"] = load_hidden_layer(document["model"], path.parent)
    config = validate_config(NetworkFile, _apply_options(document, options), f"{path}", text, options)
    network = config.model_dump(exclude_unset=True)
    for table in [network, *network.get("agents", {}).values()]:
        if "url" in (source := table.get("source", {})):
            source["url"] = resolve_url(source["url"], path.parent)
        if "output" in table:
            table["output"] = resolve_output_paths(table["output"], path.parent)
    return NetworkFile.model_validate(network)


def build_config(options: Mapping[str, Any], agents: Mapping[str, Any] = {}) -> NetworkFile:
    """Return the settings for `options` (keys without their table) and the `agents` table, without a file."""
    return validate_config(NetworkFile, _apply_options({"model": {}, "agents": agents}, options))


def resolve_url(url: str, directory: Path) -> str:
    """Return `url` as an absolute path relative to `directory`. A URL, or "-" for standard input, is unchanged."""
    if match := re.fullmatch(r"python:(.+\.py)(:\w+)", url):
        return f"python:{directory.absolute() / match[1]}{match[2]}"
    # An existing file whose name contains a colon, such as log-12:00.csv, is not a URL.
    if url in ("", "-") or (re.match(r"[A-Za-z][\w.+-]+:", url) and not os.path.exists(directory / url)):
        return url
    return str(directory.absolute() / os.path.expanduser(url))


def resolve_output_paths(keys: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return `keys` with the paths of the [output] table made absolute, relative to `directory`."""

    def resolve_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [resolve_value(item) for item in value]
        return resolve_url(os.fspath(value), directory) if isinstance(value, str | Path) else value

    return {key: resolve_value(value) if key in PATH_KEYS else value for key, value in keys.items()}


def validate_config[Schema: BaseModel](
    schema: type[Schema], document: Mapping[str, Any], origin: str = "", text: str = "", flags: Container[str] = ()
) -> Schema:
    """Return `document` validated as `schema`, or raise InputError for its first error.

    The message has `origin` and the key's position in `text`, unless the key is in `flags` and so came from the command
    line.
    """
    try:
        return schema.model_validate(document)
    except ValidationError as validation_error:
        errors = validation_error.errors()
    # A misspelled key is also reported as a missing one. Prefer the error that shows the cause.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    keys = _get_key_path(document, error["loc"])
    if isinstance(error["input"], dict) and (name := _find_dotted_name(keys, error["input"], error["type"])):
        problem = f'a name with a dot needs quotes: "{name}"'
    elif error["type"] == "extra_forbidden":
        problem = f"unknown key; {_format_unknown_key_hint(keys)}"
    elif error["type"] == "missing" and isinstance(error["loc"][-1], int):
        problem = f"got {error['input']!r:.60}; expected [low, high]"
    elif error["type"] == "missing":
        keys = [*keys, str(error["loc"][-1])]
        problem = "this is required" + ("; name the column to predict (--output)" if keys[-1] == "outputs" else "")
    elif error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    else:
        # pydantic reports one error per member of a union type.
        messages = [other["msg"] for other in errors if _get_key_path(document, other["loc"]) == keys]
        joined = ", or ".join(dict.fromkeys(message.removeprefix("Input should be ") for message in messages))
        joined = re.sub(r"valid dictionary( or instance of \w+)?", "table", joined).replace("valid tuple", "list")
        problem = f"got {error['input']!r:.60}; " + (f"expected {joined}" if "should be " in messages[0] else joined)
    is_flag = len(keys) > 1 and keys[0] in SECTIONS and keys[1] in flags
    position = "" if is_flag else ", ".join(filter(None, [origin, _format_key_location(keys, text)]))
    raise InputError(": ".join(filter(None, [position, ".".join(keys), problem])))


def _apply_options(document: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Set each of `options` in its table of `document`, and return `document`."""
    tables = {key: table for table, schema in SECTIONS.items() for key in schema.model_fields if key != "url"}
    for key, value in load_hidden_layer(resolve_output_paths(options, Path()), Path()).items():
        if key not in tables:
            raise InputError(f"unknown option {key!r}; {format_suggestion(key, tables)}")
        if isinstance(document.setdefault(tables[key], {}), dict):
            document[tables[key]][key] = value
    return document


def _get_key_path(document: Any, location: tuple[int | str, ...]) -> list[str]:
    """Return the prefix of pydantic's error `location` that consists of keys in `document`."""
    keys = []
    for key in location:
        if not isinstance(document, Mapping) or key not in document:
            break
        keys.append(str(key))
        document = document[key]
    return keys


def _find_dotted_name(keys: list[str], table: dict[str, Any], error_type: str) -> str | None:
    """Return the unquoted dotted name that caused an error, if any. TOML parses PM2.5 as table PM2 with key 5."""
    if error_type == "extra_forbidden":
        return ".".join(keys[1:]) if keys[0] == "agents" and len(keys) == 3 and "source" in table else None
    is_column_table = len(keys) > 2 and keys[-2] in ("valid", "columns", "where", "hold", "topics", "ranges")
    return f"{keys[-1]}.{next(iter(table))}" if is_column_table and len(table) == 1 else None


def _format_unknown_key_hint(keys: list[str]) -> str:
    """Return a hint for the unknown key at the path `keys`: the table it belongs in, or a similar key."""
    *tables, key = keys
    expected_table = next((table for table, schema in SECTIONS.items() if key in schema.model_fields), None)
    if len(tables) == 2 and tables[0] == "agents":
        if key == "url":
            return 'write source = "..."'
        if expected_table == "source":
            return f'put it in the agent\'s source: source = {{ url = "...", {key} = ... }}'
        if expected_table == "output":
            return f"put it in the agent's output: output = {{ {key} = ... }}"
        return format_suggestion(key, AgentConfig.model_fields)
    if expected_table and tables[-1:] != [expected_table]:
        return f"it belongs under [{expected_table}]"
    return format_suggestion(key, (SECTIONS.get(tables[-1], NetworkFile) if tables else NetworkFile).model_fields)


def _format_key_location(keys: list[str], text: str) -> str:
    """Return the line and column of the path `keys` in `text`, or "". tomllib keeps no positions, so each key is
    searched from the line of the previous one.
    """
    key_offset, line_start = -1, 0
    for key in keys:
        match = re.compile(rf"""^[^#\n]*?(?<![\w-])["']?({re.escape(key)})["']?\s*[=.\]]""", re.M).search(
            text, line_start
        )
        if match:
            key_offset = match.start(1)
            line_start = text.rfind("\n", 0, key_offset) + 1
    if key_offset < 0:
        return ""
    return f"line {text.count(chr(10), 0, key_offset) + 1}, column {key_offset - line_start + 1}"
