"""The engine as a library: no Kafka, no Redis, no threads."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np

from rsm_stream.engine.emitter import JsonProbabilityEncoder
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.explanations import explain_node, find_doubtful_labels, suggest_nodes_to_label
from rsm_stream.engine.live_accuracy import Accuracy
from rsm_stream.engine.scheduler import WorkScheduler
from rsm_stream.events import Rejection
from rsm_stream.explanations import DoubtfulLabel, Explanation, Suggestion
from rsm_stream.graph.adjacency import EDIT_DTYPE, EdgeTagIndex
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.decoder import DecodedBatch
from rsm_stream.ingest.ingestor import DeltaListener, Ingestor, IngestResult
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.models.registry import get_streaming_spec
from rsm_stream.predictions import Prediction, PredictionUpdate
from rsm_stream.settings import GraphSettings, Source

log = logging.getLogger(__name__)

_MAX_LOGGED_REJECTION_COUNT = 5
_DEFAULT_MODEL = GraphSettings().model


class Classifier:
    """Labels the nodes of a graph that you change with events. The same calls give the same predictions.

    >>> classifier = Classifier()
    >>> changed = classifier.apply([
    ...     {"op": "label", "id": "a", "label": "fraud"},
    ...     {"op": "label", "id": "z", "label": "ok"},
    ...     {"op": "edge", "src": "a", "dst": "b"},
    ... ])
    >>> {prediction.id: prediction.label for prediction in changed}["b"]
    'fraud'
    """

    def __init__(self, **settings: Any) -> None:
        """`settings` are fields of `GraphSettings`, such as `model` or `directed_types`."""
        if unknown := settings.keys() - set(GraphSettings.__struct_fields__):
            raise TypeError(f"{min(unknown)} is not a setting; those are {', '.join(GraphSettings.__struct_fields__)}")
        self.set_engine(Engine(GraphState(msgspec.convert(settings, GraphSettings))))
        self.rejected: list[Rejection] = []
        """The invalid events of the latest call, by their position in it."""
        self._event_count = 0

    def set_engine(self, engine: Engine, sources: Sequence[Source] = ()) -> None:
        """Run on `engine`, and deserialize the records of `sources` with their mappings or decoders."""
        self.engine, self._scheduler = engine, WorkScheduler(engine)
        self._ingestor = Ingestor(engine.state, engine.apply_events, sources)
        self._decoder = self._ingestor.deserializer.decoder

    def apply(self, events: Iterable[Mapping[str, Any]]) -> list[PredictionUpdate]:
        """Apply events in order, and return the predictions that changed, with a `Tombstone` per deleted node.

        Args:
            events: Event dicts. An invalid one changes nothing: it is logged and listed in `rejected`, and the others
                are applied.
        """
        if isinstance(events, Mapping | str | bytes):
            raise TypeError(f"apply takes a list of event dicts, not one {type(events).__name__}")
        self.apply_decoded(self._decoder.decode_objects(events if isinstance(events, list) else list(events)))
        for position, reason in self.rejected[:_MAX_LOGGED_REJECTION_COUNT]:
            log.warning("rejected event %d (%d in this call): %s", position, len(self.rejected), reason)
        return self.refit_and_emit()

    def apply_decoded(self, decoded: DecodedBatch) -> IngestResult:
        """Apply the `decoded` events to the graph. Call `refit_and_emit` next."""
        return self._record_result(self._ingestor.ingest_events(decoded))

    def apply_records(self, batch: RecordBatch, on_applied: DeltaListener | None = None) -> IngestResult:
        """Apply `batch` to the graph, as `Ingestor.ingest_batch` does. Call `refit_and_emit` next."""
        return self._record_result(self._ingestor.ingest_batch(batch, on_applied))

    def refit_and_emit(self) -> list[PredictionUpdate]:
        """Refit if that is due, propagate, and return the predictions that changed."""
        if self.engine.is_refit_due(idle=False):
            self.engine.refit_model()
            self.engine.propagate_until_converged()
        else:
            self._scheduler.propagate_call(self._event_count)
        return self.engine.emit_predictions()

    def settle(self) -> list[PredictionUpdate]:
        """Propagate until convergence, as an idle service does, and return the predictions that changed."""
        self._refit_if_due()
        self.engine.propagate_until_converged()
        return self.engine.emit_predictions()

    def predictions(self) -> dict[str, Prediction]:
        """Propagate until convergence, and return every node's exact prediction. Later changes are relative to them."""
        self._refit_if_due()
        return {prediction.id: prediction for prediction in self.engine.predict_all()}

    def explain(self, node_id: str | int, most: int = 10) -> Explanation:
        """Explain a node's prediction.

        Args:
            node_id: The node.
            most: The maximum number of reasons of each kind.

        Raises:
            LookupError: If the node does not exist or is not classified.
        """
        return explain_node(self.engine, str(node_id), most)

    def doubtful_labels(self, n: int = 10) -> list[DoubtfulLabel]:
        """Return the `n` given labels that are most likely wrong."""
        return find_doubtful_labels(self.engine, n)

    def worth_labelling(self, n: int = 10) -> list[Suggestion]:
        """Return the `n` unlabelled nodes whose labels would be most informative."""
        return suggest_nodes_to_label(self.engine, n)

    @property
    def live_accuracy(self) -> Accuracy:
        """The agreement between each label so far and the prediction that preceded it."""
        return self.engine.live_accuracy.counts

    def _record_result(self, result: IngestResult) -> IngestResult:
        self.rejected, self._event_count = result.rejections, result.event_count
        return result

    def _refit_if_due(self) -> None:
        if self.engine.is_refit_due(idle=True):
            self.engine.refit_model()


@cache
def compile_kernels(model: str = _DEFAULT_MODEL) -> None:
    """Compile every kernel that `model` uses, or load it from the cache, so that the first event does not wait."""
    classifier = Classifier(model=model, **get_streaming_spec(model).warm_up_settings)
    classifier.set_engine(Engine(classifier.engine.state, encoder_type=JsonProbabilityEncoder))
    classifier.apply([{"op": "node", "id": node, "features": [node], "label": node % 2 or None} for node in range(9)])
    classifier.apply([{"op": "label", "id": 0, "label": 0}, *({"op": "edge", "src": 0, "dst": n} for n in range(20))])
    classifier.explain(1)
    classifier.apply([{"op": "delete_node", "id": 8}])
    _compile_relation_and_window_kernels()


def _compile_relation_and_window_kernels() -> None:
    """Run a windowed graph with two classes that differ only in edge direction."""
    classifier = Classifier(directed_types=["to"], edge_ttl=100)
    edges = [{"op": "edge", "src": node, "dst": node + 1, "type": "to", "ts": node + 1} for node in range(0, 80, 2)]
    classifier.apply([*edges, *({"op": "label", "id": node, "label": node % 2} for node in range(80))])
    classifier.apply([{"op": "label", "id": 0, "label": None}, *(edge | {"ts": 200} for edge in edges[:20])])
    EdgeTagIndex(classifier.engine.state.adjacency).find_edges(np.zeros(1, np.uint64))
    classifier.engine.state.adjacency.find_edges(np.zeros(1, EDIT_DTYPE))
