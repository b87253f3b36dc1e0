"""Every node's attributes, as sparse rows over columns that may appear at any time."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from rsm_stream import limits
from rsm_stream.errors import InvalidEventError
from rsm_stream.numeric.arrays import Floats, Ints, Longs

# A feature's name, then None for a number, a position for a vector, or the text of a category or tag.
FeatureColumn = tuple[str, int | str | None]
UNNAMED_VECTOR = ""  # the name of a vector that was sent without one

_ENTRY_BYTES = 4
_CHUNK_ROW_COUNT = 32_768
_MAX_VECTOR_SHAPE_COUNT = 256
_MIN_COLLECTED_COLUMN_COUNT = 10_000


class FeatureRows(NamedTuple):
    """Node features in compressed sparse row form. `indices` index `columns`."""

    indptr: Longs
    indices: Ints
    values: Floats
    columns: Sequence[FeatureColumn]

    def select_rows(self, nodes: Sequence[int]) -> FeatureRows:
        matrix = self.to_matrix()[list(nodes)]
        return FeatureRows(matrix.indptr.astype(np.int64), matrix.indices, matrix.data, self.columns)

    def iter_chunks(self) -> Iterator[tuple[slice, FeatureRows]]:
        yield slice(0, len(self.indptr) - 1), self

    def to_matrix(self) -> sp.csr_array:
        return sp.csr_array((self.values, self.indices, self.indptr), shape=(len(self.indptr) - 1, len(self.columns)))


class FeatureSnapshot(NamedTuple):
    """Rows as the store keeps them. They are immutable, so a copy shares them and costs little."""

    indices: list[bytes]
    values: list[bytes]
    columns: Sequence[FeatureColumn]

    def to_rows(self) -> FeatureRows:
        sizes = np.fromiter(map(len, self.values), np.int64, len(self.values))
        return FeatureRows(
            np.concatenate(([0], np.cumsum(sizes // _ENTRY_BYTES))),
            np.frombuffer(b"".join(self.indices), np.int32),
            np.frombuffer(b"".join(self.values), np.float32),
            self.columns,
        )

    def select_rows(self, nodes: Sequence[int]) -> FeatureRows:
        indices, values = [self.indices[node] for node in nodes], [self.values[node] for node in nodes]
        return FeatureSnapshot(indices, values, self.columns).to_rows()

    def iter_chunks(self) -> Iterator[tuple[slice, FeatureRows]]:
        """Yield all rows in chunks, since converting them at once would double the store's memory."""
        for start in range(0, len(self.values), _CHUNK_ROW_COUNT):
            chunk = slice(start, min(start + _CHUNK_ROW_COUNT, len(self.values)))
            yield chunk, FeatureSnapshot(self.indices[chunk], self.values[chunk], self.columns).to_rows()


