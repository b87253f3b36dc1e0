"""Subgraphs, samples, statistics, trials and the query rate limit, checked against reference implementations."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import click
import msgspec
import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer import graphs
from rsm_stream import Classifier
from rsm_stream.cli.options import add_config_option, add_settings_options
from rsm_stream.evaluation import holdout
from rsm_stream.evaluation.options import HoldoutOptions
from rsm_stream.explorer import graph_copy, queries, subgraphs
from rsm_stream.explorer.subgraphs import compute_subgraph_statistics
from rsm_stream.explorer.trial_runner import TrialRunner
from rsm_stream.explorer.trial_schema import InvalidTrialError, ModelSelection, TrialRequest, render_settings_file
from rsm_stream.models import registry
from rsm_stream.settings import GraphSettings

IDS = st.sampled_from("abcdefg")
EDGES = st.lists(st.tuples(IDS, IDS, st.sampled_from(["", "pays", "knows"]), st.integers(0, 1)), max_size=40)


def build_engine(events, **settings):
    classifier = Classifier(**settings)
    classifier.apply(events)
    return classifier.engine


def create_runner(engine):
    async def run_query(query):
        return query(engine)

    return TrialRunner(
        asyncio.run(graph_copy.copy_graph(SimpleNamespace(run_query=run_query), [])), engine.state.settings
    )


@pytest.fixture(scope="module")
def small_engine():
    return build_engine(graphs.generate_small_graph(), predict_types=["account"], directed_types=["pays"])


@given(edges=EDGES, selected_ids=st.lists(IDS))
def test_subgraph_and_statistics_match_networkx(edges, selected_ids):
    events = [
        {"op": "edge", "src": src, "dst": dst, "type": edge_type, "key": key} for src, dst, edge_type, key in edges
    ]
    subgraph = queries.extract_selection_subgraph(selected_ids, build_engine(events, directed_types=["pays"]))

    def get_edge_key(src, dst, edge_type):
        return (*((src, dst) if edge_type == "pays" else sorted((src, dst))), edge_type)

    expected_edges = {
        (get_edge_key(src, dst, edge_type), key)
        for src, dst, edge_type, key in edges
        if src != dst and {src, dst} <= {*selected_ids}
    }
    ids, types = subgraph.ids, subgraph.edge_types
    actual = {
        get_edge_key(ids[src], ids[dst], types[edge_type][0]): weight
        for src, dst, edge_type, weight in subgraph.edges.tolist()
    }
    assert actual == Counter(edge for edge, _ in expected_edges)

    reference, statistics = nx.Graph(edge[:2] for edge, _ in expected_edges), compute_subgraph_statistics(subgraph)
    reference.add_nodes_from(ids)
    assert (statistics.edges, statistics.components) == (
        len(reference.edges),
        nx.number_connected_components(reference),
    )
    assert (statistics.density, statistics.clustering) == pytest.approx(
        (nx.density(reference), nx.transitivity(reference))
    )
    assert {name: node_statistics.core for name, node_statistics in statistics.places.items()} == nx.core_number(
        reference
    )
    assert {name: node_statistics.triangles for name, node_statistics in statistics.places.items()} == nx.triangles(
        reference
    )


def test_edges_of_a_truncated_hub_are_read_from_their_other_endpoints():
    state = build_engine([{"op": "edge", "src": "hub", "dst": n} for n in range(500)]).state
    nodes = subgraphs.find_node_indices(state, ["hub", "498", "499"])
    actual = subgraphs.extract_subgraph(state, nodes, max_edge_count=10, max_visit_count=10)
    assert (len(actual.edges), actual.is_complete) == (2, True)
    truncated = subgraphs.extract_subgraph(state, nodes, max_edge_count=1, max_visit_count=10)
    assert (len(truncated.edges), truncated.is_complete) == (1, False)


@pytest.mark.parametrize("linked", [True, False])
def test_sample_has_the_requested_size_rare_classes_and_edges(linked):
    events = [event for event in graphs.generate_large_graph(2_000) if linked or event["op"] != "edge"]
    state = build_engine([*events, {"op": "label", "id": "7", "label": "rare"}]).state
    nodes = subgraphs.sample_nodes(state, np.zeros(0, np.int64), 300, seed_count=4)
    assert len(set(nodes.tolist())) == len(nodes) == 300
    assert {state.labels.get(node) for node in nodes.tolist()} == {"fraud", "ok", "rare", None}
    assert not linked or len(subgraphs.extract_subgraph(state, nodes, 10_000, 10_000).edges) > 200


@pytest.mark.parametrize("model", registry.get_model_names())
def test_trial_scores_match_one_holdout_split(small_engine, model):
    (expected,) = holdout.evaluate_holdout(
        small_engine.state, [model], HoldoutOptions(known=0.5, splits=1), small_engine.state.settings
    ).models.values()
    scores = create_runner(small_engine).run(TrialRequest(model=model)).overall
    assert (scores.accuracy, scores.macro_f1) == pytest.approx((expected.accuracy, expected.macro_f1))
    assert np.trace(scores.confusion) / np.sum(scores.confusion) == pytest.approx(scores.accuracy)
    assert sum(calibration_bin.count for calibration_bin in scores.calibration) == scores.held_out == 60 - scores.known


def test_target_feature_is_excluded_from_the_inputs(small_engine):
    trial = create_runner(small_engine).run(TrialRequest(model="rsm", target="coin"))
    assert (trial.classes, sorted(trial.targets)) == (["false", "true"], ["coin", "region"])
    assert trial.overall.accuracy < 0.7


def test_ignored_features_are_not_read(small_engine):
    runner = create_runner(small_engine)
    choices = [{}, {"ignored": ["region", "age"]}, {"attributes": False}]
    whole, without, none = (runner.run(TrialRequest(model="lr", **choice)).overall.accuracy for choice in choices)
    assert whole > 0.7 > 0.55 > max(without, none)


def test_local_model_shares_the_test_labels_and_trains_on_the_selection(small_engine):
    selected_ids = [f"n{n}" for n in range(1, 80) if n % 3]
    trial = create_runner(small_engine).run(TrialRequest(model="wvrn", ids=selected_ids, local=True))
    assert np.sum(trial.local.confusion, 1).tolist() == np.sum(trial.overall.confusion, 1).tolist()
    assert trial.local.known + trial.local.held_out == sum(int(name[1:]) % 2 == 0 for name in selected_ids)
    assert trial.overall.known > trial.local.known
    with pytest.raises(InvalidTrialError, match="the selection has too few"):
        create_runner(small_engine).run(TrialRequest(model="wvrn", ids=["n2", "n8"], local=True))


def test_unlabelled_nodes_are_scored_as_the_background_class():
    events = [
        event | {"label": None} if event.get("label", "fraud") != "fraud" else event
        for event in graphs.generate_small_graph()
    ]
    trial = create_runner(build_engine(events, background_label="usual")).run(TrialRequest(model="rsm"))
    assert (trial.classes, trial.presumed, trial.overall.known) == (["fraud", "usual"], "usual", 10)
    assert np.sum(trial.overall.confusion, 1).tolist() == [9, 53]


def test_copy_is_truncated_at_the_feature_byte_limit(small_engine, monkeypatch):
    monkeypatch.setattr(graph_copy, "_MAX_FEATURE_BYTES", 30_000)
    trial = create_runner(small_engine).run(TrialRequest(model="wvrn"))
    assert (trial.whole, 40 < trial.nodes < 80) == (False, True)


@settings(max_examples=25)
@given(name=st.text(min_size=1, max_size=12), sigma_value=st.floats(1e-12, 1e12))
def test_exported_settings_round_trip_through_the_cli(tmp_path_factory, name, sigma_value):
    production = GraphSettings(directed_types=(name,), background_label=name, thresholds={name: 0.25}, edge_ttl=60.0)
    choice = ModelSelection(model="rsm-plain", settings={"sigma": sigma_value, "alpha": None, "semi_supervised": False})
    (file := tmp_path_factory.getbasetemp() / "rsm.toml").write_bytes(render_settings_file(choice, production))
    loaded = []
    command = click.command("serve")(
        add_settings_options("settings", GraphSettings)(add_config_option(lambda settings: loaded.append(settings)))
    )
    command(["--config", str(file)], standalone_mode=False)
    assert loaded == [msgspec.structs.replace(production, model="rsm-plain", sigma=sigma_value, semi_supervised=False)]


def test_queries_on_a_busy_graph_are_limited_to_their_time_fraction(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    async def advance_clock(seconds):
        clock.now += seconds

    async def run_query(_graph, query):
        return query(None)

    def run_slow_query(_engine):
        clock.now += 0.05

    async def run_queries():
        rate_limiter = queries.QueryRateLimiter(
            SimpleNamespace(run_query=run_query, metrics={"g": SimpleNamespace(lag=1)}), "g"
        )
        for _ in range(200):
            await rate_limiter.run_query(run_slow_query)

    monkeypatch.setattr(queries, "time", SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.now))
    monkeypatch.setattr(queries.asyncio, "sleep", advance_clock)
    asyncio.run(run_queries())
    assert 200 * 0.05 / clock.now == pytest.approx(queries.BUSY_TIME_FRACTION, rel=0.05)
