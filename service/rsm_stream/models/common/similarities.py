"""Similarity functions, shared by the default and the plain model.

Each is a curve over the squared distance or the inner product of two vectors, in units of a width sigma. To add one,
write its curve, list it in `SIMILARITY_FUNCTIONS` and name it in `settings.SimilarityName`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from rsm_stream.numeric.arrays import Floats
from rsm_stream.settings import GraphSettings, SimilarityName

_MAX_SIMILARITY = 1e18  # so that sums of many similarities stay finite in float32
_MIN_EXPONENT = -60  # avoids denormal numbers, which are slow


class Similarity(Struct, frozen=True):
    """A similarity function with its parameters. `degree` is the polynomial's, and `offset` also the sigmoid's.

    >>> Similarity("cauchy", sigma=2).compute_pairwise(np.float32([[0, 0]]), np.float32([[0, 0], [2, 0]])).tolist()
    [[1.0, 0.5]]
    """

    name: SimilarityName = field(default="rbf", name="name")
    sigma: float = field(default=1.0, name="sigma")
    degree: int = field(default=2, name="degree")
    offset: float = field(default=1.0, name="offset")

    @classmethod
    def from_settings(cls, settings: GraphSettings, sigma: float = 1.0) -> Similarity:
        return cls(settings.similarity, sigma, settings.polynomial_degree, settings.similarity_offset)

    @property
    def is_distance_based(self) -> bool:
        """Whether the function falls from 1 towards 0 with distance, rather than rising with the inner product."""
        return SIMILARITY_FUNCTIONS[self.name].is_distance_based

    def compute_pairwise(self, rows: Floats, others: Floats) -> Floats:
        """Return the (rows, others) matrix of similarities. It is fastest when `others` has fewer rows."""
        function = SIMILARITY_FUNCTIONS[self.name]
        gain = np.float32(function.gain / self.sigma**2)
        if not function.is_distance_based:
            return function.curve(rows @ (gain * others.T), self)
        # Two more columns make the product the whole squared distance, which saves two passes over the table.
        left, right = _append_norm_columns(rows), _append_norm_columns(others)
        right[:, :-2] *= -2
        right[:, [-2, -1]] = right[:, [-1, -2]]
        return function.curve(left @ (gain * right.T), self)


class SimilarityFunction(NamedTuple):
    is_distance_based: bool
    gain: float  # the curve is given gain * measure / sigma ** 2
    curve: Callable[[Floats, Similarity], Floats]  # may overwrite its input matrix


def compute_squared_norms(rows: Floats) -> Floats:
    squared_norms: Floats = np.einsum("ij,ij->i", rows, rows)
    return squared_norms


def _append_norm_columns(rows: Floats) -> Floats:
    extended = np.empty((len(rows), rows.shape[1] + 2), np.float32)
    extended[:, :-2], extended[:, -2], extended[:, -1] = rows, compute_squared_norms(rows), 1
    return extended


def _apply_rbf(table: Floats, _: Similarity) -> Floats:
    return np.exp(np.clip(table, _MIN_EXPONENT, 0, out=table), out=table)


def _apply_cauchy(table: Floats, _: Similarity) -> Floats:
    np.clip(table, 0, _MAX_SIMILARITY, out=table)  # rounding can make a squared distance negative
    table += 1
    return np.reciprocal(table, out=table)


def _apply_linear(table: Floats, _: Similarity) -> Floats:
    return np.clip(table, -_MAX_SIMILARITY, _MAX_SIMILARITY, out=table)


def _apply_polynomial(table: Floats, similarity: Similarity) -> Floats:
    table += np.float32(similarity.offset)
    bound = _MAX_SIMILARITY ** (1 / similarity.degree)
    power = np.clip(table, -bound, bound, out=table).copy()
    for _ in range(similarity.degree - 1):  # several times faster than np.power
        power *= table
    return power


def _apply_sigmoid(table: Floats, similarity: Similarity) -> Floats:
    table += np.float32(similarity.offset)
    return np.tanh(table, out=table)


SIMILARITY_FUNCTIONS: dict[SimilarityName, SimilarityFunction] = {
    "rbf": SimilarityFunction(is_distance_based=True, gain=-0.5, curve=_apply_rbf),
    "linear": SimilarityFunction(is_distance_based=False, gain=1, curve=_apply_linear),
    "polynomial": SimilarityFunction(is_distance_based=False, gain=1, curve=_apply_polynomial),
    "sigmoid": SimilarityFunction(is_distance_based=False, gain=1, curve=_apply_sigmoid),
    "cauchy": SimilarityFunction(is_distance_based=True, gain=1, curve=_apply_cauchy),
}
