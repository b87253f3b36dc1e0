"""The node sample that every node is compared with (lines 10 and 18 of Algorithm 1), and its non-neighbour votes."""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field

from rsm_stream.models.common.similarities import Similarity
from rsm_stream.models.plain.features import IterationState
from rsm_stream.models.plain.neighbourhoods import CsrRows, get_entry_range, get_neighbour
from rsm_stream.numeric.arrays import Doubles, Floats, Hashes, Ints, Longs
from rsm_stream.numeric.jit import inline_kernel, kernel, multiply_matrices
from rsm_stream.settings import GraphSettings

_MIN_EXPONENT = -86  # base 2; avoids denormal numbers, which are slow
# Chebyshev fit of 2 ** x near 0.
_POLYNOMIAL = tuple(map(np.float32, (1, 0.693121, 0.2402235, 0.055921976, 0.009666368)))
_BLOCK_SIMILARITY_COUNT = 131_072  # per block, to fit the CPU cache
_BLOCK_ROW_COUNT = 24  # OpenBLAS multiplies this few rows without copying them, which saves 20% with AVX-512


class NodeSample(Struct, frozen=True):
    features: Floats = field(name="features")  # (samples, features)
    # (samples, 2 * classes) a labelled node's one-hot label, then an unlabelled node's probabilities
    vote_weights: Floats = field(name="ballots")


class SampleSelection(NamedTuple):
    nodes: Longs
    vote_weights: Floats  # laid out by column, as scoring reads them
    sample_indices: Ints  # (nodes,) indices into the sample, or -1


def draw_node_sample(
    nodes: Longs, hashes: Hashes, state: IterationState, settings: GraphSettings, iteration: int
) -> SampleSelection:
    """Sample the labelled and the unlabelled `nodes`, as a function of their id `hashes` and not of their order."""
    shuffled = nodes[(hashes * ((2 * iteration + 1) * 0x9E3779B97F4A7C15 % 2**64)).argsort()]
    options = (settings.sampling == "stratified", settings.semi_supervised, settings.sample_size)
    max_count, stratum_count = min(2 * settings.sample_size, len(nodes)), 2 * state.beliefs.shape[1]
    sampled, vote_weights = np.empty(max_count, np.int64), np.empty(stratum_count * max_count, np.float32)
    sample_indices = np.empty(len(state.hard_labels), np.int32)
    scratch = (np.empty(len(nodes), np.int32), np.zeros((3, stratum_count), np.int64))
    outputs = sampled, vote_weights, sample_indices
    count = _draw_strata(shuffled, state.hard_labels, state.beliefs, options, scratch, outputs)
    weights_by_column = vote_weights[: stratum_count * count].reshape(stratum_count, count)
    return SampleSelection(sampled[:count], weights_by_column.T, sample_indices)


@kernel
def _draw_strata(
    shuffled: Longs,
    hard_labels: Ints,
    beliefs: Floats,
    options: tuple[bool, bool, int],
    scratch: tuple[Ints, Longs],
    outputs: tuple[Longs, Floats, Ints],
) -> int:
    """Take the first nodes of each stratum. Strata are the classes of the labelled nodes, then those of the others."""
    (stratified, semi_supervised, sample_size), (sampled, vote_weights, sample_indices) = options, outputs
    (strata, counts), class_count = scratch, beliefs.shape[1]
    sizes, quotas, next_indices = counts[0], counts[1], counts[2]
    for position, node in enumerate(shuffled):
        top_class = 0
        for c in range(1, class_count):
            top_class = c if beliefs[node, c] > beliefs[node, top_class] else top_class
        is_labelled = hard_labels[node] >= 0
        label = hard_labels[node] if is_labelled else top_class
        strata[position] = (not is_labelled) * class_count + stratified * label
        sizes[strata[position]] += 1
    for first in range(0, (1 + semi_supervised) * class_count, class_count):
        # Incrementing the stratum with the lowest sampled fraction takes one of each, then allocates proportionally.
        for _ in range(sample_size):
            selected, min_fraction = -1, 1.0
            for stratum in range(first, first + class_count):
                if quotas[stratum] < sizes[stratum] and quotas[stratum] / sizes[stratum] < min_fraction:
                    selected, min_fraction = stratum, quotas[stratum] / sizes[stratum]
            if selected < 0:
                break
            quotas[selected] += 1
    for node in range(len(sample_indices)):
        sample_indices[node] = -1
    count = 0
    for stratum in range(len(quotas)):
        next_indices[stratum], count = count, count + quotas[stratum]
    for position, node in enumerate(shuffled):
        stratum = strata[position]
        if quotas[stratum]:
            index = next_indices[stratum]
            sampled[index], sample_indices[node] = node, index
            quotas[stratum] -= 1
            next_indices[stratum] += 1
            for c in range(class_count):
                vote_weights[c * count + index] = hard_labels[node] == c
                vote_weights[(class_count + c) * count + index] = beliefs[node, c] * (hard_labels[node] < 0)
    return count


