"""Short event streams on few ids, so that deletions, re-creations and label retractions affect the same nodes."""

import json

import reference

INVALID_EVENTS = (b"{", b'{"op": "paint", "id": "a"}', b'{"op": "edge", "src": "a"}', b"\xff\xfe", b"[1]")
DIRECTED_TYPES = ("pays",)


def generate_messages(rng, count, ids, classes):
    """Return `count` messages: event dicts, the bytes of invalid events, or None for tombstones."""
    generators = rng.choices(list(_GENERATOR_WEIGHTS), list(_GENERATOR_WEIGHTS.values()), k=count)
    return [generate(rng, ids, classes) for generate in generators]


def generate_change_and_undo(rng, events, ids, classes):
    """Return two events that cancel out. A replay of both in one batch emits nothing to correct the topic."""
    graph = reference.build_graph(events, DIRECTED_TYPES)
    ids = [node_id for node_id in ids if node_id in graph.features] or ids
    node_id, other = rng.choice(ids), rng.choice(ids)
    if rng.random() < 0.3:
        label = {"op": "label", "id": node_id}
        return label | {"label": rng.choice(classes)}, label | {"label": graph.labels.get(node_id)}
    edge = {"src": node_id, "dst": other, "key": "brief"}
    return {"op": "edge", "weight": 8.0, **edge}, {"op": "delete_edge", **edge}


def encode_message(message):
    return json.dumps(message).encode() if isinstance(message, dict) else message


def _generate_node(rng, ids, classes):
    features = {"size": rng.choice([None, 1.0, 2.5, 7.0]), "tags": rng.choice([None, ["x"], ["x", "y"]])}
    sample = {name: value for name, value in features.items() if rng.random() < 0.6}
    return {"op": "node", "id": rng.choice(ids), "features": sample, "label": rng.choice([None, None, *classes])}


def _generate_label(rng, ids, classes):
    return {"op": "label", "id": rng.choice(ids), "label": rng.choice([None, *classes, *classes])}


def _generate_edge(rng, ids, classes):
    endpoints = {"src": rng.choice(ids), "dst": rng.choice(ids)}
    identity = rng.choice([{}, {}, {}, {}, {"type": "pays"}, {"type": "knows", "key": "k"}])
    return {"op": "edge", **endpoints, **identity, "weight": rng.choice([None, 0.5, 3.0])}


def _generate_edge_deletion(rng, ids, classes):
    return _generate_edge(rng, ids, classes) | {"op": "delete_edge", "weight": None}


def _generate_node_deletion(rng, ids, classes):
    return {"op": "delete_node", "id": rng.choice(ids)}


def _generate_invalid_message(rng, ids, classes):
    return rng.choice([*INVALID_EVENTS, None])


_GENERATOR_WEIGHTS = {
    _generate_node: 3,
    _generate_label: 4,
    _generate_edge: 7,
    _generate_edge_deletion: 2,
    _generate_node_deletion: 2,
    _generate_invalid_message: 1,
}
