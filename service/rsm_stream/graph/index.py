"""A hash index from 32-bit hashes to integers, and the mapping from node ids to array rows that is built on it.

An entry is a hash followed by its value + 1, and 0 is empty. Probing is linear, and the length is a power of two.
"""

import secrets
from collections.abc import Sequence
from itertools import compress
from operator import ne
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from rsm_stream.numeric.arrays import Flags, Hashes, Ints, ensure_capacity
from rsm_stream.numeric.jit import inline_kernel, kernel, prefetch

HASH_SHIFT = np.uint64(32)
_VALUE_MASK = np.uint64(0xFFFFFFFF)
_MAX_LOAD_FACTOR = 0.7
_PREFETCH_DISTANCE = 16
_SEPARATOR = 0xFF  # never occurs in UTF-8
_SUFFIX_BYTES = 15
_SEED = np.uint64(secrets.randbits(64))  # so that ids cannot be chosen to collide in an index
UNKNOWN_NODE = -1


def create_hash_index() -> Hashes:
    return np.zeros(16, np.uint64)


def ensure_index_capacity(index: Hashes, entry_count: int) -> Hashes:
    """Return `index`, or a larger copy if `entry_count` would exceed its load factor."""
    if entry_count <= _MAX_LOAD_FACTOR * len(index):
        return index
    grown = np.zeros(1 << int(entry_count / _MAX_LOAD_FACTOR).bit_length(), np.uint64)
    _rehash_entries(index, grown)
    return grown


@inline_kernel
def wrap_bucket(index: Hashes, bucket: Any) -> Any:
    """Reduce `bucket` modulo the index size. For a hash, that is the first bucket to probe."""
    return np.int64(bucket) & (len(index) - 1)


@inline_kernel
def pack_entry(hashed: Any, value: Any) -> Any:
    return (hashed << HASH_SHIFT) | np.uint64(value + 1)


@inline_kernel
def unpack_value(entry: Any) -> Any:
    return np.int64(entry & _VALUE_MASK) - 1


@inline_kernel
def remove_entry(index: Hashes, gap: Any) -> None:
    """Backward-shift deletion, which leaves no tombstones to slow look-ups."""
    bucket = wrap_bucket(index, gap + 1)
    while index[bucket]:
        probe_length = wrap_bucket(index, bucket - wrap_bucket(index, index[bucket] >> HASH_SHIFT))
        if probe_length >= wrap_bucket(index, bucket - gap):
            index[gap] = index[bucket]
            gap = bucket
        bucket = wrap_bucket(index, bucket + 1)
    index[gap] = 0


@inline_kernel
def _find_bucket(index: Hashes, hashed: Any) -> Any:
    bucket = wrap_bucket(index, hashed)
    while index[bucket] and index[bucket] >> HASH_SHIFT != hashed:
        bucket = wrap_bucket(index, bucket + 1)
    return bucket


@kernel
def find_hashes(index: Hashes, hashes: Hashes, values: Ints) -> None:
    """Fill `values` with each hash's value, or -1."""
    for position in range(len(hashes)):
        prefetch(index, wrap_bucket(index, hashes[min(position + _PREFETCH_DISTANCE, len(hashes) - 1)]))
        values[position] = unpack_value(index[_find_bucket(index, hashes[position])])


@kernel
def add_hashes(index: Hashes, hashes: Hashes, values: Ints, collided: Flags) -> None:
    """Insert each absent hash, and set `collided` for the others."""
    for position in range(len(hashes)):
        bucket = _find_bucket(index, hashes[position])
        collided[position] = index[bucket] != 0
        if not collided[position]:
            index[bucket] = pack_entry(hashes[position], values[position])


@kernel
def remove_hashes(index: Hashes, hashes: Hashes) -> None:
    for hashed in hashes:
        remove_entry(index, _find_bucket(index, hashed))


@kernel
def _rehash_entries(old: Hashes, new: Hashes) -> None:
    for entry in old:
        if entry:
            bucket = wrap_bucket(new, entry >> HASH_SHIFT)
            while new[bucket]:
                bucket = wrap_bucket(new, bucket + 1)
            new[bucket] = entry


class IdFingerprints(NamedTuple):
    """Ids as arrays. Hashing and comparing them as Python strings would be a quarter of an event's cost."""

    hashes: Hashes  # of 32 bits
    suffixes: Hashes  # (ids, 2) the last 15 bytes, and whether that is all
    is_truncated: Flags  # two ids with the same suffix may differ only if this is set


def fingerprint_ids(node_ids: Sequence[str | int]) -> IdFingerprints:
    try:
        texts = list(map(str.encode, node_ids))  # type: ignore[arg-type]
    except TypeError, UnicodeEncodeError:
        texts = [str(node_id).encode(errors="surrogatepass") for node_id in node_ids]
    count = len(texts)
    fingerprints = IdFingerprints(np.empty(count, np.uint64), np.empty((count, 2), np.uint64), np.empty(count, bool))
    _compute_fingerprints(np.frombuffer(bytes([_SEPARATOR]).join([*texts, b""]), np.uint8), _SEED, *fingerprints)
    return fingerprints


