"""Reads a matrix from SciPy, NumPy or a Matrix Market file, as edges or as features."""

import io
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
lazy import scipy.io

from rsm_stream import limits
from rsm_stream.errors import RsmError
from rsm_stream.readers.edge_list import EDGE_FIELDS, EdgeList
from rsm_stream.readers.event_batches import FileBatch, Note, decode_node_batch
from rsm_stream.readers.formats import InputFile
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import ObjectArray, replace_missing_with_none

_ROWS_PER_BATCH = 1_000
_MAX_NODE_COUNT = 30_000_000  # a file's header can declare any size


def read_matrix_market(file: InputFile) -> Any:
    # Some collections write the banner with one percent sign.
    text = re.sub(r"(?i)\A\s*%+MatrixMarket", "%%MatrixMarket", file.read_text())
    try:
        return scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False)
    except (ValueError, OverflowError, MemoryError) as error:
        raise RsmError(f"cannot read {file.name} as Matrix Market: {error}") from None


def convert_matrix_to_edges(name: str, matrix: Any, first_id: int, options: ReadOptions) -> EdgeList:
    """Read an adjacency `matrix` with nodes numbered from `first_id`.

    Unless `options.directed` is set, it is directed if it is neither symmetric nor triangular.
    """
    if any(getattr(options, f"{field}_column") for field in (*EDGE_FIELDS, "link")):
        raise RsmError(f"{name} is a matrix, and has no columns of edges to name.")
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] > _MAX_NODE_COUNT:
        raise RsmError(f"{name} has the shape {matrix.shape}, and must be square with up to {_MAX_NODE_COUNT:,} rows.")
    _validate_real_dtype(name, matrix)
    matrix = sp.csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    for value in matrix.data[~((matrix.data >= 0) & (matrix.data <= limits.MAX_EDGE_WEIGHT))][:1]:
        raise RsmError(f"{name} holds {value:g}, and a weight is from 0 to {limits.MAX_EDGE_WEIGHT:g}.")
    directed = options.directed
    if directed is None:
        directed = bool(sp.triu(matrix, 1).nnz and sp.tril(matrix, -1).nnz and (matrix != matrix.T).nnz)
    entries = sp.coo_array(matrix if directed else sp.triu(matrix.maximum(matrix.T)))
    ids = np.array([str(row + first_id) for row in range(matrix.shape[0])], object)
    edges = EdgeList(name, ids, np.column_stack(entries.coords).astype(np.int32), is_one_based=first_id == 1)
    edges.weights = None if (entries.data == 1).all() else entries.data.astype(np.float64)
    if directed:
        edges.set_directed()
    edges.assign_node_types(options)
    edges.notes = [Note(f"{name}: a matrix, with nodes numbered from {first_id}; {'' if directed else 'un'}directed")]
    return edges


class MatrixFeatureReader:
    """Reads a `matrix` with a row for each of `ids`. A feature's name is its column index."""

    def __init__(self, name: str, matrix: Any, ids: ObjectArray) -> None:
        self._name, self._ids = name, ids
        matrix = matrix.tocsr() if hasattr(matrix, "tocsr") else np.asarray(matrix)
        if len(matrix.shape) != 2 or matrix.shape[0] != len(ids):
            raise RsmError(f"{name} has the shape {matrix.shape}, and needs a row for each of {len(ids):,} nodes.")
        self._matrix: Any = matrix
        _validate_real_dtype(name, self._matrix)
        self._names = np.array([str(column) for column in range(matrix.shape[1])], object)

    def get_notes(self) -> list[Note]:
        return [Note(f"{self._name}: a matrix of {len(self._names):,} attributes")]

    def iter_batches(self) -> Iterator[FileBatch]:
        for start in range(0, len(self._ids), _ROWS_PER_BATCH):
            rows = self._convert_block(self._matrix[start : start + _ROWS_PER_BATCH].astype(np.float64))
            pairs = zip(self._ids[start:], rows, strict=False)
            nodes = [{"op": "node", "id": node_id, "features": row} for node_id, row in pairs]
            yield decode_node_batch(self._name, nodes)

    def _convert_block(self, block: Any) -> list[dict[str, Any]]:
        if isinstance(block, np.ndarray):
            return convert_rows_to_dicts(block, ~np.isnan(block), self._names)
        block.sum_duplicates()
        return _convert_csr_to_dicts(block.indptr, self._names[block.indices], block.data)


def convert_rows_to_dicts(block: Any, mask: Any, names: ObjectArray) -> list[dict[str, Any]]:
    """Return the entries of each row of `block` that `mask` selects, keyed by `names`, with None for NaN."""
    rows, columns = np.nonzero(mask)
    indptr = np.searchsorted(rows, np.arange(len(block) + 1))
    return _convert_csr_to_dicts(indptr, names[columns], block[rows, columns])


def _convert_csr_to_dicts(indptr: Any, names: ObjectArray, numbers: Any) -> list[dict[str, Any]]:
    keys, cells = names.tolist(), replace_missing_with_none(numbers).tolist()
    return [dict(zip(keys[start:end], cells[start:end], strict=True)) for start, end in pairwise(indptr.tolist())]


def _validate_real_dtype(name: str, matrix: Any) -> None:
    if matrix.dtype.kind not in "biuf":
        raise RsmError(f"{name} holds values of the type {matrix.dtype}, and needs real numbers.")