class FeatureStore:
    def __init__(self) -> None:
        self._indices: list[bytes] = []  # per node, int32 column indices
        self._values: list[bytes] = []  # per node, float32
        self._columns: list[FeatureColumn] = []
        self._index_by_column: dict[FeatureColumn, int] = {}
        self._free_indices: list[int] = []
        self._collection_threshold = _MIN_COLLECTED_COLUMN_COUNT
        # Nodes with just one vector are the common case, and all share its column indices.
        self._vector_indices: dict[tuple[str, int], bytes] = {}
        self._vector_names: dict[bytes, str] = {}

    def reserve_nodes(self, node_count: int) -> None:
        added_count = node_count - len(self._values)
        self._indices += repeat(b"", added_count)
        self._values += repeat(b"", added_count)

    def merge_features(self, node: int, features: list[float] | Mapping[str, Any]) -> bool:
        """Merge by name, where None removes. Returns whether the row changed."""
        if len(self._index_by_column) > self._collection_threshold:
            self._collect_columns()
        named = {UNNAMED_VECTOR: features} if isinstance(features, list) else features
        if self._values[node]:
            named = {**self.get_features(node), **named}
        row = self._encode_row(named)
        changed = row != (self._indices[node], self._values[node])
        self._indices[node], self._values[node] = row
        return changed

    def clear_features(self, node: int) -> None:
        self._indices[node] = self._values[node] = b""

    def get_features(self, node: int) -> dict[str, float | bytes | list[str]]:
        """Return features as `merge_features` takes them: numbers, lists of categories, and vectors as float32."""
        if (name := self._vector_names.get(self._indices[node])) is not None:
            return {name: self._values[node]}
        features: dict[str, Any] = {}
        for index, value in zip(array("i", self._indices[node]), array("f", self._values[node]), strict=True):
            name, part = self._columns[index]
            if part is None:
                features[name] = value
            elif isinstance(part, str):
                features.setdefault(name, []).append(part)
            else:
                features.setdefault(name, array("f")).append(value)
        return {name: value.tobytes() if isinstance(value, array) else value for name, value in features.items()}

    def select_rows(self, nodes: Sequence[int]) -> FeatureRows:
        return FeatureSnapshot(self._indices, self._values, self._columns).select_rows(nodes)

    def create_snapshot(self) -> FeatureSnapshot:
        return FeatureSnapshot(self._indices.copy(), self._values.copy(), self._columns.copy())

    def _encode_row(self, named: Mapping[str, Any]) -> tuple[bytes, bytes]:
        columns: list[FeatureColumn] = []
        values = array("f")
        for name, value in named.items():
            if type(value) is float:
                columns.append((name, None))
                values.append(value)
            elif _is_vector(value):
                vector = array("f", value)
                if len(named) == 1:
                    return self._get_vector_indices(name, len(vector)), vector.tobytes()
                columns += zip(repeat(name), range(len(vector)))
                values += vector
            elif value is not None:
                categories = _to_categories(value)
                columns += zip(repeat(name), categories)
                values.extend(repeat(1.0, len(categories)))
        return self._encode_columns(columns), values.tobytes()

    def _get_vector_indices(self, name: str, length: int) -> bytes:
        if (indices := self._vector_indices.get((name, length))) is None:
            if len(self._vector_indices) >= _MAX_VECTOR_SHAPE_COUNT:
                self._clear_vector_shapes()
            indices = self._vector_indices[name, length] = self._encode_columns(list(zip(repeat(name), range(length))))
            self._vector_names[indices] = name
        return indices

    def _clear_vector_shapes(self) -> None:
        self._vector_indices.clear()
        self._vector_names.clear()

    def _encode_columns(self, columns: list[FeatureColumn]) -> bytes:
        if len(columns) > limits.MAX_COLUMNS_PER_NODE:
            counts = f"{len(columns):,} feature values, and the limit is {limits.MAX_COLUMNS_PER_NODE:,}"
            raise InvalidEventError(f"the node would have {counts}", "graph_limit")
        try:
            return array("i", map(self._index_by_column.__getitem__, columns)).tobytes()
        except KeyError:
            self._add_columns(column for column in columns if column not in self._index_by_column)
            return self._encode_columns(columns)

    def _add_columns(self, columns: Iterable[FeatureColumn]) -> None:
        for column in columns:
            if self._free_indices:
                index = self._free_indices.pop()
                self._columns[index] = column
            else:
                index = len(self._columns)
                self._columns.append(column)
            self._index_by_column[column] = index

    def _collect_columns(self) -> None:
        """Free the columns that no node uses, so that short-lived values such as tokens do not accumulate."""
        indices = np.frombuffer(b"".join(set(self._indices)), np.int32)
        is_used = np.bincount(indices, minlength=len(self._columns)) > 0
        self._index_by_column = {self._columns[index]: index for index in np.flatnonzero(is_used).tolist()}
        self._free_indices = np.flatnonzero(~is_used).tolist()
        self._clear_vector_shapes()
        scan_cost = (len(indices) + len(self._indices)) // 16
        self._collection_threshold = 2 * len(self._index_by_column) + max(_MIN_COLLECTED_COLUMN_COUNT, scan_cost)


def _is_vector(value: object) -> bool:
    return isinstance(value, bytes) or (isinstance(value, list) and bool(value) and not isinstance(value[0], str))


def _to_categories(value: bool | str | list[str]) -> list[str]:
    if isinstance(value, bool):
        return ["true" if value else "false"]
    return [value] if isinstance(value, str) else sorted(set(value))
