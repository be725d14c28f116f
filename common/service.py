"""Start-up, signal handling and shutdown of a long-running process."""

import asyncio
import os
import resource
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

PARENT_PIPE_VARIABLE = "COFIT_LIFELINE"
"""The environment variable with a pipe descriptor that reaches end of file when the supervisor exits or is killed."""

_TARGET_DESCRIPTOR_LIMIT = 1 << 16


def run_service(main: Callable[[], Coroutine[Any, Any, None]]) -> bool:
    """Run `main`, and return True if it completes, or False if a signal or the parent's exit cancels it.

    An exception in any event loop callback is raised from this function.
    """
    failures: list[BaseException] = []

    async def run_main() -> bool:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(main())

        def cancel_main() -> None:
            if not task.cancelling():
                task.cancel()

        def handle_exception(_: object, context: dict[str, Any]) -> None:
            failures.append(context.get("exception") or RuntimeError(context["message"]))
            cancel_main()

        loop.set_exception_handler(handle_exception)
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Respect SIG_IGN, which is set by nohup, and by a supervisor that forwards SIGINT itself.
            if signal.getsignal(signal_number) != signal.SIG_IGN or (
                signal_number == signal.SIGINT and not parent_pipe
            ):
                loop.add_signal_handler(signal_number, cancel_main)
        if parent_pipe:
            loop.add_reader(int(parent_pipe), lambda: (loop.remove_reader(int(parent_pipe)), cancel_main()))  # type: ignore[func-returns-value]
        with suppress(asyncio.CancelledError):
            await task
        if failures:
            raise failures[0]
        return not task.cancelled()

    parent_pipe = os.environ.pop(PARENT_PIPE_VARIABLE, "")
    _raise_descriptor_limit()
    return asyncio.run(run_main())


def _raise_descriptor_limit() -> None:
    """Raise the soft limit on open files. Each hosted agent needs dozens, and the default is 1,024, or 256 on macOS."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = (
        _TARGET_DESCRIPTOR_LIMIT if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _TARGET_DESCRIPTOR_LIMIT)
    )
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        with suppress(ValueError):  # The effective limit on macOS may be below `hard_limit`.
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


async def run_in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Return `function()` like `asyncio.to_thread`, but from a thread that doesn't delay process exit."""
    future = Future[T]()

    def run_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return await asyncio.wrap_future(future)
