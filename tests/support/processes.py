"""Runs cofit commands as real processes, and waits for conditions."""

import inspect
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException

import psutil

COFIT = [sys.executable, "-P", "-m", "cofit"]


def run_cofit(*arguments, timeout=200, **options):
    """Run `cofit ARGUMENTS` to completion and return the CompletedProcess."""
    return subprocess.run([*COFIT, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def run_cofit_json(*arguments, **options):
    """Run `cofit ARGUMENTS --json`, assert exit status 0, and return the parsed output."""
    completed = run_cofit(*arguments, "--json", **options)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def wait_until(probe, timeout=90, *, condition=bool, description=None):
    """Poll `probe()` and return its first value for which `condition(value)` is true.

    After `timeout` seconds, raise TimeoutError with `description` (default: the source of `probe`) and the last value.
    """
    deadline = time.monotonic() + timeout
    while not condition(value := probe()):
        if time.monotonic() > deadline:
            description = description or (inspect.getsource(probe).strip() if inspect.isfunction(probe) else probe)
            raise TimeoutError(f"{description} was not met within timeout={timeout} s; last value: {value!r:.2000}")
        time.sleep(0.05)
    return value


def has_settled(state, names):
    """Return whether the network is settled and all `names` are live; the phase alone ignores agents marked down."""
    return state["phase"] == "settled" and all(state["agents"][name]["status"] == "live" for name in names)


class BackgroundCommand:
    """A command that runs in its own process group. Exiting the context kills the group."""

    def __init__(self, *arguments, prefix=(), program=COFIT, **options):
        self._stdout, self._stderr = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, *program, *map(str, arguments)],
            stdout=self._stdout,
            stderr=self._stderr,
            start_new_session=True,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.kill_group()
        if error_type:
            print(self.log, file=sys.stderr)
        self._stdout.close()
        self._stderr.close()

    def kill_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return os.pread(self._stderr.fileno(), 1 << 26, 0).decode()

    @property
    def output(self):
        return os.pread(self._stdout.fileno(), 1 << 30, 0).decode()

    def wait_for_log(self, pattern):
        def find_match():
            has_exited, match = self.process.poll() is not None, re.search(pattern, self.log)
            assert match or not has_exited, f"the process exited without logging {pattern!r}"
            return match

        return wait_until(find_match, description=f"a log line that matches {pattern!r}")

    @property
    def url(self):
        return self.wait_for_log(r"dashboard at (http://[^/,\s]+)")[1]

    @property
    def socket(self):
        return self.wait_for_log(r"broker at (tcp://[\d.:]+)")[1]

    def fetch_state(self):
        """Return /api/state, or a document without a phase or agents if the broker is unreachable."""
        with suppress(OSError, HTTPException), urllib.request.urlopen(f"{self.url}/api/state", timeout=10) as response:
            return json.load(response)
        return {"phase": None, "agents": {}}

    def fetch_agents(self):
        return self.fetch_state()["agents"]

    def find_children(self):
        """Return the child processes of `cofit up`, by agent name or "broker"."""
        children = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                arguments = child.cmdline()
                if "--name" in arguments or "--supervised" in arguments:
                    children[arguments[arguments.index("--name") + 1] if "--name" in arguments else "broker"] = child
        return children

    def wait_for_result(self, timeout=200):
        assert self.process.wait(timeout) == 0
        return json.loads(self.output)
