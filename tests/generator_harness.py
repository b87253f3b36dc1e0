"""Converts between events and the generator's graphs, for its tests and its benchmark."""

import random
from itertools import chain

import msgspec
import numpy as np

from rsm_stream import Classifier
from rsm_stream.events import Event
from rsm_stream.generator.options import StreamOptions
from rsm_stream.generator.stream import StreamGenerator
from rsm_stream.graph.state import GraphState
from rsm_stream.settings import GraphSettings
from streams import make_label

PUBLIC_GRAPHS = ("cora", "polblogs", "fb100_amherst41", "actor")
STRUCTURES = ("fcl", "tcl", "kpgm")


def build_graph_state(events, **settings):
    state = GraphState(GraphSettings(max_classes=1000, **settings))
    assert not state.apply_events(msgspec.convert(events, list[Event])).rejections
    return state


def generate_graph_events(graph, **stream_options):
    """Return the events of `graph` as dicts. By default each label is part of its node event."""
    batches = StreamGenerator(graph, StreamOptions(**{"label_delay": 0, **stream_options})).iter_batches()
    return msgspec.to_builtins(list(chain.from_iterable(batches)))


def measure_accuracy(events, seed=0):
    """Return the default model's accuracy, given a tenth of the labels in the node events."""
    truth = {event["id"]: event["label"] for event in events if event.get("label")}
    known = random.Random(seed).sample(sorted(truth), len(truth) // 10)
    classifier = Classifier()
    classifier.apply([{key: value for key, value in event.items() if key != "label"} for event in events])
    classifier.apply([make_label(node_id, truth[node_id]) for node_id in known])
    predictions = classifier.predictions()
    return np.mean([predictions[node_id].label == truth[node_id] for node_id in truth.keys() - known])
