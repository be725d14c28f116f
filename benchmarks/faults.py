"""Measures the delay that a killed or suspended agent causes, the restart time of an agent, and its journal size."""

import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from cofit.client import Client

from harness import BackgroundCommand, print_table, wait_until, write_network

DEADLINE, PERIOD, AGENT_COUNT = 2.0, 0.05, 4
FAULTY_AGENT, OBSERVER = "a0", "a1"


class UnsupervisedNetwork(ExitStack):
    """A broker and its agents, started without a supervisor so that they are not restarted automatically."""

    def __init__(self, path, agent_count):
        super().__init__()
        self.path, self.names = path, [f"a{index}" for index in range(agent_count)]

    def __enter__(self):
        self.broker = self.enter_context(BackgroundCommand("broker", self.path, "--port", 0, "--stay"))
        self.client = Client(self.broker.url)
        self.agents = {name: self.start_agent(name) for name in self.names}
        return self

    def start_agent(self, name):
        flags = ("--broker", self.broker.socket, "--config", self.path, "--state", self.path.parent / "state")
        return self.enter_context(BackgroundCommand("agent", "--name", name, *flags))

    def fetch_agent(self, name):
        return self.client.state()["agents"][name]

    def sample_round(self):
        """Wait for the observer's next status, which is sent only periodically, and return (round, monotonic time)."""
        previous_round = self.fetch_agent(OBSERVER)["round"]
        current_round = wait_until(
            lambda: self.fetch_agent(OBSERVER)["round"], condition=lambda value: value > previous_round
        )
        return current_round, time.monotonic()

    def format_lag(self, baseline):
        """Format the observer's lag behind its round period since the sample `baseline`, in deadlines."""
        round_count, seconds = (after - before for after, before in zip(self.sample_round(), baseline, strict=True))
        return f"{max(0, seconds - round_count * PERIOD) / DEADLINE:.1f} deadlines"

    def format_peak_memory(self):
        """Format the largest resident set size among the surviving agents."""
        survivors = [agent for name, agent in self.agents.items() if name != FAULTY_AGENT]
        return f"{max(psutil.Process(agent.process.pid).memory_info().rss for agent in survivors) / 1e6:.0f} MB"

    def restart_faulty_agent(self):
        """Start the faulty agent, and wait until the broker reports an estimate from the new incarnation."""
        last_entry = wait_until(lambda: (entry := self.fetch_agent(FAULTY_AGENT))["status"] == "down" and entry)
        self.restart_time, self.agents[FAULTY_AGENT] = time.monotonic(), self.start_agent(FAULTY_AGENT)
        wait_until(lambda: self.fetch_agent(FAULTY_AGENT)["rows_used"] > last_entry["rows_used"])

    def format_restart_time(self):
        """Format the wall time and CPU time since the faulty agent's restart."""
        cpu_seconds = sum(psutil.Process(self.agents[FAULTY_AGENT].process.pid).cpu_times()[:2])
        return f"{time.monotonic() - self.restart_time:.1f} s ({cpu_seconds:.1f} s of CPU)"

    def compute_max_deviation(self, key):
        """Return the largest deviation of the faulty agent's `key` from the observer's fit, in standard errors."""
        agents = self.client.state()["agents"]
        expected, stderr = (agents[OBSERVER][field]["y"] for field in ("coefficients", "stderr"))
        return max(abs(agents[FAULTY_AGENT][key]["y"][term] - expected[term]) / stderr[term] for term in expected)


def measure_faults(directory):
    """Yield the table rows of the fault scenarios. With 256 terms a message is 265 KB, so queue growth shows in RSS."""
    network_settings = {"period": PERIOD, "steps_per_round": 20, "deadline": DEADLINE}
    with UnsupervisedNetwork(
        write_network(directory, AGENT_COUNT, 60_000, model={"order": 128}, network=network_settings), AGENT_COUNT
    ) as network:
        wait_until(lambda: network.fetch_agent(OBSERVER)["round"] > 40)
        baseline = network.sample_round()
        time.sleep(2 * DEADLINE)
        yield "Lag of the other agents without a fault, over 2 deadlines", network.format_lag(baseline), ""

        baseline = network.sample_round()
        network.agents[FAULTY_AGENT].kill_group()
        time.sleep(4 * DEADLINE)
        yield "Lag with one agent killed for 4 deadlines", network.format_lag(baseline), "3 at most"

        network.restart_faulty_agent()
        yield "From its restart to its first estimate", network.format_restart_time(), ""
        wait_until(lambda: network.compute_max_deviation("coefficients") < 1)
        seconds, local_deviation = network.format_restart_time(), network.compute_max_deviation("alone")
        yield f"To one within a standard error of a survivor's (alone: {local_deviation:.0f})", seconds, "2 s at most"

        baseline, faulty_process = network.sample_round(), network.agents[FAULTY_AGENT].process
        faulty_process.send_signal(signal.SIGSTOP)
        time.sleep(4 * DEADLINE)
        faulty_process.send_signal(signal.SIGCONT)
        time.sleep(DEADLINE)
        yield "Lag with one agent suspended for 4 deadlines, then resumed", network.format_lag(baseline), "3 at most"

        # The suspended broker cannot remove the agent from the plan, so its neighbours keep sending to it.
        baseline, suspended = network.sample_round(), [faulty_process, network.broker.process]
        for process in suspended:
            process.send_signal(signal.SIGSTOP)
        memory_samples = []
        for _ in range(3):
            time.sleep(4 * DEADLINE)
            memory_samples.append(network.format_peak_memory())
        network.broker.process.send_signal(signal.SIGCONT)
        time.sleep(DEADLINE / 2)  # the broker first processes the queued statuses
        yield "Lag with one agent and the broker suspended for 12 deadlines", network.format_lag(baseline), "3 at most"
        yield "Largest surviving agent after 4, 8 and 12 of those deadlines", ", ".join(memory_samples), "no growth"


def measure_journal(directory, step_count):
    """Yield the restart time with a live source and the default order, for which the journal stores every reading."""
    with UnsupervisedNetwork(
        write_network(directory, 1, step_count, source={"follow": True}, network={"period": PERIOD}), 1
    ) as network:
        loaded_entry = wait_until(
            lambda: (entry := network.fetch_agent(FAULTY_AGENT))["rows_used"] >= step_count - 1 and entry
        )
        # Wait for a checkpoint that includes all rows.
        wait_until(lambda: network.fetch_agent(FAULTY_AGENT)["round"] > loaded_entry["round"] + 40)
        network.agents[FAULTY_AGENT].process.terminate()
        network.agents[FAULTY_AGENT].process.wait()
        journal_bytes = sum(file.stat().st_size for file in (directory / "state").rglob("journal.*"))
        lines = (directory / "0.csv").read_text().splitlines(keepends=True)
        with (directory / "0.csv").open("a") as file:
            file.writelines(lines[-100:])
        label = f"Restart with {step_count:,} steps of 2 columns in the journal ({journal_bytes / 1e6:.2f} MB)"
        network.restart_faulty_agent()
        yield label, network.format_restart_time(), "2 s at most"


def generate_table_rows():
    for measurement, *arguments in [(measure_faults,), (measure_journal, 1000), (measure_journal, 1_000_000)]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield from measurement(Path(temporary_directory), *arguments)


if __name__ == "__main__":
    print_table([f"{AGENT_COUNT} agents, a deadline of {DEADLINE:g} s", "Measured", "Target"], generate_table_rows())
