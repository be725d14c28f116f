"""Run a range of seeds on all cores (`python -m support.simulator 0:10000`), or replay one seed verbosely (`17`).

With `--faulty-data` after the seeds, one or two sites must be quarantined.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from support.simulator.run import run_seed, try_seed

if __name__ == "__main__":
    start, _, stop = sys.argv[1].partition(":")
    has_faulty_data = "--faulty-data" in sys.argv[2:]
    if not stop:
        outcome = run_seed(int(start), verbose=True, has_faulty_data=has_faulty_data)
        print(f"{outcome.distance:.3g} from the pooled fit")
        sys.exit()
    with ProcessPoolExecutor() as pool:
        outcomes = list(
            pool.map(partial(try_seed, has_faulty_data=has_faulty_data), range(int(start), int(stop)), chunksize=4)
        )
    passed = [outcome for outcome in outcomes if outcome]
    exact, widened = ([distance for kind, distance in passed if kind == expected] for expected in (False, True))
    print(f"{len(passed)} of {len(outcomes)} seeds passed; at most {max(exact, default=0):.2g} from the pooled fit")
    print(
        f"{len(widened)} with widened rows of a departed agent: at most {max(widened, default=0):.2g} standard errors"
    )
    sys.exit(len(passed) < len(outcomes))
