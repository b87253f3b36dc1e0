"""The plain model in batch."""

import math
import threading

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from msgspec.structs import replace
from scipy.special import entr

import reference_plain
from rsm_stream.graph.features import FeatureRows
from rsm_stream.models.common.similarities import Similarity
from rsm_stream.models.plain import model
from rsm_stream.models.plain.algorithm import PseudoLabeller
from rsm_stream.models.plain.attributes import AttributeEncoder
from rsm_stream.models.plain.features import IterationState
from rsm_stream.models.plain.neighbourhoods import HUB_DEGREE, CsrRows, NeighbourhoodView, write_neighbour_means
from rsm_stream.models.plain.sampling import (
    NodeSample,
    RbfSample,
    SampleVoteInput,
    accumulate_non_neighbour_votes,
    apply_rbf,
    draw_node_sample,
    write_rbf_similarities,
)
from rsm_stream.models.training_data import MatrixTrainingData
from rsm_stream.numeric.parallel import run_in_chunks
from rsm_stream.settings import GraphSettings

FIXED_SETTINGS = GraphSettings(
    model="rsm-plain",
    alpha=0.7,
    beta=0.4,
    sigma=0.5,
    prior="propagated",
    feature_norm="min-max",
    node_norm="none",
    graphlets=False,
    iterations=3,
    stop_below=0,
)


def build_training_data(graph, attributes, labels, k):
    count, rows = len(graph), sp.csr_array(attributes, dtype=np.float32)
    columns = [("x", column) for column in range(rows.shape[1])]
    return MatrixTrainingData(
        nx.to_scipy_sparse_array(graph, dtype=np.float32),
        FeatureRows(rows.indptr, rows.indices, rows.data, columns),
        np.ones(count, bool),
        np.random.default_rng(0).integers(2**63, size=count).astype(np.uint64),
        np.array([labels.get(node, -1) for node in graph], np.int32),
        list("abcdef"[:k]),
    )


def build_small_problem():
    rng, graph = np.random.default_rng(0), nx.connected_watts_strogatz_graph(30, 4, 0.3, seed=0)
    nx.set_edge_attributes(graph, {pair: rng.uniform(0.5, 3) for pair in graph.edges}, "weight")
    return graph, rng.normal(size=(30, 3)), {node: node // 10 for node in range(0, 30, 4)}, 3


def compute_accuracy(data, truth, settings):
    return np.mean((model.predict_plain(data, settings)[0].argmax(1) == truth)[data.labels < 0])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"semi_supervised": False, "iterations": 1},
        {"prior": "classes", "feedback": True, "promoted_share": 0.4},
        {"sampling": "uniform", "promoted_share": 0},
        *({"hops": hops} for hops in (2, 3)),
        *({"inference": inference} for inference in ("none", "ci", "ri")),
        *({"similarity": name, "feature_norm": "l2"} for name in ("linear", "polynomial", "sigmoid", "cauchy")),
        *({"feature_norm": norm} for norm in ("none", "l1", "l2")),
        *({"node_norm": norm} for norm in ("l1", "l2", "min-max")),
        {"model": "rsm-iid", "alpha": 0, "beta": 0, "prior": "classes", "inference": "none"},
    ],
    ids=str,
)
def test_probabilities_match_the_reference_implementation(changes):
    problem, settings = build_small_problem(), replace(FIXED_SETTINGS, **changes)
    expected = reference_plain.compute_probabilities(*problem, settings)
    assert model.predict_plain(build_training_data(*problem), settings)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("sigma", [0.1, 1, 30])
def test_fused_rbf_is_accurate_at_any_distance(sigma):
    rows, sample = np.random.default_rng(0).normal(size=(2, 50, 3)).astype(np.float32)
    exponents = -np.square(rows[:, None].astype(float) - sample).sum(2) / (2 * sigma**2)
    write_rbf_similarities(RbfSample.from_sample(sample, sigma), rows, table := np.empty((50, 50), np.float32))
    assert table == pytest.approx(np.exp(exponents), rel=1e-3, abs=1e-25)
    apply_rbf(curve := exponents.astype(np.float32).ravel())
    assert curve == pytest.approx(np.exp(exponents).ravel(), rel=2e-5, abs=1e-25)


