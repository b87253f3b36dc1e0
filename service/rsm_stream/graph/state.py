"""The graph that the applied events describe: nodes, features, labels and edges."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from rsm_stream import limits
from rsm_stream.errors import InvalidEventError
from rsm_stream.events import DeleteEdge, DeleteNode, Edge, Event, Label, Node, Rejection, to_timestamp_ms
from rsm_stream.graph import adjacency
from rsm_stream.graph.adjacency import DELETE_EDGE, DELETE_NODE, EDIT_DTYPE, PUT_EDGE, PUT_NODE, REMOVED, SKIP
from rsm_stream.graph.features import FeatureStore
from rsm_stream.graph.index import NodeIndex
from rsm_stream.graph.watermark import NO_TIMESTAMP
from rsm_stream.graph.window import SlidingWindow
from rsm_stream.numeric.arrays import Doubles, Flags, Ints, Longs, Records, ensure_capacity
from rsm_stream.settings import GraphSettings, parse_duration_s

UNTYPED = ""
_BULK_BATCH_SIZE = 1_000_000
EDGE_TYPE_LIMIT_MESSAGE = (
    f"the graph already has {limits.MAX_EDGE_TYPE_COUNT:,} edge types, which is the limit; use 'key' for ids"
)


class EdgeType(NamedTuple):
    number: int
    directed: bool


class EdgeTag(int):
    """Identifies a stored edge in place of its key, whose text is not kept."""


def compute_edge_tag(type_name: str, key: str | int) -> int:
    """Return a 64-bit hash of an edge's type and key, or 0 if it has neither."""
    if type(key) is EdgeTag:
        return key
    return xxh3_64_intdigest(f"{len(type_name)}:{type_name}{key}".encode()) if type_name or key != "" else 0


class EdgeTypeRegistry:
    def __init__(self, directed_types: Collection[str]) -> None:
        self.directed_types = frozenset(directed_types)
        self.by_name = {UNTYPED: EdgeType(0, directed=False)}

    def assign_identities(self, events: Sequence[Edge | DeleteEdge], edits: Records) -> None:
        """Set each edit's tag and type, and sort undirected endpoints. An edit past the type limit becomes SKIP."""
        is_directed = np.zeros(len(edits), np.bool_)
        if indices := [index for index, event in enumerate(events) if event.type is not None or event.key is not None]:
            tags, types = zip(*(self._get_identity(events[index]) for index in indices), strict=True)
            edits["tag"][indices] = np.array(tags, np.uint64)
            edits["type"][indices], is_directed[indices] = zip(*types, strict=True)
            edits["op"][edits["type"] > limits.MAX_EDGE_TYPE_COUNT] = SKIP
        _sort_endpoints(edits, is_directed)

    def find_or_add_type(self, name: str) -> EdgeType:
        """Return the type called `name`. A type past the limit gets a number, but is not registered."""
        if (edge_type := self.by_name.get(name)) is None:
            edge_type = EdgeType(len(self.by_name), name in self.directed_types)
            if edge_type.number <= limits.MAX_EDGE_TYPE_COUNT:
                self.by_name[name] = edge_type
        return edge_type

    def _get_identity(self, event: Edge | DeleteEdge) -> tuple[int, EdgeType]:
        name = UNTYPED if event.type is None else str(event.type)
        tag = compute_edge_tag(name, "" if event.key is None else event.key)
        # A deletion of an unknown type registers none. No edge has its tag, so it deletes nothing.
        return tag, self.by_name.get(name) or self.find_or_add_type(UNTYPED if isinstance(event, DeleteEdge) else name)


def _sort_endpoints(edits: Records, is_directed: Flags) -> None:
    """Put the lower node of each undirected edge in `src`."""
    src, dst = edits["src"], edits["dst"]
    is_reversed = (src > dst) & ~is_directed
    src[:], dst[:] = np.where(is_reversed, dst, src), np.where(is_reversed, src, dst)


class PartialDelete(DeleteNode):
    """Replaces a `delete_node` that arrived after newer events of its node, and removes only the older attributes."""

    features: list[str]
    deletes_label: bool
    is_transient: bool  # whether only edges are newer, so that the node leaves a window with them


