"""JSON Schemas of events and predictions, from their types."""

import json
from typing import Any

import msgspec

from rsm_stream.events import Event
from rsm_stream.predictions import PredictionUpdate


def render_event_schema() -> str:
    return _render_schema(
        Event,
        "rsm-stream event",
        "An event in its canonical form. The service also takes unknown fields, and names in any case.",
    )


def render_prediction_schema() -> str:
    return _render_schema(
        PredictionUpdate,
        "rsm-stream prediction",
        "A prediction, or a tombstone as `rsm replay` prints it. On Kafka, a tombstone is a null value.",
    )


def _render_schema(union_type: Any, title: str, description: str) -> str:
    # msgspec rejects a union of two untagged types, which JSON Schema's oneOf allows.
    members, definitions = msgspec.json.schema_components(union_type.__args__)
    for definition in definitions.values():
        # A constant field is always serialised and discriminates the union, so it is required.
        constants = [name for name, field in definition["properties"].items() if len(field.get("enum", ())) == 1]
        definition["required"] = list(dict.fromkeys([*definition["required"], *constants]))
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title, "description": description}
    return json.dumps(header | {"oneOf": members, "$defs": definitions}, indent=2) + "\n"
