"""One seeded simulation: produce a stream while injecting faults, wait for convergence, and check the invariants."""

import asyncio
import logging
import random
from contextlib import contextmanager
from itertools import chain
from unittest import mock

from msgspec.structs import replace

import debezium_messages
from rsm_stream.engine import scheduler
from rsm_stream.storage.checkpoint import CHECKPOINT_FIELD, decode_checkpoint
from rsm_stream.streaming import admin, supervisor
from simulation import sources
from simulation.adapters import Transport, VirtualRuntime
from simulation.clock import get_time_s, run_in_virtual_time
from simulation.faults import COMMIT_FAULT_WEIGHTS, FAULTS, GRAPH_NAME, SETTINGS, SimulatedCluster
from simulation.invariants import InvariantViolationError, assert_invariants
from simulation.servers import InMemoryBroker, InMemoryDatabase
from simulation.streams import encode_message, generate_change_and_undo, generate_messages

_DETECTION_DELAY_S = 1.3  # an idle task checks both servers each second
_CONVERGENCE_TIMEOUT_S = 90
_TIMESTAMP_RESOLUTION_S = 0.002


def run_schedule(seed, faults=FAULTS, with_sources=False):
    """Return the converged cluster, or raise InvariantViolationError with `seed` and the injected faults."""
    rng = random.Random(seed)
    with (
        mock.patch.object(supervisor, "random", rng),
        mock.patch.multiple(scheduler, **_choose_budgets(rng)),
        _capture_errors() as errors,
    ):
        return run_in_virtual_time(_run_simulation(seed, rng, faults, errors, with_sources))


def _choose_budgets(rng):
    """Scale the work budgets down, so that a tiny graph exhausts them as a large graph does."""
    visit_count, scored_count = rng.choice([3, 30, 20_000, 20_000]), rng.choice([1, 2, 10_000])
    return {
        "_SCORED_NODE_COUNT": scored_count,
        "_IDLE_SCORED_NODE_COUNT": scored_count,
        "_SCORED_NODES_PER_EVENT": 1,
        "_SWEEP_VISIT_COUNT": visit_count,
        "_IDLE_VISIT_COUNT": 10 * visit_count,
        "_PUSH_VISIT_COUNT": visit_count,
        "_PUSH_VISITS_PER_EVENT": 0,
        "BACKLOG_EVENT_COUNT": rng.choice([1, 3, 10_000]),
        "MAX_EXPIRED_EDGE_COUNT": 0,  # two edges still expire per batch
    }


@contextmanager
def _capture_errors():
    """Collect non-retriable errors, engine crashes and unexpected errors. No injected fault may cause one."""
    errors, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(handler.format(record))
    with mock.patch.multiple(supervisor.log, handlers=[handler], propagate=False):
        yield errors


async def _run_simulation(seed, rng, faults, errors, with_sources):
    broker = InMemoryBroker(rng.choice([1, 2, 3]), rng.choice([1, 1, 3]), rng.choice([0, 2_000, 3_600_000, 3_600_000]))
    if with_sources:
        broker.add_source(debezium_messages.PAYMENTS_SOURCE, partitions=2)
    settings = replace(SETTINGS, edge_ttl=sources.TTL_S) if with_sources else SETTINGS
    cluster = SimulatedCluster(rng, broker, InMemoryDatabase(), faults, settings)
    cluster.start_worker()
    try:
        events, invalid_positions = await (sources.produce_source_events if with_sources else _produce_events)(
            rng, cluster
        )
        await _wait_for_convergence(cluster, errors)
        assert_invariants(broker, cluster.database, events, invalid_positions)
        await _require_verified(cluster)
    except InvariantViolationError as violation:
        raise InvariantViolationError("\n".join([f"seed {seed}: {violation}", *cluster.trace])) from None
    finally:
        for process in cluster.workers:
            process.kill()
    return cluster


async def _produce_events(rng, cluster):
    """Send bursts of random events, then changes that are soon undone, often after the graph is at rest."""
    events, invalid_positions = [], []
    classes = rng.choice(["A", "AB", "AB", "ABC", "ABC"])

    def choose_partition_and_ids():
        """All partitions share the nodes, so only a merge by record timestamp gives the order of sending."""
        return rng.randrange(len(cluster.broker.events)), list("abcdefgh")

    async def send(messages, partition, outcome, pause_s):
        offsets = cluster.broker.send(map(encode_message, messages), partition, outcome)
        if outcome != "aborted":
            events.extend(message for message in messages if isinstance(message, dict))
            invalid_positions.extend(
                (partition, offset) for offset, m in zip(offsets, messages, strict=True) if isinstance(m, bytes)
            )
        await asyncio.sleep(_TIMESTAMP_RESOLUTION_S + pause_s * rng.random())

    cluster.allow_faults(rng.randint(0, 6))
    for _ in range(rng.randint(2, 5)):
        partition, ids = choose_partition_and_ids()
        messages = generate_messages(rng, rng.choice([1, 2, 4, 8, 16]), ids, classes)
        outcome = rng.choices([None, "committed", "aborted"], [7, 2, 1])[0]
        await send(messages, partition, outcome, rng.choice([0.02, 0.1, 0.6]))
    for _ in range(rng.randint(0, 3)):
        deadline_s = get_time_s() + rng.choice([0.1, 10, 10])
        while get_time_s() < deadline_s and not _is_at_rest(cluster):
            await asyncio.sleep(0.1)
        partition, ids = choose_partition_and_ids()
        change, undo = generate_change_and_undo(rng, events, ids, classes)
        cluster.allow_faults(rng.randint(1, 3), COMMIT_FAULT_WEIGHTS)
        await send([change], partition, None, 0.1)
        await send([undo], partition, None, 0.1)
    await asyncio.sleep(rng.uniform(0, 1.5))
    cluster.allow_faults(0)
    return events, invalid_positions


async def _wait_for_convergence(cluster, errors):
    deadline_s, stable_at_s = get_time_s() + _CONVERGENCE_TIMEOUT_S, get_time_s()
    while get_time_s() < max(stable_at_s, cluster.faults_end_at_s + _DETECTION_DELAY_S) + 0.1:
        await asyncio.sleep(0.1)
        if errors:
            raise InvariantViolationError(f"logged error: {errors[0]}")
        if get_time_s() > deadline_s:
            raise InvariantViolationError(f"not at rest within {_CONVERGENCE_TIMEOUT_S} s of the last fault")
        if not _is_at_rest(cluster):
            stable_at_s = get_time_s() + _DETECTION_DELAY_S


def _is_at_rest(cluster):
    worker, stored = cluster.assigned_worker, cluster.database.tables["meta"].get(CHECKPOINT_FIELD)
    if worker is None or stored is None or not worker.metrics.at_rest:
        return False
    checkpoint = decode_checkpoint(stored, GRAPH_NAME)
    logs = chain(cluster.broker.events, *cluster.broker.source_topics.values())
    return checkpoint.at_rest and list(checkpoint.offsets.values()) == [log.end_offset for log in logs]


async def _require_verified(cluster):
    transport = Transport(cluster.rng)
    log, store = (
        cluster.create_backend(transport).get_event_log(GRAPH_NAME),
        cluster.create_backend(transport).get_state_store(GRAPH_NAME),
    )
    report = await admin.verify_predictions(
        GRAPH_NAME, log, store, VirtualRuntime(transport), log.read_latest_predictions, timeout_s=5
    )
    if report.mismatches:
        raise InvariantViolationError(f"verify: {report.mismatches}")