@pytest.mark.parametrize("name", ["rbf", "linear"])
@pytest.mark.parametrize(("rows", "sampled", "width"), [(1, 5, 3), (4, 0, 3), (7, 12, 0), (0, 9, 1), (230, 600, 5)])
def test_non_neighbour_votes_match_the_reference_for_an_unsorted_sample(name, rows, sampled, width):
    rng, graph = np.random.default_rng(0), nx.gnp_random_graph(700, 0.3, seed=0)
    nodes, drawn, sample_indices = (
        rng.permutation(700)[:rows],
        rng.permutation(700)[:sampled],
        np.full(700, -1, np.int32),
    )
    sample_indices[drawn] = np.arange(sampled)
    features, settings = (
        rng.normal(size=(700, width)).astype(np.float32),
        replace(FIXED_SETTINGS, similarity=name, sigma=2),
    )
    vote_weights = rng.random((sampled, 4), np.float32) * (rng.random((sampled, 4)) < [0, 0.2, 0.5, 1])
    expected = np.zeros((rows, 4))
    for row, node in enumerate(nodes):
        for other, vote_weight in zip(drawn, vote_weights, strict=True):
            if other != node and other not in graph[node]:
                expected[row] += (
                    max(reference_plain.compute_similarity(features[node], features[other], settings), 0) * vote_weight
                )

    neighbours, vote_sums = (
        CsrRows.from_matrix(nx.to_scipy_sparse_array(graph, dtype=np.float32)[nodes]),
        np.ones((rows, 8)),
    )
    vote_input = SampleVoteInput.from_sample(
        nodes, neighbours, sample_indices, NodeSample(features[drawn], vote_weights)
    )
    accumulate_non_neighbour_votes(vote_input, features, features[drawn], Similarity(name, sigma=2), vote_sums)
    assert vote_sums == pytest.approx(np.hstack([np.ones((rows, 4)), expected]), rel=1e-4)


@pytest.mark.parametrize("width", [1, 3, 4, 19])
def test_means_over_neighbours_fill_only_their_columns(width):
    graph, table = build_small_problem()[0], np.random.default_rng(0).normal(size=(31, width)).astype(np.float32)
    expected = np.ones((31, width + 3))
    expected[:, 2:-1] = [
        *(reference_plain.compute_neighbour_mean(graph, node, table) for node in graph),
        np.zeros(width),
    ]
    graph.add_node(30)
    means = np.ones(expected.shape, np.float32)
    write_neighbour_means(CsrRows.from_matrix(nx.to_scipy_sparse_array(graph, dtype=np.float32)), table, means, 2)
    assert means == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("sample_size", "expected_count"), [(8, 16), (1000, 50)])
def test_sample_indices_and_vote_weights_match_the_sampled_nodes(sample_size, expected_count):
    rng = np.random.default_rng(0)
    nodes, hashes = rng.permutation(60)[:50], rng.integers(2**63, size=50).astype(np.uint64)
    beliefs, hard_labels = np.float32(rng.dirichlet(np.ones(3), 60)), np.int32(rng.integers(-3, 3, 60).clip(-1))
    selection = draw_node_sample(
        nodes,
        hashes,
        IterationState(None, None, beliefs, hard_labels),
        replace(FIXED_SETTINGS, sample_size=sample_size),
        1,
    )
    sampled_nodes = selection.nodes.tolist()
    assert len(sampled_nodes) == len(set(sampled_nodes) & set(nodes)) == expected_count
    assert selection.sample_indices.tolist() == [
        sampled_nodes.index(node) if node in sampled_nodes else -1 for node in range(60)
    ]
    expected = [
        np.eye(6)[hard_labels[node]] if hard_labels[node] >= 0 else [0, 0, 0, *beliefs[node]] for node in sampled_nodes
    ]
    assert np.array_equal(selection.vote_weights, expected)


def test_pseudo_labels_are_assigned_by_entropy_and_track_beliefs():
    rng = np.random.default_rng(0)
    nodes, hard_labels = rng.permutation(60)[:50], np.full(60, -1, np.int32)
    choices = np.float32([*rng.dirichlet(np.ones(3), 9), [0, 1, 0]])  # few, so that there are ties
    labeller, promoted, classes = PseudoLabeller(nodes), [], np.zeros(60)
    for fraction in (0.1, 0, 0.5, 1, 1):
        beliefs = choices[rng.integers(10, size=60)]
        assert labeller.update_pseudo_labels(beliefs, hard_labels) == (beliefs.argmax(1) != classes)[nodes].sum()
        labeller.promote_most_confident(hard_labels, fraction)
        classes, entropies = beliefs.argmax(1), entr(beliefs).sum(1)
        remaining = sorted((node for node in nodes if node not in promoted), key=entropies.__getitem__)
        promoted += remaining[: math.ceil(fraction * len(remaining))]
        assert hard_labels.tolist() == [classes[node] if node in promoted else -1 for node in range(60)]


