"""Reads sources and commits their batches in memory, in the same order as an agent."""

import threading
from collections import Counter
from contextlib import closing

import numpy as np

from cofit.agent.sources import open_source
from cofit.common.config.source import SourceConfig
from cofit.common.readings import Readings
from cofit.common.storage.packing import pack_state, unpack_state

from support.processes import wait_until


class SourceHarness:
    """The committed readings, position and drop counts of a source, across any number of restarts."""

    def __init__(self, url, names=("y", "u"), name="room1", **settings):
        self.config, self.columns, self.name = SourceConfig(url=str(url), **settings), list(names), name
        self.position, self.dropped, self.ended = None, Counter(), False
        self._committed_readings = [Readings.create_empty(len(names))]

    def open(self, **options):
        self.source = open_source(self.config, self.columns, self.name, self.position, **options)
        return closing(self.source)

    def commit_batch(self, batch):
        self._committed_readings.append(batch.readings)
        self.dropped += Counter(batch.dropped)
        self.position, self.ended = unpack_state(pack_state(batch.position)), batch.ended
        assert (np.diff(self.steps) > 0).all()

    def read_to_end(self, **options):
        with self.open(**options):
            self.commit_batch(self.source.read())
            while not self.ended:
                self.commit_batch(self.source.read())
        return self

    def run_in_background(self):
        return _BackgroundReader(self)

    def wait_for_steps(self, step_count):
        wait_until(
            lambda: len(self.steps),
            condition=lambda count: count >= step_count,
            description=f"at least {step_count} committed steps",
        )

    @property
    def steps(self):
        return Readings.concatenate_all(self._committed_readings).steps.tolist()

    @property
    def values(self):
        return Readings.concatenate_all(self._committed_readings).values

    @property
    def rows(self):
        """The committed values as lists, with None for NaN so that they compare equal."""
        return [[None if np.isnan(value) else value for value in row] for row in self.values.tolist()]

    @property
    def first_column(self):
        return [row[0] for row in self.rows]


class _BackgroundReader:
    """A context manager that opens the source, and reads and commits its batches in a thread."""

    def __init__(self, harness):
        self._harness, self._is_stopping, self._error = harness, False, None
        self._thread = threading.Thread(target=self._read_batches, daemon=True)

    def __enter__(self):
        self._harness.open()
        self._thread.start()
        return self._harness.source

    def __exit__(self, *_):
        self._is_stopping = True
        self._harness.source.close()
        self._thread.join(60)
        assert not self._thread.is_alive()
        if self._error:
            raise self._error

    def _read_batches(self):
        try:
            while not self._is_stopping:
                self._harness.commit_batch(batch := self._harness.source.read())
                if batch.ended:
                    return
        except Exception as error:
            self._error = error


def wait_for_log_text(caplog, text):
    wait_until(lambda: caplog.text, condition=lambda log: text in log, description=f"the log contains {text!r}")


def read_source(url, names=("y", "u"), **settings):
    return SourceHarness(url, names, **settings).read_to_end()
