import json

import numpy as np
import pytest

from polling import wait_until
from public_graphs import load_public_graph, requires_public_graphs

pytestmark = requires_public_graphs


def generate_shuffled_cora_events(seed=0):
    """Return shuffled events with 10% of each class labelled, and the held-out labels."""
    cora, rng = load_public_graph("cora"), np.random.default_rng(seed)
    classes, rows = cora.classes, cora.features
    members = [rng.permutation(np.flatnonzero(classes == label)) for label in np.unique(classes)]
    labelled_nodes = {int(node) for nodes in members for node in nodes[: round(len(nodes) / 10)]}
    events = [
        *(
            {"op": "node", "id": str(node), "features": {f"w{word}": 1 for word in row}}
            for node, row in enumerate(rows)
        ),
        *({"op": "edge", "src": str(src), "dst": str(dst)} for src, dst in cora.edges),
        *({"op": "label", "id": str(node), "label": str(classes[node])} for node in sorted(labelled_nodes)),
    ]
    hidden_labels = {str(node): str(label) for node, label in enumerate(classes) if node not in labelled_nodes}
    return [events[index] for index in rng.permutation(len(events))], hidden_labels


@pytest.mark.parametrize("restart", [False, True])
def test_published_cora_accuracy_is_at_least_83_percent(deployment, graph, restart):
    events, hidden_labels = generate_shuffled_cora_events()
    worker = deployment.start_worker(graph).wait_until_ready()
    graph.send_events(events[: len(events) // 2])
    if restart:
        wait_until(lambda: graph.read_stored_offsets() > [0], "the first checkpoint")
        worker.stop()
        deployment.start_worker(graph)
    graph.send_events(events[len(events) // 2 :])
    graph.assert_verified()

    labels = {key.decode(): json.loads(value)["label"] for key, value in graph.read_published_predictions().items()}
    accuracy = np.mean([labels[node] == label for node, label in hidden_labels.items()])
    print(f"Cora, {'with' if restart else 'without'} a restart: {accuracy:.2%} of {len(hidden_labels)} hidden labels")
    assert accuracy >= 0.83
