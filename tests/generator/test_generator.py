"""Generated graphs match the statistics of their originals, and their streams follow the options."""

import functools
import itertools
import math
import random
from collections import Counter

import msgspec
import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from generator_harness import PUBLIC_GRAPHS, STRUCTURES, build_graph_state, generate_graph_events, measure_accuracy
from public_graphs import load_public_graph, requires_public_graphs
from rsm_stream.errors import RsmError
from rsm_stream.generator import stream
from rsm_stream.generator.fitting import compare_graphs, fit_graph
from rsm_stream.generator.graph import SimpleGraph, count_prior_occurrences
from rsm_stream.generator.graph_sampler import KroneckerModel, fit_kronecker_model, sample_graph
from rsm_stream.generator.options import GraphSamplingOptions, PlantedGraphOptions, StreamOptions
from rsm_stream.generator.planted import create_planted_spec
from rsm_stream.generator.stream import StreamGenerator
from rsm_stream.ingest.decoder import EventDecoder
from streams import build_event_strategy, make_edge, make_node

GRAPHS = ["towns", *(pytest.param(name, marks=requires_public_graphs) for name in PUBLIC_GRAPHS)]
# On the other two graphs, homophily is within 0.03 of random mixing, so a model that ignores classes matches it.
WITH_HOMOPHILY = GRAPHS[:3]


def build_town_events():
    """Six communities with hubs and triangles, three classes and every feature kind, built without the generator."""
    rng, events, size = random.Random(0), [], 250
    for town in range(6):
        people = [f"g{town * size + index}" for index in range(size)]
        for person in people:
            class_index = town % 3 if rng.random() < 0.8 else rng.randrange(3)
            age = round(rng.gauss(30 + 4 * class_index, 8))
            features = {
                "age": age,
                "income": round(math.exp(age / 10 + rng.gauss(0, 0.3)), 2),
                "city": f"city {town if rng.random() < 0.7 else rng.randrange(6)}",
                "email": f"{person}@example.com",
                "manager": people[0],
                "likes": [f"tag{rng.randrange(5 * class_index, 30)}" for _ in range(3)],
                "position": [rng.gauss(town, 2), 0.0, rng.random()],
            } | {f"word{rng.randrange(20 * town, 20 * town + 300)}": 1 for _ in range(8)}
            events.append(make_node(person, features, f"class {class_index}" if rng.random() < 0.9 else None))
        events += [make_edge(people[a], people[b]) for a, b in nx.powerlaw_cluster_graph(size - 10, 3, 0.5, town).edges]
    return events + [make_edge(f"g{rng.randrange(6 * size)}", f"g{rng.randrange(6 * size)}") for _ in range(400)]


@functools.cache
def get_events(name):
    return build_town_events() if name == "towns" else load_public_graph(name).to_events()


@functools.cache
def fit_named_graph(name, scale=1.0):
    return fit_graph(build_graph_state(get_events(name)), GraphSamplingOptions(scale=scale))


@functools.cache
def sample_named_graph(name, structure="fcl", rejection=True, scale=1.0):
    return sample_graph(
        fit_named_graph(name, scale).spec, GraphSamplingOptions(structure=structure, scale=scale), rejection
    )


@functools.cache
def compare_named_graph(name, structure="fcl", rejection=True, scale=1.0):
    return compare_graphs(fit_named_graph(name, scale), sample_named_graph(name, structure, rejection, scale))


def fit_and_sample(events, **options):
    return sample_graph(
        fit_graph(build_graph_state(events), GraphSamplingOptions(**options)).spec, GraphSamplingOptions(**options)
    )


def sample_planted_graph(**options):
    return sample_graph(create_planted_spec(PlantedGraphOptions(**options)), GraphSamplingOptions())


def filter_events(events, op):
    return [event for event in events if event["op"] == op]


def to_networkx(events):
    graph = nx.Graph(
        (event["src"], event["dst"]) for event in filter_events(events, "edge") if event["src"] != event["dst"]
    )
    graph.add_nodes_from((event["id"], event) for event in filter_events(events, "node"))
    return graph


def compute_homophily(graph):
    ends = [(graph.nodes[a].get("label"), graph.nodes[b].get("label")) for a, b in graph.edges]
    return np.mean([a == b for a, b in ends if a and b])


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", GRAPHS)
def test_edges_homophily_and_degrees_match(name, structure):
    original, generated, distance = compare_named_graph(name, structure)
    assert generated.edges == pytest.approx(original.edges, rel=0.02)
    assert generated.homophily == pytest.approx(original.homophily, abs=0.03)
    # Two samples of this size from one distribution may lie 0.02 apart.
    assert distance <= compare_named_graph(name, structure, rejection=False).degree_distance + 0.02


