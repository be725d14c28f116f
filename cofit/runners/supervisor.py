"""Runs a broker and its agents as local child processes for `cofit up`, and restarts them when they exit."""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cofit.common.address import LOOPBACK, Address
from cofit.common.config.network_file import NetworkFile
from cofit.common.errors import InputError, RunError, format_suggestion
from cofit.common.network.token import TOKEN_VARIABLE, choose_token
from cofit.common.service import PARENT_PIPE_VARIABLE

log = logging.getLogger(__name__)
BROKER = ""
"""The name that identifies the broker in `ChildProcess.names`. No agent has an empty name."""
MAX_PROCESSES = 32
_ERROR_PREFIX = "cofit: "
# The run is aborted after _MAX_FAILURES consecutive failures, each within _MIN_UPTIME seconds of the child's start.
_MAX_FAILURES, _MIN_UPTIME = 5, 30.0
_BROKER_STOP_TIMEOUT = 30.0  # additional seconds for the broker, which must still write the result
_DELIBERATE_EXIT_STATUSES = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)  # exit statuses of a deliberate stop


@dataclass(eq=False)
class ChildProcess:
    """A supervised process that hosts the agents in `names`, or the broker."""

    names: list[str]
    process: asyncio.subprocess.Process | None = None
    should_run: asyncio.Event = field(default_factory=asyncio.Event)
    """While this is cleared, the process is not restarted."""

    def __str__(self) -> str:
        return ", ".join(self.names) or "the broker"

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.returncode is None

    def send_signal(self, signal_number: int) -> None:
        if self.process and self.is_running:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, signal_number)  # Process.send_signal may reap the child before asyncio does


