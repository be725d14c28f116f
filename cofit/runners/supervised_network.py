"""Runs a whole network as supervised child processes, for `cofit up` and `cofit demo`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from cofit.agent.outputs.delivery.destinations import count_undelivered, prepare_files
from cofit.common.config.network_file import NetworkFile
from cofit.common.service import run_service
from cofit.results.result import Result
from cofit.runners.artifacts import check_artifact_paths, check_delivered, read_plot_data
from cofit.runners.state_directory import open_state_directory
from cofit.runners.supervisor import Supervisor
lazy from cofit.runners.fitting import check_result

log = logging.getLogger(__name__)


def run_supervised_network(
    config: NetworkFile,
    origin: str,
    *,
    state_directory: Path | None,
    http_port: int,
    process_count: int | None,
    broker_flags: Sequence[str],
    log_flags: Sequence[str],
    progress_display: AbstractContextManager[Callable[[int, int], None] | None],
    on_log_line: Callable[[str], None],
    on_result: Callable[[Result | None, bool], None],
) -> None:
    """Run `config` until it finishes or a signal stops it, then call `on_result(result, finished)`.

    `origin` selects the default state directory. `progress_display` is active while the processes run, and can yield
    a callback for (step, total steps). `result` is None if the broker sent none. Undelivered records raise RunError.
    """
    sources = config.sources
    check_artifact_paths(config.output, sources.values())
    with open_state_directory(state_directory, origin, config.model, list(sources.values())) as directory:
        prepare_files(config, fresh=False)
        supervisor = Supervisor(
            config, directory, port=http_port, processes=process_count, broker_flags=broker_flags, log_flags=log_flags
        )
        url_suffix = f"/#token={supervisor.token}" if "--buttons" in broker_flags else ""

        def handle_broker_ready(url: str) -> None:
            # Output files are truncated only after the broker has bound its port: if another run holds the port, they
            # can belong to that run.
            prepare_files(config, fresh=not (directory / "agents").exists())
            log.info("broker at %s, dashboard at %s%s", supervisor.socket, url, url_suffix)

        supervisor.on_ready, supervisor.relay = handle_broker_ready, on_log_line
        with progress_display as on_progress:
            supervisor.on_progress = on_progress or supervisor.on_progress
            run_service(supervisor.run)
        document = supervisor.document
        result = Result(document, sources, read_plot_data(config, directory)) if document else None
        if result and supervisor.finished:
            on_result(check_result(result), True)
            check_delivered(count_undelivered(config, directory))
        else:
            log.info("stopped before the sources had ended")
            on_result(result, False)
