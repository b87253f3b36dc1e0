"""The push tolerance: how far a score may lag behind the graph, in logits. It grows with the load."""

import numpy as np

from rsm_stream.models.base import UNBOUNDED, UNSCORED, Scorer
from rsm_stream.numeric.arrays import Floats

MIN_PUSH_TOLERANCE = 0.03
MAX_PUSH_TOLERANCE = 1.2
_FULL_LOAD_EVENT_COUNT = 1_000

# About one in seven of the nodes whose margin is below the tolerance has the wrong label emitted.
_MARGIN_QUANTILE = 0.03
_MIN_MARGIN_TOLERANCE = 0.005  # for a model under which many nodes are nearly tied
_SAMPLE_SIZE = 2_000
_MAX_SAMPLE_INTERVAL = 20_000  # events
_MIN_SCORED_FRACTION = 0.5  # the first nodes that a new model scores are a biased sample


def compute_load_tolerance(event_count: int) -> float:
    """Return the tolerance for a batch of `event_count`. A large batch means a backlog, where latency comes first."""
    return max(MIN_PUSH_TOLERANCE, MAX_PUSH_TOLERANCE * min(event_count / _FULL_LOAD_EVENT_COUNT, 1.0))


class AdaptiveTolerance:
    """Keeps labels accurate under any load, by limiting the tolerance to a low quantile of the nodes' margins."""

    def __init__(self) -> None:
        self._margin_limit, self._events_until_sample = MIN_PUSH_TOLERANCE, 0

    def record_events(self, event_count: int) -> None:
        self._events_until_sample -= event_count

    def invalidate_sample(self) -> None:
        """Resample for a new model. The previous limit applies until it has scored enough nodes."""
        self._events_until_sample = 0

    def compute_tolerance(self, event_count: int, scorer: Scorer, margins: Floats) -> float:
        """Return the tolerance for a load of `event_count`. `margins` has one entry per row of the graph."""
        if (load_tolerance := compute_load_tolerance(event_count)) <= MIN_PUSH_TOLERANCE:
            return load_tolerance  # the sweeps remove the remaining error
        if self._events_until_sample <= 0:
            self._sample_margins(scorer, margins)
        return min(load_tolerance, self._margin_limit)

    def _sample_margins(self, scorer: Scorer, margins: Floats) -> None:
        nodes = slice(0, len(margins), len(margins) // _SAMPLE_SIZE | 1)
        thresholds = scorer.get_emit_thresholds(nodes)
        sample = margins[nodes][(thresholds > 0) & (thresholds < UNBOUNDED / 4)]  # predicted, with full evidence
        if len(sample) and (thresholds != UNSCORED).mean() > _MIN_SCORED_FRACTION:
            self._margin_limit = max(float(np.sort(sample)[int(_MARGIN_QUANTILE * len(sample))]), _MIN_MARGIN_TOLERANCE)
            self._events_until_sample = min(len(margins) // 8, _MAX_SAMPLE_INTERVAL)
