"""Measures the broker's CPU use with 200 agents, with and without HTTP clients. Takes about 70 s."""

import time
from urllib.request import urlopen

from harness import BackgroundCommand, print_table

AGENT_COUNT = 200
DURATION_SECONDS = 15
LOADS = {
    "no HTTP clients": {},
    "a dashboard, and /metrics each 15 s": {"/api/view": 1, "/metrics": 15},
    "`cofit status --watch`": {"/api/state": 1},
}


def measure_cpu_fraction(broker, url, periods):
    """Return the fraction of one core that `broker` uses while each path is requested at its entry of `periods`."""
    start_time, start_cpu_time = time.monotonic(), sum(broker.cpu_times()[:2])
    for second in range(DURATION_SECONDS):
        for path, period in periods.items():
            if second % period == 0:
                with urlopen(url + path, timeout=30) as response:
                    response.read()
        time.sleep(max(0, start_time + second + 1 - time.monotonic()))
    return (sum(broker.cpu_times()[:2]) - start_cpu_time) / (time.monotonic() - start_time)


def measure_loads(demo):
    """Yield one table row for each of LOADS."""
    demo.wait_for_log("start mixing")
    time.sleep(5)  # Exclude the first rounds, in which the model grows.
    broker = demo.find_children()["broker"]
    for name, periods in LOADS.items():
        # On a loaded machine agents are marked down, and the resulting plans cost more CPU than the requests.
        previous_down_count = demo.log.count("is down")
        cpu_fraction = measure_cpu_fraction(broker, demo.url, periods)
        down_count, memory_mb = demo.log.count("is down") - previous_down_count, broker.memory_info().rss / 1e6
        yield name, str(down_count), f"{cpu_fraction:.1%}", "under 10%", f"{memory_mb:.0f} MB"


if __name__ == "__main__":
    with BackgroundCommand(
        "demo", "--endless", "--port", 0, "--agents", AGENT_COUNT, "--processes", 2, "--period", "1s"
    ) as demo:
        print_table(["Load", "Agents marked down", "Broker's CPU", "Target", "Broker's memory"], measure_loads(demo))
