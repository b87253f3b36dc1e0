"""A weighted multigraph with edge insertion and removal in constant time, whatever a node's degree.

Each node has a block of slots in one pool, and each edge a slot in the blocks of both its endpoints. A hash index
finds an edge from its identity: its endpoints, in order, and a tag for its type and key.
"""

import mmap
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream.graph import index as hashing
from rsm_stream.graph.index import HASH_SHIFT, pack_entry, remove_entry, unpack_value, wrap_bucket
from rsm_stream.numeric.arrays import Flags, Hashes, Ints, Longs, Records, ensure_capacity
from rsm_stream.numeric.jit import inline_kernel, kernel, prefetch

BLOCK_DTYPE = np.dtype([("start", "i8"), ("degree", "i4"), ("capacity", "i4")])
# A slot's `relation` is twice the number of its edge's type, plus one at the edge's `dst`.
SLOT_DTYPE = np.dtype([("neighbour", "i4"), ("weight", "f4"), ("edge", "i4"), ("relation", "u2")])
_IDENTITY_FIELDS = [("src", "i4"), ("dst", "i4"), ("tag", "u8")]
EDGE_DTYPE = np.dtype([*_IDENTITY_FIELDS, ("src_slot", "i4"), ("dst_slot", "i4")])
# A requested operation. The adjacency ignores `time_ms`, which is for the window and the store.
EDIT_DTYPE = np.dtype([*_IDENTITY_FIELDS, ("time_ms", "i8"), ("weight", "f4"), ("type", "u2"), ("op", "u2")])
# An edge's weight change: `edit` indexes the edit or is REMOVED, and `edge` is its number. An absent edge has weight 0.
CHANGE_DTYPE = np.dtype(
    [*_IDENTITY_FIELDS, ("before", "f4"), ("after", "f4"), ("edit", "i4"), ("type", "i4"), ("edge", "i4")]
)
REMOVED = -1

PUT_EDGE, DELETE_EDGE, PUT_NODE, DELETE_NODE, SKIP = range(5)
# Indices into `EdgeStore.counters`.
LIVE_EDGE_COUNT, USED_SLOT_COUNT, USED_RECORD_COUNT, FREE_LIST_HEAD, CHANGE_COUNT = range(5)

_PREFETCH_DISTANCE = 8
_COPY_BUFFER_HEADROOM = 1.02  # for edges that are added between the buffer's allocation and the copy
# Other producers may give one tag to any number of edges, which would make one long probe sequence.
_MAX_EDGES_PER_TAG = 64


class NeighbourLists(NamedTuple):
    blocks: Records  # (node_count,) BLOCK_DTYPE
    slots: Records  # SLOT_DTYPE

    @classmethod
    def from_indptr(cls, indptr: Ints | Longs, slots: Records) -> NeighbourLists:
        """Wrap `slots` that are laid out as the entries of a CSR matrix."""
        blocks = np.zeros(len(indptr) - 1, BLOCK_DTYPE)
        blocks["start"], blocks["degree"] = indptr[:-1], np.diff(indptr)
        return cls(blocks, slots)

    @property
    def degrees(self) -> Ints:
        return self.blocks["degree"]

    def get_slots(self, node: int) -> Records:
        start, degree, _ = self.blocks[node].item()
        return self.slots[start : start + degree]

    def ensure_capacity(self, node_count: int) -> NeighbourLists:
        return self._replace(blocks=ensure_capacity(self.blocks, node_count))


class EdgeStore(NamedTuple):
    records: Records  # EDGE_DTYPE; free ones are chained through `src`
    hash_index: Hashes  # an index of the records
    counters: Longs


@inline_kernel
def _hash_edge(edge: Any) -> Any:
    mixed = ((np.uint64(edge.src) << HASH_SHIFT) | np.uint64(edge.dst)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> HASH_SHIFT) ^ edge.tag) * np.uint64(0xD6E8FEB86659FD93)
    return mixed >> HASH_SHIFT


