"""Event streams for tests."""

import random

import msgspec
from hypothesis import strategies as st

from rsm_stream.generator.options import PlantedGraphOptions
from rsm_stream.generator.planted import PlantedGraph


def make_node(node_id, features=None, label=None):
    return {"op": "node", "id": node_id, "features": features, "label": label}


def make_label(node_id, name):
    return {"op": "label", "id": node_id, "label": name}


def make_edge(src, dst, **fields):
    return {"op": "edge", "src": src, "dst": dst, **fields}


def make_edge_deletion(src, dst, **fields):
    return {"op": "delete_edge", "src": src, "dst": dst, **fields}


def make_node_deletion(node_id):
    return {"op": "delete_node", "id": node_id}


def generate_planted_graph(**shape):
    """A planted graph's events as dicts, and each node's true class."""
    graph = PlantedGraph(PlantedGraphOptions(**shape))
    return msgspec.to_builtins(list(graph.iter_events())), {f"n{n}": f"c{c}" for n, c in enumerate(graph.labels)}


def generate_role_graph(ring_count=60, seed=0):
    """Ring lattices whose class is determined by degree. Half have one label, and a hub is linked to every node."""
    rng, events, truth = random.Random(seed), [], {}
    for ring in range(ring_count):
        reach = 1 + ring % 3
        members = [f"r{ring}.{index}" for index in range(12)]
        events += [make_edge(members[i], members[i - step]) for i in range(12) for step in range(1, reach + 1)]
        events += [make_edge(member, "hub") for member in members]
        truth |= dict.fromkeys(members, f"reach {reach}")
        if ring < ring_count // 2:
            events.append(make_label(rng.choice(members), f"reach {reach}"))
    return events, truth


def generate_churn(ids, count, seed, types=(None,)):
    """Events of every kind on existing nodes and a few new ones."""
    rng, events, added = random.Random(seed), [], []
    ids = [*ids, *(f"new{number}" for number in range(10))]
    for _ in range(count):
        first, second = rng.sample(ids, 2)
        added.append(make_edge(first, second, weight=rng.choice([0.5, 1, 4]), key=rng.choice([None, "k"])))
        if len(types) > 1:
            added[-1]["type"] = rng.choice(types)
        choices = [
            added[-1],
            rng.choice(added) | {"op": "delete_edge"},
            make_node(first, [rng.gauss(0, 1) for _ in range(4)]),
            make_label(first, None),
            make_node_deletion(first),
        ]
        events += rng.choices(choices, weights=[10, 5, 2, 1, 1])
    return events


def build_event_strategy(ids="abcdefg"):
    """A strategy with few ids, so that repeats and deletions hit the same nodes."""
    node_id, name = st.sampled_from([*ids, 7, "7"]), st.sampled_from(["x", "x", "y", "y", 3, None])
    number = st.sampled_from([0, 1, -2.5, 0.001, 40.0, 1e30])
    value = (
        st.none() | number | st.booleans() | st.sampled_from(["u", "v", ["u", "w"], []]) | st.lists(number, max_size=2)
    )
    features = st.none() | st.lists(number, max_size=3) | st.dictionaries(st.sampled_from("pqr"), value)
    identity = {
        "type": st.sampled_from([None, None, "knows", "pays"]),
        "key": st.sampled_from([None, None, 1, "1", "k"]),
    }
    edges = st.builds(make_edge, node_id, node_id, weight=st.sampled_from([None, None, 0, 0.25, 3, 1e9]), **identity)
    return st.one_of(
        edges,
        edges.map(dict),
        st.builds(make_node, node_id, features, name),
        st.builds(make_label, node_id, name),
        st.builds(make_edge_deletion, node_id, node_id, **identity),
        st.builds(make_node_deletion, node_id),
    )


def split_into_batches(events, size):
    return [events[start : start + size] for start in range(0, len(events), size)]


def update_view(view, predictions):
    """Apply `predictions` to `view` as a consumer would."""
    for prediction in predictions:
        if prediction.deleted:
            view.pop(prediction.id, None)
        else:
            assert prediction.id not in view or prediction.seq > view[prediction.id].seq
            view[prediction.id] = prediction
    return view