_OPS: dict[type, int] = {Edge: PUT_EDGE, DeleteEdge: DELETE_EDGE, DeleteNode: DELETE_NODE}
_OPS |= dict.fromkeys((Node, Label, PartialDelete), PUT_NODE)


@dataclass
class GraphDelta:
    """What one batch changed. A node in it may have been deleted by the end of the batch."""

    edge_edits: Records  # EDIT_DTYPE, one per event, then the window's own
    edge_changes: Records = field(init=False)  # CHANGE_DTYPE
    updated_nodes: set[int] = field(default_factory=set)  # created, deleted, or given other features or a type
    relabelled_nodes: set[int] = field(default_factory=set)  # deleted ones too
    deleted_ids: list[str] = field(default_factory=list)
    new_edge_types: dict[str, EdgeType] = field(default_factory=dict)
    rejections: list[Rejection] = field(default_factory=list)
    self_loop_count: int = 0
    late_count: int = 0  # edges that had expired when they arrived


@dataclass
class ChangeCounts:
    label_count: int = 0
    feature_count: int = 0
    edge_count: int = 0


class GraphState:
    def __init__(self, settings: GraphSettings) -> None:
        self.settings = settings
        self.nodes = NodeIndex()
        self.node_types: dict[int, str] = {}
        self._has_predict_type = np.zeros(0, np.bool_)
        self.features = FeatureStore()
        self.labels: dict[int, str] = {}
        self.labelled = np.zeros(0, np.bool_)
        self.class_sizes: Counter[str] = Counter()
        self.adjacency = adjacency.Adjacency()
        edge_ttl = settings.edge_ttl
        self.window = None if edge_ttl is None else SlidingWindow(self.adjacency, parse_duration_s(edge_ttl))
        self.declared = np.zeros(0, np.bool_)  # in a window: named by a node or label event, so it outlives its edges
        self.edge_types = EdgeTypeRegistry(settings.directed_types)
        self.change_counts = ChangeCounts()

    @property
    def row_count(self) -> int:
        return self.nodes.row_count

    @property
    def alive(self) -> Flags:
        return self.adjacency.alive

    @property
    def classified(self) -> Flags:
        """The live nodes that get a prediction."""
        return self._has_predict_type if self.settings.predict_types else self.alive

    def apply_events(self, events: Sequence[Event], default_times_ms: Sequence[int] | int = 0) -> GraphDelta:
        """Apply events in order. Edge events never depend on the others, so each kind is prepared in bulk.

        Args:
            events: Decoded events. One that exceeds a limit is skipped and listed in the result's `rejections`.
            default_times_ms: The timestamps of the events' records, or 0 where there is no record.
        """
        edits = np.zeros(len(events), EDIT_DTYPE)
        edits["op"] = np.frombuffer(bytes(map(_OPS.__getitem__, map(type, events))), np.uint8)
        edits["time_ms"] = default_times_ms if self.window is None else NO_TIMESTAMP
        delta = GraphDelta(edits)
        is_edge_event = edits["op"] <= DELETE_EDGE
        edge_events: Sequence[Any] = events if is_edge_event.all() else list(compress(events, is_edge_event.tolist()))
        edge_positions, positions = np.flatnonzero(is_edge_event), np.flatnonzero(~is_edge_event).tolist()
        node_events: list[Any] = [events[position] for position in positions]

        ids = [event.src for event in edge_events] + [event.dst for event in edge_events]
        rows, created = self.nodes.find_or_add_nodes(ids + [event.id for event in node_events])
        endpoints, nodes = rows[: len(ids)].reshape(2, -1), rows[len(ids) :]
        self.reserve_nodes()
        edits["src"][edge_positions], edits["dst"][edge_positions] = endpoints
        edits["src"][positions] = edits["dst"][positions] = nodes
        self._prepare_edges(edge_events, edge_positions, delta)
        for position, node, event in zip(positions, nodes.tolist(), node_events, strict=True):
            try:
                self._apply_to_node(node, event, delta)
            except InvalidEventError as error:
                edits["op"][position] = SKIP
                delta.rejections.append(Rejection(position, str(error), error.code))

        if self.window is None:
            delta.edge_changes = self.adjacency.apply_edits(edits)
        else:
            delta.edge_edits, delta.edge_changes, delta.late_count = self.window.apply_edits(edits, default_times_ms)
            self._delete_isolated_nodes(created, delta)
        changes = delta.edge_changes
        self.change_counts.edge_count += int(np.count_nonzero(changes["before"] != changes["after"]))
        delta.updated_nodes.update(created)
        if delta.updated_nodes:
            updated = to_node_array(delta.updated_nodes)
            self.nodes.release_nodes(np.sort(updated[~self.alive[updated]]))
        return delta

    def load_edges(
        self,
        node_ids: list[str],
        endpoints: Ints,
        order: Longs,
        weights: Doubles | None,
        types: NDArray[np.object_] | None,
        keys: NDArray[np.object_] | None,
    ) -> None:
        """Apply columns of edges as their events would be, but several times faster. The graph must have no window.

        Args:
            node_ids: The ids of the nodes.
            endpoints: (edge_count, 2) indices into `node_ids`.
            order: The rows, in the order to apply them.
            weights: Each edge's weight, or NaN for the default.
            types: Each edge's type, or "" for none.
            keys: Each edge's key, or "" for none.
        """
        nodes, _ = self.nodes.find_or_add_nodes(node_ids)
        self.reserve_nodes()
        for start in range(0, len(order), _BULK_BATCH_SIZE):
            rows = order[start : start + _BULK_BATCH_SIZE]
            names = [UNTYPED] * len(rows) if types is None else types[rows].tolist()
            numbers = {name: self.edge_types.find_or_add_type(name).number for name in dict.fromkeys(names)}
            if max(numbers.values()) > limits.MAX_EDGE_TYPE_COUNT:
                raise InvalidEventError(EDGE_TYPE_LIMIT_MESSAGE, "graph_limit")
            edits = np.zeros(len(rows), EDIT_DTYPE)
            edits["op"], edits["type"] = PUT_EDGE, np.fromiter(map(numbers.__getitem__, names), np.intp, len(rows))
            edits["src"], edits["dst"] = nodes[endpoints[rows].T]
            edits["weight"] = 1 if weights is None else np.nan_to_num(weights[rows], nan=1)
            if keys is not None:
                edits["tag"] = np.fromiter(map(compute_edge_tag, names, keys[rows].tolist(), strict=True), np.uint64)
            elif types is not None:
                tags = {name: compute_edge_tag(name, "") for name in numbers}
                edits["tag"] = np.fromiter(map(tags.__getitem__, names), np.uint64, len(rows))
            is_directed = np.array([edge_type.directed for edge_type in self.edge_types.by_name.values()])
            _sort_endpoints(edits, is_directed[edits["type"]])
            self.change_counts.edge_count += len(self.adjacency.apply_edits(edits))
        self.alive[nodes] = True

    def reserve_nodes(self) -> None:
        """Grow the per-node arrays to cover every row that `nodes` has allocated."""
        self.adjacency.reserve_nodes(self.row_count)
        self.features.reserve_nodes(self.row_count)
        self.declared = ensure_capacity(self.declared, self.row_count)
        self.labelled = ensure_capacity(self.labelled, self.row_count)
        self._has_predict_type = ensure_capacity(self._has_predict_type, self.row_count)

    def set_node_type(self, node: int, name: str) -> None:
        self.node_types[node], self._has_predict_type[node] = name, name in self.settings.predict_types

    def set_label(self, node: int, label: str | None) -> bool:
        """Returns whether the label changed."""
        if (old := self.labels.get(node)) == label:
            return False
        if old is not None:
            del self.labels[node]
            self.class_sizes[old] -= 1
            if not self.class_sizes[old]:
                del self.class_sizes[old]
        if label is not None:
            self.labels[node] = label
            self.class_sizes[label] += 1
        self.labelled[node] = label is not None
        return True

    def _prepare_edges(self, events: Sequence[Edge | DeleteEdge], positions: Longs, delta: GraphDelta) -> None:
        if not events:
            return
        edits = delta.edge_edits if len(events) == len(delta.edge_edits) else delta.edge_edits[positions]
        weights = [event.weight for event in events]
        all_default = weights.count(None) == len(weights)
        edits["weight"] = 1 if all_default else [1 if weight is None else weight for weight in weights]
        if times := {index: to_timestamp_ms(event.ts) for index, event in enumerate(events) if event.ts is not None}:
            edits["time_ms"][list(times)] = list(times.values())

        type_count = len(self.edge_types.by_name)
        self.edge_types.assign_identities(events, edits)
        delta.new_edge_types = dict(islice(self.edge_types.by_name.items(), type_count, None))
        rejected = positions[edits["op"] == SKIP].tolist()
        delta.rejections += [Rejection(position, EDGE_TYPE_LIMIT_MESSAGE, "graph_limit") for position in rejected]
        delta.self_loop_count = int(np.count_nonzero((edits["src"] == edits["dst"]) & (edits["op"] == PUT_EDGE)))
        if edits is not delta.edge_edits:
            delta.edge_edits[positions] = edits

    def _apply_to_node(self, node: int, event: Node | Label | DeleteNode, delta: GraphDelta) -> None:
        if isinstance(event, DeleteNode):
            if isinstance(event, PartialDelete):
                self._delete_attributes(node, event, delta)
            else:
                self._delete_node(node, delta)
            return
        label = None if event.label is None else str(event.label)
        max_classes = self.settings.max_classes
        if label is not None and label not in self.class_sizes and self._count_other_classes(node) >= max_classes:
            raise InvalidEventError(format_class_limit_error(label, max_classes), "graph_limit")
        if isinstance(event, Node):
            if event.features is not None and self.features.merge_features(node, event.features):
                self.change_counts.feature_count += 1
                delta.updated_nodes.add(node)
            if event.type is not None and self.node_types.get(node) != str(event.type):
                self.set_node_type(node, str(event.type))
                delta.updated_nodes.add(node)
        if self.window is not None and not self.declared[node] and not _is_transient(event):
            self.declared[node] = True
            delta.updated_nodes.add(node)
        if label is None and isinstance(event, Node):
            return
        if self.set_label(node, label):
            self.change_counts.label_count += 1
            delta.relabelled_nodes.add(node)

    def _delete_isolated_nodes(self, created: list[int], delta: GraphDelta) -> None:
        """Delete the undeclared nodes that have no edge left."""
        removed = delta.edge_changes["edit"] == REMOVED
        endpoints = (delta.edge_changes[end][removed] for end in ("src", "dst"))
        recreated = self.nodes.find_nodes(delta.deleted_ids)
        nodes = np.concatenate((*endpoints, recreated, np.array(created, np.int32)))
        is_isolated = self.alive[nodes] & ~self.declared[nodes] & (self.adjacency.neighbours.degrees[nodes] == 0)
        if is_isolated.any():
            new = set(created)
            for node in np.unique(nodes[is_isolated]).tolist():
                self.alive[node] = False
                self._delete_node(node, delta)
                if node in new:
                    delta.deleted_ids.pop()  # it was never published, so it needs no tombstone

    def _count_other_classes(self, node: int) -> int:
        return len(self.class_sizes) - (node in self.labels and self.class_sizes[self.labels[node]] == 1)

    def _delete_attributes(self, node: int, event: PartialDelete, delta: GraphDelta) -> None:
        self.change_counts.feature_count += self.features.merge_features(node, dict.fromkeys(event.features))
        if event.deletes_label and self.set_label(node, None):
            self.change_counts.label_count += 1
            delta.relabelled_nodes.add(node)
        self.declared[node] &= not event.is_transient
        delta.updated_nodes.add(node)

    def _delete_node(self, node: int, delta: GraphDelta) -> None:
        self.change_counts.label_count += self.set_label(node, None)
        self.features.clear_features(node)
        self.node_types.pop(node, None)
        self._has_predict_type[node] = self.declared[node] = False
        delta.updated_nodes.add(node)
        delta.relabelled_nodes.add(node)
        delta.deleted_ids.append(self.nodes.ids[node])


def format_class_limit_error(label: str, max_classes: int) -> str:
    return (
        f"the label {label!r} would be class number {max_classes + 1}, past max_classes; "
        "raise that setting if these really are classes and not ids"
    )


def _is_transient(event: Node | Label) -> bool:
    return isinstance(event, Node) and bool(event.transient) and event.label is None


def to_node_array(nodes: set[int]) -> Ints:
    return np.fromiter(nodes, np.int32, len(nodes))
