"""Small event streams with every event type. Numbers are exact in float32, so stored ones compare equal."""

import random
from collections import deque
from itertools import islice


def stream_random_events(seed=0, nodes=60, prefix="n"):
    """Yield an infinite stream of events over a homophilous graph with three classes."""
    rng, recent_edges = random.Random(seed), deque(maxlen=50)
    while True:
        node, draw = rng.randrange(nodes), rng.random()
        node_id = f"{prefix}{node}"
        if draw < 0.6:
            neighbour = rng.randrange(node % 3, nodes, 3) if rng.random() < 0.8 else rng.randrange(nodes)
            recent_edges.append({"src": node_id, "dst": f"{prefix}{neighbour}"})
            yield {"op": "edge", **recent_edges[-1], "weight": rng.randint(1, 8) / 4}
        elif draw < 0.78:
            yield {"op": "node", "id": node_id, "features": {"size": node % 3 + rng.randint(-4, 4) / 4}}
        elif draw < 0.88:
            yield {"op": "label", "id": node_id, "label": f"c{node % 3}" if rng.random() < 0.7 else None}
        elif draw < 0.98 and recent_edges:
            yield {"op": "delete_edge", **rng.choice(recent_edges)}
        else:
            yield {"op": "delete_node", "id": node_id}


def generate_events(count=300, **options):
    return list(islice(stream_random_events(**options), count))
