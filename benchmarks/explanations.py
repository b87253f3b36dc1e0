"""Quality and CPU time of explanations, doubtful labels and labelling suggestions. See docs/models.md.

Usage: explanations.py quality NAME...   (graphs in GRAPH_DATA_DIR)
       explanations.py speed [NODE_COUNT]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from public_graphs import load_public_graph
from rsm_stream import Classifier

Event = dict[str, Any]
SEEDS = range(3)


def make_edge_events(pairs: Any) -> list[Event]:
    return [{"op": "edge", "src": src, "dst": dst} for src, dst in pairs.tolist()]


def make_label_events(nodes: Any, classes: Any) -> list[Event]:
    return [{"op": "label", "id": int(node), "label": int(classes[node])} for node in nodes]


def build_settled_classifier(events: list[Event]) -> Classifier:
    classifier = Classifier()
    classifier.apply(events)
    classifier.settle()
    return classifier


def measure_flip_precision(events: list[Event], truth: Any, seed: int) -> float:
    """Label 20% of the nodes, flip k = 5% of those labels, and return the precision at k of `doubtful_labels`."""
    rng, noisy_classes = np.random.default_rng(seed), truth.copy()
    labelled_nodes = rng.permutation(np.flatnonzero(truth >= 0))[: len(truth) // 5]
    flipped, class_count = labelled_nodes[: len(labelled_nodes) // 20], truth.max() + 1
    noisy_classes[flipped] = (truth[flipped] + rng.integers(1, class_count, len(flipped))) % class_count
    doubts = build_settled_classifier(events + make_label_events(labelled_nodes, noisy_classes)).doubtful_labels(
        len(flipped)
    )
    return sum(int(doubt.id) in flipped for doubt in doubts) / len(flipped)


def measure_active_learning_accuracy(events: list[Event], truth: Any, seed: int, suggested: bool) -> float:
    """Label 2% of the nodes at random and then 1% twice, and return the accuracy on the unlabelled nodes."""
    order, step = np.random.default_rng(seed).permutation(np.flatnonzero(truth >= 0)), len(truth) // 100
    classifier = build_settled_classifier(events + make_label_events(order[: 2 * step], truth))
    for start in (2 * step, 3 * step):
        selected_nodes = (
            [int(suggestion.id) for suggestion in classifier.worth_labelling(step)]
            if suggested
            else order[start:][:step]
        )
        classifier.apply(make_label_events([node for node in selected_nodes if truth[node] >= 0], truth))
        classifier.settle()
    predictions = [
        prediction
        for prediction in classifier.predictions().values()
        if prediction.basis != "given" and truth[int(prediction.id)] >= 0
    ]
    return float(np.mean([prediction.label == str(truth[int(prediction.id)]) for prediction in predictions]))


def measure_quality(*names: str) -> None:
    print("| Graph | Wrong labels found | Accuracy, random labels | Accuracy, suggested labels |\n|---|--:|--:|--:|")
    for name in names:
        graph = load_public_graph(name)
        inputs = graph.to_events(labelled=False), graph.classes
        scores = [
            [
                measure_flip_precision(*inputs, seed),
                *(measure_active_learning_accuracy(*inputs, seed, suggested) for suggested in (False, True)),
            ]
            for seed in SEEDS
        ]
        print(f"| {name} |", *(f"{100 * mean:.1f} |" for mean in np.mean(scores, axis=0)), flush=True)


def measure_speed(node_count: str = "1000000") -> None:
    """Time each query on a graph with 8 classes, 10% labelled nodes, 4 edges per node and a hub adjacent to all."""
    rng, count, classifier = np.random.default_rng(0), int(node_count), Classifier()
    truth, sources = np.arange(count) % 8, np.repeat(np.arange(count), 3)
    same_class_targets = rng.integers(count // 8, size=len(sources)) * 8 + truth[sources]
    targets = np.where(rng.random(len(sources)) < 0.7, same_class_targets, rng.integers(count, size=len(sources)))
    pairs = np.vstack([np.stack([sources, targets], 1), np.stack([np.zeros(count, int), np.arange(count)], 1)])
    for chunk in np.array_split(pairs, 40):
        classifier.apply(make_edge_events(chunk))
    classifier.apply(make_label_events([0, *rng.choice(count, count // 10, replace=False)], truth))
    queries: dict[str, Callable[[], object]] = {
        "explain a node": lambda: classifier.explain(count // 2),
        "explain the labelled hub": lambda: classifier.explain(0),
        "doubtful_labels(100)": lambda: classifier.doubtful_labels(100),
        "worth_labelling(100)": lambda: classifier.worth_labelling(100),
    }
    for name, run_query in queries.items():
        run_query()
        start_s = time.process_time()
        run_query()
        print(f"{name:26}{1000 * (time.process_time() - start_s):8.0f} ms of CPU")


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"quality": measure_quality, "speed": measure_speed}
    commands[sys.argv[1]](*sys.argv[2:])
