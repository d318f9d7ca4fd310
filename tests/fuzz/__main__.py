"""Fuzzes the parsers with bounds checks on, under caps on memory and on the time of a round."""

import argparse
import faulthandler
import itertools
import os
import resource
import time

MEMORY_CAP_BYTES = 6 * 2**30
ROUND_CAP_SECONDS = 30
COMPILE_CAP_SECONDS = 600


def main():
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    import tests.conftest  # noqa: F401 - it keeps checked kernels in a cache of their own.
    from tests.fuzz.targets import NAMES, run_round

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1000, help="of the first round")
    options = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    faulthandler.enable()
    deadline = time.monotonic() + options.seconds
    for rounds, seed in enumerate(itertools.count(options.seed), 1):
        for name in options.targets:
            cap = COMPILE_CAP_SECONDS if rounds <= 20 else ROUND_CAP_SECONDS
            faulthandler.dump_traceback_later(cap, exit=True)
            run_round(name, seed)
        if time.monotonic() > deadline:
            break
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{rounds:,} rounds each of {', '.join(options.targets)}: no fault. Peak memory {peak_mib} MiB.")


main()