@inline_kernel
def _find_bucket(edges: EdgeStore, identity: Any) -> Any:
    """Return the bucket that holds the edge, or the empty bucket where it belongs."""
    hashed = _hash_edge(identity)
    bucket = wrap_bucket(edges.hash_index, hashed)
    while edges.hash_index[bucket]:
        if edges.hash_index[bucket] >> HASH_SHIFT == hashed:
            edge = edges.records[unpack_value(edges.hash_index[bucket])]
            if edge.src == identity.src and edge.dst == identity.dst and edge.tag == identity.tag:
                break
        bucket = wrap_bucket(edges.hash_index, bucket + 1)
    return bucket


@inline_kernel
def _reserve_slot(graph: NeighbourLists, edges: EdgeStore, node: int) -> bool:
    block = graph.blocks[node]
    if block.degree < block.capacity:
        return True
    start, capacity = edges.counters[USED_SLOT_COUNT], max(4, 2 * block.degree)
    if start + capacity > len(graph.slots):
        return False
    for offset in range(block.degree):
        graph.slots[start + offset] = graph.slots[block.start + offset]
    block.start, block.capacity = start, capacity
    edges.counters[USED_SLOT_COUNT] += capacity
    return True


@inline_kernel
def _append_slot(graph: NeighbourLists, node: int, neighbour: int, number: Any, relation: int) -> Any:
    block = graph.blocks[node]
    slot = graph.slots[block.start + block.degree]
    slot.neighbour, slot.edge, slot.weight, slot.relation = neighbour, number, 0, relation
    block.degree += 1
    return block.degree - 1


@inline_kernel
def _remove_slot(graph: NeighbourLists, edges: EdgeStore, node: int, offset: int) -> None:
    block = graph.blocks[node]
    block.degree -= 1
    graph.slots[block.start + offset] = graph.slots[block.start + block.degree]
    moved = edges.records[graph.slots[block.start + offset].edge]
    if moved.src == node:
        moved.src_slot = offset
    else:
        moved.dst_slot = offset


@inline_kernel
def _record_change(edges: EdgeStore, changes: Records, edge: Any, slot: Any, weight: Any, edit: int) -> None:
    change = changes[edges.counters[CHANGE_COUNT]]
    change.src, change.dst, change.tag, change.edit = edge.src, edge.dst, edge.tag, edit
    change.before, change.after, change.type, change.edge = slot.weight, weight, slot.relation >> 1, slot.edge
    edges.counters[CHANGE_COUNT] += 1


@inline_kernel
def _insert_edge(graph: NeighbourLists, edges: EdgeStore, edit: Any, bucket: Any) -> None:
    number = edges.counters[FREE_LIST_HEAD]
    if number >= 0:
        edges.counters[FREE_LIST_HEAD] = edges.records[number].src
    else:
        number = edges.counters[USED_RECORD_COUNT]
        edges.counters[USED_RECORD_COUNT] += 1
    edge = edges.records[number]
    edge.src, edge.dst, edge.tag = edit.src, edit.dst, edit.tag
    edge.src_slot = _append_slot(graph, edit.src, edit.dst, number, 2 * edit.type)
    edge.dst_slot = _append_slot(graph, edit.dst, edit.src, number, 2 * edit.type + 1)
    edges.hash_index[bucket] = pack_entry(_hash_edge(edit), number)
    edges.counters[LIVE_EDGE_COUNT] += 1


@inline_kernel
def _put_edge(graph: NeighbourLists, edges: EdgeStore, edit: Any, edit_index: int, changes: Records) -> bool:
    bucket = _find_bucket(edges, edit)
    if not edges.hash_index[bucket]:
        if not (_reserve_slot(graph, edges, edit.src) and _reserve_slot(graph, edges, edit.dst)):
            return False
        _insert_edge(graph, edges, edit, bucket)
    edge = edges.records[unpack_value(edges.hash_index[bucket])]
    src_slot = graph.slots[graph.blocks[edge.src].start + edge.src_slot]
    dst_slot = graph.slots[graph.blocks[edge.dst].start + edge.dst_slot]
    _record_change(edges, changes, edge, src_slot, edit.weight, edit_index)
    src_slot.weight = dst_slot.weight = edit.weight
    return True


