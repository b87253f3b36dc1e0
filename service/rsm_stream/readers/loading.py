"""Loads graph files into a `GraphState`, or converts them to a stream in time order for progressive evaluation."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from rsm_stream import limits
from rsm_stream.engine.engine import Engine
from rsm_stream.errors import InvalidEventError, RsmError, format_names
from rsm_stream.events import Edge, Event, Label, Node
from rsm_stream.graph.state import GraphState
from rsm_stream.readers.edge_list import EdgeList
from rsm_stream.readers.event_batches import FileBatch, Note
from rsm_stream.readers.graph_files import GraphFiles
from rsm_stream.settings import GraphSettings


def load_graph_files(
    files: GraphFiles, target: GraphState | Engine, state: GraphState, progress: Callable[[str], None] = lambda _: None
) -> list[Note]:
    """Apply every event of `files`, and return notes that summarise the graph.

    Args:
        files: The opened input.
        target: `state`, or an engine over it.
        state: The graph to fill.
        progress: Called with a progress message after each batch.

    Raises:
        RsmError: If an event is rejected. The message has its file location.
    """
    batches: Iterator[FileBatch] = files.iter_batches()
    if (edges := files.edges) and target is state and state.window is None:
        _load_edges(edges, state)
        batches = files.iter_node_batches()
    event_count = self_loop_count = 0
    for batch in batches:
        delta = target.apply_events(batch.events)
        for index, reason in delta.rejections:
            raise RsmError(f"{batch.format_location(index)}: {reason}")
        event_count, self_loop_count = event_count + len(batch.events), self_loop_count + delta.self_loop_count
        progress(f"{event_count:,} rows read")
    return _summarise_graph(state, edges, self_loop_count)


def _load_edges(edges: EdgeList, state: GraphState) -> None:
    order = edges.argsort_by_time()
    try:
        state.load_edges(edges.ids.tolist(), edges.endpoints, order, edges.weights, edges.types, edges.keys)
    except InvalidEventError:
        raise RsmError(f"{edges.name} exceeds the limit of {limits.MAX_EDGE_TYPE_COUNT:,} edge types.") from None


def _summarise_graph(state: GraphState, edges: EdgeList | None, self_loop_count: int) -> list[Note]:
    classes, duplicate_count = sorted(state.class_sizes), 0
    notes = [
        f"{len(state.nodes):,} nodes, {state.adjacency.edge_count:,} edges, {len(state.labels):,} labels in "
        f"{len(classes):,} class{'es' * (len(classes) != 1)}" + (f": {format_names(classes)}" if classes else "")
    ]
    if edges:
        self_loop_count = int(np.count_nonzero(edges.endpoints[:, 0] == edges.endpoints[:, 1]))
        row_count = len(edges.endpoints) - edges.duplicate_link_count
        duplicate_count = row_count - self_loop_count - state.adjacency.edge_count
    if self_loop_count:
        notes.append(f"{self_loop_count:,} self-loops add no edge")
    if edges and duplicate_count > 0 and state.settings.edge_ttl is None:
        notes.append(f"{duplicate_count:,} rows list an edge again, {edges.duplicate_description}, and it counts once")
    return list(map(Note, notes))


def iter_events_by_time(files: GraphFiles) -> Iterator[Event]:
    """Yield the events of `files` in time order, so that a model is scored without future data.

    A node event directly precedes the node's first edge. An undated label follows all edges with that edge's timestamp.
    """
    if files.edges is None or files.edges.times_s is None:
        raise RsmError("the edges have no times to replay them by. Name their column with --ts-column.")
    pending = _PendingNodes(files)
    current_time_s: float | None = None
    for edge in (event for batch in files.edges.iter_edge_batches() for event in batch.events):
        assert isinstance(edge, Edge)
        if isinstance(edge.ts, float) and edge.ts != current_time_s:
            yield from pending.pop_labels_before(edge.ts, current_time_s)
            current_time_s = edge.ts
        yield from pending.pop_node_events(str(edge.src))
        yield from pending.pop_node_events(str(edge.dst))
        yield edge
    for node_id in list(pending.node_events):
        yield from pending.pop_node_events(node_id)
    yield from pending.pop_labels_before(math.inf, current_time_s)


def _iter_nodes(files: GraphFiles) -> Iterator[Node]:
    return (event for batch in files.iter_node_batches() for event in batch.events if isinstance(event, Node))


class _PendingNodes:
    """Node and label events that have not been emitted yet."""

    def __init__(self, files: GraphFiles) -> None:
        self.node_events: dict[str, list[Node]] = {}
        self._undated_labels: dict[str, str | int] = {}
        self._dated_labels: list[tuple[float, str, str | int]] = []
        self._emitted_ids: list[str] = []
        for node in _iter_nodes(files):
            self.node_events.setdefault(str(node.id), []).append(replace(node, label=None, ts=None))
            if node.label is not None and isinstance(node.ts, float):
                self._dated_labels.append((node.ts, str(node.id), node.label))
            elif node.label is not None:
                self._undated_labels[str(node.id)] = node.label
        self._dated_labels.sort(reverse=True)

    def pop_node_events(self, node_id: str) -> list[Node]:
        if node_events := self.node_events.pop(node_id, []):
            self._emitted_ids.append(node_id)
        return node_events

    def pop_labels_before(self, time_s: float, current_time_s: float | None) -> Iterator[Event]:
        for node_id in filter(self._undated_labels.__contains__, self._emitted_ids):
            yield Label(id=node_id, label=self._undated_labels.pop(node_id), ts=current_time_s)
        self._emitted_ids.clear()
        while self._dated_labels and self._dated_labels[-1][0] < time_s:
            ts, node_id, label = self._dated_labels.pop()
            yield from self.pop_node_events(node_id)
            yield Label(id=node_id, label=label, ts=ts)


class BackgroundLabelReader:
    """Labels each unlabelled classified node with the background class, unless that class already has labels.

    When only positive labels exist, a ranking can be scored only against the remaining nodes.
    """

    def __init__(self, files: GraphFiles, settings: GraphSettings) -> None:
        self._label = settings.background_label
        self.ids: list[str] = []
        if self._label is None or files.edges is None:
            return
        types: dict[str, object] = dict.fromkeys(files.edges.ids.tolist())
        labels = {}
        for node in _iter_nodes(files):
            types[str(node.id)] = node.type or types.get(str(node.id))
            if node.label is not None:
                labels[str(node.id)] = node.label
        if self._label not in labels.values():
            predict_types = settings.predict_types
            classified = (node_id for node_id in types if not predict_types or types[node_id] in predict_types)
            self.ids = [node_id for node_id in classified if node_id not in labels]

    def get_notes(self) -> list[Note]:
        return [Note(f"to score against, the {len(self.ids):,} nodes with no label count as {self._label!r}")]

    def iter_batches(self) -> Iterator[FileBatch]:
        yield FileBatch([Node(id=node_id, label=self._label) for node_id in self.ids], lambda _: "--background-label")