class RbfSample(NamedTuple):
    """A sample for the fused RBF kernel: a product with it, minus two half norms, is log2 of the similarity."""

    gain: float
    columns: Floats  # (features, samples) times `gain`
    half_squared_norms: Floats  # (samples,) times `gain`

    @classmethod
    def from_sample(cls, sample: Floats, sigma: float) -> RbfSample:
        gain = 1 / (math.log(2) * sigma**2)
        rbf = cls(gain, np.empty(sample.shape[::-1], np.float32), np.empty(len(sample), np.float32))
        _transpose_sample(sample, rbf)
        return rbf


@kernel
def write_rbf_similarities(rbf: RbfSample, rows: Floats, table: Floats) -> None:
    """Fill `table`, (rows, samples), in one pass over the inner products. The generic path takes three."""
    multiply_matrices(rows, rbf.columns, table)
    for row in range(len(table)):
        half_norm = _compute_half_squared_norm(rows, row, rbf.gain)
        # One fused loop is 50% slower: its dependency chain is too long for the processor to pipeline.
        for index in range(table.shape[1]):
            table[row, index] = _clip_exponent(table[row, index] - half_norm - rbf.half_squared_norms[index])
        for index in range(table.shape[1]):
            table[row, index] = _exp2(table[row, index])


@kernel
def apply_rbf(exponents: Floats) -> None:
    """Exponentiate `exponents` in place."""
    for entry in range(len(exponents)):
        exponents[entry] = _exp2(_clip_exponent(exponents[entry] * np.float32(1 / math.log(2))))


@inline_kernel
def _clip_exponent(exponent: Any) -> Any:
    return min(max(exponent, np.float32(_MIN_EXPONENT)), np.float32(0))


@inline_kernel
def _exp2(exponent: Any) -> Any:
    """Return 2 ** `exponent` with a relative error of 1e-5. Unlike the library function, it vectorises."""
    integer_part = np.rint(exponent)
    x = exponent - integer_part
    series = (((_POLYNOMIAL[4] * x + _POLYNOMIAL[3]) * x + _POLYNOMIAL[2]) * x + _POLYNOMIAL[1]) * x + _POLYNOMIAL[0]
    return series * np.int32((integer_part + np.float32(127)) * np.float32(2**23)).view(np.float32)


@inline_kernel
def _compute_half_squared_norm(table: Floats, row: int, gain: float) -> Any:
    squared_norm = np.float32(0)
    for column in range(table.shape[1]):
        squared_norm += table[row, column] * table[row, column]
    return np.float32(gain / 2) * squared_norm


@kernel
def _transpose_sample(sample: Floats, rbf: RbfSample) -> None:
    for index in range(len(sample)):
        rbf.half_squared_norms[index] = _compute_half_squared_norm(sample, index, rbf.gain)
    for column in range(len(rbf.columns)):
        for index in range(len(sample)):
            rbf.columns[column, index] = np.float32(rbf.gain) * sample[index, column]


class SampleVoteInput(NamedTuple):
    """Some nodes, and the sample that votes on them."""

    nodes: Longs
    neighbour_rows: CsrRows  # a row for each of `nodes`
    sample_indices: Ints  # (all nodes,) indices into the sample, or -1
    vote_weights: Floats  # (2 * classes, samples)
    nonzero_ranges: Longs  # (2 * classes, 2) each row of `vote_weights` is zero outside its range

    @classmethod
    def from_sample(
        cls, nodes: Longs, neighbours: CsrRows, sample_indices: Ints, sample: NodeSample
    ) -> SampleVoteInput:
        vote_weights = np.ascontiguousarray(sample.vote_weights.T)
        _find_nonzero_ranges(vote_weights, ranges := np.empty((len(vote_weights), 2), np.int64))
        return cls(nodes, neighbours, sample_indices, vote_weights, ranges)


