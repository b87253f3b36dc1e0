"""Feature scaling that is fitted once and then frozen, so that each node is scaled independently.

A ranked column is mapped to normal scores, which removes its unit and limits outliers. The other columns get TF-IDF:
log damping, inverse document frequency weights, and joint L2 normalisation.
"""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from msgspec import Struct, field
from scipy.special import ndtr, ndtri

from rsm_stream.graph.features import FeatureColumn, FeatureRows, FeatureSnapshot
from rsm_stream.numeric.arrays import Flags, Floats, Ints, Longs
from rsm_stream.numeric.jit import inline_kernel, kernel

MAX_ALL_RANKED_COLUMN_COUNT = 32  # with no more columns than this, all are ranked
MAX_SCALED_COLUMN_COUNT = 100_000
MAX_SAMPLED_NODE_COUNT = 20_000  # for quantiles and principal components
_MIN_WEIGHT_BUDGET = 2_000_000  # columns x classes; fitting takes about 200 bytes for each
_KNOT_LEVELS = ndtr(np.linspace(-3, 3, 32))


def find_column_indices(rows: FeatureRows, index_by_column: Mapping[FeatureColumn, int]) -> Ints:
    """Map each of `rows.columns` through `index_by_column`. Unknown columns, and those without entries, get -1."""
    is_used, indices = np.zeros(len(rows.columns), np.bool_), np.full(len(rows.columns), -1, np.int32)
    is_used[rows.indices] = True
    indices[is_used] = [index_by_column.get(rows.columns[index], -1) for index in np.flatnonzero(is_used).tolist()]
    return indices


class FeatureScaler(Struct, frozen=True, dict=True):
    columns: list[FeatureColumn] = field(name="columns")  # the ranked ones first
    knots: Floats = field(name="knots")  # (ranked columns, 32) ascending quantiles
    knot_scores: Floats = field(name="scores")  # (ranked columns, 32) the score of each knot
    idf: Floats = field(name="rarity")  # (other columns,)

    @property
    def ranked_column_count(self) -> int:
        return len(self.knots)

    @cached_property
    def _index_by_column(self) -> dict[FeatureColumn, int]:
        return {column: index for index, column in enumerate(self.columns)}

    def transform(self, rows: FeatureRows) -> sp.csr_array:
        """Return `rows` scaled, over `columns`. A row with no known column has no entries."""
        starts = np.zeros(len(rows.indptr), np.int64)
        columns, values = np.empty(len(rows.indices), np.int32), np.empty(len(rows.indices), np.float32)
        tables = (find_column_indices(rows, self._index_by_column), self.knots, self.knot_scores, self.idf)
        _scale_rows((rows.indptr, rows.indices, rows.values), tables, (starts, columns, values))
        parts = (values[: starts[-1]], columns[: starts[-1]], starts.astype(sp.get_index_dtype(maxval=starts[-1])))
        return sp.csr_array(parts, shape=(len(starts) - 1, len(self.columns)))

    def transform_all(self, table: FeatureSnapshot) -> Floats | sp.csr_array:
        """Scale all rows of `table`. The result is dense if at least a quarter of its entries are filled."""
        shape = len(table.values), len(self.columns)
        if sum(map(len, table.values)) < shape[0] * shape[1]:  # bytes, at four to a value
            return sp.csr_array(sp.vstack([self.transform(chunk) for _, chunk in table.iter_chunks()], "csr"))
        dense = np.zeros(shape, np.float32)
        for row_slice, chunk in table.iter_chunks():
            self.transform(chunk).toarray(out=dense[row_slice])
        return dense


