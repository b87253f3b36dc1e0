"""Per-node tables keyed by id hash, which survives row reuse and does not depend on arrival order."""

import numpy as np
from numpy.typing import NDArray

from rsm_stream.numeric.arrays import Flags, Floats, Hashes, Longs

Float16Array = NDArray[np.float16]

_MAX_VALUE_COUNT = 32_000_000  # bounds the size of a stored model


def sort_nodes_by_hash(alive: Flags, id_hashes: Hashes) -> Longs:
    nodes = np.flatnonzero(alive)
    return nodes[np.argsort(id_hashes[nodes])]


def find_hash_indices(sorted_hashes: Hashes, id_hashes: Hashes) -> Longs:
    """Return the index of each of `id_hashes` in `sorted_hashes`, or -1 if absent."""
    indices = np.minimum(np.searchsorted(sorted_hashes, id_hashes), len(sorted_hashes) - 1)
    return np.where(sorted_hashes[indices] == id_hashes, indices, -1)


def build_id_table(table: Floats, id_hashes: Hashes) -> tuple[Hashes, Float16Array]:
    """Return sorted hashes and their non-zero rows of `table`. Past the size limit, the largest rows are kept."""
    norms = np.abs(table).max(1)
    kept, max_row_count = np.flatnonzero(norms), _MAX_VALUE_COUNT // table.shape[1]
    if len(kept) > max_row_count:
        kept = np.argsort(-norms)[:max_row_count]
    kept = kept[np.argsort(id_hashes[kept])]
    return id_hashes[kept], np.clip(table[kept], -6e4, 6e4).astype(np.float16)


def look_up_rows(sorted_hashes: Hashes, rows: Float16Array, id_hashes: Hashes) -> Float16Array:
    """Return the row for each of `id_hashes`, or zeros if it is not in `sorted_hashes`."""
    if not len(sorted_hashes):
        return np.zeros((len(id_hashes), rows.shape[1]), np.float16)
    indices = find_hash_indices(sorted_hashes, id_hashes)
    selected_rows = rows.take(indices, axis=0)
    selected_rows[indices < 0] = 0
    return selected_rows
