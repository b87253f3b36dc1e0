"""Throughput of `Classifier` on a stream with deletions, relative to an insert-only stream."""

import random
from itertools import batched

import msgspec
import numpy as np

from bench.inputs import read_stream_lines
from bench.timing import measure_duration_s
from rsm_stream import Classifier

_TIMED_EVENT_COUNT = 150_000


def measure_deletions() -> None:
    events, rng = list(map(msgspec.json.decode, read_stream_lines("arxiv"))), random.Random(0)
    initial_events, insertions = events[:-_TIMED_EVENT_COUNT], events[-_TIMED_EVENT_COUNT:]
    edges_to_delete = iter(rng.sample([event for event in initial_events if event["op"] == "edge"], _TIMED_EVENT_COUNT))
    mixed_events = [
        next(edges_to_delete) | {"op": "delete_edge"} if rng.random() < 0.3 else event for event in insertions
    ]
    classifiers, durations_s = [Classifier(), Classifier()], []
    for classifier in classifiers:
        classifier.apply(initial_events)
    for batches in zip(batched(insertions, 1_000, strict=True), batched(mixed_events, 1_000, strict=True), strict=True):
        for classifier, batch in zip(classifiers, batches, strict=True):  # interleaved, so noise affects both alike
            durations_s.append(measure_duration_s(classifier.apply, list(batch)))
    insert_rate, mixed_rate = 1_000 / np.median(np.reshape(durations_s, (-1, 2)), axis=0)
    ratio = mixed_rate / insert_rate
    print(f"Insertions {insert_rate:,.0f} events/s; with 30% deletions {mixed_rate:,.0f}: {ratio:.2f}x")
