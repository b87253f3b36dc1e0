"""Progressive validation: each label in a stream is scored against the preceding prediction, and learned later."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from rsm_stream.engine.classifier import Classifier
from rsm_stream.engine.refit import select_classes
from rsm_stream.errors import RsmError
from rsm_stream.evaluation.options import LabelDelay
from rsm_stream.evaluation.predictors import predict_batch
from rsm_stream.evaluation.report import EvaluationReport, EvaluationRun, build_report
from rsm_stream.events import DeleteNode, Edge, Event, Label, Node, to_timestamp_ms
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.decoder import DecodedBatch
from rsm_stream.models import registry
from rsm_stream.predictions import Prediction
from rsm_stream.settings import GraphSettings

_REFRESH_FRACTION = 0.05  # fraction of new events after which wvRN is rerun on the whole graph
_MAX_BATCH_SIZE = 1_000


class PredictionQuery(NamedTuple):
    node_id: str
    label: str


def delay_labels(events: Iterable[Event], delay: LabelDelay) -> Iterator[Event | PredictionQuery]:
    """Replace each label in `events` by a query, and reinsert the label after `delay`.

    Only a node's first label is queried, since a later one would be scored against the first.
    """
    pending: list[tuple[float, int, Label]] = []  # a heap ordered by release time
    query_positions: dict[str, int] = {}  # per node with a delivered or pending label
    now: float | None = None
    for position, event in enumerate(events):
        if delay.unit == "events":
            now = position
        elif event.ts is not None:
            now = to_timestamp_ms(event.ts) / 1000
        while pending and now is not None and pending[0][0] + (delay.unit == "events") <= now:
            _, label_position, label = heapq.heappop(pending)
            if query_positions.get(str(label.id), position) <= label_position:  # not retracted or deleted since
                yield label

        if not isinstance(event, Node | Label) or event.label is None:
            if isinstance(event, DeleteNode | Label):
                query_positions.pop(str(event.id), None)
            yield event
            continue
        if now is None:
            raise RsmError(
                "--label-delay is a time, and the stream has a label before any ts. "
                "Give events a ts, or give the delay as a number of events."
            )
        yield msgspec.structs.replace(event, label=None) if isinstance(event, Node) else Node(id=event.id, ts=event.ts)
        if query_positions.setdefault(str(event.id), position) == position:
            yield PredictionQuery(str(event.id), str(event.label))
        heapq.heappush(pending, (now + delay.amount, position, Label(id=event.id, label=event.label)))


class OnlineModel(Protocol):
    def apply_events(self, events: list[Event]) -> None: ...

    def predict_node(self, node_id: str) -> tuple[Mapping[str, float], bool]:
        """Return the probability of each class, and whether the node has evidence."""


class OnlineEngineModel:
    """Predicts what a consumer of the predictions topic would see: the engine's last emitted prediction."""

    def __init__(self, settings: GraphSettings) -> None:
        self._classifier = Classifier(**msgspec.structs.asdict(settings))
        self._latest: dict[str, Prediction] = {}

    def apply_events(self, events: list[Event]) -> None:
        self._classifier.apply_decoded(DecodedBatch(events, range(len(events))))
        for output in self._classifier.refit_and_emit():
            if isinstance(output, Prediction):
                self._latest[output.id] = output
            else:
                self._latest.pop(output.id, None)

    def predict_node(self, node_id: str) -> tuple[Mapping[str, float], bool]:
        if (prediction := self._latest.get(node_id)) is None:  # its event was rejected, or it expired
            return {}, False
        return prediction.probabilities, prediction.basis != "none"


class OnlineWvrn:
    """A weighted vote of the current neighbours' labels, or of their beliefs at the last batch run if unlabelled."""

    def __init__(self, settings: GraphSettings) -> None:
        self._state, self._settings = GraphState(settings), settings
        self._event_count = self._refresh_event_count = 0
        self._classes: list[str] = []
        self._beliefs = np.zeros((0, 0), np.float32)  # zero for a node that no label reached

    def apply_events(self, events: list[Event]) -> None:
        self._event_count += len(events)
        applied = self._state.apply_events(events)
        if applied.deleted_ids:  # their rows will be reused
            self._beliefs[[node for node in applied.relabelled_nodes if node < len(self._beliefs)]] = 0

    def predict_node(self, node_id: str) -> tuple[Mapping[str, float], bool]:
        state = self._state
        is_stale = self._event_count > (1 + _REFRESH_FRACTION) * self._refresh_event_count
        if is_stale or self._classes != select_classes(state):
            probabilities, is_reached = predict_batch("wvrn", state, self._settings)
            self._beliefs = probabilities * is_reached[:, None]
            self._classes, self._refresh_event_count = select_classes(state), self._event_count
        if not self._classes or (node := int(state.nodes.find_nodes([node_id])[0])) == UNKNOWN_NODE:
            return {}, False
        edges = state.adjacency.neighbours.get_slots(node)
        labelled = state.labelled[edges["neighbour"]]
        unlabelled_edges = edges[~labelled & (edges["neighbour"] < len(self._beliefs))]
        belief_sums = unlabelled_edges["weight"] @ self._beliefs[unlabelled_edges["neighbour"]]
        votes = dict(zip(self._classes, belief_sums, strict=True))
        for neighbour, weight in edges[labelled][["neighbour", "weight"]].tolist():
            if (label := state.labels[neighbour]) in votes:
                votes[label] += weight
        has_evidence = any(votes.values())
        counts = votes if has_evidence else state.class_sizes
        total = sum(counts.values())
        return {name: count / total for name, count in counts.items()}, has_evidence