@pytest.mark.parametrize("name", GRAPHS)
def test_tcl_comes_closer_than_fcl_on_clustering(name):
    fcl, tcl = (compare_named_graph(name, structure) for structure in ("fcl", "tcl"))
    expected = fcl.original.clustering
    assert abs(tcl.generated.clustering - expected) < abs(fcl.generated.clustering - expected) / 2


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", WITH_HOMOPHILY)
def test_without_rejection_homophily_is_lost(name, structure):
    original, generated, _ = compare_named_graph(name, structure, rejection=False)
    assert abs(generated.homophily - original.homophily) > 0.1


@pytest.mark.parametrize("name", [name for name in GRAPHS if name is not GRAPHS[2]])
def test_feature_correlations_match(name):
    original, generated, _ = compare_named_graph(name)
    assert generated[-2:] == pytest.approx(original[-2:], abs=0.025)


@pytest.mark.parametrize("name", GRAPHS[:2])
def test_classifier_accuracy_matches(name):
    assert measure_accuracy(generate_graph_events(sample_named_graph(name))) == pytest.approx(
        measure_accuracy(get_events(name)), abs=0.06
    )


def test_fidelity_report_matches_networkx():
    original, generated, _ = compare_named_graph("towns", "tcl")
    for summary, events in (
        (original, get_events("towns")),
        (generated, generate_graph_events(sample_named_graph("towns", "tcl"))),
    ):
        graph = to_networkx(events)
        assert summary[:3] == (len(graph), graph.number_of_edges(), nx.number_of_isolates(graph))
        assert summary.homophily == pytest.approx(compute_homophily(graph))
        assert summary.clustering == pytest.approx(nx.average_clustering(graph), abs=0.005)
    refitted = fit_graph(
        build_graph_state(generate_graph_events(sample_named_graph("towns", "tcl"))), GraphSamplingOptions()
    )
    report = compare_graphs(refitted, sample_graph(refitted.spec, GraphSamplingOptions()))
    assert report.original[-2:] == pytest.approx(generated[-2:], abs=0.02)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("scale", [0.1, 7.5])
def test_scale_multiplies_nodes_and_edges_and_keeps_homophily(scale, structure):
    original, generated, _ = compare_named_graph("towns", structure, scale=scale)
    assert generated[:2] == pytest.approx((scale * original.nodes, scale * original.edges), rel=0.02)
    assert generated.homophily == pytest.approx(original.homophily, abs=0.03)


def test_each_feature_kind_keeps_its_type_and_distribution():
    original, generated = (
        [event["features"] for event in filter_events(events, "node")]
        for events in (get_events("towns"), generate_graph_events(sample_named_graph("towns")))
    )

    def get_column(rows, name):
        return [row[name] for row in rows]

    assert all(age == round(age) for age in get_column(generated, "age"))
    for name in ("age", "income"):
        quartiles = [np.percentile(get_column(rows, name), [25, 50, 75]) for rows in (original, generated)]
        assert quartiles[1] == pytest.approx(quartiles[0], rel=0.1)
    assert np.corrcoef(get_column(generated, "age"), np.log(get_column(generated, "income")))[0, 1] > 0.85
    assert set(get_column(generated, "city")) == set(get_column(original, "city"))
    assert {tag for row in generated for tag in row.get("likes", ())} == {
        tag for row in original for tag in row["likes"]
    }
    assert {(len(vector), vector[1]) for vector in get_column(generated, "position")} == {(3, 0)}
    assert np.mean(list(map(len, generated))) == pytest.approx(np.mean(list(map(len, original))), rel=0.03)


def test_no_id_and_no_rare_text_is_copied():
    def collect_values(value):
        if isinstance(value, dict | list):
            return set().union(*map(collect_values, value.values() if isinstance(value, dict) else value))
        return {value}

    people = filter_events(get_events("towns"), "node")
    identifiers = {event["id"] for event in people} | {event["features"]["email"] for event in people}
    assert not identifiers & collect_values(generate_graph_events(sample_named_graph("towns")))