@inline_kernel
def _delete_edge(graph: NeighbourLists, edges: EdgeStore, identity: Any, changes: Records) -> None:
    bucket = _find_bucket(edges, identity)
    if not edges.hash_index[bucket]:
        return
    number = unpack_value(edges.hash_index[bucket])
    edge = edges.records[number]
    _record_change(
        edges, changes, edge, graph.slots[graph.blocks[edge.src].start + edge.src_slot], np.float32(0), REMOVED
    )
    _remove_slot(graph, edges, edge.src, edge.src_slot)
    _remove_slot(graph, edges, edge.dst, edge.dst_slot)
    remove_entry(edges.hash_index, bucket)
    edge.src, edges.counters[FREE_LIST_HEAD] = edges.counters[FREE_LIST_HEAD], number
    edges.counters[LIVE_EDGE_COUNT] -= 1


@kernel
def apply_edits(
    graph: NeighbourLists, edges: EdgeStore, alive: Flags, edits: Records, first: int, changes: Records
) -> int:
    """Apply `edits[first:]` in order, until the slot pool is full. Returns the index of the next edit."""
    for edit_index in range(first, len(edits)):
        if edit_index + 2 * _PREFETCH_DISTANCE < len(edits):
            far, near = edits[edit_index + 2 * _PREFETCH_DISTANCE], edits[edit_index + _PREFETCH_DISTANCE]
            prefetch(edges.hash_index, wrap_bucket(edges.hash_index, _hash_edge(far)))
            prefetch(graph.blocks, far.src)
            prefetch(graph.blocks, far.dst)
            prefetch(graph.slots, graph.blocks[near.src].start + graph.blocks[near.src].degree)
            prefetch(graph.slots, graph.blocks[near.dst].start + graph.blocks[near.dst].degree)
        edit = edits[edit_index]
        if edit.op == PUT_EDGE or edit.op == PUT_NODE:
            alive[edit.src] = alive[edit.dst] = True
            if edit.src != edit.dst and not _put_edge(graph, edges, edit, edit_index, changes):
                return edit_index
        elif edit.op == DELETE_EDGE:
            _delete_edge(graph, edges, edit, changes)
        elif edit.op == DELETE_NODE:
            alive[edit.src] = False
            block = graph.blocks[edit.src]
            while block.degree:
                _delete_edge(graph, edges, edges.records[graph.slots[block.start + block.degree - 1].edge], changes)
    return len(edits)


@kernel
def find_edges(edges: EdgeStore, records: Records, numbers: Ints) -> None:
    for index in range(len(records)):
        numbers[index] = unpack_value(edges.hash_index[_find_bucket(edges, records[index])])


@kernel
def copy_blocks(source: NeighbourLists, target: NeighbourLists) -> None:
    for node in range(len(target.blocks)):
        old, new = source.blocks[node], target.blocks[node]
        for offset in range(old.degree):
            target.slots[new.start + offset] = source.slots[old.start + offset]


