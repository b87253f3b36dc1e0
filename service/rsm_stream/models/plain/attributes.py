"""Nodes' own attributes as a dense table of bounded width."""

import math
from functools import cached_property

import numpy as np
from msgspec import Struct, field

from rsm_stream.graph.features import FeatureColumn, FeatureRows
from rsm_stream.models.common.scaling import MAX_SAMPLED_NODE_COUNT, MAX_SCALED_COLUMN_COUNT, find_column_indices
from rsm_stream.models.plain.neighbourhoods import CsrRows, get_entry_range, get_neighbour, select_rows
from rsm_stream.numeric.arrays import Doubles, Floats, Ints, Longs
from rsm_stream.numeric.jit import add_scaled, kernel
from rsm_stream.numeric.solvers import find_principal_subspace

_MAX_MAGNITUDE = 1e15  # keeps squares finite in float32
_POWER_STEP_COUNT = 3


class AttributeEncoder(Struct, frozen=True, dict=True):
    columns: list[FeatureColumn] = field(name="columns")
    # (columns, width) None where the columns are few enough to keep
    principal_components: Floats | None = field(name="directions")

    @classmethod
    def fit_transform(cls, rows: FeatureRows, nodes: Longs, max_width: int) -> tuple[AttributeEncoder, Floats, Floats]:
        """Return an encoder for the columns of `rows`, followed by its `transform(rows)`.

        With more than `max_width` columns, it projects on the principal components of the first `nodes`.
        """
        node_counts = np.bincount(rows.indices, minlength=len(rows.columns))
        # Sorting by name makes the result independent of the order in which columns appeared.
        kept = np.array(sorted(node_counts.nonzero()[0].tolist(), key=list(map(repr, rows.columns)).__getitem__), int)
        kept = kept[(-node_counts[kept]).argsort(kind="stable")[:MAX_SCALED_COLUMN_COUNT]]
        encoder = cls(list(map(rows.columns.__getitem__, kept.tolist())), None)
        if len(kept) <= max_width:
            return encoder, *encoder.transform(rows)
        column_indices = np.full(len(node_counts), -1, np.int32)
        column_indices[kept] = np.arange(len(kept))
        remapped = _remap_columns(rows, column_indices)
        sampled = select_rows(remapped, remapped.lengths, nodes[:MAX_SAMPLED_NODE_COUNT])
        encoder = cls(encoder.columns, _fit_principal_components(sampled, len(kept), max_width))
        return encoder, *encoder._encode_rows(remapped)

    @property
    def width(self) -> int:
        return len(self.columns) if self.principal_components is None else self.principal_components.shape[1]

    def transform(self, rows: FeatureRows) -> tuple[Floats, Floats]:
        """Return the dense table, with 0 for absent values, and a column that is 1 for rows with any attribute."""
        if not (self.columns and len(rows.indices)):
            count = len(rows.indptr) - 1
            return np.zeros((count, self.width), np.float32), np.zeros((count, 1), np.float32)
        return self._encode_rows(_remap_columns(rows, find_column_indices(rows, self._index_by_column)))

    @cached_property
    def _index_by_column(self) -> dict[FeatureColumn, int]:
        return {column: index for index, column in enumerate(self.columns)}

    def _encode_rows(self, rows: CsrRows) -> tuple[Floats, Floats]:
        lengths = rows.lengths
        table = np.zeros((len(lengths), self.width), np.float32)
        if self.principal_components is None:
            table[np.arange(len(lengths)).repeat(lengths), rows.nodes] = rows.weights
        else:
            _project_rows(rows, np.ascontiguousarray(self.principal_components), table)
        return table, (lengths > 0).astype(np.float32)[:, None]


def _remap_columns(rows: FeatureRows, column_indices: Ints) -> CsrRows:
    """Return the entries of `rows` in known columns, with the mapped column index in `CsrRows.nodes`."""
    values = rows.values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    remapped = CsrRows(rows.indptr.astype(np.int64, copy=False), column_indices.take(rows.indices), values)
    return remapped.drop_entries(unknown) if (unknown := remapped.nodes < 0).any() else remapped


def _fit_principal_components(rows: CsrRows, column_count: int, width: int) -> Floats:
    """Fit on max-scaled columns and unit-norm rows, so that no unit or long row dominates."""
    max_magnitudes = np.zeros(column_count, np.float32)
    np.maximum.at(max_magnitudes, rows.nodes, np.abs(rows.weights))
    scale = 1 / np.where(max_magnitudes > 1 / _MAX_MAGNITUDE, max_magnitudes, 1).astype(np.float64)
    basis = np.random.default_rng(0).random((column_count, min(width, len(rows.starts) - 1))) - 0.5

    def multiply_gram(vectors: Doubles) -> Doubles:
        _add_gram_product(rows, scale, vectors, np.empty(vectors.shape[1]), product := np.zeros(vectors.shape))
        return product

    orthonormal = find_principal_subspace(multiply_gram, basis, _POWER_STEP_COUNT, steps_per_qr=_POWER_STEP_COUNT)
    return np.asarray(scale[:, None] * orthonormal, np.float32, order="C")


@kernel
def _add_gram_product(rows: CsrRows, scale: Doubles, basis: Doubles, projection: Doubles, product: Doubles) -> None:
    """Add M.T @ M @ basis to `product`, where M is `rows` with its columns times `scale` and its rows of length 1."""
    for row in range(len(rows.starts) - 1):
        squared_norm = 0.0
        for c in range(len(projection)):
            projection[c] = 0
        for entry in get_entry_range(rows, row):
            column = get_neighbour(rows, entry)
            value = rows.weights[entry] * scale[column]
            squared_norm += value * value
            add_scaled(projection, value, basis[column])
        inverse_norm = 1 / max(squared_norm, 1e-30)
        for entry in get_entry_range(rows, row):
            column = get_neighbour(rows, entry)
            add_scaled(product[column], rows.weights[entry] * scale[column] * inverse_norm, projection)


@kernel
def _project_rows(rows: CsrRows, components: Floats, table: Floats) -> None:
    """Add `rows` @ `components` to `table`, and scale each of its rows to length 1."""
    for row in range(len(table)):
        output, squared_norm = table[row], 0.0
        for entry in get_entry_range(rows, row):
            add_scaled(output, rows.weights[entry], components[get_neighbour(rows, entry)])
        for c in range(len(output)):
            squared_norm += np.float64(output[c]) * output[c]
        inverse_norm = 1 / max(math.sqrt(squared_norm), 1e-30)
        for c in range(len(output)):
            output[c] *= inverse_norm