def fit_feature_scaler(
    rows: FeatureSnapshot | FeatureRows, alive: Flags, nodes: Longs, class_count: int
) -> FeatureScaler:
    """Fit a scaler: column frequencies from all `rows`, and quantiles from the first `nodes`.

    A model has `class_count` weights per column. The rarest columns are dropped until the weights number at most
    `_MIN_WEIGHT_BUDGET` or the non-zero values in `rows`, whichever is larger, so memory is linear in the input. That
    budget never drops a column that is non-zero on `class_count` nodes or more.

    Args:
        rows: Features of every node row.
        alive: Which rows hold a node.
        nodes: Live nodes in pseudo-random order.
        class_count: Number of classes of the model.
    """
    non_empty_count, node_counts = 0, np.zeros(len(rows.columns), np.int64)
    is_numeric = np.zeros(len(rows.columns), np.bool_)  # not a flag, category or tag
    for _, chunk in rows.iter_chunks():
        non_empty_count += int(np.count_nonzero(np.diff(chunk.indptr)))
        node_counts += np.bincount(chunk.indices[chunk.values != 0], minlength=len(rows.columns))
        is_numeric[chunk.indices[(chunk.values != 0) & (chunk.values != 1)]] = True
    weight_budget = max(_MIN_WEIGHT_BUDGET, int(node_counts.sum()))
    max_column_count = min(MAX_SCALED_COLUMN_COUNT, weight_budget // max(class_count, 1))
    # Dropping ties together keeps the choice independent of the order in which columns appeared.
    count_cutoff = np.sort(node_counts)[-max_column_count - 1] if len(node_counts) > max_column_count else 0
    frequent = np.flatnonzero(node_counts > count_cutoff).tolist()
    kept = np.array(sorted(frequent, key=lambda index: repr(rows.columns[index])), np.int64)
    dense = is_numeric[kept] & (node_counts[kept] > non_empty_count / 2)
    is_ranked = dense | (len(kept) <= MAX_ALL_RANKED_COLUMN_COUNT)
    ranked, unranked = kept[is_ranked], kept[~is_ranked]

    sample = nodes[:MAX_SAMPLED_NODE_COUNT]
    sampled = rows.select_rows(sample.tolist()).to_matrix()[:, ranked].tocsc()
    knots, scores = np.zeros((2, len(ranked), len(_KNOT_LEVELS)), np.float32)
    for column, is_dense in enumerate(dense[is_ranked]):
        values = sampled.data[sampled.indptr[column] : sampled.indptr[column + 1]]
        knots[column], scores[column] = _compute_normal_scores(values, 0 if is_dense else len(sample) - len(values))
        if not is_dense:
            scores[column] -= np.interp(0, knots[column], scores[column])
    if len(unranked):
        scores /= np.sqrt(max(len(ranked), 1))  # ranked and unranked columns then have equal total norm
    idf = np.log((np.count_nonzero(alive) + 1) / (node_counts[unranked] + 1)) + 1
    columns = [rows.columns[index] for index in (*ranked.tolist(), *unranked.tolist())]
    return FeatureScaler(columns, knots, scores, idf.astype(np.float32))


def _compute_normal_scores(values: Floats, zero_count: int) -> tuple[Floats, Floats]:
    sorted_values = np.sort(np.append(values, np.zeros(zero_count if len(values) else 1, np.float32)))
    knots = sorted_values[(_KNOT_LEVELS * len(sorted_values)).astype(np.int64)]
    knots[[0, -1]] = sorted_values[[0, -1]]  # a rare flag is non-zero only in the top quantile
    middle_ranks = (np.searchsorted(sorted_values, knots, "left") + np.searchsorted(sorted_values, knots, "right")) / 2
    # Ranks alone would close the gaps between clusters, so half of a score is the damped distance from the median.
    spread = float(np.median(np.abs(sorted_values - np.float64(median := sorted_values[len(sorted_values) // 2]))))
    distances = [np.arcsinh((part - np.float64(median)) / (4 * spread or 1)) for part in (knots, sorted_values)]
    z_scores = (distances[0] - distances[1].mean()) / (distances[1].std() or 1)
    return knots, ((ndtri(middle_ranks / len(sorted_values)) + z_scores) / 2).astype(np.float32)


@inline_kernel
def _interpolate(knots: Floats, scores: Floats, value: float) -> float:
    smaller_count = 0
    for index in range(len(knots)):  # a linear count vectorises, and beats binary search on 32 knots
        smaller_count += knots[index] < value
    low, high = max(smaller_count - 1, 0), min(smaller_count, len(knots) - 1)
    span = np.float64(knots[high]) - np.float64(knots[low])
    fraction = (np.float64(value) - np.float64(knots[low])) / span if span > 0 else 0.0
    return float(scores[low] + fraction * (scores[high] - scores[low]))


@kernel
def _scale_rows(
    rows: tuple[Longs, Ints, Floats], tables: tuple[Ints, Floats, Floats, Floats], scaled: tuple[Longs, Ints, Floats]
) -> None:
    starts, source_columns, values = rows
    column_indices, knots, scores, idf = tables
    new_starts, new_columns, new_values = scaled
    count = 0
    for row in range(len(starts) - 1):
        squared_norm = 0.0
        for entry in range(starts[row], starts[row + 1]):
            column, value = column_indices[source_columns[entry]], values[entry]
            if 0 <= column < len(knots):
                new_values[count] = _interpolate(knots[column], scores[column], value)
            elif column >= 0 and value != 0:
                damped = math.copysign(math.log1p(abs(np.float64(value))), value) * idf[column - len(knots)]
                new_values[count] = damped
                squared_norm += damped * damped
            else:
                continue
            new_columns[count] = column
            count += 1
        if squared_norm > 0:
            for entry in range(new_starts[row], count):
                if new_columns[entry] >= len(knots):
                    new_values[entry] /= math.sqrt(squared_norm)
        new_starts[row + 1] = count
