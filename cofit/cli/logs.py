"""Configures logging to stderr, as text or as JSON lines."""

import json
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import click

_CONTEXT_KEY = "cofit.logs"
_LOG_OPTIONS = (("format", "text", ["text", "json"]), ("level", "info", ["debug", "info", "warning", "error"]))


def write_log_line(line: str) -> None:
    """Write `line` to stderr. I/O errors are ignored, so that a closed stderr does not abort a run."""
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)  # sys.stderr is not cached, because the progress bar replaces it


class _StderrHandler(logging.Handler):
    """Writes each record as a line of `log_format`. JSON lines always have a timestamp; text lines only on request."""

    def __init__(self, log_format: str, has_timestamps: bool) -> None:
        super().__init__()
        self._log_format, self._has_timestamps = log_format, has_timestamps

    def emit(self, record: logging.LogRecord) -> None:
        timestamp, message = datetime.fromtimestamp(record.created, UTC), self.format(record)
        if self._log_format == "json":
            entry = {"time": timestamp.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
            line = json.dumps(entry | {"logger": record.name, "message": message} | getattr(record, "fields", {}))
        else:
            level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            line = (f"{timestamp.astimezone():%H:%M:%S} " if self._has_timestamps else "") + level + message
        write_log_line(line)


def add_log_options[Command: Callable[..., Any]](*, has_timestamps: bool) -> Callable[[Command], Command]:
    """Return a decorator that adds --log-level and --log-format to a command and configures logging before it runs.

    If `has_timestamps` is True, text lines start with the local time.
    """

    def store_log_setting(context: click.Context, option: click.Parameter, value: str) -> None:
        settings = context.meta.setdefault(_CONTEXT_KEY, {})
        settings[option.name] = value
        if len(settings) == len(_LOG_OPTIONS):
            logger = logging.getLogger("cofit")
            logger.handlers, logger.propagate = [_StderrHandler(settings["log_format"], has_timestamps)], False
            logger.setLevel(settings["log_level"].upper())

    def decorate_command(command: Command) -> Command:
        for flag, default, choices in _LOG_OPTIONS:
            command = click.option(
                f"--log-{flag}",
                type=click.Choice(choices),
                default=default,
                envvar=f"COFIT_LOG_{flag.upper()}",
                expose_value=False,
                callback=store_log_setting,
                help=f"Default: {default}.",
            )(command)
        return command

    return decorate_command


def get_log_flags() -> list[str]:
    """Return the flags that give a child process the current command's log level and log format."""
    settings = click.get_current_context().meta[_CONTEXT_KEY]
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