def test_edge_types_weights_and_directions_follow_node_types():
    rng = random.Random(0)
    events = [make_node(f"user{n}", label="ab"[n % 2]) | {"type": "user"} for n in range(200)]
    events += [make_node(f"shop{n}") | {"type": "shop"} for n in range(40)]
    events += [
        make_edge(f"user{n}", f"shop{shop}", type="buys", weight=2.1) for n in range(200) for shop in (n % 40, n % 7)
    ]
    events += [make_edge(f"user{n}", f"user{rng.randrange(200)}", type="knows", key=0) for n in range(200)]
    state = build_graph_state(events, directed_types=("buys",))
    generated = generate_graph_events(
        sample_graph(fit_graph(state, GraphSamplingOptions()).spec, GraphSamplingOptions()), deletions=0.5
    )
    types = {event["id"]: event["type"] for event in filter_events(generated, "node")}
    edge_kinds = {
        (types[e["src"]], e["type"], types[e["dst"]], e.get("weight")) for e in filter_events(generated, "edge")
    }
    assert edge_kinds == {("user", "buys", "shop", 2.1), ("user", "knows", "user", None)}
    remaining_count = build_graph_state(generated, directed_types=("buys",)).adjacency.edge_count
    assert remaining_count == len(filter_events(generated, "edge")) - len(filter_events(generated, "delete_edge"))


@settings(max_examples=60)
@given(
    events=st.lists(build_event_strategy(), max_size=25),
    structure=st.sampled_from(STRUCTURES),
    scale=st.sampled_from([0.01, 1, 1, 3]),
)
def test_any_tiny_graph_gives_a_valid_stream(events, structure, scale):
    events = [make_node("first"), make_node("second"), *events]
    fitted = fit_graph(build_graph_state(events), GraphSamplingOptions(scale=scale))
    graph = sample_graph(fitted.spec, GraphSamplingOptions(structure=structure, scale=scale))
    original, summary, _ = report = compare_graphs(fitted, graph)
    assert "nan" not in report.to_text()
    lines = list(map(msgspec.json.encode, generate_graph_events(graph)))
    assert not EventDecoder().decode_lines(lines).rejections
    generated = reference.build_graph(list(map(msgspec.json.decode, lines)), ())
    assert (len(generated.features), len(generated.edges)) == summary[:2]
    assert scale != 1 or summary[:2] == original[:2]


def test_hundreds_of_classes_keep_their_sizes_and_homophily():
    events = generate_graph_events(sample_planted_graph(nodes=3000, classes=300, features=0))
    generated = generate_graph_events(fit_and_sample(events))
    assert Counter(event.get("label") for event in generated) == Counter(event.get("label") for event in events)
    assert compute_homophily(to_networkx(generated)) == pytest.approx(compute_homophily(to_networkx(events)), abs=0.01)


@pytest.mark.parametrize(
    ("events", "scale", "cause"),
    [
        ([make_node("a")], 1, "two nodes"),
        ([make_edge(1, 2)], 1e8, "holds at most"),
        ([make_node(n) | {"type": n} for n in range(1501)], 1, "node type"),
    ],
)
def test_graph_outside_the_size_limits_is_rejected(events, scale, cause):
    with pytest.raises(RsmError, match=cause):
        fit_and_sample(events, scale=scale)


def test_planted_graph_matches_its_options():
    events = generate_graph_events(sample_planted_graph(nodes=2000, degree=10, classes=4, features=3, homophily=0.6))
    graph = to_networkx(events)
    assert (len(graph), graph.number_of_edges(), len(graph.nodes["n7"]["features"])) == (2000, 10_000, 3)
    assert compute_homophily(graph) == pytest.approx(0.6 + 0.4 / 4, abs=0.01)


def test_known_labels_follow_their_nodes_by_the_delay():
    events = generate_graph_events(sample_planted_graph(nodes=1000), known=0.2, label_delay=300)
    others, arrived, delays = 0, {}, []
    for event in events:
        if event["op"] == "label":
            delays.append((others - arrived[event["id"]], others == len(events) - 200))
        else:
            others += 1
            assert "label" not in event
            assert event["op"] == "node" or {event["src"], event["dst"]} <= arrived.keys()
            arrived[event.get("id")] = others
    assert Counter(event["label"] for event in filter_events(events, "label")) == dict.fromkeys(
        ("c0", "c1", "c2", "c3"), 50
    )
    assert {delay for delay, at_the_end in delays if not at_the_end} == {300}


