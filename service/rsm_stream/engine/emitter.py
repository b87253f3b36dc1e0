"""Tracks the last prediction that was emitted for each node, and builds new ones for the nodes that changed."""

import time
from collections.abc import Sequence
from itertools import compress, count, islice, pairwise, repeat
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from rsm_stream.engine import decisions
from rsm_stream.engine.decisions import ABSTAINED, CONFIDENCE_BIN_COUNT, FIRST_CLASS, GIVEN, NO_EVIDENCE, NOT_EMITTED
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.state import GraphState
from rsm_stream.models.base import Model, Scorer, build_class_indices
from rsm_stream.numeric.arrays import Doubles, Flags, Floats, Ints, Longs, ensure_capacity
from rsm_stream.numeric.jit import kernel
from rsm_stream.predictions import Basis, Prediction

_Bytes = NDArray[np.uint8]
_DECIMAL_PLACES = 6
_ZERO, _POINT, _COMMA, _OPEN, _CLOSE = b"0.,{}"
_BASES: dict[int, Basis] = {NOT_EMITTED: "none", NO_EVIDENCE: "none", GIVEN: "given"}
CONFIDENCE_BOUNDS = [(index + 1) / CONFIDENCE_BIN_COUNT for index in range(CONFIDENCE_BIN_COUNT)]


class SparseProbabilities(NamedTuple):
    """The listed probabilities of several nodes, concatenated."""

    lengths: Longs  # (nodes,)
    classes: Longs
    probabilities: Doubles


class ProbabilityEncoder(Protocol):
    """Builds the `probabilities` field: dicts for Python callers, or encoded JSON for the predictions topic.

    With dozens of classes, building a dict and encoding it costs several times as much as the rest of an event.
    """

    def __init__(self, classes: Sequence[str]) -> None: ...

    def encode_rows(self, rows: SparseProbabilities) -> list[Any]: ...


class DictProbabilityEncoder:
    def __init__(self, classes: Sequence[str]) -> None:
        self._names = np.array(classes, object)

    def encode_rows(self, rows: SparseProbabilities) -> list[dict[str, float]]:
        pairs = zip(self._names[rows.classes].tolist(), rows.probabilities.tolist(), strict=True)
        return [dict(islice(pairs, length)) for length in rows.lengths.tolist()]


class JsonProbabilityEncoder:
    def __init__(self, classes: Sequence[str]) -> None:
        keys = [msgspec.json.encode(name) + b":" for name in classes]
        self._keys = np.frombuffer(b"".join(keys), np.uint8)
        self._key_starts = np.cumsum([0, *map(len, keys)])

    def encode_rows(self, rows: SparseProbabilities) -> list[msgspec.Raw]:
        key_bytes = np.diff(self._key_starts)[rows.classes].sum()
        text = np.empty(key_bytes + (_DECIMAL_PLACES + 3) * len(rows.classes) + 2 * len(rows.lengths), np.uint8)
        ends = np.zeros(len(rows.lengths) + 1, np.int64)
        _write_json_objects(rows, self._keys, self._key_starts, text, ends)
        written = text[: ends[-1]].tobytes()
        return [msgspec.Raw(written[start:end]) for start, end in pairwise(ends.tolist())]


@kernel
def _write_json_objects(rows: SparseProbabilities, keys: _Bytes, key_starts: Longs, text: _Bytes, ends: Longs) -> None:
    offset = entry = 0
    for row, length in enumerate(rows.lengths):
        text[offset] = _OPEN
        offset += 1
        for _ in range(length):
            for index in range(key_starts[rows.classes[entry]], key_starts[rows.classes[entry] + 1]):
                text[offset] = keys[index]
                offset += 1
            millionths = int(rows.probabilities[entry] * 1e6 + 0.5)
            for index in range(_DECIMAL_PLACES + 1, 1, -1):
                text[offset + index] = _ZERO + millionths % 10
                millionths //= 10
            text[offset], text[offset + 1] = _ZERO + millionths, _POINT
            offset += _DECIMAL_PLACES + 2
            while text[offset - 1] == _ZERO and text[offset - 2] != _POINT:
                offset -= 1
            text[offset] = _COMMA
            offset, entry = offset + 1, entry + 1
        offset += length == 0
        text[offset - 1] = _CLOSE
        ends[row + 1] = offset


