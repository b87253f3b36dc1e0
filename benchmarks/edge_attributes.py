"""Accuracy on graphs where only edge direction, type or weight is informative, and with positive labels only."""

import numpy as np
from sklearn.metrics import average_precision_score

import synthetic_graphs
from rsm_stream import Classifier, Prediction

SEEDS = range(10, 15)
GRAPHS = {
    "Money mostly goes from one class to the other": synthetic_graphs.generate_sender_receiver_graph,
    "Each of three classes pays the next": synthetic_graphs.generate_class_cycle_graph,
    "Friends are alike and rivals are not": synthetic_graphs.generate_signed_graph,
    "Each class prefers a type": synthetic_graphs.generate_type_preference_graph,
    "Edges inside a class are heavier": lambda seed: synthetic_graphs.generate_weighted_graph(
        lambda rng, is_same_class: rng.lognormvariate(2 * is_same_class, 0.5), 0.5, seed=seed
    ),
    "Neighbours are alike, and weights are heavy-tailed and uninformative": lambda seed: (
        synthetic_graphs.generate_weighted_graph(lambda rng, _: rng.lognormvariate(3, 2.5), 0.75, seed=seed)
    ),
}


def predict_all(events: list[dict], **settings: object) -> dict[str, Prediction]:
    classifier = Classifier(directed_types=["pays"], **settings)
    classifier.apply(events)
    return classifier.predictions()


def measure_accuracies(events: list[dict], hidden_labels: dict[str, str]) -> list[float]:
    stripped_events = [
        {name: value for name, value in event.items() if name not in ("type", "weight")} for event in events
    ]
    return [
        np.mean([node in predictions and predictions[node].label == label for node, label in hidden_labels.items()])
        for predictions in map(predict_all, (events, stripped_events))
    ]


def measure_ranking(seed: int, background: str | None) -> tuple[float, float, float]:
    """Return the average precision of the scores, and the precision and recall of the labels."""
    events, hidden_labels = synthetic_graphs.add_label_sample(
        *synthetic_graphs.generate_fraud_ring_graph(20_000, 10, 5, seed), 0.3, background and "fraud", seed
    )
    predictions = [
        prediction
        for prediction in predict_all(events, background_label=background).values()
        if prediction.id in hidden_labels
    ]
    truth, flagged = np.array(
        [(hidden_labels[prediction.id] == "fraud", prediction.label == "fraud") for prediction in predictions]
    ).T
    scores = [prediction.probabilities["fraud"] for prediction in predictions]
    return average_precision_score(truth, scores), truth[flagged].mean(), flagged[truth].mean()


if __name__ == "__main__":
    for title, generate_graph in GRAPHS.items():
        with_attributes, without_attributes = 100 * np.mean(
            [measure_accuracies(*synthetic_graphs.add_label_sample(*generate_graph(seed=seed))) for seed in SEEDS],
            axis=0,
        )
        print(f"| {title} | {with_attributes:.1f} | {without_attributes:.1f} |")
    for title, background in (("30% of the cases", "ok"), ("30% of both classes", None)):
        means = np.mean([measure_ranking(seed, background) for seed in SEEDS], axis=0)
        print("| {} | {:.2f} | {:.2f} | {:.2f} |".format(title, *means))
