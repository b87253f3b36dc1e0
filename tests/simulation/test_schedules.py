"""A sample of the simulation's schedules, and mutation tests that show that it detects a missing safeguard."""

from collections import Counter

import pytest

from simulation.faults import FAULTS
from simulation.invariants import InvariantViolationError
from simulation.mutations import (
    disable_output_reconciliation,
    disable_producer_fencing,
    disable_store_fencing,
    disable_stored_deletions,
    disable_stored_origins,
    disable_stored_watermark,
    disable_timestamp_merge,
)
from simulation.schedule import run_schedule


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_invariants_hold_under_every_fault(first_seed):
    fault_counts = sum((run_schedule(seed).fault_counts for seed in range(first_seed, first_seed + 100)), Counter())
    assert fault_counts.keys() == set(FAULTS)


@pytest.mark.parametrize("faults", [("freeze", "lost_writes"), ("rebuild", "lost_writes"), ("downtime", "compaction")])
def test_invariants_hold_under_interacting_faults(faults):
    fault_counts = sum((run_schedule(seed, faults).fault_counts for seed in range(50)), Counter())
    assert fault_counts.keys() == set(faults)


def test_invariants_hold_with_several_topics_and_a_window():
    fault_counts = sum((run_schedule(seed, with_sources=True).fault_counts for seed in range(80)), Counter())
    assert fault_counts.keys() == set(FAULTS)


def test_a_seed_replays_exactly():
    def record_trace(seed):
        cluster = run_schedule(seed)
        logs = cluster.broker.predictions
        return cluster.trace, [(r.offset, r.key, r.timestamp, r.transaction.state) for log in logs for r in log.history]

    traces = [record_trace(seed) for seed in range(10)]
    assert traces == [record_trace(seed) for seed in range(10)]
    assert traces[0] != traces[1]


@pytest.mark.parametrize(
    ("mutation", "faults", "with_sources"),
    [
        (disable_output_reconciliation, ("crash",), False),
        (disable_producer_fencing, ("freeze",), False),
        (disable_store_fencing, ("freeze",), False),
        (disable_stored_deletions, ("crash",), True),
        (disable_stored_origins, ("crash",), True),
        (disable_timestamp_merge, ("rebuild",), False),
        (disable_stored_watermark, ("crash",), True),
    ],
)
def test_removing_a_safeguard_leaves_wrong_data(mutation, faults, with_sources):
    def leaves_wrong_data(seed):
        try:
            with mutation():
                run_schedule(seed, faults, with_sources)
        except InvariantViolationError as violation:
            return "topic against table" in str(violation) or "stored graph" in str(violation)
        return False

    seed = next(filter(leaves_wrong_data, range(600)), None)
    assert seed is not None
    run_schedule(seed, faults, with_sources)  # with the safeguard, the same schedule passes