class PredictionCounts(NamedTuple):
    """The number of emitted predictions by decision and confidence."""

    classes: list[str]
    histogram: Longs  # (decisions, CONFIDENCE_BIN_COUNT)

    @classmethod
    def create_empty(cls) -> PredictionCounts:
        return cls([], np.zeros((FIRST_CLASS, CONFIDENCE_BIN_COUNT), np.int64))

    @property
    def given_count(self) -> int:
        return int(self.histogram[GIVEN].sum())

    @property
    def no_evidence_count(self) -> int:
        return int(self.histogram[NO_EVIDENCE].sum())

    @property
    def abstained_count(self) -> int:
        return int(self.histogram[ABSTAINED].sum())

    @property
    def counts_by_class(self) -> dict[str, int]:
        """The number of nodes with basis "predicted", by label."""
        return dict(zip(self.classes, self.histogram[FIRST_CLASS:].sum(1).tolist(), strict=True))

    @property
    def counts_by_confidence(self) -> list[int]:
        """The number of nodes with basis "predicted" per bin. CONFIDENCE_BOUNDS has the inclusive upper bounds."""
        counts: list[int] = self.histogram[ABSTAINED:].sum(0).tolist()
        return counts


class PredictionEmitter:
    def __init__(self, state: GraphState, model: Model, encoder_type: type[ProbabilityEncoder]) -> None:
        self.next_seq = 0
        self._encoder_type = encoder_type
        self._state, self._model = state, model
        histogram = np.zeros((FIRST_CLASS + len(model.classes), CONFIDENCE_BIN_COUNT), np.int64)
        probabilities = np.zeros((0, len(model.classes)), np.float32)
        self._emitted = decisions.EmittedState(np.zeros(0, decisions.EMITTED_DTYPE), probabilities, histogram)
        self.set_model(model)

    def set_model(self, model: Model) -> None:
        if model.classes != self._model.classes:
            self._emitted = self._remap_classes(model.classes)
        self._model = model
        self._policy = decisions.build_class_policy(model.classes, model.prior, self._state.settings)
        self._encoder = self._encoder_type(model.classes)
        self._labels = np.array([*repeat(None, FIRST_CLASS), *model.classes], object)
        self._bases = np.array([_BASES.get(decision, "predicted") for decision in range(len(self._labels))], object)

    def reserve_nodes(self, node_count: int) -> None:
        records, probabilities, histogram = self._emitted
        if node_count > len(records):
            records, probabilities = ensure_capacity(records, node_count), ensure_capacity(probabilities, node_count)
            self._emitted = decisions.EmittedState(records, probabilities, histogram)

    def get_prediction_counts(self) -> PredictionCounts:
        """Return a copy of the histogram, which is maintained incrementally."""
        return PredictionCounts(self._model.classes, self._emitted.histogram.copy())

    @property
    def probabilities(self) -> Floats:
        """(nodes, classes) as last emitted; not to be modified. A labelled node's row is undefined."""
        return self._emitted.probabilities

    def get_labels(self, nodes: Ints | Longs) -> list[str | None]:
        """Return the predicted labels that were last emitted for `nodes`."""
        labels: list[str | None] = self._labels[self._emitted.records["decision"][nodes]].tolist()
        return labels

    def is_predicted(self, nodes: Ints) -> Flags:
        return np.asarray(self._emitted.records["decision"][nodes] >= ABSTAINED)

    def is_emitted(self, nodes: Ints) -> Flags:
        return np.asarray(self._emitted.records["decision"][nodes] != NOT_EMITTED)

    def mark_stale(self, nodes: Ints) -> None:
        """Force `nodes` to be emitted when they are next scored, even if unchanged."""
        self._emitted.records["is_stale"][nodes] = True

    def mark_deleted(self, nodes: Ints) -> None:
        """Record that `nodes` get a tombstone."""
        codes = np.full(len(nodes), NOT_EMITTED, np.int32)
        decisions.record_decisions(self._emitted, nodes, codes, np.zeros(len(nodes)))

    def take_unchecked_labels(self, nodes: Ints) -> tuple[list[str | None], list[bool]]:
        """Return each node's last predicted label, and whether it abstained. Each prediction is returned only once."""
        records = self._emitted.records
        codes = np.where(records["is_checked"][nodes], NOT_EMITTED, records["decision"][nodes])
        records["is_checked"][nodes] = True
        return self._labels[codes].tolist(), (codes == ABSTAINED).tolist()

    def restore_predictions(self, predictions: Sequence[Prediction]) -> list[str]:
        """Record `predictions` as emitted, even if outdated. Return the ids among them that need a tombstone."""
        class_indices = build_class_indices(self._model.classes)
        nodes = self._state.nodes.find_nodes([prediction.id for prediction in predictions])
        is_classified = nodes != UNKNOWN_NODE
        is_classified[is_classified] = self._state.classified[nodes[is_classified]]
        nodes, kept = nodes[is_classified], list(compress(predictions, is_classified.tolist()))
        codes, is_stale = [], []
        for node, prediction in zip(nodes.tolist(), kept, strict=True):
            if prediction.basis == "given":
                codes.append(GIVEN)
                is_stale.append(prediction.label != self._state.labels.get(node))
                continue
            unlabelled_code = ABSTAINED if prediction.basis == "predicted" and prediction.label is None else NO_EVIDENCE
            codes.append(
                FIRST_CLASS + class_indices[prediction.label] if prediction.label in class_indices else unlabelled_code
            )
            is_stale.append(not prediction.probabilities.keys() <= class_indices.keys())
            if not is_stale[-1]:
                for label, probability in prediction.probabilities.items():
                    self._emitted.probabilities[node, class_indices[label]] = probability
        confidences = np.array([prediction.confidence for prediction in kept], np.float64)
        decisions.record_decisions(self._emitted, nodes, np.array(codes, np.int32), confidences)
        self.mark_stale(nodes[np.array(is_stale, np.bool_)])
        # The label may come from other thresholds, and a change too small to emit would never correct it.
        predicted = nodes[self.is_predicted(nodes)]
        expected = decisions.choose_labels(self.probabilities[predicted], self._model.classes, self._state.settings)
        self.mark_stale(predicted[np.array(expected, object) != np.array(self.get_labels(predicted), object)])
        return [predictions[index].id for index in np.flatnonzero(~is_classified).tolist()]

    @property
    def margins(self) -> Floats:
        """Each node's margin in logits at its last scoring; not to be modified."""
        return self._emitted.records["margin"]

    def get_deferred_nodes(self) -> Ints:
        """Return the nodes whose changed probabilities were deferred at their last scoring."""
        return np.flatnonzero(self._emitted.records["is_deferred"]).astype(np.int32)

    def emit_predictions(self, scorer: Scorer, nodes: Ints, labels_only: bool) -> list[Prediction]:
        """Score `nodes` with `scorer`, and return the changed predictions: with `labels_only`, only new decisions."""
        nodes, logits, evidence = scorer.score_nodes(nodes)
        changed = decisions.ChangedPredictions(
            nodes=np.empty(len(nodes), np.int32),
            confidences=np.empty(len(nodes)),
            lengths=np.empty(len(nodes), np.int64),
            classes=np.empty(logits.size, np.int64),
            probabilities=np.empty(logits.size),
        )
        flags = self._state.alive, self._state.classified, self._state.labelled
        scores = decisions.ScoredNodes(nodes, logits, evidence, np.empty(len(nodes), np.float32), labels_only)
        counts = decisions.select_changed_predictions(scores, self._policy, self._emitted, flags, changed)
        scorer.set_emit_thresholds(nodes, scores.emit_thresholds)
        return self._build_predictions(changed, *counts) if counts[0] else []

    def _remap_classes(self, classes: list[str]) -> decisions.EmittedState:
        """Return the state reindexed for `classes`. A node that listed a removed class becomes stale."""
        records, old, histogram = self._emitted
        class_indices = build_class_indices(classes)
        new_indices = np.array([class_indices.get(label, -1) for label in self._model.classes], np.int32)
        new = np.zeros((len(records), len(classes)), np.float32)
        new[:, new_indices[new_indices >= 0]] = old[:, new_indices >= 0]
        records["is_stale"] |= old[:, new_indices < 0].any(1) & (records["decision"] != GIVEN)
        new_codes = np.append(np.arange(FIRST_CLASS), np.where(new_indices < 0, NO_EVIDENCE, FIRST_CLASS + new_indices))
        records["decision"] = new_codes[records["decision"]]
        new_histogram = np.zeros((FIRST_CLASS + len(classes), CONFIDENCE_BIN_COUNT), np.int64)
        np.add.at(new_histogram, new_codes, histogram)
        return decisions.EmittedState(records, new, new_histogram)

    def _build_predictions(
        self, changed: decisions.ChangedPredictions, node_count: int, entry_count: int
    ) -> list[Prediction]:
        nodes = changed.nodes[:node_count]
        codes = self._emitted.records["decision"][nodes]
        labels = self._labels[codes].tolist()
        entries = changed.classes[:entry_count], changed.probabilities[:entry_count]
        encoded = self._encoder.encode_rows(SparseProbabilities(changed.lengths[:node_count], *entries))
        for index in np.flatnonzero(codes == GIVEN).tolist():
            labels[index] = label = self._state.labels[int(nodes[index])]
            encoded[index] = {label: 1.0}
        ids = self._state.nodes.ids[nodes].tolist()
        first_seq, self.next_seq = self.next_seq, self.next_seq + node_count
        fields = (ids, labels, changed.confidences[:node_count].tolist(), encoded, self._bases[codes].tolist())
        metadata = (count(first_seq), repeat(self._model.id), repeat(time.time_ns() // 1_000_000))
        return list(map(Prediction, *fields, *metadata, strict=False))
