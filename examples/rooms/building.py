"""A simulated building of 40 rooms that publish JSON over MQTT at irregular times. One room's sensor drifts."""

import argparse
import json
import math
import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count

from paho.mqtt import client as paho

ROOMS = [f"room-{number:02}" for number in range(1, 41)]
DAY = 86400
DRIFTING_ROOM, DRIFT_START_DAY, DRIFT_PER_DAY, MAX_DRIFT = "room-17", 10, 0.5, 3.0


def generate_messages(start: float, seed: int = 0) -> Iterator[tuple[float, str, str]]:
    """Yield (time, topic, payload) for each message from the time `start` on, indefinitely."""
    rng = random.Random(seed)
    weather_offset, rooms = 0.0, {name: Room(rng) for name in ROOMS}
    next_publish_times: dict[str, float] = {}
    for minute in count():
        now, day = start + 60 * minute, minute / 1440
        weather_offset += -weather_offset / 2880 + rng.gauss(0, 0.08)
        outside = 5 + weather_offset - 4 * math.cos(2 * math.pi * (day - 0.2))
        values = {"site/outside": outside}
        for name, room in rooms.items():
            room.simulate_minute(outside, day)
            drift = min(max(day - DRIFT_START_DAY, 0) * DRIFT_PER_DAY, MAX_DRIFT) if name == DRIFTING_ROOM else 0
            values |= {f"rooms/{name}/temp": room.temp + drift, f"rooms/{name}/valve": room.valve}
        for topic, value in values.items():
            if now >= next_publish_times.setdefault(topic, start + rng.uniform(0, 600)):
                next_publish_times[topic] = now + rng.uniform(8, 18) * 60
                noise = 0 if topic.endswith("valve") else rng.gauss(0, 0.05)
                timestamp = datetime.fromtimestamp(now, UTC).isoformat()
                yield now, topic, json.dumps({"time": timestamp, "value": round(value + noise, 2)})


class Room:
    """A first-order thermal model. The radiator's thermostat uses the true temperature, not the reported one."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._day_setpoint, self._day_start = rng.uniform(20, 22.5), rng.uniform(5, 8) / 24
        self._time_constant_hours, self._heating_rate = rng.uniform(9, 11), rng.uniform(2.1, 2.5)
        self._neighbour_gain = rng.uniform(0, 0.3)  # degrees per hour
        self._occupancy_gain = 0.0
        self.temp, self.valve = 17.5, 0.4

    def simulate_minute(self, outside: float, day: float) -> None:
        """Advance `valve` and `temp` by one minute, given the `outside` temperature and the time in days."""
        setpoint = self._day_setpoint - 3 * (not 0 <= day % 1 - self._day_start < 0.5)
        self.valve += (min(max(0.5 + 0.2 * (setpoint - self.temp), 0), 1) - self.valve) / 15
        self._occupancy_gain += -self._occupancy_gain / 30 + self._rng.gauss(0, 0.03)
        self.temp += (
            (outside - self.temp) / self._time_constant_hours
            + self._heating_rate * self.valve
            + self._neighbour_gain
            + self._occupancy_gain
        ) / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=1883, help="port of the local MQTT server")
    parser.add_argument("--days", type=float, default=16, help="past days to replay before real time starts")
    parser.add_argument("--seconds-per-day", type=float, default=10, help="duration of each replayed day")
    options = parser.parse_args()
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.connect_async("127.0.0.1", options.port)
    client.loop_start()
    launch_time = time.time()
    start = round(launch_time - options.days * DAY)
    for message_time, topic, payload in generate_messages(start):
        time.sleep(
            max(
                0, max(message_time, launch_time + (message_time - start) / DAY * options.seconds_per_day) - time.time()
            )
        )
        client.publish(topic, payload, qos=1)


if __name__ == "__main__":
    main()
