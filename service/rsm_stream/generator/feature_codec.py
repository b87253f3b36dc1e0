"""Encodes a real graph's features as a matrix of codes and decodes them, replacing names and values that may identify a
node.
"""

from collections import Counter
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.special import ndtr, ndtri
from xxhash import xxh64_intdigest

from rsm_stream import limits
from rsm_stream.generator.graph import GeneratedFeatures, Random, mark_run_starts
from rsm_stream.graph.features import UNNAMED_VECTOR, FeatureRows
from rsm_stream.numeric.arrays import Doubles, Flags, Ints, Longs

MIN_NODE_COUNT = 5  # a name or value on fewer nodes is an identifier
_MAX_CATEGORY_COUNT = 32  # every text of a feature with more distinct texts is an identifier
_MIN_ID_DIGITS = 6


_NUMBER, _CATEGORY, _TAGS, _VECTOR = range(4)
_MAX_DISCRETE_VALUE_COUNT = 16  # a column with more distinct values is continuous
NORMAL_SCORE_SCALE = 0.5  # a continuous column then has the variance of a balanced binary one


def is_identifying_text(text: str, node_count: int, node_ids: Container[str], category_count: int = 1) -> bool:
    """`node_count` nodes have `text`, in a feature with `category_count` distinct texts.

    Frequency alone is insufficient: many accounts may share one card number or email address.
    """
    is_rare = node_count < MIN_NODE_COUNT or category_count > _MAX_CATEGORY_COUNT
    return is_rare or text in node_ids or "@" in text or sum(map(str.isdigit, text)) >= _MIN_ID_DIGITS


def create_pseudonyms(count: int, prefix: str, reserved: Sequence[Container[str]], rng: Random) -> list[str]:
    """Return `count` distinct texts in random order, none of which is in a container of `reserved`."""
    numbers = rng.permutation(count).tolist()
    while any(f"{prefix}{number}" in texts for texts in reserved for number in numbers):
        prefix += prefix[0]
    return [f"{prefix}{number}" for number in numbers]


class NumericIdentifiers:
    """The rare numbers and the integers of `_MIN_ID_DIGITS` digits or more in each column. 0 and 1 are exempt."""

    def __init__(self, columns: Ints, values: Doubles) -> None:
        """The entries are sorted by column, then by value."""
        starts = np.flatnonzero(mark_run_starts(columns) | (np.diff(values, prepend=0) != 0))
        self._node_counts = np.diff(starts, append=len(values))
        self._columns, self._values = columns[starts], values[starts]
        is_long_integer = (self._values % 1 == 0) & (np.abs(self._values) >= 10 ** (_MIN_ID_DIGITS - 1))
        is_flag = np.isin(self._values, (0, 1))
        self._is_identifier = ((self._node_counts < MIN_NODE_COUNT) | is_long_integer) & ~is_flag
        self._keys = np.sort(_pack_keys(self._columns, self._values)[self._is_identifier])

    def jitter_values(self) -> Doubles:
        """Return the entries, with each identifier moved by up to half the gap to its column's nearest other value.

        The order of a column's values and their signs are preserved.
        """
        gaps = np.where(mark_run_starts(self._columns), np.inf, np.diff(self._values, prepend=0))
        widths = np.minimum(np.minimum(gaps, np.roll(gaps, -1)), np.abs(self._values)) * self._is_identifier
        # The seed derives from the data, so that knowing --seed is not enough to subtract the noise.
        rng = np.random.default_rng(xxh64_intdigest(self._values.tobytes()))
        jittered = self._values + widths * rng.uniform(-0.5, 0.5, len(widths))
        return np.repeat(jittered.clip(-limits.MAX_FEATURE_MAGNITUDE, limits.MAX_FEATURE_MAGNITUDE), self._node_counts)

    def resolve_collisions(self, columns: Ints, values: Doubles, is_integer: Flags) -> Doubles:
        """Move each of `values` that equals an identifier of its column away from zero, in doubling steps."""
        values = values.copy()
        indices = np.flatnonzero(self._match_identifiers(columns, values))
        float_spacing = np.spacing(np.abs(values[indices]).astype(np.float32)).astype(np.float64)
        steps = np.copysign(np.maximum(float_spacing, is_integer[indices]), values[indices])
        steps[np.abs(values[indices]) > limits.MAX_FEATURE_MAGNITUDE / 2] *= -1  # stay within the limit
        while len(indices):
            values[indices] += steps
            collides = self._match_identifiers(columns[indices], values[indices])
            indices, steps = indices[collides], 2 * steps[collides]
        return values

    def _match_identifiers(self, columns: Ints, values: Doubles) -> Flags:
        if not len(self._keys):
            return np.zeros(len(values), np.bool_)
        keys = _pack_keys(columns, values)
        matches: Flags = self._keys.take(np.searchsorted(self._keys, keys), mode="clip") == keys
        return matches


