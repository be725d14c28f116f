"""Runs the broker and its web server in this process, for `cofit broker`."""

import asyncio
import json
import logging
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cofit.broker.core.document import build_result_document
from cofit.broker.core.state_machine import Broker
from cofit.broker.runtime.driver import BrokerRuntime
from cofit.broker.runtime.state_file import StateFile
from cofit.broker.web import WebServer
from cofit.common.address import BROKER_PORT, LOOPBACK, Address
from cofit.common.config.network_file import NetworkFile
from cofit.common.network.keys import Keys
from cofit.common.network.sockets import SocketContext
from cofit.common.network.token import choose_token, get_token_path, publish_token
from cofit.common.service import run_service
lazy from cofit.results.result import Result
lazy from cofit.runners.artifacts import check_artifact_paths

log = logging.getLogger(__name__)
_PROGRESS_INTERVAL = 0.25  # seconds between progress messages to the supervisor


@dataclass(frozen=True)
class BrokerOptions:
    """The settings of a broker process that are not part of network.toml."""

    bind: str | None
    key_directory: Path | None
    state_directory: Path | None
    http_host: str
    http_port: int
    open_reads: bool
    stay: bool
    """Keep running after every source has ended."""
    supervised: bool
    """Send the URL, the progress and the result to the parent process, as JSON lines on stdout."""
    process_controls: bool
    """Show dashboard buttons that make the supervisor kill and restart agents."""


def run_broker(config: NetworkFile, options: BrokerOptions) -> tuple[Result, bool] | None:
    """Run the broker until the network finishes or a signal stops it, and return (result, finished).

    Returns None if `options.supervised`, because the result is then sent to the supervisor.
    """
    if not options.supervised:
        check_artifact_paths(config.output, config.sources.values())
    state_file = StateFile(options.state_directory, config.model) if options.state_directory else None
    broker = Broker(config, state_file.load() if state_file else None, stay=options.stay)
    run_service(lambda: _serve_broker(broker, state_file, options))
    if options.supervised:
        return None
    sources = {name: config.get_source_config(name) for name in broker.members.by_name}
    return Result(build_result_document(broker), sources), broker.progress.finished


async def _serve_broker(broker: Broker, state_file: StateFile | None, options: BrokerOptions) -> None:
    """Serve `broker` over ZeroMQ and HTTP until the network finishes or the task is cancelled."""
    default_address = Address(LOOPBACK, BROKER_PORT if options.http_port else 0)
    address = Address.from_string(options.bind, BROKER_PORT) if options.bind else default_address
    keys = Keys.load(options.key_directory) if options.key_directory and not options.supervised else None
    token, host = choose_token(), options.http_host
    open_reads = options.open_reads or host in ("localhost", "::1") or Address(host, 0).is_loopback
    async with AsyncExitStack() as stack:
        stack.callback((context := SocketContext()).close)
        stack.callback((runtime := BrokerRuntime(context, broker, state_file, address, keys)).close)
        web_server = WebServer(
            broker,
            evict=runtime.set_evicted,
            control=_request_process_action if options.process_controls else None,
            zmq_port=runtime.address.port,
            dropped=runtime.dropped,
            token=token,
            open_reads=open_reads,
        )
        runtime.on_notice = web_server.record_notice
        url = await web_server.start(host, options.http_port)
        stack.push_async_callback(web_server.close)
        http_port = urlsplit(url).port or 80
        stack.enter_context(publish_token(token, http_port))
        if options.supervised:
            _send_to_supervisor(url=url)
        else:
            hint = "" if open_reads else f" (its token is in {get_token_path(http_port)})"
            log.info("broker at %s, dashboard at %s%s", runtime.address, url, hint)
        try:
            while not runtime.finished.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(runtime.finished.wait(), _PROGRESS_INTERVAL)
                if options.supervised:
                    _send_to_supervisor(step=broker.progress.step, total=broker.total_steps or 0)
        finally:
            if options.supervised:
                _send_to_supervisor(document=build_result_document(broker), finished=broker.progress.finished)
        await runtime.drain_connections()


def _request_process_action(action: str, name: str) -> None:
    _send_to_supervisor(action=action, name=name)


def _send_to_supervisor(**message: Any) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(message), flush=True)
