"""The work budgets of the service's batch processor and of `Classifier`."""

import sys

from rsm_stream.engine.engine import Engine
from rsm_stream.models.base import CONVERGENCE_TOLERANCE, UNBOUNDED

# Budgets per batch of the service. They bound a checkpoint's size and the latency of the next event.
BACKLOG_EVENT_COUNT = 10_000  # the consumer lag from which only label changes are emitted
MAX_EXPIRED_EDGE_COUNT = 20_000
_PUSH_VISIT_COUNT, _PUSH_VISITS_PER_EVENT = 1_500, 30
_SWEEP_VISIT_COUNT, _IDLE_VISIT_COUNT, _BACKLOG_VISITS_PER_EVENT = 3_000, 200_000, 40
_SCORED_NODE_COUNT, _IDLE_SCORED_NODE_COUNT, _SCORED_NODES_PER_EVENT = 1_500, 10_000, 3
_SYNCED_NODE_COUNT, _SYNCED_NODES_PER_RECORD = 500, 2

# Edge visits per call of `Classifier.apply`. A small graph converges in every call, and a large batch does no sweep.
_CALL_VISIT_COUNT, _CALL_VISITS_PER_EVENT = 3_000, 3


class WorkScheduler:
    """Runs the propagation that follows each batch of `engine`, within a budget."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._incomplete_batch_count = engine, 0

    def propagate_batch(self, event_count: int, load: int, is_idle: bool, has_backlog: bool) -> None:
        """Propagate after a batch of the service, and leave what exceeds the budget to later batches.

        Args:
            event_count: The events that the batch applied.
            load: The recent and the unread events, which determine the push tolerance.
            is_idle: Whether no event has arrived recently.
            has_backlog: Whether at least `BACKLOG_EVENT_COUNT` events are unread.
        """
        propagate, push_tolerance = self._engine.propagate, self._engine.compute_push_tolerance(load)
        # A change at a hub can reach much of the graph. Each batch that leaves pushes pending raises the next limit.
        max_visit_count = _PUSH_VISITS_PER_EVENT * event_count + _PUSH_VISIT_COUNT * (self._incomplete_batch_count + 1)
        if has_backlog:  # small residuals are deferred, but a new model soon reaches every node
            sweep_tolerance, visit_budget = UNBOUNDED, _BACKLOG_VISITS_PER_EVENT * event_count
            max_visit_count = sys.maxsize
        elif is_idle:
            sweep_tolerance, visit_budget = CONVERGENCE_TOLERANCE, _IDLE_VISIT_COUNT
            max_visit_count = max(max_visit_count, _IDLE_VISIT_COUNT)
        else:
            sweep_tolerance, visit_budget = push_tolerance, max(_SWEEP_VISIT_COUNT, 2 * event_count)
        is_complete = propagate(push_tolerance, push_tolerance, 0, max_visit_count)
        is_complete = is_complete and propagate(push_tolerance, sweep_tolerance, visit_budget, max_visit_count)
        self._incomplete_batch_count = 0 if is_complete else self._incomplete_batch_count + 1

    def propagate_call(self, event_count: int) -> None:
        """Propagate in a call of `Classifier.apply`, which completes every push above the push tolerance."""
        visit_budget = _CALL_VISIT_COUNT - _CALL_VISITS_PER_EVENT * event_count
        self._engine.propagate(self._engine.compute_push_tolerance(event_count), CONVERGENCE_TOLERANCE, visit_budget)


def get_scoring_budget(event_count: int, is_idle: bool) -> int:
    """Return the number of nodes to score after a batch of `event_count` events."""
    return _IDLE_SCORED_NODE_COUNT if is_idle else _SCORED_NODE_COUNT + _SCORED_NODES_PER_EVENT * event_count


def get_sync_budget(record_count: int) -> int:
    """Return the number of nodes by which a refitted scorer's lag shrinks in a batch of `record_count` records."""
    return _SYNCED_NODE_COUNT + _SYNCED_NODES_PER_RECORD * record_count if record_count else _IDLE_VISIT_COUNT
