"""Run in tests/: python -m simulation --schedules 10000. Replay one with --first-seed N --schedules 1."""

import argparse
import logging
import sys
import time
from collections import Counter

from simulation.invariants import InvariantViolationError
from simulation.schedule import run_schedule


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--sources", action="store_true", help="add a Debezium topic and a window")
    options = parser.parse_args()
    logging.getLogger("rsm_stream.engine.engine").setLevel(logging.ERROR)  # tiny streams often lack a type
    logging.getLogger("rsm_stream.graph.window").setLevel(logging.ERROR)  # they have future timestamps on purpose
    seeds = range(options.first_seed, options.first_seed + options.schedules)
    start_s, fault_counts, violation_count = time.perf_counter(), Counter(), 0
    for run_count, seed in enumerate(seeds, 1):
        try:
            fault_counts += run_schedule(seed, with_sources=options.sources).fault_counts
        except InvariantViolationError as violation:
            violation_count += 1
            print(violation, flush=True)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        if run_count % 500 == 0 or run_count == len(seeds):
            print(
                f"{run_count:,} schedules, {violation_count} violations, {time.perf_counter() - start_s:.0f} s",
                flush=True,
            )
    print(
        f"{fault_counts.total():,} faults:",
        ", ".join(f"{count:,} {fault}" for fault, count in fault_counts.most_common()),
    )
    return 1 if violation_count else 0


sys.exit(main())