class Adjacency:
    def __init__(self) -> None:
        self.neighbours = NeighbourLists(np.zeros(0, BLOCK_DTYPE), np.zeros(0, SLOT_DTYPE))
        self.alive = np.zeros(0, np.bool_)
        self._edges = EdgeStore(np.zeros(0, EDGE_DTYPE), hashing.create_hash_index(), np.zeros(5, np.int64))
        self._edges.counters[FREE_LIST_HEAD] = -1

    @property
    def edge_count(self) -> int:
        return int(self._edges.counters[LIVE_EDGE_COUNT])

    @property
    def edge_records(self) -> Records:
        """EDGE_DTYPE records by edge number. A removed edge's number is reused."""
        return self._edges.records

    def get_live_edges(self) -> Longs:
        hash_index = self._edges.hash_index
        return hash_index[hash_index > 0].astype(np.uint32).astype(np.int64) - 1

    def find_edges(self, records: Records) -> Ints:
        """Return the number of the edge with each record's `src`, `dst` and `tag`, or -1."""
        edges = np.empty(len(records), np.int32)
        find_edges(self._edges, records, edges)
        return edges

    def build_edits(self, edges: Ints | Longs, op: int, time_ms: int = 0) -> Records:
        """Return an edit with `op` and the current weight and type for each of the live `edges`."""
        records, edits = self.edge_records.take(edges), np.empty(len(edges), EDIT_DTYPE)
        slots = self.neighbours.slots.take(self.neighbours.blocks["start"][records["src"]] + records["src_slot"])
        edits["src"], edits["dst"], edits["tag"] = records["src"], records["dst"], records["tag"]
        edits["weight"], edits["type"] = slots["weight"], slots["relation"] >> 1
        edits["op"], edits["time_ms"] = op, time_ms
        return edits

    def reserve_nodes(self, node_count: int) -> None:
        if node_count > len(self.alive):
            self.alive = ensure_capacity(self.alive, node_count)
            self.neighbours = self.neighbours.ensure_capacity(node_count)

    def apply_edits(self, edits: Records) -> Records:
        """Apply EDIT_DTYPE records in order, and return a CHANGE_DTYPE record for each edge that was set or removed."""
        self._reserve_edges(len(edits))
        deleted_nodes = edits["src"][edits["op"] == DELETE_NODE]
        incident_count = self.neighbours.degrees[np.unique(deleted_nodes)].sum() if len(deleted_nodes) else 0
        changes = np.empty(2 * len(edits) + incident_count, CHANGE_DTYPE)
        self._edges.counters[CHANGE_COUNT] = next_index = 0
        while (next_index := apply_edits(self.neighbours, self._edges, self.alive, edits, next_index, changes)) < len(
            edits
        ):
            self._compact_slots(len(edits) - next_index)
        return changes[: self._edges.counters[CHANGE_COUNT]]

    def allocate_copy_buffer(self) -> Records:
        """Return slots with their pages mapped, which takes longer than the copy. Safe while the graph changes."""
        buffer = np.empty(int(2 * _COPY_BUFFER_HEADROOM * self.edge_count), SLOT_DTYPE)
        buffer.view(np.uint8)[:: mmap.PAGESIZE] = 0
        return buffer

    def copy_neighbours(self, node_count: int, buffer: Records | None = None) -> NeighbourLists:
        """Return a compact copy of the first `node_count` lists, in `buffer` if that is large enough."""
        degrees = self.neighbours.degrees[:node_count]
        if buffer is None or len(buffer) < degrees.sum():
            buffer = np.empty(degrees.sum(), SLOT_DTYPE)
        return _pack_lists(self.neighbours, degrees, buffer[: degrees.sum()])

    def _reserve_edges(self, added_count: int) -> None:
        records, index, counts = self._edges
        total = self.edge_count + added_count
        self._edges = EdgeStore(ensure_capacity(records, total), hashing.ensure_index_capacity(index, total), counts)

    def _compact_slots(self, pending_edit_count: int) -> None:
        """Reclaim the blocks that nodes outgrew or emptied, in a pool sized for the graph as it is now."""
        degrees = self.neighbours.degrees
        capacities = np.where(degrees > 0, degrees + degrees // 4 + 1, 0)
        used_count = int(capacities.sum())
        # The last term keeps this pass over every node rare in a graph with few edges.
        spare_count = used_count // 2 + 8 * pending_edit_count + len(degrees) // 2
        self.neighbours = _pack_lists(self.neighbours, capacities, np.empty(used_count + spare_count, SLOT_DTYPE))
        self._edges.counters[USED_SLOT_COUNT] = used_count


def _pack_lists(graph: NeighbourLists, capacities: Ints, slots: Records) -> NeighbourLists:
    blocks = graph.blocks[: len(capacities)].copy()
    blocks["capacity"] = capacities
    blocks["start"] = np.cumsum(capacities, dtype=np.int64) - capacities
    packed = NeighbourLists(blocks, slots)
    copy_blocks(graph, packed)
    return packed


def extract_csr_rows(graph: NeighbourLists, nodes: Longs, columns: int, max_degree: int | None = None) -> sp.csr_array:
    """Return the weight matrix's rows for `nodes`, from at most `max_degree` edges each, in time linear in those."""
    selected = graph._replace(blocks=graph.blocks[nodes])
    degrees = selected.degrees
    if max_degree is not None:
        np.minimum(degrees, max_degree, out=degrees)
    return to_csr_matrix(_pack_lists(selected, degrees, np.empty(degrees.sum(), SLOT_DTYPE)), columns)


def to_csr_matrix(copy: NeighbourLists, columns: int | None = None) -> sp.csr_array:
    """Return the symmetric weight matrix of compact neighbour lists, with parallel edges summed."""
    nodes = len(copy.blocks)
    starts = np.append(copy.blocks["start"], len(copy.slots)).astype(sp.get_index_dtype(maxval=len(copy.slots)))
    parts: Any = (np.ascontiguousarray(copy.slots["weight"]), np.ascontiguousarray(copy.slots["neighbour"]), starts)
    matrix = sp.csr_array(parts, shape=(nodes, nodes if columns is None else columns), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


class EdgeTagIndex:
    """Finds edges by tag alone, for a source whose records name a row but not its endpoints."""

    def __init__(self, graph: Adjacency) -> None:
        self._graph, self._index = graph, hashing.create_hash_index()
        edges = graph.get_live_edges()
        changes = np.zeros(len(edges), CHANGE_DTYPE)
        changes["edge"], changes["tag"] = edges, graph.edge_records["tag"][edges]
        self.apply_changes(changes)

    def apply_changes(self, changes: Records) -> None:
        """Update the index from every change since the last call."""
        removed_count = int(np.count_nonzero(changes["edit"] == REMOVED))
        self._index = hashing.ensure_index_capacity(self._index, self._graph.edge_count + removed_count)
        _index_changes(self._index, changes)

    def find_edges(self, tags: Hashes) -> tuple[Ints, Ints]:
        """Return the edges with these `tags`, and the index of each edge's tag."""
        capacity = len(tags)
        while True:
            matches = np.empty((2, capacity), np.int32)
            if (count := _find_tagged_edges(self._index, self._graph.edge_records, tags, matches)) <= capacity:
                return matches[0, :count], matches[1, :count]
            capacity = count


@inline_kernel
def _index_change(index: Hashes, change: Any) -> None:
    hashed, collision_count = change.tag >> HASH_SHIFT, 0
    entry, bucket = pack_entry(hashed, change.edge), wrap_bucket(index, hashed)
    while index[bucket] and index[bucket] != entry:
        collision_count += index[bucket] >> HASH_SHIFT == hashed
        bucket = wrap_bucket(index, bucket + 1)
    if change.edit == REMOVED:
        if index[bucket]:
            remove_entry(index, bucket)
    elif collision_count < _MAX_EDGES_PER_TAG:
        index[bucket] = entry


@kernel
def _index_changes(index: Hashes, changes: Records) -> None:
    for change in changes:
        if change.tag:
            _index_change(index, change)


@kernel
def _find_tagged_edges(index: Hashes, records: Records, tags: Hashes, matches: Ints) -> int:
    """Return the number of matches, which may exceed the capacity of `matches`."""
    count = 0
    for tag_index, tag in enumerate(tags):
        bucket = wrap_bucket(index, tag >> HASH_SHIFT)
        while index[bucket]:
            edge = unpack_value(index[bucket])
            if index[bucket] >> HASH_SHIFT == tag >> HASH_SHIFT and records[edge].tag == tag:
                if count < matches.shape[1]:
                    matches[0, count], matches[1, count] = edge, tag_index
                count += 1
            bucket = wrap_bucket(index, bucket + 1)
    return count
