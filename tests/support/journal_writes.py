"""Random journal transactions. `python -m support.journal_writes DIRECTORY` writes them until the disk is full."""

import os
import resource
import sys
from pathlib import Path

import numpy as np

from cofit.agent.core.effects import WriteJournal
from cofit.agent.runtime.journal import DiskJournal
from cofit.common.config.model import ModelConfig
from cofit.common.errors import RunError
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.protocol.messages import Snapshot
from cofit.common.readings import Readings

MODEL = ModelConfig(outputs=["y"], inputs=["u"], order=2)
MAX_FILE_BYTES = 200_000


def generate_writes(block_count, seed=0, prune=False):
    """Yield `block_count` blocks of readings with gaps and missing values, and a checkpoint after every third."""
    rng, accumulator, step = np.random.default_rng(seed), MomentAccumulator(1.0, "local"), 0
    for index in range(block_count):
        steps = step + rng.integers(1, 4, rng.integers(1, 40)).cumsum()
        values = np.where(rng.random((len(steps), 2)) < 0.1, np.nan, rng.normal(size=(len(steps), 2)))
        step = int(steps[-1])
        yield WriteJournal(Readings(steps, values), {"intake": {"position": step}})
        if index % 3 == 2:
            moments = accumulator.add_rows(accumulator.create_empty(5), steps, rng.normal(size=(len(steps), 5)))[0]
            name, resume_step = "abc"[rng.integers(3)], int(rng.choice(steps))
            snapshot = Snapshot(name=name, stream="", generation=index, round=index, cut=False, moments=moments)
            checkpoint = {"snapshot": snapshot.key, "site": {"resume": resume_step, "errors": values}}
            yield WriteJournal(None, {"checkpoint": checkpoint}, [snapshot], resume_step if prune else None)


def write_until_full(directory):
    """Write until a file reaches MAX_FILE_BYTES, print the commit count and the error, and exit without closing."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
    journal = DiskJournal(directory, "a", MODEL)
    for commit_count, transaction in enumerate(generate_writes(1000)):
        try:
            journal.write(transaction)
        except RunError as error:
            print(commit_count, error, flush=True)
            os._exit(0)


if __name__ == "__main__":
    write_until_full(Path(sys.argv[1]))
