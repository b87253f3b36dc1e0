"""A size-limited copy of a live graph, on which trials fit. It shares no memory with the engine."""

import secrets
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from typing import Any

from rsm_stream.engine.engine import Engine
from rsm_stream.events import Edge, Node
from rsm_stream.explorer import subgraphs
from rsm_stream.explorer.queries import QueryRateLimiter
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.state import GraphState
from rsm_stream.settings import GraphSettings

MAX_FULL_COPY_NODE_COUNT, COPY_SAMPLE_NODE_COUNT = 10_000, 6_000
MAX_COPY_EDGE_COUNT = 200_000
_SEED_COUNT = 600
_MAX_FEATURE_BYTES = 128 << 20
_DICT_ENTRY_BYTES = 100  # approximate
_MAX_QUERY_DURATION_S = 0.04
_MAX_CLASS_COUNT, _MAX_NUMERIC_CLASS_COUNT = 64, 12

CopiedFeatures = dict[str, float | bytes | list[str]]


@dataclass
class GraphCopy:
    graph: subgraphs.Subgraph
    labels: list[str | None]
    node_types: list[str | None]
    is_full_graph: bool
    features: list[CopiedFeatures] = field(default_factory=list)
    copy_id: str = field(default_factory=partial(secrets.token_hex, 8))

    @cached_property
    def feature_names(self) -> list[str]:
        """Feature names in descending order of frequency."""
        return [name for name, _ in Counter(name for features in self.features for name in features).most_common()]

    @cached_property
    def target_features(self) -> list[str]:
        """The single-valued categorical features, which a trial can use as its target."""
        values: dict[str, set[Any]] = {name: set() for name in self.feature_names}
        for features in self.features:
            for name, value in features.items():
                values[name].add(value if isinstance(value, float) else _to_label(value))
        return [name for name, distinct_values in values.items() if _is_categorical(distinct_values)]

    def build_state(
        self,
        settings: GraphSettings,
        target: str | None,
        ignored_features: Collection[str],
        node_ids: Collection[str] | None,
    ) -> GraphState:
        """Build the graph on which a trial fits.

        Args:
            settings: The settings of the new graph.
            target: A feature that replaces the label and is excluded from the inputs, or None.
            ignored_features: Further features to exclude.
            node_ids: The nodes to include, or None for all.
        """
        state, ids, excluded = GraphState(settings), self.graph.ids, {target, *ignored_features}
        is_included = [node_ids is None or node_id in node_ids for node_id in ids]
        labels = self.labels if target is None else [_to_label(features.get(target)) for features in self.features]
        nodes = []
        rows = zip(ids, self.node_types, self.features, labels, strict=True)
        for node_id, node_type, features, label in compress(rows, is_included):
            inputs: dict[str, Any] = {name: value for name, value in features.items() if name not in excluded}
            nodes.append(Node(id=node_id, type=node_type, features=inputs, label=label))
        state.apply_events(nodes)
        edges = [
            Edge(src=ids[src], dst=ids[dst], type=self.graph.edge_types[type_index][0] or None, weight=weight)
            for src, dst, type_index, weight in self.graph.edges.tolist()
            if is_included[src] and is_included[dst]
        ]
        state.apply_events(edges)
        return state


async def copy_graph(rate_limiter: QueryRateLimiter, node_ids: Sequence[str]) -> GraphCopy:
    """Copy a small graph completely, or a sample that contains `node_ids`. Features are read in short queries."""
    copy = await rate_limiter.run_query(partial(_copy_structure, node_ids))
    size_bytes = 0
    while len(copy.features) < len(copy.graph.ids) and size_bytes < _MAX_FEATURE_BYTES:
        remaining_ids = copy.graph.ids[len(copy.features) :]
        chunk, chunk_bytes = await rate_limiter.run_query(partial(_copy_feature_chunk, remaining_ids))
        copy.features += chunk
        size_bytes += chunk_bytes
    if (node_count := len(copy.features)) < len(copy.graph.ids):
        edges = copy.graph.edges
        edges = edges[(edges["src"] < node_count) & (edges["dst"] < node_count)]
        graph = copy.graph._replace(ids=copy.graph.ids[:node_count], edges=edges)
        return GraphCopy(graph, copy.labels[:node_count], copy.node_types[:node_count], False, copy.features)
    return copy


def _copy_structure(node_ids: Sequence[str], engine: Engine) -> GraphCopy:
    state = engine.state
    nodes = subgraphs.find_node_indices(state, node_ids)
    if is_small := len(state.nodes) <= MAX_FULL_COPY_NODE_COUNT:
        nodes = subgraphs.concatenate_unique(nodes, subgraphs.get_live_nodes(state))
    else:
        nodes = subgraphs.sample_nodes(state, nodes, COPY_SAMPLE_NODE_COUNT, _SEED_COUNT)
    graph = subgraphs.extract_subgraph(state, nodes, MAX_COPY_EDGE_COUNT, 2 * MAX_COPY_EDGE_COUNT)
    labels, node_types = list(map(state.labels.get, nodes.tolist())), list(map(state.node_types.get, nodes.tolist()))
    return GraphCopy(graph, labels, node_types, is_small and graph.is_complete)


def _copy_feature_chunk(node_ids: list[str], engine: Engine) -> tuple[list[CopiedFeatures], int]:
    """Return the features of a prefix of `node_ids`, and their size in bytes."""
    chunk: list[CopiedFeatures] = []
    size_bytes, deadline = 0, time.thread_time() + _MAX_QUERY_DURATION_S
    for node in engine.state.nodes.find_nodes(node_ids).tolist():
        chunk.append({} if node == UNKNOWN_NODE else engine.state.features.get_features(node))
        size_bytes += sum(map(_estimate_size_bytes, chunk[-1].values()))
        if time.thread_time() > deadline or size_bytes > _MAX_FEATURE_BYTES // 8:
            break
    return chunk, size_bytes


def _estimate_size_bytes(value: float | bytes | list[str]) -> int:
    if isinstance(value, float):
        return _DICT_ENTRY_BYTES
    return len(value) * (1 if isinstance(value, bytes) else _DICT_ENTRY_BYTES)


def _to_label(value: float | bytes | list[str] | None) -> str | None:
    if isinstance(value, float):
        return f"{value:.7g}"
    return value[0] if isinstance(value, list) and len(value) == 1 else None


def _is_categorical(values: set[Any]) -> bool:
    is_numeric = any(isinstance(value, float) for value in values)
    return None not in values and 2 <= len(values) <= (_MAX_NUMERIC_CLASS_COUNT if is_numeric else _MAX_CLASS_COUNT)
