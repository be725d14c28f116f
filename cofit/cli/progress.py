"""Shows a progress bar on stderr if stderr is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def show_progress() -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback for (step, total steps), where a total of 0 is unknown, or None if stderr is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = BarColumn(), TextColumn("{task.completed:,} {task.description}"), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("steps", total=None)
    bar.start()
    try:
        yield lambda step, total: bar.update(
            task, completed=step, total=total or None, description=f"of {total:,} steps" if total else "steps"
        )
    finally:
        with suppress(OSError):  # after a terminal hangup, the caller must still write its artifacts
            bar.stop()
