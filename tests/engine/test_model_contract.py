"""The contract of every registry entry. It also runs on a minimal model that is defined and registered here."""

import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from engine_harness import apply_in_batches, assert_equals_recomputation, build_fitted_engine
from rsm_stream import Classifier, RsmError, classify
from rsm_stream.engine.classifier import compile_kernels
from rsm_stream.engine.engine import Engine
from rsm_stream.evaluation.predictors import predict_batch
from rsm_stream.explanations import DoubtfulLabel, Explanation, Suggestion
from rsm_stream.graph.state import ChangeCounts
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.models import registry
from rsm_stream.models.common.local_scorer import LocalScorer
from rsm_stream.numeric.arrays import Floats
from rsm_stream.settings import GraphSettings
from streams import build_event_strategy, generate_churn, generate_planted_graph, make_edge, make_label, make_node


class PriorModel(msgspec.Struct, frozen=True):
    """Predicts the class frequencies for every node that has an edge."""

    id: int
    classes: list[str]
    prior: Floats


def fit_prior_model(data, _settings, model_id):
    counts = np.bincount(data.labels[data.labels >= 0], minlength=len(data.classes))
    return PriorModel(model_id, data.classes, (counts / counts.sum()).astype(np.float32))


class PriorScorer(LocalScorer):
    def is_converged(self, tolerance):
        return not (self._changed_nodes or self._dirty_nodes)

    def set_node_features(self, nodes, features, id_hashes, labels):
        """The model reads no features."""

    def initialise_state(self, training_data):
        self._dirty_nodes.add(np.arange(len(training_data.alive)))

    def propagate(self, graph, push_tolerance, sweep_tolerance, visit_budget, max_visit_count):
        self._adjacency = graph
        self._dirty_nodes.add(self._changed_nodes.pop_nodes(len(self._changed_nodes)))

    def score_nodes(self, nodes):
        logits = np.tile(np.log(self.model.prior), (len(nodes), 1))
        return nodes, logits, self._adjacency.degrees[nodes].astype(np.float32)

    def _grow_arrays(self, node_count):
        """The scorer has no per-node arrays."""


PRIOR_ENTRY = registry.ModelEntry(
    name="prior",
    streaming=registry.StreamingSpec(
        stored_kind="prior", get_model_type=lambda: PriorModel, fit=fit_prior_model, create_scorer=PriorScorer
    ),
)
for_all_models = pytest.mark.parametrize("model", [*registry.get_model_names(), "prior"])
for_streaming_models = pytest.mark.parametrize("model", [*registry.get_streaming_model_names(), "prior"])
# Fixed values skip the plain model's slow search. Other models ignore them.
FIXED_SETTINGS = {"alpha": 0.6, "beta": 0.5, "prior": "propagated", "feature_norm": "min-max", "node_norm": "none"}
EVENTS, TRUTH = generate_planted_graph(nodes=120, features=4, known=0.2)


@pytest.fixture(autouse=True, scope="module")
def register_prior_model():
    registry.MODELS.append(PRIOR_ENTRY)
    yield
    registry.MODELS.remove(PRIOR_ENTRY)


def build_engine(model, events=EVENTS):
    return build_fitted_engine(events, model=model, graphlets=True, **FIXED_SETTINGS)


def test_importing_the_registry_loads_no_numeric_library():
    code = "import sys, rsm_stream.models.registry; print({'numpy', 'numba', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_one_entry_is_enough_to_warm_up_and_classify_with_a_new_model(tmp_path):
    compile_kernels("prior")
    (edges := tmp_path / "edges.csv").write_text("src,dst\na,x\nb,x\nc,x\n")
    prediction = classify(edges, labels={"a": "ok", "b": "ok", "c": "fraud"}, model="prior")["x"]
    assert (prediction.label, prediction.confidence) == ("ok", pytest.approx(2 / 3, abs=1e-3))


@pytest.mark.parametrize("name", ["rsm-plian", "", "wvrn"])
def test_an_engine_rejects_a_name_that_is_not_a_streaming_model(name):
    with pytest.raises(RsmError, match=f"model is one of rsm, .*, prior, not '{name}'"):
        Classifier(model=name)


def test_an_unknown_stored_kind_is_rejected():
    stored = msgspec.msgpack.decode(registry.serialise_model(registry.create_empty_model(), GraphSettings()))
    with pytest.raises(msgspec.ValidationError, match="unknown stored model kind 'other'"):
        registry.deserialise_model(msgspec.msgpack.encode(stored | {"kind": "other"}))


