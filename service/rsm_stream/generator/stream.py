"""Converts a generated graph to events.

In epoch 0 the graph grows. In each later epoch of an endless stream, every node is deleted and replaced by a new node
with the same group and neighbours, so the graph keeps its size and statistics.

The node at `index` in `epoch` has the number `epoch * node_count + index`, and arrives at time `index` of that epoch.
"""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count, islice

import numpy as np

from rsm_stream.events import DeleteEdge, DeleteNode, Edge, Event, Label, Node
from rsm_stream.generator.graph import NO_CLASS, GeneratedFeatures, Random, apportion_counts
from rsm_stream.generator.graph_sampler import GeneratedGraph, RandomStream
from rsm_stream.generator.options import StreamOptions
from rsm_stream.numeric.arrays import Doubles, Longs, Records

_EDGE, _DELETE_EDGE, _NODE, _DELETE_NODE, _LABEL = range(5)
# `other` is a class, or an edge's endpoint with the higher index. `edge` is an index into the graph's edges.
_STEP_DTYPE = np.dtype([("op", np.int32), ("edge", np.int32), ("node", np.int64), ("other", np.int64)])
_MAX_BATCH_SIZE = 10_000
_DEFAULT_DELAY = 0.1  # as a fraction of the node count plus the edge count


_TICK_S = 0.02
_MAX_LAG_S = 1.0  # limits the burst after the consumer stalls


class StreamGenerator:
    """Emits `graph` as events, with the labels, deletions and drift that `options` specify."""

    def __init__(self, graph: GeneratedGraph, options: StreamOptions) -> None:
        self._graph, self._options, self._node_count = graph, options, graph.edges.node_count
        default_delay = max(1, round(_DEFAULT_DELAY * (self._node_count + len(graph.edges))))
        self._delay = default_delay if options.label_delay is None else options.label_delay
        self._batch_size = min(_MAX_BATCH_SIZE, 4 * graph.spec.feature_sampler.batch_size)  # less with wide features

    @cached_property
    def _relations(self) -> Records:
        graph = self._graph
        assert graph.spec.relation_sampler
        rng = RandomStream.RELATIONS.create_rng(graph.seed)
        return graph.spec.relation_sampler.sample_relations(graph.edges, graph.groups, rng)

    def iter_batches(self) -> Iterator[list[Event]]:
        graph = self._graph
        for epoch, steps in enumerate(self._iter_epochs()):
            rng = RandomStream.FEATURES.create_rng(graph.seed, epoch)
            features = graph.spec.feature_sampler.sample_features(graph.groups, graph.edges, rng)
            for start in range(0, len(steps), self._batch_size):
                yield self._build_events(steps[start : start + self._batch_size], features)

    def _iter_epochs(self) -> Iterator[Records]:
        pending, pending_due = np.zeros(0, _STEP_DTYPE), np.zeros(0, np.int64)
        for epoch in count() if self._options.endless else range(1):
            steps = self._schedule_structure(epoch, RandomStream.TIMES.create_rng(self._graph.seed, epoch))
            arrivals, classes = np.flatnonzero(steps["op"] == _NODE), self._sample_labels(epoch)
            if not self._delay:
                steps["other"][arrivals] = classes
                yield steps
                continue
            # A label after its node's deletion would recreate the node.
            is_alive = pending_due < arrivals[pending["node"] % self._node_count]
            known = np.flatnonzero(classes != NO_CLASS)
            new_labels = _create_steps(_LABEL, epoch * self._node_count + known, classes[known])
            labels = np.append(pending[is_alive], new_labels)
            due_at = np.append(pending_due[is_alive], arrivals[known] + 1 + self._delay)
            is_due = (due_at <= len(steps)) | (not self._options.endless)
            pending, pending_due = labels[~is_due], due_at[~is_due] - len(steps)
            yield np.insert(steps, due_at[is_due].clip(max=len(steps)), labels[is_due])

    def _schedule_structure(self, epoch: int, rng: Random) -> Records:
        """Return the node, edge and deletion steps of `epoch`, in time order."""
        node_count, (low, high) = self._node_count, self._graph.edges.endpoints
        indices, offset, arrivals = np.arange(node_count), epoch * node_count, np.arange(node_count, dtype=np.float64)
        parts: list[tuple[Doubles, Records]] = [(arrivals - 0.1, _create_steps(_NODE, offset + indices, NO_CLASS))]

        def add_edges(src: Longs, dst: Longs, times: Doubles, expiry_times: Longs) -> None:
            deleted = np.flatnonzero(rng.random(len(src)) < self._options.deletions)
            deleted_at = rng.uniform(times[deleted] + 0.01, expiry_times[deleted] - 0.3)
            parts.append((times, _create_steps(_EDGE, src, dst, np.arange(len(src)))))
            parts.append((deleted_at, _create_steps(_DELETE_EDGE, src[deleted], dst[deleted], deleted)))

        # In epoch 0, the lag from an edge's later endpoint to the edge is short, with a long tail.
        draws = rng.random(len(high))
        lag = draws * 0.5 if epoch else draws**3 * (node_count - 0.5 - high)
        add_edges(offset + low, offset + high, high + lag, np.broadcast_to(node_count, len(high)))
        if epoch:
            parts.append((arrivals - 0.2, _create_steps(_DELETE_NODE, offset - node_count + indices, NO_CLASS)))
            add_edges(offset + low, offset - node_count + high, low + lag, high)
        times, steps = map(np.concatenate, zip(*parts, strict=True))
        parts.clear()
        ordered: Records = steps.take(np.argsort(times))
        return ordered

    def _sample_labels(self, epoch: int) -> Longs:
        """Return the label that the stream emits for each node index, or NO_CLASS."""
        rng, classes = RandomStream.LABELS.create_rng(self._graph.seed, epoch), self._graph.classes
        # Labelled nodes are stratified by class, so that a small stream has labels of every class.
        order = np.lexsort((rng.random(self._node_count), classes))
        order = order[classes[order] != NO_CLASS]
        labels = np.full(self._node_count, NO_CLASS)
        if len(order):
            known_fraction = 1.0 if self._options.known is None else self._options.known
            known = order[apportion_counts(np.ones(len(order)), round(known_fraction * len(order)), rng) > 0]
            progress = known / self._node_count
            drift = self._options.drift * (1 - progress if epoch % 2 else progress)
            labels[known] = _apply_drift(classes[known], np.bincount(classes[order]), drift, rng)
        return labels

    def _build_events(self, steps: Records, features: Iterator[GeneratedFeatures]) -> list[Event]:
        spec = self._graph.spec
        prefix, names = spec.id_prefix, [*spec.class_names, None]  # NO_CLASS is the last

        def iter_steps(op: int) -> Iterator[tuple[int, int]]:
            mask = steps["op"] == op
            return zip(steps["node"][mask].tolist(), steps["other"][mask].tolist(), strict=True)

        groups = self._graph.groups[steps["node"][steps["op"] == _NODE] % self._node_count].tolist()
        arrivals = zip(iter_steps(_NODE), groups, islice(features, len(groups)), strict=True)
        by_op: list[Iterator[Event]] = [
            self._build_edge_events(Edge, steps[steps["op"] == _EDGE]),
            self._build_edge_events(DeleteEdge, steps[steps["op"] == _DELETE_EDGE]),
            (
                Node(id=f"{prefix}{node}", type=spec.group_types[group], features=values, label=names[label])
                for (node, label), group, values in arrivals
            ),
            (DeleteNode(id=f"{prefix}{node}") for node, _ in iter_steps(_DELETE_NODE)),
            (Label(id=f"{prefix}{node}", label=names[label]) for node, label in iter_steps(_LABEL)),
        ]
        return list(map(next, map(by_op.__getitem__, steps["op"].tolist())))

    def _build_edge_events(self, event_type: type[Edge | DeleteEdge], steps: Records) -> Iterator[Event]:
        prefix, relations = self._graph.spec.id_prefix, self._graph.spec.relation_sampler
        endpoints = zip(steps["node"].tolist(), steps["other"].tolist(), strict=True)
        events = [event_type(src=f"{prefix}{low}", dst=f"{prefix}{high}") for low, high in endpoints]
        if relations:
            rows = self._relations[steps["edge"]].tolist()
            for event, (weight, type_index, upward) in zip(events, rows, strict=True):
                event.type = relations.type_names[type_index]
                if event_type is Edge and weight != 1:
                    event.weight = weight
                if not upward:
                    event.src, event.dst = event.dst, event.src
        return iter(events)


