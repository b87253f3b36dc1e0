"""The published JSON Schemas agree with what the service reads and writes."""

import json
import re

import msgspec
import pytest
from jsonschema import Draft202012Validator

from generated import ROOT
from rsm_stream import Classifier
from rsm_stream.ingest.decoder import EventDecoder
from service.streams import generate_events


def load_validator(name):
    schema = json.loads((ROOT / f"docs/schemas/{name}.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


EVENT_VALIDATOR, PREDICTION_VALIDATOR = load_validator("event"), load_validator("prediction")


def test_all_event_types_match_schema():
    examples = re.findall(r'^\{"op".*', (ROOT / "docs/events.md").read_text(), re.MULTILINE)
    for event in [*generate_events(), *map(json.loads, examples)]:
        EVENT_VALIDATOR.validate(event)


@pytest.mark.parametrize(
    "event",
    [
        {"id": "a"},
        {"op": "label", "id": "a"},
        {"op": "node", "id": ""},
        {"op": "edge", "src": "a"},
        {"op": "edge", "src": "a", "dst": "b", "weight": -1},
        {"op": "node", "id": "a", "features": {"x": {"nested": 1}}},
    ],
)
def test_rejected_event_fails_schema(event):
    assert EventDecoder().decode_objects([event]).rejections
    assert not EVENT_VALIDATOR.is_valid(event)


def test_all_prediction_types_match_schema():
    classifier, events = Classifier(), generate_events(600)
    published = [item for start in range(0, 600, 20) for item in classifier.apply(events[start : start + 20])]
    documents = json.loads(msgspec.json.encode(published))
    assert {document.get("basis") for document in documents} == {"predicted", "given", "none", None}
    for document in documents:
        PREDICTION_VALIDATOR.validate(document)
    assert not PREDICTION_VALIDATOR.is_valid({"id": "a", "label": "fraud"})