@contextmanager
def reserve_port() -> Iterator[int]:
    """Yield a free port that a child can bind. The kernel assigns it to no other socket while the context is open."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))  # bound but not listening, so a child can bind the same port
        yield reservation.getsockname()[1]


def _log_restart(child: ChildProcess, cause: str, status: int) -> None:
    log.warning("%s: %s; starting it again", child, cause)


class Supervisor:
    """Runs the broker and agents of `config` as child processes, with `state` as their state directory.

    The agents are distributed over at most `processes` processes. `port` is the dashboard's port, or 0 for any free
    one. At shutdown, agents are killed after `agent_stop_timeout` seconds.
    """

    def __init__(
        self,
        config: NetworkFile,
        state: Path,
        *,
        port: int = 0,
        processes: int | None = None,
        broker_flags: Sequence[str] = (),
        log_flags: Sequence[str] = (),
        agent_stop_timeout: float = 5.0,
    ) -> None:
        names = list(config.agents)
        if not names:
            raise InputError('the network has no agents; add one: [agents.NAME] with source = "file.csv"')
        process_count = min(len(names), processes or MAX_PROCESSES)
        self.children = [
            ChildProcess([BROKER]),
            *(ChildProcess(names[index::process_count]) for index in range(process_count)),
        ]
        self.token = choose_token()
        self.url: str | None = None
        self.document: dict[str, Any] | None = None
        """The broker's final document: the result, or its state if it was stopped early."""
        self.finished = False
        self.on_ready: Callable[[str], None] = lambda url: None
        self.on_progress: Callable[[int, int], None] = lambda step, total: None
        self.on_restart: Callable[[ChildProcess, str, int], None] = _log_restart
        """Called before a restart with the child, the cause of its exit and its exit status."""
        self.get_agent_flags: Callable[[ChildProcess], list[str]] = lambda child: []
        """Called at each start of an agent process. The returned flags override the default flags."""
        self.relay: Callable[[str], None] = lambda line: None
        """Called with each log line of a child."""
        self._config, self._state_directory, self._log_flags, self._broker_flags = (
            config,
            state,
            log_flags,
            broker_flags,
        )
        self._port, self.socket = port, ""
        self._agent_stop_timeout = agent_stop_timeout
        self._ready, self._stopping = asyncio.Event(), asyncio.Event()

    def get_child(self, name: str) -> ChildProcess:
        """Return the process that hosts agent `name`, or raise InputError."""
        for child in self.children:
            if name in child.names:
                return child
        raise InputError(f"no agent {name!r} runs here; {format_suggestion(name, self._config.agents)}")

    def control_child(self, action: str, name: str) -> None:
        """Kill the process of agent `name`. If `action` is "kill", it stays stopped; otherwise it is restarted."""
        child = self.get_child(name)
        child.send_signal(signal.SIGKILL)
        (child.should_run.clear if action == "kill" else child.should_run.set)()

    async def run(self) -> None:
        """Supervise the children until the network finishes or this task is cancelled, then stop them all."""
        with (
            tempfile.TemporaryDirectory(prefix="cofit-") as temporary_directory,
            reserve_port() as http_port,
            reserve_port() as zeromq_port,
        ):
            self._port, self.socket = self._port or http_port, str(Address(LOOPBACK, zeromq_port))
            self._config_path = Path(temporary_directory, "network.json")
            self._config_path.write_text(self._config.model_dump_json(exclude_unset=True))
            self._parent_pipe_reader, parent_pipe_writer = os.pipe()
            tasks = [asyncio.create_task(self._supervise_child(child)) for child in self.children]
            stopping = asyncio.create_task(self._stopping.wait())
            try:
                for task in (await asyncio.wait([*tasks, stopping], return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
            finally:
                self._stopping.set()
                os.close(parent_pipe_writer)
                await self._stop_children(tasks)
                os.close(self._parent_pipe_reader)

    async def _stop_children(self, tasks: list[asyncio.Task[None]]) -> None:
        """Wait for the children and their supervision `tasks` to end, and kill those that exceed the stop timeouts."""
        self._ready.set()
        for child in self.children:
            child.should_run.set()
            child.send_signal(signal.SIGCONT)
        await asyncio.wait(tasks, timeout=self._agent_stop_timeout)
        broker, *agents = self.children
        for child in agents:
            child.send_signal(signal.SIGKILL)
        await asyncio.wait(tasks[:1], timeout=_BROKER_STOP_TIMEOUT)
        broker.send_signal(signal.SIGKILL)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _supervise_child(self, child: ChildProcess) -> None:
        """Restart `child` until shutdown. Raise InputError on exit status 2, and RunError on repeated failures."""
        loop, failure_count = asyncio.get_running_loop(), 0
        child.should_run.set()
        if child.names != [BROKER]:
            await self._ready.wait()
        while not self._stopping.is_set():
            start_time = loop.time()
            status, error = await self.run_once(child)
            if status == 2:
                raise InputError(error or f"{child} exited with status 2 at start-up")
            failure_count = (
                failure_count + 1
                if status not in _DELIBERATE_EXIT_STATUSES and loop.time() < start_time + _MIN_UPTIME
                else 0
            )
            if failure_count >= _MAX_FAILURES:
                raise RunError(error or f"{child} failed {failure_count} times in a row; see its log above")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 0.25 * failure_count if status else 0.5)
            await child.should_run.wait()
            if not self._stopping.is_set():
                cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else error or "has stopped"
                self.on_restart(child, cause, status)

    async def run_once(self, child: ChildProcess) -> tuple[int, str | None]:
        """Run one incarnation of `child`, and return its exit status and its error message, if any."""
        is_broker = child.names == [BROKER]
        reads_stdin = not is_broker and any(self._config.get_source_config(name).url == "-" for name in child.names)
        # All connections use loopback, and the supervised broker has no keys.
        environment = {key: value for key, value in os.environ.items() if key != "COFIT_KEYS"}
        process = child.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "cofit", *self._build_arguments(child), *self._log_flags),
            stdin=None if reads_stdin else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE if is_broker else None,
            stderr=asyncio.subprocess.PIPE,
            env=environment
            | {PARENT_PIPE_VARIABLE: str(self._parent_pipe_reader)}
            | ({TOKEN_VARIABLE: self.token} if is_broker else {}),
            pass_fds=[self._parent_pipe_reader],
            # Ctrl-C signals the whole process group. Children must not exit before restarts are disabled.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
            limit=1 << 31,
        )
        if not child.should_run.is_set():  # control_child killed it during start-up
            child.send_signal(signal.SIGKILL)
        error, _ = await asyncio.gather(self._relay_logs(process.stderr), self._read_broker_output(process.stdout))
        return await process.wait(), error

    def _build_arguments(self, child: ChildProcess) -> list[str]:
        """Return the subcommand and flags that start `child`."""
        state_flag = f"--state={self._state_directory}"
        if child.names == [BROKER]:
            address_flags = [f"--port={self._port}", f"--bind={self.socket}", state_flag]
            return ["broker", str(self._config_path), "--supervised", *address_flags, *self._broker_flags]
        name_flags = [argument for name in child.names for argument in ("--name", name)]
        return [
            "agent",
            "--broker",
            self.socket,
            *name_flags,
            f"--config={self._config_path}",
            state_flag,
            *self.get_agent_flags(child),
        ]

    async def _relay_logs(self, stream: asyncio.StreamReader | None) -> str | None:
        """Pass the log lines in `stream` to `relay`, and return the final error message instead of relaying it.

        An error that occurs in every agent is then reported only once.
        """
        assert stream is not None
        error = None
        async for raw_line in stream:
            line = raw_line.decode(errors="replace").rstrip("\n")
            if error is not None:
                error += f"\n{line}"
            elif line.startswith(_ERROR_PREFIX):
                error = line.removeprefix(_ERROR_PREFIX)
            else:
                self.relay(line)
        return error

    async def _read_broker_output(self, stream: asyncio.StreamReader | None) -> None:
        """Handle the JSON lines that the broker writes to `stream`: its URL, progress, control requests and result."""
        while stream and (line := await stream.readline()).endswith(b"\n"):
            match json.loads(line):
                case {"url": url}:
                    is_first_start, self.url = self.url is None, url
                    self._ready.set()
                    if is_first_start:
                        self.on_ready(url)
                case {"step": step, "total": total}:
                    self.on_progress(step, total)
                case {"action": action, "name": name}:
                    self.control_child(action, name)
                case {"document": document, "finished": finished}:
                    self.document, self.finished = document, finished
                    if finished:
                        self._stopping.set()