def _pack_keys(columns: Ints, values: Doubles) -> Longs:
    """Values are compared as float32, the precision at which the original's were stored."""
    keys: Longs = columns.astype(np.int64) << 32 | values.astype(np.float32).view(np.uint32)
    return keys


class FeatureCodec:
    """Encodes `rows` in the matrix `codes`. Pseudonyms are drawn with `rng`, and never equal one of `node_ids`."""

    def __init__(self, rows: FeatureRows, node_ids: Container[str], rng: Random) -> None:
        used = np.flatnonzero(np.bincount(rows.indices, minlength=len(rows.columns))).tolist()
        # One name may be a number on one node and a category on another. Each type is a separate feature.
        keys = {column: (rows.columns[column][0], type(rows.columns[column][1]).__name__) for column in used}
        used.sort(key=lambda column: (keys[column], rows.columns[column][1]))
        features = {key: feature for feature, key in enumerate(dict.fromkeys(map(keys.__getitem__, used)))}
        self._column_features = np.array([features[keys[column]] for column in used], np.int64)
        self._names = np.array([name for name, _ in features], object)
        self._column_keys = np.array([rows.columns[column][1] for column in used], object)

        renumbered = np.zeros(len(rows.columns), np.int64)
        renumbered[used] = np.arange(len(used))
        parts = (rows.values.astype(np.float64), renumbered[rows.indices], rows.indptr)
        self.codes = sp.csr_array(parts, shape=(len(rows.indptr) - 1, len(used)))
        self.codes.sort_indices()
        self._node_counts = np.bincount(self.codes.indices, minlength=len(used))
        self._kinds = self._infer_kinds(np.array([key_type for _, key_type in features], str))
        self._encode_values(rng)
        text_rng, name_rng = rng.spawn(2)
        self._replace_identifying_texts(node_ids, text_rng)
        self._replace_identifying_names(node_ids, name_rng)

        # A column group is resampled as one: a category's values, or all dense continuous columns.
        kinds, columns = self._kinds[self._column_features], np.arange(len(used))
        self.column_groups = np.where(kinds == _CATEGORY, len(used) + self._column_features, columns)
        is_dense = 2 * self._node_counts > np.count_nonzero(np.diff(rows.indptr))
        self.column_groups[self.is_continuous & is_dense] = 2 * len(used)

    def decode_features(self, codes: sp.csr_array) -> list[GeneratedFeatures]:
        values, columns = self._decode_values(codes), codes.indices
        cells = values.astype(object)
        textual = np.isin(self._kinds, (_CATEGORY, _TAGS))[self._column_features][columns]
        cells[textual] = self._column_keys[columns[textual]]
        # A run of entries is one feature of one node.
        starts = np.flatnonzero(mark_run_starts(self._get_run_keys(codes)))
        features, feature_values = self._column_features[columns[starts]], cells[starts].tolist()
        bounds, kinds = np.append(starts, len(cells)), self._kinds[features]
        for run in np.flatnonzero(kinds >= _TAGS).tolist():
            entries = slice(bounds[run], bounds[run + 1])
            feature_values[run] = cells[entries].tolist()
            if kinds[run] == _VECTOR and self._column_keys[columns[entries.stop - 1]] >= len(feature_values[run]):
                indices = self._column_keys[columns[entries]].astype(int)
                feature_values[run] = np.bincount(indices, values[entries]).tolist()
        names, rows = self._names[features].tolist(), pairwise(np.searchsorted(starts, codes.indptr).tolist())
        mappings = (dict(zip(names[start:stop], feature_values[start:stop], strict=True)) for start, stop in rows)
        return list(map(_to_event_features, mappings))

    def _get_run_keys(self, codes: sp.csr_array) -> Longs:
        rows = np.repeat(np.arange(codes.shape[0]), np.diff(codes.indptr))
        return rows * len(self._names) + self._column_features[codes.indices]

    def _infer_kinds(self, key_types: Any) -> Longs:
        kinds = np.select([key_types == "str", key_types == "int"], [_CATEGORY, _VECTOR], _NUMBER)
        repeated = self._column_features[self.codes.indices[~mark_run_starts(self._get_run_keys(self.codes))]]
        kinds[repeated[kinds[repeated] == _CATEGORY]] = _TAGS
        return kinds

    def _encode_values(self, rng: Random) -> None:
        """Convert continuous values to normal scores, and scale other values by their column's maximum magnitude."""
        values, columns, width = self.codes.data, self.codes.indices, len(self._node_counts)
        order = np.lexsort((rng.random(len(values)), values, columns))
        self._sorted_values, sorted_columns = values[order], columns[order]
        self._starts = np.cumsum(self._node_counts) - self._node_counts
        distinct = mark_run_starts(sorted_columns) | (np.diff(self._sorted_values, prepend=0) != 0)
        self.is_continuous = np.bincount(sorted_columns, distinct, width) > _MAX_DISCRETE_VALUE_COUNT
        self._is_integer = np.bincount(columns, values % 1 != 0, width) == 0
        self._identifiers = NumericIdentifiers(sorted_columns, np.asarray(self._sorted_values, np.float64))
        values[order] = self._sorted_values = self._identifiers.jitter_values()
        last_indices = self._starts + self._node_counts - 1
        magnitudes = np.maximum(-self._sorted_values[self._starts], self._sorted_values[last_indices])
        self._scales = np.where(magnitudes > 0, magnitudes, 1)
        ranks = np.empty(len(values))
        offsets = np.arange(len(values)) - self._starts[sorted_columns]
        ranks[order] = (offsets + 0.5) / self._node_counts[sorted_columns]
        normal_scores = NORMAL_SCORE_SCALE * ndtri(ranks)
        self.codes.data = np.where(self.is_continuous[columns], normal_scores, values / self._scales[columns])

    def _decode_values(self, codes: sp.csr_array) -> Doubles:
        values = codes.data * self._scales[codes.indices]
        is_continuous = self.is_continuous[codes.indices]
        columns = codes.indices[is_continuous]
        first = self._starts[columns]
        last = first + self._node_counts[columns] - 1
        fractional_index = first + ndtr(codes.data[is_continuous] / NORMAL_SCORE_SCALE) * (last - first)
        lower_index = fractional_index.astype(np.int64)
        low, high = self._sorted_values[lower_index], self._sorted_values[np.minimum(lower_index + 1, last)]
        values[is_continuous] = low + (fractional_index - lower_index) * (high - low)
        is_integer = self._is_integer[codes.indices]
        rounded = np.where(is_integer, values.round(), round_to_float32_digits(values))
        return self._identifiers.resolve_collisions(codes.indices, rounded, is_integer)

    def _replace_identifying_texts(self, node_ids: Container[str], rng: Random) -> None:
        textual = np.flatnonzero(np.isin(self._kinds[self._column_features], (_CATEGORY, _TAGS))).tolist()
        category_counts = np.bincount(self._column_features)[self._column_features]
        texts, node_counts = self._column_keys, self._node_counts
        replaced = [c for c in textual if is_identifying_text(texts[c], node_counts[c], node_ids, category_counts[c])]
        texts[replaced] = create_pseudonyms(len(replaced), "v", [set(texts[textual]), node_ids], rng)

    def _replace_identifying_names(self, node_ids: Container[str], rng: Random) -> None:
        """A name is data too when features are a mapping, such as from email addresses to message counts."""
        node_counts: Counter[str] = Counter()
        first_columns = self.codes.indices[mark_run_starts(self._get_run_keys(self.codes))]
        feature_counts = np.bincount(self._column_features[first_columns])
        for name, count in zip(self._names, feature_counts.tolist(), strict=True):
            node_counts[name] += count
        del node_counts[UNNAMED_VECTOR]
        replaced = [name for name, count in node_counts.items() if is_identifying_text(name, count, node_ids)]
        new_names = create_pseudonyms(len(replaced), "f", [node_counts, node_ids], rng)
        pseudonyms = dict(zip(replaced, new_names, strict=True))
        self._names[:] = [pseudonyms.get(name, name) for name in self._names]


def round_to_float32_digits(values: Doubles) -> Doubles:
    """Round to the seven significant digits of float32, so that 0.1 is not written as 0.10000000149."""
    scale = 10.0 ** (6 - np.floor(np.log10(np.abs(values).clip(1e-50))))
    rounded: Doubles = np.where(scale > 1, (values * scale).round() / scale, values)
    return rounded


def _to_event_features(features_by_name: dict[str, Any]) -> GeneratedFeatures:
    if (vector := features_by_name.pop(UNNAMED_VECTOR, None)) is None:
        return features_by_name or None
    # An event cannot hold a vector without a name beside named features.
    return {"vector": vector, **features_by_name} if features_by_name else list(vector)
