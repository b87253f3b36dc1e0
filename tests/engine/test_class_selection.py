"""Which classes are predicted past max_scores, and how the others are reported."""

import json

from msgspec.structs import replace

from rsm_stream import Classifier
from rsm_stream.cli.operate import format_status_json, format_status_text
from rsm_stream.engine.engine import Engine
from rsm_stream.streaming.admin import read_status
from simulation.adapters import Transport, VirtualRuntime
from simulation.faults import GRAPH_NAME, SETTINGS
from simulation.harness import TaskHarness, use_virtual_time
from streams import make_edge, make_label

COMMON = [f"c{index:02}" for index in range(16)]


def make_class_events(names, label_count):
    """For each class, an unlabelled hub linked to `label_count` labelled nodes."""
    nodes = [(name, f"{name}.{index}") for name in names for index in range(label_count)]
    return [event for name, node in nodes for event in (make_label(node, name), make_edge(node, f"{name}.hub"))]


EVENTS = make_class_events(COMMON, 4) + make_class_events(["fraud"], 3)


def fit_classifier(events, **settings):
    classifier = Classifier(max_scores=1, **settings)
    classifier.apply(events)
    classifier.settle()
    return classifier


def test_the_smallest_class_is_excluded_and_named_in_a_warning(caplog):
    assert fit_classifier(EVENTS).engine.model.classes == COMMON
    assert "max_scores=1 excludes 1 of 17 classes from prediction: ('fraud',)" in caplog.text


def test_a_thresholded_class_replaces_the_smallest_other_class():
    classifier = fit_classifier(EVENTS, thresholds={"fraud": 0.1, "absent": 0.1})
    assert classifier.engine.model.classes == [*COMMON[:-1], "fraud"]
    assert classifier.predictions()["fraud.hub"].label == "fraud"


def test_the_first_label_of_a_thresholded_class_triggers_a_refit_despite_many_single_label_classes():
    single_labels = make_class_events([f"id{index}" for index in range(30)], 1)
    classifier = fit_classifier(EVENTS + single_labels, thresholds={"theft": 0.1})
    classifier.apply([make_label("thief", "theft")])
    assert classifier.engine.model.classes == [*COMMON[:-1], "theft"]


def test_many_thresholded_classes_keep_the_largest_classes_and_refit_once():
    rare = [f"r{index:02}" for index in range(40)]
    events = EVENTS + make_class_events(rare, 1)
    engine = fit_classifier(events, thresholds=dict.fromkeys(rare, 0.1), background_label="ok").engine
    assert engine.model.classes == [*COMMON[:7], "ok", *rare]
    assert not engine.is_refit_due(idle=True)


def test_other_thresholds_need_a_refit_only_if_they_select_other_classes():
    engine = fit_classifier(EVENTS, thresholds={"fraud": 0.1}).engine
    fitted_with = engine.state.settings
    for thresholds, expected in [({"fraud": 0.3}, False), ({"fraud": 0.1, "c00": 0.5}, False), ({}, True)]:
        engine.state.settings = replace(fitted_with, thresholds=thresholds)
        engine.state.change_counts.label_count = engine.state.change_counts.edge_count = 0
        assert Engine(engine.state, engine.model, model_settings=fitted_with).is_refit_due(idle=False) == expected


@use_virtual_time
async def test_status_names_the_excluded_classes_across_restarts_with_other_settings():
    harness = TaskHarness()
    harness.send_events(*EVENTS)
    for settings, expected in [
        ({"max_scores": 1}, ["fraud"]),
        ({"max_scores": 1, "thresholds": {"fraud": 0.1}}, ["c15"]),
        ({}, []),
    ]:
        harness.settings = replace(SETTINGS, **{"max_classes": 20, **settings})
        harness.start_worker()
        await harness.wait_until_at_rest()
        status = await read_status(GRAPH_NAME, harness.log, harness.store, VirtualRuntime(Transport()))
        assert json.loads(format_status_json(status))["excluded_classes"] == expected
        excluded_lines = [line for line in format_status_text(status).splitlines() if line.startswith("  excluded")]
        assert [line.rpartition(": ")[2] for line in excluded_lines] == expected
        await harness.kill_worker()