def test_wide_attributes_are_projected_on_principal_components():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 20)) + rng.normal(0, 0.01, (200, 20))
    table *= np.logspace(-3, 3, 20)
    table[7] = 0
    rows = build_training_data(nx.empty_graph(200), table, {}, 2).features
    attributes, reduced, attribute_mask = AttributeEncoder.fit_transform(rows, np.arange(10, 200), max_width=3)

    table = table[:, [column for _, column in attributes.columns]]
    max_magnitudes = np.abs(table[10:]).max(0)
    expected_components = np.linalg.svd(
        [reference_plain.normalise_vector(row, "l2") for row in table[10:] / max_magnitudes]
    )[2][:3]
    components = attributes.principal_components * max_magnitudes[:, None]
    assert components @ components.T == pytest.approx(expected_components.T @ expected_components, abs=1e-5)
    expected = np.array(
        [reference_plain.normalise_vector(row, "l2") for row in table @ attributes.principal_components]
    )
    assert reduced == pytest.approx(expected, abs=1e-5)
    assert np.flatnonzero(attribute_mask == 0).tolist() == [7]


@pytest.mark.parametrize("count", [0, 100, 2_049, 50_001])
def test_chunks_cover_each_row_once_for_any_thread_count(count):
    chunks_by_thread_count = {threads: [] for threads in (1, 3)}
    for threads, chunks in chunks_by_thread_count.items():
        run_in_chunks(chunks.append, count, threads)
    assert [row for chunk in chunks_by_thread_count[1] for row in range(count)[chunk]] == list(range(count))
    assert sorted(chunks_by_thread_count[3]) == chunks_by_thread_count[1]


def test_a_failure_on_another_thread_reaches_the_caller():
    caller, started = threading.get_ident(), threading.Event()

    def process_chunk(_rows):
        if threading.get_ident() != caller:
            started.set()
            raise MemoryError
        started.wait(60)

    with pytest.raises(MemoryError):
        run_in_chunks(process_chunk, 50_000, threads=2)


def test_without_graphlets_the_iid_variant_ignores_edges():
    graph, *rest = build_small_problem()
    settings = GraphSettings(model="rsm-iid", graphlets=False)
    linked, bare = (
        model.predict_plain(build_training_data(g, *rest), settings)[0] for g in (graph, nx.create_empty_copy(graph))
    )
    assert np.array_equal(linked, bare)


def test_search_handles_heterophily_and_keeps_fixed_settings():
    graph = nx.disjoint_union_all([nx.star_graph(3 + star % 3) for star in range(80)])
    truth = np.array([degree > 1 for _, degree in graph.degree], int)
    data = build_training_data(graph, np.zeros((len(graph), 0)), {n: truth[n] for n in range(0, len(graph), 4)}, 2)
    assert compute_accuracy(data, truth, GraphSettings()) > 0.95
    chosen = model.fit_plain_model(data, GraphSettings(beta=0.3, sigma=0.2), 1).settings
    assert (chosen.beta, chosen.sigma) == (0.3, 0.2)
    assert chosen.alpha < 0.5


def test_wide_attributes_are_reduced_independently_of_thread_count():
    rng, truth = np.random.default_rng(0), np.arange(4200) % 3
    words = rng.random((4200, 90)) < np.where(np.arange(90) % 3 == truth[:, None], 0.3, 0.03)
    data = build_training_data(nx.empty_graph(4200), words, {node: truth[node] for node in range(90)}, 3)
    settings = replace(FIXED_SETTINGS, max_attributes=8, threads=1)
    assert model.fit_plain_model(data, settings, 1).attribute_encoder.width == 8
    assert compute_accuracy(data, truth, settings) > 0.9
    assert np.array_equal(
        model.predict_plain(data, settings)[0], model.predict_plain(data, replace(settings, threads=3))[0]
    )


def test_stratified_sample_is_proportional_and_covers_every_class():
    labels = dict(enumerate([0] * 200 + [1] * 100 + [2]))
    data = build_training_data(nx.path_graph(320), np.ones((320, 1)), labels, 3)
    sample = model.fit_plain_model(data, replace(FIXED_SETTINGS, sample_size=16, iterations=1), 1).sample
    assert sample.vote_weights.sum(0)[:3].tolist() == [10, 5, 1]


def test_iterations_stop_when_classes_converge():
    assert (
        model.fit_plain_model(
            build_training_data(*build_small_problem()), replace(FIXED_SETTINGS, iterations=50, stop_below=0.01), 1
        ).iteration_count
        < 50
    )


def test_no_path_or_local_triangle_leads_through_a_hub():
    graph = NeighbourhoodView.from_rows(
        CsrRows.from_matrix(nx.to_scipy_sparse_array(nx.compose(nx.wheel_graph(HUB_DEGREE + 2), nx.Graph([(4, 6)]))))
    )
    assert graph.find_neighbours_within(np.array([10]), hops=2).nodes.tolist() == [0, 8, 9, 11, 12]
    assert graph.count_non_hub_triangles(np.array([0, 5, 10])).tolist() == [0, 1, 0]