def create_online_model(name: str, settings: GraphSettings) -> OnlineModel:
    if name == "wvrn":
        return OnlineWvrn(settings)
    if name not in registry.get_streaming_model_names():
        raise RsmError(
            f"{name} cannot follow a stream. Add --final to score it on the graph that the stream ends with."
        )
    return OnlineEngineModel(msgspec.structs.replace(settings, model=name))


@dataclass
class _Candidate:
    model: OnlineModel
    predictions: list[tuple[Mapping[str, float], bool]] = field(default_factory=list)
    duration_s: float = 0

    def process_batch(self, events: list[Event], query: PredictionQuery | None) -> None:
        start_time = time.perf_counter()
        self.model.apply_events(events)
        if query:
            self.predictions.append(self.model.predict_node(query.node_id))
        self.duration_s += time.perf_counter() - start_time

    def build_run(self, labels: Sequence[str], classes: Sequence[str]) -> EvaluationRun:
        index = {name: position for position, name in enumerate(classes)}
        return EvaluationRun(
            np.array([index[label] for label in labels], np.int32),
            np.array([[row.get(name, 0) for name in classes] for row, _ in self.predictions], np.float32),
            np.array([has_evidence for _, has_evidence in self.predictions]),
            self.duration_s,
        )


def evaluate_progressive(
    events: Iterable[Event],
    models: Sequence[str],
    delay: LabelDelay,
    settings: GraphSettings,
    on_progress: Callable[[str], None] = lambda _: None,
) -> EvaluationReport:
    """Score `models` on a stream by progressive validation.

    Args:
        events: The stream, in order.
        models: Names of models that support streaming.
        delay: Time or event count from a label's query to its delivery.
        settings: Model and decision settings.
        on_progress: Receives a status line after each batch.
    """
    candidates = {name: _Candidate(create_online_model(name, settings)) for name in models}
    labels: list[str] = []
    classes: set[str] = set()
    batch: list[Event] = []
    linked_ids: set[str] = set()
    types: dict[str, str] = {}
    unlinked_count = untyped_count = 0
    for step in delay_labels(events, delay):
        if settings.predict_types:
            if isinstance(step, Node) and step.type is not None:
                types[str(step.id)] = str(step.type)
            elif isinstance(step, DeleteNode):
                types.pop(str(step.id), None)
            elif isinstance(step, PredictionQuery) and types.get(step.node_id) not in settings.predict_types:
                untyped_count += 1
                continue
        query = step if isinstance(step, PredictionQuery) else None
        if isinstance(step, PredictionQuery):
            labels.append(step.label)
            classes.add(step.label)
            unlinked_count += step.node_id not in linked_ids
            if len(classes) > settings.max_classes:
                raise RsmError(f"the stream has over {settings.max_classes} classes. Raise --max-classes if it should.")
        else:
            batch.append(step)
            if isinstance(step, Edge):
                linked_ids.update((str(step.src), str(step.dst)))
        if query or len(batch) == _MAX_BATCH_SIZE:
            for candidate in candidates.values():
                candidate.process_batch(batch, query)
            batch = []
            on_progress(f"{len(labels):,} labels scored")
    type_note = f" {untyped_count:,} labels came on a node with none of the --predict-types." if untyped_count else ""
    if len(classes) < 2:
        raise RsmError(
            f"an evaluation needs labels of two classes or more, and this stream has {len(classes)}.{type_note}"
            + (" To score cases against the background, add --final." if classes and settings.background_label else "")
        )
    delay_text = f"{delay.amount:,.10g} {delay.unit} later" if delay.amount else "straight after"
    protocol = f"Each of {len(labels):,} labels is scored against the prediction before it, and learned {delay_text}."
    protocol += type_note
    if 2 * unlinked_count > len(labels):
        protocol += f"\n{unlinked_count:,} came before their node's first edge. To score with every edge, use --final."
    class_names = sorted(classes)
    runs = {name: [candidate.build_run(labels, class_names)] for name, candidate in candidates.items()}
    return build_report(protocol, runs, class_names, settings)
