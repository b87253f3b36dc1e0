"""The rules of edge_ttl as docs/topics.md states them, one event at a time in plain dicts."""

import time
from itertools import pairwise
from statistics import median_low

import reference

MAX_SKEW_S = 60


class ReferenceWatermark:
    def __init__(self, ttl):
        self.ttl, self.value, self.timestamps, self.untimed_since = ttl, None, [], None

    def is_expired(self, ts):
        return self.value is not None and ts <= self.value - self.ttl

    def observe_edge(self, ts, record_ts):
        """Returns the edge's time, or None if it waits for the watermark to start."""
        arrival = record_ts or time.time()
        if ts is not None and ts <= arrival + MAX_SKEW_S:
            if not self.is_expired(ts):
                self._observe_timestamp(min(ts, arrival))
            return ts
        if record_ts is None:
            return self.value
        self.untimed_since = self.untimed_since or record_ts
        if record_ts - self.untimed_since >= self.ttl:
            self.value = max(self.value or record_ts, record_ts)
        return record_ts

    def _observe_timestamp(self, ts):
        self.timestamps.append(ts)
        sample, previous = self.timestamps[-100:], self.value
        is_warming_up = len(sample) < 20
        median = median_low(sample)
        spread = 2 * (median - sorted(sample)[len(sample) // 10])
        clusters = split_at_gaps(sample, self.ttl if is_warming_up else min(max(spread, self.ttl / 100), self.ttl / 2))
        (cluster,) = (cluster for cluster in clusters if median in cluster)
        if previous is not None or not is_warming_up or cluster[-1] - cluster[0] >= self.ttl:
            self.value = cluster[-1] if previous is None else max(previous, cluster[-1])
        if previous is None or self.value > previous:
            self.untimed_since = None


def split_at_gaps(timestamps, max_gap):
    clusters = [[min(timestamps)]]
    for earlier, later in pairwise(sorted(timestamps)):
        if later - earlier > max_gap:
            clusters.append([])
        clusters[-1].append(later)
    return clusters


def get_edge_identity(event, directed_types):
    (identity,) = reference.build_graph([event | {"src": "0", "dst": "1"}], directed_types).edges
    endpoints = event["src"], event["dst"]
    return (*(endpoints if identity[2] in directed_types else sorted(endpoints)), *identity[2:])


def apply_window(events, ttl, directed_types=(), record_timestamps=None):
    """Events that give a graph without a window what `events` give one with it. Times are in seconds."""
    watermark, times, kept = ReferenceWatermark(ttl), {}, []
    for event, record_ts in zip(events, record_timestamps or [None] * len(events), strict=True):
        if event["op"] != "edge":
            kept.append(event)
            live_edges = (
                reference.build_graph(kept, directed_types).edges if event["op"].startswith("delete") else times
            )
            times = {edge: ts for edge, ts in times.items() if edge in live_edges}
            continue
        edge, ts = get_edge_identity(event, directed_types), watermark.observe_edge(event.get("ts"), record_ts)
        if not watermark.is_expired(ts):
            kept.append(event)
            times[edge] = max((known for known in (ts, times.get(edge)) if known is not None), default=None)
        times = {edge: watermark.value if ts is None else ts for edge, ts in times.items()}
    expired = [edge for edge, ts in times.items() if watermark.is_expired(ts)]
    kept += [{"op": "delete_edge", **dict(zip(("src", "dst", "type", "key"), edge, strict=True))} for edge in expired]
    return kept + _build_isolated_node_deletions(kept, directed_types)


def _build_isolated_node_deletions(events, directed_types):
    graph = reference.build_graph(events, directed_types)
    declared = reference.build_graph([event for event in events if "id" in event and not event.get("transient")])
    linked = {node for edge in graph.edges for node in edge[:2]}
    return [{"op": "delete_node", "id": node} for node in graph.features.keys() - linked - declared.features.keys()]
