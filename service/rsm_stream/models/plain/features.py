"""The features that nodes are compared by (lines 5 to 7 and 32 of Algorithm 1), and their normalisation."""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field

from rsm_stream.models.plain.neighbourhoods import CsrRows, write_neighbour_means
from rsm_stream.numeric.arrays import Doubles, Flags, Floats, Ints, Longs
from rsm_stream.numeric.jit import inline_kernel, kernel
from rsm_stream.settings import GraphSettings, NormName

_MAX_COORDINATE = 1e6  # in units of sigma; keeps squares finite
_MAX_FLOAT = 1e38
_MIN_RELATIVE_RANGE = 1e-5  # a smaller range is rounding error in a constant
_NONE, _L1, _L2, _MIN_MAX = range(4)
_CODES: dict[NormName, int] = {"none": _NONE, "l1": _L1, "l2": _L2, "min-max": _MIN_MAX}


class IterationState(NamedTuple):
    """What an iteration starts from, with a row per node."""

    attributes: Floats
    structural_features: Floats  # log(1 + count)
    beliefs: Floats  # (nodes, classes) P, one-hot where the label is given
    hard_labels: Ints  # the class of a labelled or promoted node, or -1


def count_features(state: IterationState, settings: GraphSettings) -> int:
    return sum(table.shape[1] for table, _ in _list_sources(state, settings))


def write_features(
    nodes: Longs | slice,
    neighbours: CsrRows,
    state: IterationState,
    settings: GraphSettings,
    features: Floats,
    only_beliefs: bool = False,
) -> None:
    """Fill a row of `features` per node. `only_beliefs` rewrites just the columns that change between iterations."""
    column = 0
    for table, is_averaged in _list_sources(state, settings):
        if table.shape[1] and (table is state.beliefs or not only_beliefs):
            if is_averaged:
                write_neighbour_means(neighbours, table, features, column)
            else:
                features[:, column : column + table.shape[1]] = table[nodes]
        column += table.shape[1]


def _list_sources(state: IterationState, settings: GraphSettings) -> list[tuple[Floats, bool]]:
    """Return the feature tables, each with whether a node takes its neighbours' mean instead of its own row."""
    own = [state.attributes, state.structural_features] if settings.graphlets else [state.attributes]
    averaged = {"none": [], "ci": [state.beliefs], "ri": own, "rci": [state.beliefs, *own]}[settings.inference]
    copied = [*own, state.beliefs] if settings.feedback else own
    return [(table, False) for table in copied] + [(table, True) for table in averaged]


class FeatureNormaliser(Struct, frozen=True):
    """Normalises by column, then by row, into units of sigma. Column statistics are frozen, so rows are independent."""

    shift: Doubles = field(name="shift")  # (columns,)
    scale: Doubles = field(name="scale")
    node_norm: NormName = field(name="node_norm")
    centre: Doubles = field(name="centre")
    sigma: float = field(name="sigma")

    @classmethod
    def fit(
        cls, table: Floats, alive: Flags, centring_rows: Longs, norms: tuple[NormName, NormName], sigma: float
    ) -> FeatureNormaliser:
        """Fit on the `alive` rows. `norms` are for columns and rows. The mean of any `centring_rows` is subtracted."""
        columns = np.zeros((4, table.shape[1]))
        _fit_columns(table, alive, centring_rows, (_CODES[norms[0]], _CODES[norms[1]]), columns)
        return cls(columns[0], columns[1], norms[1], columns[2], sigma)

    def transform(self, table: Floats, normalised: Floats) -> None:
        columns = (self.shift, self.scale, self.centre, np.empty(table.shape[1]))
        _normalise_table(table, columns, _CODES[self.node_norm], 1 / self.sigma, normalised)


@inline_kernel
def _init_summary(norm: int) -> tuple[float, float]:
    return (_MAX_FLOAT, -_MAX_FLOAT) if norm == _MIN_MAX else (0.0, 0.0)


@inline_kernel
def _update_summary(norm: int, low: float, high: float, value: Any) -> tuple[float, float]:
    """A summary is the minimum and maximum, or else 0 and the norm's running sum."""
    if norm == _MIN_MAX:
        return min(low, value), max(high, value)
    return low, high + (abs(value) if norm == _L1 else value * value)


@inline_kernel
def _compute_shift_and_scale(norm: int, low: float, high: float) -> tuple[float, float]:
    if norm == _NONE:
        return 0.0, 1.0
    size = math.sqrt(high) if norm == _L2 else high - low
    return low, 1 / size if size > max(_MIN_RELATIVE_RANGE * abs(low), 1e-30) else 0.0


@inline_kernel
def _scale_row(row: Floats, shifts: Doubles, scales: Doubles, norm: int, values: Doubles) -> tuple[float, float]:
    """Normalise by column into `values`, and return the shift and scale of the row norm."""
    for c in range(len(values)):
        values[c] = (row[c] - shifts[c]) * scales[c]
    low, high = _init_summary(norm)
    if norm != _NONE:
        for value in values:
            low, high = _update_summary(norm, low, high, value)
    return _compute_shift_and_scale(norm, low, high)


@kernel
def _fit_columns(table: Floats, alive: Flags, centring_rows: Longs, norms: tuple[int, int], columns: Doubles) -> None:
    (norm, node_norm), lows, highs, centre, values = norms, columns[0], columns[1], columns[2], columns[3]
    for c in range(len(lows)):
        lows[c], highs[c] = _init_summary(norm)
    for row in range(len(table)):
        if alive[row]:
            for c in range(len(lows)):
                lows[c], highs[c] = _update_summary(norm, lows[c], highs[c], np.float64(table[row, c]))
    shifts, scales = lows, highs
    for c in range(len(lows)):
        shifts[c], scales[c] = _compute_shift_and_scale(norm, lows[c], highs[c])
    for row in centring_rows:
        shift, scale = _scale_row(table[row], shifts, scales, node_norm, values)
        for c in range(len(values)):
            centre[c] += (values[c] - shift) * (scale / len(centring_rows))


@kernel
def _normalise_table(table: Floats, columns: tuple[Doubles, ...], norm: int, gain: float, normalised: Floats) -> None:
    shifts, scales, centre, values = columns
    for row in range(len(table)):
        shift, scale = _scale_row(table[row], shifts, scales, norm, values)
        for c in range(len(values)):
            value = ((values[c] - shift) * scale - centre[c]) * gain
            normalised[row, c] = min(max(value, -_MAX_COORDINATE), _MAX_COORDINATE)