@kernel
def _compute_fingerprints(
    text: NDArray[np.uint8], seed: np.uint64, hashes: Hashes, suffixes: Hashes, is_long: Flags
) -> None:
    byte_bits, top_shift, offset = np.uint64(8), np.uint64(56), 0
    for position in range(len(hashes)):
        start, mixed, low, high = offset, seed, np.uint64(1), np.uint64(0)  # the 1 marks the start of a short id
        while text[offset] != _SEPARATOR:
            low, high = (low << byte_bits) | np.uint64(text[offset]), (high << byte_bits) | (low >> top_shift)
            mixed = (mixed ^ (mixed >> np.uint64(29)) ^ np.uint64(text[offset])) * np.uint64(0x9E3779B97F4A7C15)
            offset += 1
        is_long[position] = offset - start > _SUFFIX_BYTES
        suffixes[position, 0], suffixes[position, 1] = low, high | (np.uint64(is_long[position]) << np.uint64(63))
        hashes[position] = mixed >> np.uint64(32)
        offset += 1


class NodeIndex:
    """Maps node ids to array rows. A deleted node's row is reused, so memory is proportional to the live graph.

    A dict of a million ids has four serial cache misses per look-up. Here a batch's misses overlap.
    """

    def __init__(self) -> None:
        self.row_count = 0  # in use or free
        self.ids = np.zeros(1, object)  # by row
        self.id_hashes = np.zeros(0, np.uint64)  # by row; the same in every process
        self._suffixes = np.zeros((1, 2), np.uint64)
        self._index = create_hash_index()
        self._collisions: dict[str, int] = {}  # ids whose 32-bit hash collides with another's
        self._free_rows: list[int] = []

    def __len__(self) -> int:
        return self.row_count - len(self._free_rows)

    def find_nodes(self, node_ids: Sequence[str | int]) -> Ints:
        """Return each id's row, or UNKNOWN_NODE."""
        nodes, (hashes, suffixes, is_long) = np.empty(len(node_ids), np.int32), fingerprint_ids(node_ids)
        find_hashes(self._index, hashes, nodes)
        suffixes ^= self._suffixes.take(nodes, axis=0)
        differs = (suffixes[:, 0] | suffixes[:, 1] != 0) | (nodes == UNKNOWN_NODE)
        if is_long.any():
            texts = map(str, compress(node_ids, is_long.tolist()))
            stored_ids = self.ids.take(nodes[is_long]).tolist()
            differs[is_long] |= np.frombuffer(bytes(map(ne, stored_ids, texts, strict=True)), np.bool_)
        if misses := np.flatnonzero(differs).tolist():
            nodes[misses] = [self._collisions.get(str(node_ids[position]), UNKNOWN_NODE) for position in misses]
        return nodes

    def find_or_add_nodes(self, node_ids: Sequence[str | int]) -> tuple[Ints, list[int]]:
        """Return each id's row, and the rows that were allocated for new ids."""
        nodes = self.find_nodes(node_ids)
        missing = np.flatnonzero(nodes == UNKNOWN_NODE)
        if not len(missing):
            return nodes, []
        texts = [str(node_ids[position]) for position in missing.tolist()]
        new_ids = list(dict.fromkeys(texts))
        reused = [self._free_rows.pop() for _ in range(min(len(new_ids), len(self._free_rows)))]
        created = [*reused, *range(self.row_count, self.row_count + len(new_ids) - len(reused))]
        self._add_nodes(new_ids, created)
        nodes[missing] = list(map(dict(zip(new_ids, created, strict=True)).__getitem__, texts))
        return nodes, created

    def release_nodes(self, nodes: Ints) -> None:
        indexed = [node_id for node_id in self.ids[nodes].tolist() if self._collisions.pop(node_id, None) is None]
        remove_hashes(self._index, fingerprint_ids(indexed).hashes)
        self.ids[nodes] = None
        self._free_rows += nodes.tolist()

    def restore_nodes(self, node_ids: list[str], nodes: list[int]) -> None:
        """Give ids the rows that they had when they were stored. Call `rebuild_free_list` after the last call."""
        new = (self.find_nodes(node_ids) == UNKNOWN_NODE).tolist()
        self._add_nodes(list(compress(node_ids, new)), list(compress(nodes, new)))

    def rebuild_free_list(self, alive: Flags) -> None:
        self._free_rows = np.flatnonzero(~alive[: self.row_count]).tolist()

    def _add_nodes(self, node_ids: list[str], nodes: list[int]) -> None:
        self.row_count = max(self.row_count, max(nodes, default=-1) + 1)
        self.ids = ensure_capacity(self.ids, self.row_count)
        self.id_hashes = ensure_capacity(self.id_hashes, self.row_count)
        self._index = ensure_index_capacity(self._index, self.row_count)
        rows, collided = np.array(nodes, np.int32), np.empty(len(nodes), np.bool_)
        self.ids[rows] = np.array(node_ids, object)
        self.id_hashes[rows] = np.fromiter(map(xxh3_64_intdigest, map(str.encode, node_ids)), np.uint64, len(nodes))
        self._suffixes = ensure_capacity(self._suffixes, self.row_count)
        hashes, self._suffixes[rows], _ = fingerprint_ids(node_ids)
        add_hashes(self._index, hashes, rows, collided)
        self._collisions.update((node_ids[position], nodes[position]) for position in np.flatnonzero(collided).tolist())
