"""`rsm generate --like` copies no feature name or value that may identify a node."""

import json
import random

import numpy as np
import pytest

from generator_harness import build_graph_state, generate_graph_events
from rsm_stream.generator.fitting import fit_graph
from rsm_stream.generator.graph_sampler import sample_graph
from rsm_stream.generator.options import GraphSamplingOptions
from streams import make_edge, make_node

NODE_COUNT = 600
TEXT_IDENTIFIERS = {
    "unique_name": lambda index: f"secret-{index}",
    "shared_name": lambda index: f"secret-{index // 10}",
    "shared_email": lambda index: f"secret{index % 3}@example.com",
    "shared_card": lambda index: f"secret 4111-1111-1111-111{index % 3}",
    "tags": lambda index: [f"secret-{index % 50}", f"secret-{index % 7}"],
}
NUMERIC_IDENTIFIERS = {
    "sequential": lambda index: 2 + index,
    "negative": lambda index: -2 - index,
    "sparse": lambda index: random.Random(index).randrange(10**6, 10**7),
    "shared": lambda index: random.Random(index // 10).randrange(10**6, 10**7),
    "few_shared": lambda index: 4_481_923 + index % 3,
    "few_nodes": lambda index: 7001 + 13 * index if index < 10 else None,
    "past_float32": lambda index: 4111_1111_1111_1111 + 10**10 * (index % 3),
    "fractional": lambda index: 51.5 + index / 64 if index < 10 else None,
    "largest": lambda index: 2.9e38 + index * 1e34,
}


def generate_features(create_features):
    events = [make_node(f"n{index}", create_features(index), "ab"[index % 2]) for index in range(NODE_COUNT)]
    events += [make_edge(f"n{index}", f"n{(index + 2) % NODE_COUNT}") for index in range(NODE_COUNT)]
    generated = generate_graph_events(
        sample_graph(
            fit_graph(build_graph_state(events), GraphSamplingOptions(scale=3)).spec, GraphSamplingOptions(scale=3)
        )
    )
    assert len(build_graph_state(generated).nodes) == 3 * NODE_COUNT
    return [event["features"] for event in generated if event.get("features")]


@pytest.mark.parametrize("name", TEXT_IDENTIFIERS)
def test_identifying_texts_are_replaced_and_common_categories_are_kept(name):
    rows = generate_features(lambda index: {name: TEXT_IDENTIFIERS[name](index), "plan": ["free", "paid"][index % 2]})
    assert sum(name in row for row in rows) > NODE_COUNT
    assert "secret" not in json.dumps(rows)
    assert {row["plan"] for row in rows} == {"free", "paid"}


@pytest.mark.parametrize("is_vector", [False, True], ids=["number", "vector"])
@pytest.mark.parametrize("name", NUMERIC_IDENTIFIERS)
def test_identifying_numbers_are_not_copied(name, is_vector):
    identifiers = [NUMERIC_IDENTIFIERS[name](index) for index in range(NODE_COUNT)]
    values = [[value, 1] if is_vector and value else value for value in identifiers]
    rows = generate_features(lambda index: {"account": values[index], "visits": index % 4})
    generated = [row["account"][0] if is_vector else row["account"] for row in rows if "account" in row]
    assert len(set(generated)) > 1
    assert not np.isin(np.float32(generated), np.float32(list(filter(None, identifiers)))).any()
    assert {row["visits"] for row in rows} == {0, 1, 2, 3}


def test_identifying_feature_names_are_replaced():
    rows = generate_features(lambda index: {f"secret-{index}": 1, "secret@example.com": 1, "n7": 1, "age": 30})
    names = {name for row in rows for name in row}
    assert {name for name in names if not name.removeprefix("f").isdecimal()} == {"age"}
