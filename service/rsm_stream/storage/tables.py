"""Encodes a graph's changes as table writes, and loads a graph from its tables.

docs/architecture.md describes the layout.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from rsm_stream.backends.base import StateStore, TableName, TableWrites
from rsm_stream.engine.emitter import JsonProbabilityEncoder
from rsm_stream.engine.engine import Engine
from rsm_stream.errors import build_corrupt_state_error
from rsm_stream.graph.adjacency import EDIT_DTYPE, PUT_EDGE, REMOVED
from rsm_stream.graph.state import ChangeCounts, EdgeType, GraphDelta, GraphState
from rsm_stream.graph.watermark import Watermark
from rsm_stream.ingest.deletions import ORIGIN_DTYPE, DeletionTracker, NodeDeletion, OriginTracker
from rsm_stream.models.base import Model
from rsm_stream.models.registry import create_empty_model, deserialise_model
from rsm_stream.numeric.arrays import Records, ensure_capacity
from rsm_stream.predictions import Prediction
from rsm_stream.settings import GraphSettings
from rsm_stream.storage.checkpoint import Checkpoint, GraphSizes

MODEL_FIELD, _WATERMARK_FIELD = b"current", b"clock"

_EDGE_KEY = np.dtype([("src", "<u4"), ("dst", "<u4"), ("tag", "<u8")])
_EDGE_VALUE = np.dtype([("weight", "<f4"), ("type", "<u2"), ("time_ms", "<i8")])
_EDGE_VALUE_WITH_ORIGIN = np.dtype([*_EDGE_VALUE.descr, ("origin", ORIGIN_DTYPE)])


class _StoredNode(msgspec.Struct, array_like=True, gc=False):
    row: int
    type: str | None
    features: dict[str, float | bytes | list[str]]
    transient: bool = False


_pack = msgspec.msgpack.Encoder().encode
_unpack_node = msgspec.msgpack.Decoder(_StoredNode).decode
_unpack_deletion = msgspec.msgpack.Decoder(NodeDeletion).decode
decode_prediction = msgspec.json.Decoder(Prediction).decode

ComputeExecutor = Callable[..., Awaitable[Any]]  # calls a function with arguments, outside the event loop


def get_graph_sizes(state: GraphState) -> GraphSizes:
    return GraphSizes(len(state.nodes), state.adjacency.edge_count, len(state.labels), len(state.class_sizes))


def build_table_writes(delta: GraphDelta, state: GraphState, edge_origins: Records | None = None) -> TableWrites:
    """Return the table writes for one delta.

    Args:
        delta: The most recent change of `state`.
        state: The graph.
        edge_origins: An ORIGIN_DTYPE by edge number, for a graph with several partitions.
    """
    ids, alive = state.nodes.ids, state.alive
    nodes: dict[bytes, bytes | None] = dict.fromkeys(map(str.encode, delta.deleted_ids))
    labels = nodes.copy()
    for node in delta.updated_nodes:
        if alive[node]:
            stored = (node, state.node_types.get(node), state.features.get_features(node))
            transient = state.window is not None and not state.declared[node]
            nodes[ids[node].encode()] = _pack((*stored, True) if transient else stored)
    for node in delta.relabelled_nodes:
        if alive[node]:
            labels[ids[node].encode()] = state.labels[node].encode() if node in state.labels else None
    return {
        "nodes": nodes,
        "labels": labels,
        "edges": _encode_edge_changes(delta, edge_origins),
        "edge_types": {name.encode(): _pack(edge_type) for name, edge_type in delta.new_edge_types.items()},
        "window": {} if state.window is None else {_WATERMARK_FIELD: state.window.watermark.to_bytes()},
    }


def build_tracker_writes(deletions: DeletionTracker, origins: OriginTracker) -> TableWrites:
    """Take the pending changes of `deletions` and `origins`, and return them as table writes."""
    return {
        "deletions": {node_id.encode(): value and _pack(value) for node_id, value in deletions.take_changes().items()},
        "origins": {node_id.encode(): value for node_id, value in origins.take_changes().items()},
    }


def _encode_edge_changes(delta: GraphDelta, edge_origins: Records | None) -> dict[bytes, bytes | None]:
    changes = delta.edge_changes
    names = _repack_records(changes, _EDGE_KEY).view(f"V{_EDGE_KEY.itemsize}").tolist()
    values = _repack_records(delta.edge_edits, _EDGE_VALUE).view(f"V{_EDGE_VALUE.itemsize}")[changes["edit"]]
    if edge_origins is not None:
        extended = np.empty(len(changes), [("value", values.dtype), ("origin", ORIGIN_DTYPE)])
        extended["value"], extended["origin"] = values, edge_origins[changes["edge"]]
        values = extended.view(f"V{extended.itemsize}")
    values = values.astype(object)
    values[changes["edit"] == REMOVED] = None
    return dict(zip(names, values.tolist(), strict=True))  # an edge's last change wins


def _repack_records(records: Any, dtype: np.dtype[Any]) -> Any:
    packed = np.empty(len(records), dtype)
    for name in dtype.names or ():
        packed[name] = records[name]
    return packed


@dataclass
class LoadedGraph:
    engine: Engine  # every node is still to be scored; predictions use the JSON encoder
    orphan_ids: list[str]  # ids that have a stored prediction but no node
    deletions: dict[str, NodeDeletion]
    edge_origins: Records  # ORIGIN_DTYPE by edge number, up to the last edge that has one
    attribute_origins: dict[str, bytes]


async def load_stored_graph(
    store: StateStore, checkpoint: Checkpoint, graph: str, settings: GraphSettings, compute: ComputeExecutor
) -> LoadedGraph:
    """Load a graph in chunks. The caller must exclude concurrent writes.

    Args:
        store: The graph's tables.
        checkpoint: The stored checkpoint, whose sizes and model id the tables must match.
        graph: The graph's name, for error messages.
        settings: The settings to run the graph with.
        compute: Runs the decoding outside the event loop.

    Raises:
        CorruptStateError: If a table is undecodable or does not match `checkpoint`.
    """
    loader = _GraphLoader(GraphState(settings))

    async def load_table(table: TableName, load_fields: Callable[[dict[bytes, bytes]], None]) -> None:
        async for fields in store.scan_table(table):
            try:
                await compute(load_fields, fields)
            except (msgspec.DecodeError, ValueError, LookupError) as error:
                raise build_corrupt_state_error(graph, f"its {table} table cannot be read ({error})") from None

    await load_table("edge_types", loader.load_edge_types)
    await load_table("nodes", loader.load_nodes)
    loader.state.nodes.rebuild_free_list(loader.state.alive)
    await load_table("labels", loader.load_labels)
    await load_table("window", loader.load_watermark)
    await load_table("edges", loader.load_edges)
    await load_table("deletions", loader.load_deletions)
    await load_table("origins", loader.load_attribute_origins)
    await load_table("model", loader.load_model)
    actual, expected = (get_graph_sizes(loader.state), loader.model.id), (checkpoint.sizes, checkpoint.model_id)
    if actual != expected:
        raise build_corrupt_state_error(
            graph, f"it holds {actual[0]} and model {actual[1]}, not {expected[0]} and model {expected[1]}"
        )
    loader.state.change_counts = ChangeCounts(*checkpoint.unfitted_changes)
    engine = await compute(Engine, loader.state, loader.model, JsonProbabilityEncoder, loader.model_settings)
    orphan_ids: list[str] = []

    def load_predictions(fields: dict[bytes, bytes]) -> None:
        orphan_ids.extend(engine.emitter.restore_predictions(list(map(decode_prediction, fields.values()))))

    await load_table("predictions", load_predictions)
    return LoadedGraph(engine, orphan_ids, loader.deletions, loader.edge_origins, loader.attribute_origins)


class _GraphLoader:
    def __init__(self, state: GraphState) -> None:
        self.state, self.model_settings = state, state.settings
        self.model: Model = create_empty_model()
        self.edge_origins = np.zeros(0, ORIGIN_DTYPE)
        self.deletions, self.attribute_origins = dict[str, NodeDeletion](), dict[str, bytes]()

    def load_edge_types(self, fields: dict[bytes, bytes]) -> None:
        for name, value in fields.items():
            self.state.edge_types.by_name[name.decode()] = msgspec.msgpack.decode(value, type=EdgeType)

    def load_nodes(self, fields: dict[bytes, bytes]) -> None:
        state, stored = self.state, list(map(_unpack_node, fields.values()))
        rows = [node.row for node in stored]
        state.nodes.restore_nodes(list(map(bytes.decode, fields)), rows)
        state.reserve_nodes()
        state.alive[rows] = True
        state.declared[rows] = [not node.transient for node in stored]
        for node in stored:
            if node.type is not None:
                state.set_node_type(node.row, node.type)
            if node.features:
                state.features.merge_features(node.row, node.features)

    def load_labels(self, fields: dict[bytes, bytes]) -> None:
        rows = self.state.nodes.find_nodes(list(map(bytes.decode, fields)))
        self._require_nodes(rows)
        for row, label in zip(rows.tolist(), fields.values(), strict=True):
            self.state.set_label(row, label.decode())
        self.state.declared[rows] = True  # the label may predate the window

    def load_watermark(self, fields: dict[bytes, bytes]) -> None:
        if self.state.window is not None:
            self.state.window.watermark = Watermark.from_bytes(fields[_WATERMARK_FIELD])

    def load_edges(self, fields: dict[bytes, bytes]) -> None:
        names = np.frombuffer(b"".join(fields), _EDGE_KEY)
        self._require_nodes(np.append(names["src"], names["dst"]))
        edits = np.zeros(len(fields), EDIT_DTYPE)
        edits["src"], edits["dst"], edits["tag"], edits["op"] = names["src"], names["dst"], names["tag"], PUT_EDGE
        if not set(map(len, fields.values())) <= {_EDGE_VALUE.itemsize, _EDGE_VALUE_WITH_ORIGIN.itemsize}:
            raise ValueError("a value has the wrong length")
        # A value with no origin is padded with zeros.
        values = np.array(list(fields.values()), f"S{_EDGE_VALUE_WITH_ORIGIN.itemsize}").view(_EDGE_VALUE_WITH_ORIGIN)
        edits["weight"], edits["type"], edits["time_ms"] = values["weight"], values["type"], values["time_ms"]
        if self.state.window is None:
            self.state.adjacency.apply_edits(edits)
        else:
            self.state.window.restore_edges(edits)
        if values["origin"]["partition_hash"].any():
            self.edge_origins = ensure_capacity(self.edge_origins, len(self.state.adjacency.edge_records))
            self.edge_origins[self.state.adjacency.find_edges(edits)] = values["origin"]

    def load_deletions(self, fields: dict[bytes, bytes]) -> None:
        self.deletions |= zip(map(bytes.decode, fields), map(_unpack_deletion, fields.values()), strict=True)

    def load_attribute_origins(self, fields: dict[bytes, bytes]) -> None:
        self.attribute_origins |= zip(map(bytes.decode, fields), fields.values(), strict=True)

    def load_model(self, fields: dict[bytes, bytes]) -> None:
        self.model, self.model_settings = deserialise_model(fields[MODEL_FIELD])

    def _require_nodes(self, rows: Any) -> None:
        if rows.min() < 0 or rows.max() >= self.state.row_count or not self.state.alive[rows].all():
            raise LookupError("it names a node that is not stored")
