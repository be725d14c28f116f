"""Readings from a user's sync or async generator: `python:module:function`, or an installed entry point."""

import asyncio
import importlib
import importlib.util
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cofit.agent.sources.connectors.feed import Delivery, Feed, Inbox
from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.formats.decoder import get_required_columns
from cofit.agent.sources.formats.json_records import extract_records
from cofit.common.errors import InputError, format_suggestion
from cofit.common.network.backoff import Backoff
from cofit.common.storage.packing import pack_state, unpack_state

_import_lock = threading.Lock()

log = logging.getLogger(__name__)


def load_function(url: str) -> Callable[..., Any]:
    """Import and return the function in `url`, which is python:module:function or python:file.py:function."""
    module_name, _, name = url.removeprefix("python:").rpartition(":")
    if not module_name:
        raise InputError(f"{url}: write it as python:module:function or python:file.py:function")
    directory = Path.cwd()
    if module_name.endswith(".py"):
        if not (path := Path(module_name).absolute()).is_file():
            raise InputError(f"{url}: there is no file {path}; check the path")
        directory = path.parent
    try:
        with _import_lock:
            if str(directory) not in sys.path:
                sys.path.append(str(directory))
            module = _import_file(path) if module_name.endswith(".py") else importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(f"{url}: {error}; install it, or give the path of the .py file") from None
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}, column {error.offset}: {error.msg}") from None
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{url}: the module has no function {name!r}; {format_suggestion(name, functions)}")
    return functions[name]


def _import_file(path: Path) -> Any:
    """Import the file at `path` under a prefixed name, since it may import a module with its own file name."""
    spec = importlib.util.spec_from_file_location(f"_cofit_source_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class PythonFeed(Feed):
    """Delivers the items that `function` yields. After a failure, it is called again with its last position."""

    def __init__(self, spec: SourceSpec, function: Callable[..., Any]) -> None:
        config, columns, name, position = spec.config, spec.columns, spec.agent_name, spec.position
        self.label = config.url
        self._function = function
        self._record_count: int = position[0] if position else 0
        self._user_position = position[1] if position else None
        self._has_yielded = position is not None
        self._signature = inspect.signature(function)
        standard_arguments = {
            "name": name,
            "columns": get_required_columns(config, columns),
            "url": config.url,
            "position": None,
        }
        self._arguments: dict[str, Any] = {
            key: value for key, value in standard_arguments.items() if key in self._signature.parameters
        }
        self._arguments.update(config.options)
        try:
            self._signature.bind(**self._arguments)
        except TypeError as error:
            raise InputError(f"{self.label}: {error}; `options` must match {self._signature}") from None

    def run(self, inbox: Inbox) -> None:
        backoff = Backoff(self.label, inbox.closed)
        while not inbox.closed.is_set():
            try:
                self._run_generator(inbox, backoff)
                return
            except InputError:
                raise
            except Exception as error:
                # An error before the first item is a bug that a retry won't fix, unless it is an I/O error.
                if not self._has_yielded and not isinstance(error, OSError):
                    raise
                backoff.wait_after_failure(f"{type(error).__name__}: {error}")

    def _run_generator(self, inbox: Inbox, backoff: Backoff) -> None:
        """Call the function with the current position, and deliver its items until it ends or `inbox` is closed."""
        arguments = dict(self._arguments)
        if "position" in arguments:
            arguments["position"] = self._user_position if self._user_position is not None else self._record_count
            if not self._record_count and self._signature.parameters["position"].default is not inspect.Parameter.empty:
                del arguments["position"]
        items = self._function(**arguments)
        if hasattr(items, "__aiter__"):
            asyncio.run(self._run_async_generator(items, inbox, backoff))
        elif hasattr(items, "__iter__") and not isinstance(items, Mapping):
            try:
                for item in items:
                    inbox.put(self._create_delivery(item, backoff))
                    if inbox.closed.is_set():
                        break
            finally:
                getattr(items, "close", lambda: None)()
        else:
            getattr(items, "close", lambda: None)()
            raise InputError(f"{self.label}: the function is not a generator; make it `yield` each reading")

    async def _run_async_generator(self, items: Any, inbox: Inbox, backoff: Backoff) -> None:
        async def deliver_items() -> None:
            async for item in items:
                inbox.put(self._create_delivery(item, backoff))
                await asyncio.sleep(0)

        task = asyncio.create_task(deliver_items())
        while not task.done() and not inbox.closed.is_set():
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    def _create_delivery(self, item: Any, backoff: Backoff) -> Delivery:
        """Convert `item`, a record or a list of records. Each record may have `_ack`, and the last one `_position`."""
        raw_records = item if isinstance(item, list) else [item]
        try:
            # Copy the records, because the generator may reuse a dictionary.
            records = [dict(record) for record in extract_records(raw_records)]
        except ValueError as error:
            raise InputError(f"{self.label}: {error}") from None
        last_record = raw_records[-1] if raw_records else {}
        if "_position" in last_record:
            try:
                self._user_position = unpack_state(pack_state(last_record["_position"]))
            except AttributeError, TypeError, ValueError, OverflowError:
                raise InputError(f"{self.label}: `_position` must be made of numbers, text, lists and dicts") from None
        self._record_count, self._has_yielded = self._record_count + len(records), True
        backoff.record_success()
        callbacks = [record["_ack"] for record in raw_records if record.get("_ack")]
        return Delivery(
            records,
            [self._record_count, self._user_position],
            partial(self._acknowledge_records, callbacks) if callbacks else None,
        )

    def _acknowledge_records(self, callbacks: list[Callable[[], object]]) -> None:
        for callback in callbacks:
            try:
                callback()
            except Exception as error:  # the record is committed, and its connection may be closed by now
                log.warning("%s: `_ack` failed: %s: %s", self.label, type(error).__name__, error)