def test_names_are_unique_and_each_stored_kind_has_one_type():
    assert len(set(registry.get_model_names())) == len(registry.MODELS)
    specs = [entry.streaming for entry in registry.MODELS if entry.streaming]
    kinds, types = [spec.stored_kind for spec in specs], [spec.get_model_type() for spec in specs]
    assert len(set(kinds)) == len(set(types)) == len(set(zip(kinds, types, strict=True)))


@for_all_models
def test_an_entry_lists_existing_settings(model):
    entry = registry.get_entry(model)
    assert set(entry.tunable_settings) <= set(entry.settings) <= set(GraphSettings.__struct_fields__)


@for_all_models
def test_batch_prediction_is_a_deterministic_distribution_per_node(model):
    state = build_engine("prior")[0].state
    first, second = (predict_batch(model, state, state.settings) for _ in range(2))
    is_unlabelled = ~state.labelled[: state.row_count]
    assert first.probabilities.shape == (state.row_count, len(state.class_sizes))
    assert first.probabilities[is_unlabelled].min() >= 0
    assert first.probabilities[is_unlabelled].sum(1) == pytest.approx(1, abs=0.005)
    assert first.has_evidence[is_unlabelled].mean() > 0.9
    assert np.array_equal(first.probabilities, second.probabilities)


@for_streaming_models
def test_a_model_survives_serialisation(model):
    engine, _ = build_engine(model)
    data = registry.serialise_model(engine.model, engine.state.settings)
    restored, fitted_with = registry.deserialise_model(data)
    assert type(restored) is registry.get_streaming_spec(model).get_model_type()
    assert (restored.id, restored.classes, fitted_with) == (1, sorted(set(TRUTH.values())), engine.state.settings)
    assert registry.serialise_model(restored, fitted_with) == data


@for_streaming_models
@settings(max_examples=60)
@given(events=st.lists(build_event_strategy(), min_size=5, max_size=40), size=st.integers(1, 20), refit=st.booleans())
def test_scores_after_any_events_equal_a_recomputation(model, events, size, refit):
    nodes = [make_node("a", {"p": 1}, "x"), make_node("b", {"p": 3}, "y")]
    engine, view = build_engine(model, [*nodes, make_edge("a", "c"), make_edge("b", "d"), make_edge("c", "d")])
    apply_in_batches(engine, view, events, size)
    if refit:
        engine.refit_model()
    assert_equals_recomputation(engine, view)


@for_streaming_models
def test_swap_model_applies_the_changes_since_the_snapshot(model):
    events, truth = generate_planted_graph(nodes=300, features=4)
    engine, view = build_engine(model, events)
    snapshot = engine.create_snapshot()
    apply_in_batches(engine, view, generate_churn(truth, 300, seed=1))
    engine.swap_model(snapshot, snapshot.fit(model_id=9))
    assert_equals_recomputation(engine, view)
    assert engine.is_converged(0.01)


@for_streaming_models
@pytest.mark.parametrize(("name", "value"), [("polynomial_degree", 3), ("sample_size", 7)])
def test_a_model_specific_setting_triggers_a_refit_only_if_it_changes_the_fit(model, name, value):
    engine, _ = build_engine(model)
    state, fitted_with = engine.state, engine.state.settings
    state.settings, state.change_counts = replace(fitted_with, **{name: value}), ChangeCounts()
    restarted = Engine(state, engine.model, model_settings=fitted_with)
    assert restarted.is_refit_due(idle=False) == (name in registry.get_entry(model).settings)
    if not restarted.is_refit_due(idle=False):
        refitted = restarted.create_snapshot().fit(engine.model.id).model
        assert registry.serialise_model(refitted, fitted_with) == registry.serialise_model(engine.model, fitted_with)


@for_streaming_models
def test_queries_work_in_any_state_and_have_no_side_effects(model):
    queried, control, changes = Classifier(model=model), Classifier(model=model), generate_churn(TRUTH, 90, seed=1)
    new_class = [make_label("n0", "late"), make_edge("n0", "x", weight=0)]
    for batch in ([], EVENTS[:1], EVENTS[1:], changes[:30], changes[30:], new_class):
        for classifier in (queried, control):
            classifier.engine.apply_events(EventDecoder().decode_objects(batch).events)
        state = queried.engine.state
        explanations = [queried.explain(node_id) for node_id in state.nodes.ids[np.flatnonzero(state.alive)][::5]]
        results = explanations, queried.doubtful_labels(), queried.worth_labelling()
        result_type = tuple[list[Explanation], list[DoubtfulLabel], list[Suggestion]]
        assert msgspec.json.decode(msgspec.json.encode(results), type=result_type) == results
        actual, expected = (
            [(update.id, getattr(update, "probabilities", None)) for update in classifier.apply([])]
            for classifier in (queried, control)
        )
        assert actual == expected