def accumulate_non_neighbour_votes(
    inputs: SampleVoteInput, features: Floats, sample: Floats, similarity: Similarity, vote_sums: Doubles
) -> None:
    """Write the sample's similarity-weighted votes to the last columns of `vote_sums`.

    A node gets no vote from itself or its neighbours.
    """
    if similarity.name == "rbf":
        scratch = tuple(np.empty((_BLOCK_ROW_COUNT, width), np.float32) for width in sample.shape[::-1])
        _sum_rbf_votes(inputs, features, RbfSample.from_sample(sample, similarity.sigma), scratch, vote_sums)
        return
    step = max(_BLOCK_SIMILARITY_COUNT // max(len(sample), 1), 64)
    for first in range(0, len(inputs.nodes), step):
        table = similarity.compute_pairwise(features.take(inputs.nodes[first : first + step], axis=0), sample)
        if not similarity.is_distance_based:
            np.maximum(table, 0, out=table)
        _sum_votes(inputs, first, table, vote_sums)


@kernel
def _find_nonzero_ranges(vote_weights: Floats, ranges: Longs) -> None:
    """The sample is sorted by stratum, so rows have long runs of zeros at their ends, which BLAS would not skip."""
    for term in range(len(vote_weights)):
        start, stop = 0, vote_weights.shape[1]
        while start < stop and not vote_weights[term, start]:
            start += 1
        while start < stop and not vote_weights[term, stop - 1]:
            stop -= 1
        ranges[term, 0], ranges[term, 1] = start, stop


@kernel
def _sum_rbf_votes(
    inputs: SampleVoteInput, features: Floats, rbf: RbfSample, scratch: tuple[Floats, ...], vote_sums: Doubles
) -> None:
    """Process all blocks in one call, since returning between blocks contends for the interpreter lock."""
    for first in range(0, len(inputs.nodes), _BLOCK_ROW_COUNT):
        count = min(_BLOCK_ROW_COUNT, len(inputs.nodes) - first)
        rows, table = scratch[0][:count], scratch[1][:count]
        for row in range(count):
            source = features[inputs.nodes[first + row]]
            for column in range(len(source)):
                rows[row, column] = source[column]
        write_rbf_similarities(rbf, rows, table)
        _sum_votes(inputs, first, table, vote_sums)


@kernel
def _sum_votes(inputs: SampleVoteInput, first: int, similarities: Floats, vote_sums: Doubles) -> None:
    """`similarities` are to the whole sample, of the nodes from `first` on."""
    if similarities.shape[1]:
        _mask_neighbours(inputs, first, similarities)
    _write_vote_sums(inputs, similarities, vote_sums[first:])


@inline_kernel
def _mask_neighbours(inputs: SampleVoteInput, first: int, similarities: Floats) -> None:
    last = similarities.shape[1] - 1
    for row in range(first, first + len(similarities)):
        # Index -1 (not sampled) zeroes the last column, which is restored below. A branch would be mispredicted.
        values, own_index = similarities[row - first], inputs.sample_indices[inputs.nodes[row]]
        last_value, is_last_masked = values[last], own_index == last
        values[own_index] = 0
        for entry in get_entry_range(inputs.neighbour_rows, row):
            index = inputs.sample_indices[get_neighbour(inputs.neighbour_rows, entry)]
            values[index] = 0
            is_last_masked |= index == last
        values[last] = 0 if is_last_masked else last_value


@inline_kernel
def _write_vote_sums(inputs: SampleVoteInput, similarities: Floats, vote_sums: Doubles) -> None:
    weights, ranges, last = inputs.vote_weights, inputs.nonzero_ranges, len(similarities) - 1
    for a in range(0, len(similarities), 4):  # four rows share each weight load; the last row is repeated as padding
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        for term in range(len(weights)):
            sum_a = sum_b = sum_c = sum_d = np.float32(0)
            for index in range(np.uint64(ranges[term, 0]), np.uint64(ranges[term, 1])):
                sum_a += similarities[a, index] * weights[term, index]
                sum_b += similarities[b, index] * weights[term, index]
                sum_c += similarities[c, index] * weights[term, index]
                sum_d += similarities[d, index] * weights[term, index]
            column = vote_sums.shape[1] - len(weights) + term
            vote_sums[a, column], vote_sums[b, column] = sum_a, sum_b
            vote_sums[c, column], vote_sums[d, column] = sum_c, sum_d