def _create_steps(op: int, nodes: Longs, others: Longs | int, edges: Longs | int = 0) -> Records:
    steps = np.empty(len(nodes), _STEP_DTYPE)
    steps["op"], steps["node"], steps["other"], steps["edge"] = op, nodes, others, edges
    return steps


def _apply_drift(classes: Longs, sizes: Longs, drift: Doubles, rng: Random) -> Longs:
    """Pair classes by size and swap equally many labels each way, which causes concept drift at fixed class sizes."""
    pairs = np.argsort(-sizes, kind="stable")[: len(sizes) // 2 * 2].reshape(-1, 2)
    partners = np.arange(len(sizes))
    partners[pairs] = pairs[:, ::-1]
    swap_fractions = np.minimum(sizes, sizes[partners]) / sizes.clip(1)
    return np.where(rng.random(len(classes)) < drift * swap_fractions[classes], partners[classes], classes)


def throttle_batches(batches: Iterable[list[Event]], rate: float) -> Iterator[list[Event]]:
    """Yield the events of `batches` in smaller batches, at `rate` events per second."""
    batch_size, deadline = max(1, int(rate * _TICK_S)), time.monotonic()
    for batch in batches:
        for start in range(0, len(batch), batch_size):
            chunk, now = batch[start : start + batch_size], time.monotonic()
            time.sleep(max(deadline - now, 0))
            yield chunk
            deadline = max(deadline, now - _MAX_LAG_S) + len(chunk) / rate