def test_drift_grows_along_the_stream_and_keeps_class_sizes():
    graph = sample_planted_graph(nodes=8000, degree=1, features=0)
    labels = [event["label"] for event in filter_events(generate_graph_events(graph, drift=0.8), "node")]
    moved = np.array(labels) != [f"c{label}" for label in graph.classes]
    assert [part.mean() for part in np.split(moved, 4)] == pytest.approx([0.1, 0.3, 0.5, 0.7], abs=0.03)
    assert list(Counter(labels).values()) == pytest.approx([2000] * 4, rel=0.05)


@pytest.mark.parametrize("label_delay", [None, 0, 3000, 10**6])
@pytest.mark.parametrize("deletions", [0, 0.3])
def test_endless_stream_keeps_its_size_and_references_only_live_nodes(label_delay, deletions):
    graph = sample_planted_graph(nodes=200, features=1)
    batches = StreamGenerator(
        graph, StreamOptions(endless=True, deletions=deletions, label_delay=label_delay)
    ).iter_batches()
    live, seen, sizes, counts = nx.Graph(), set(), [], Counter()
    for number, event in enumerate(
        msgspec.to_builtins(list(itertools.islice(itertools.chain.from_iterable(batches), 20_000)))
    ):
        counts[event["op"]] += 1
        if event["op"] == "node":
            assert event["id"] not in seen
            seen.add(event["id"])
            live.add_node(event["id"])
        elif event["op"] == "edge":
            assert event["src"] in live
            assert event["dst"] in live
            assert not live.has_edge(event["src"], event["dst"])
            live.add_edge(event["src"], event["dst"])
        elif event["op"] == "delete_edge":
            live.remove_edge(event["src"], event["dst"])
        elif event["op"] == "delete_node":
            live.remove_node(event["id"])
        else:
            assert event["id"] in live
        if number > 2000 and number % 100 == 0:
            sizes.append((len(live), live.number_of_edges()))
    assert {nodes for nodes, _ in sizes} <= {199, 200}
    assert all(0.9 * (1 - deletions) * 1200 < edges <= 1200 for _, edges in sizes)
    assert counts["delete_edge"] == pytest.approx(deletions * counts["edge"], rel=0.05)
    assert label_delay is not None or counts["label"] > 0.9 * counts["node"]


def test_throttling_keeps_the_rate_and_limits_the_burst_after_a_stall(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stream.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(stream.time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    times = {}
    for part in stream.throttle_batches([list(range(start, start + 1000)) for start in range(0, 5000, 1000)], rate=500):
        times |= dict.fromkeys(part, now[0])
        now[0] += 60 * (2000 in part)
    assert list(times) == list(range(5000))
    assert [times[0], times[100], times[2000], times[4000]] == pytest.approx([0, 0.2, 4, 67], abs=0.05)


def test_kronecker_moments_and_proposals_follow_its_matrix():
    model = KroneckerModel(np.array([[0.9, 0.5], [0.5, 0.3]]), level_count=5)
    probabilities = functools.reduce(np.kron, [model.initiator] * 5)
    counts = np.zeros_like(probabilities)
    np.add.at(counts, model.sample_pairs(400_000, np.random.default_rng(0)), 1)
    assert counts / counts.sum() == pytest.approx(probabilities / probabilities.sum(), abs=4e-4)
    np.fill_diagonal(probabilities, 0)
    wedges = (probabilities.sum(1) ** 2 - (probabilities**2).sum(1)).sum() / 2
    assert model.compute_moments() == pytest.approx(
        [probabilities.sum() / 2, wedges, np.trace(probabilities @ probabilities @ probabilities) / 6]
    )


def test_a_kronecker_initiator_is_recovered_from_its_moments():
    model = KroneckerModel(np.array([[0.95, 0.55], [0.55, 0.25]]), level_count=14)
    assert fit_kronecker_model(2**14, *model.compute_moments()).initiator == pytest.approx(model.initiator, abs=0.01)


def test_triangles_are_estimated():
    graph = nx.powerlaw_cluster_graph(500, 4, 0.5, seed=0)
    edges = SimpleGraph(500, np.sort([min(pair) * 500 + max(pair) for pair in graph.edges]))
    assert edges.estimate_triangle_count() == pytest.approx(sum(nx.triangles(graph).values()) / 3, rel=0.03)


@given(st.lists(st.sampled_from([0, 1, 2, 2**31 - 1])))
def test_count_prior_occurrences_matches_reference(values):
    assert count_prior_occurrences(np.array(values, np.int64)).tolist() == [
        values[:i].count(v) for i, v in enumerate(values)
    ]
