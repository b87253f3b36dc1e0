"""Array type aliases and small array helpers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]
Records = NDArray[Any]


def ensure_capacity[Array: NDArray[Any]](array: Array, row_count: int) -> Array:
    """Return `array` if it has `row_count` rows, else a zero-padded copy with twice that many.

    Rows that are never written take no physical memory.
    """
    if row_count <= len(array):
        return array
    grown = np.zeros((2 * row_count, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown  # type: ignore[return-value]


def find_top_indices(values: NDArray[Any], count: int) -> Longs:
    """Return the indices of the `count` largest `values`, in descending order of value."""
    kept = np.sort(np.argpartition(-values, count)[:count]) if count < len(values) else np.arange(len(values))
    return kept[np.argsort(-values[kept], kind="stable")]


def round_to_float32_precision(value: Any) -> float:
    """Round `value` to the six significant digits that a float32 holds."""
    return float(f"{value:.6g}")
