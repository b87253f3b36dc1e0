"""The decision rule that turns probabilities into a label, and the kernel that selects the predictions to emit."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rsm_stream.models.base import FULL_EVIDENCE_THRESHOLD, NO_EVIDENCE_THRESHOLD, UNBOUNDED, apply_softmax
from rsm_stream.numeric.arrays import Doubles, Flags, Floats, Ints, Longs, Records
from rsm_stream.numeric.jit import inline_kernel, kernel, prefetch
from rsm_stream.settings import GraphSettings

# A decision is one of these, or FIRST_CLASS plus the index of the predicted class.
NOT_EMITTED, NO_EVIDENCE, GIVEN, ABSTAINED, FIRST_CLASS = range(5)
EMITTED_DTYPE = np.dtype(
    [
        ("decision", "i2"),
        ("bin", "u1"),  # of its confidence
        ("is_stale", "?"),  # to be emitted again, even if unchanged
        ("is_checked", "?"),  # a label has arrived since it was emitted
        ("margin", "f4"),  # in logits, of its label over the next class, when it was last scored
        ("is_deferred", "?"),  # its probabilities changed, and are emitted after the backlog
    ]
)
CONFIDENCE_BIN_COUNT = 10
_BIN_EPSILON = 1e-6  # in floating point, 0.7 * 10 is over 7

MIN_EMITTED_CHANGE = 0.02
MIN_LISTED_PROBABILITY = 0.001
MIN_RARE_PROBABILITY = 0.0001  # below this, a doubling is not emitted
# The emit threshold's limit with rare classes or thresholds. It is well below log(2), and below the default scorer's
# CONFIDENT_EMIT_THRESHOLD, since a confident node can still cross a threshold by becoming more confident.
_MAX_SENSITIVE_THRESHOLD = 0.3
_DOMINANT_PRIOR = 0.8  # if one class has this prior, the others are rare
# Among few classes, one this many times smaller than the largest is rare too. Among dozens that is a normal tail.
_MAX_FEW_CLASS_COUNT, _RARE_RATIO = 10, 50


class EmittedState(NamedTuple):
    records: Records  # (nodes,) EMITTED_DTYPE
    probabilities: Floats  # (nodes, classes)
    histogram: Longs  # (decisions, CONFIDENCE_BIN_COUNT) record counts; the row NOT_EMITTED is undefined


class DecisionRule(NamedTuple):
    """How a label follows from probabilities. With empty `thresholds`, it is the most probable class."""

    thresholds: Floats  # (classes,) its threshold, or else min_confidence
    has_threshold: Flags


class ClassPolicy(NamedTuple):
    log_prior: Floats
    is_rare: Flags
    decision_rule: DecisionRule


class ScoredNodes(NamedTuple):
    nodes: Ints
    logits: Floats  # (nodes, classes) overwritten with probabilities
    evidence: Floats
    emit_thresholds: Floats  # output: the change of the logits that cannot change the emitted prediction
    labels_only: bool  # defer predictions in which only the probabilities changed


class ChangedPredictions(NamedTuple):
    """The nodes to emit, with their listed probabilities concatenated."""

    nodes: Ints
    confidences: Doubles
    lengths: Longs
    classes: Longs
    probabilities: Doubles


@inline_kernel
def _has_changed(current: Floats, previous: Floats, is_rare: Flags) -> bool:
    has_changed = False
    for c in range(len(current)):
        high, low = max(current[c], previous[c]), min(current[c], previous[c])
        has_doubled = high >= 2 * max(low, np.float32(MIN_RARE_PROBABILITY))
        has_changed |= (high - low >= np.float32(MIN_EMITTED_CHANGE)) | (is_rare[c] & has_doubled)
    return has_changed


@inline_kernel
def _choose_class(row: Floats, rule: DecisionRule) -> Any:
    """Return the top class that reaches its threshold, else the top one that reaches min_confidence, else -1."""
    top_class, top_rank = -1, -1.0
    for c in range(len(row)):
        rank = np.float64(row[c]) + 2 * rule.has_threshold[c]
        is_listed = rule.has_threshold[c] or row[c] >= MIN_LISTED_PROBABILITY
        if is_listed and row[c] >= rule.thresholds[c] and rank > top_rank:
            top_class, top_rank = c, rank
    return top_class


@kernel
def choose_classes(probabilities: Floats, rule: DecisionRule, chosen: Ints) -> None:
    for row in range(len(chosen)):
        chosen[row] = _choose_class(probabilities[row], rule)


@inline_kernel
def _crosses_threshold(current: Floats, previous: Floats, thresholds: Floats) -> bool:
    has_crossed = False
    for c in range(len(thresholds)):
        has_crossed |= (current[c] >= thresholds[c]) != (previous[c] >= thresholds[c])
    return has_crossed


@inline_kernel
def _compute_threshold_distance(row: Floats, thresholds: Floats) -> float:
    """Return how far all logits may move with no threshold crossed. Log odds move by up to twice as much."""
    distance = UNBOUNDED
    for c in range(len(thresholds)):
        if thresholds[c] > 0:
            distance = min(distance, abs(_compute_log_odds(row[c]) - _compute_log_odds(thresholds[c])) / 2)
    return distance


@inline_kernel
def _compute_log_odds(probability: Any) -> float:
    return math.log((np.float64(probability) + 1e-6) / (1 - np.float64(probability) + 1e-6))


@inline_kernel
def _record_decision(emitted: EmittedState, node: Any, decision: Any, confidence: float) -> None:
    record = emitted.records[node]
    emitted.histogram[record.decision, record.bin] -= 1
    record.decision, record.is_stale, record.is_checked, record.is_deferred = decision, False, False, False
    record.bin = min(max(math.ceil(confidence * CONFIDENCE_BIN_COUNT - _BIN_EPSILON) - 1, 0), CONFIDENCE_BIN_COUNT - 1)
    emitted.histogram[decision, record.bin] += 1


@kernel
def record_decisions(emitted: EmittedState, nodes: Ints, decisions: Ints, confidences: Doubles) -> None:
    """Record `decisions` that did not come from `select_changed_predictions`."""
    for index, node in enumerate(nodes):
        _record_decision(emitted, node, decisions[index], confidences[index])


@kernel
def select_changed_predictions(
    scores: ScoredNodes,
    policy: ClassPolicy,
    emitted: EmittedState,
    flags: tuple[Flags, Flags, Flags],
    changed: ChangedPredictions,
) -> tuple[int, int]:
    """Write the predictions that changed to `changed`, and record them in `emitted`.

    `flags` is the graph's (alive, classified, labelled). Returns the number of nodes and of probabilities written.
    """
    alive, classified, labelled = flags
    thresholds = policy.decision_rule.thresholds
    max_emit_threshold = _MAX_SENSITIVE_THRESHOLD if len(thresholds) else UNBOUNDED
    for is_rare in policy.is_rare:
        max_emit_threshold = _MAX_SENSITIVE_THRESHOLD if is_rare else max_emit_threshold
    count = entry_count = 0
    for index, node in enumerate(scores.nodes):
        prefetch(emitted.probabilities, scores.nodes[min(index + 4, len(scores.nodes) - 1)])
        prefetch(emitted.records, scores.nodes[min(index + 4, len(scores.nodes) - 1)])
        row, previous = scores.logits[index], emitted.probabilities[node]
        evidence, record = scores.evidence[index], emitted.records[node]
        if not classified[node] or labelled[node]:
            # A node that reuses a deleted row must be emitted at once.
            scores.emit_thresholds[index] = UNBOUNDED / 2 if alive[node] else 0.0
            if classified[node] and (record.decision != GIVEN or record.is_stale):
                _record_decision(emitted, node, GIVEN, 1.0)
                changed.nodes[count], changed.confidences[count], changed.lengths[count] = node, 1.0, 0
                count += 1
            continue

        top_class = apply_softmax(row, policy.log_prior, evidence)
        is_predicted = len(row) > 0 and evidence > NO_EVIDENCE_THRESHOLD
        decision, confidence = (
            (FIRST_CLASS + top_class, np.float64(row[top_class])) if is_predicted else (NO_EVIDENCE, 0.0)
        )
        sensitivity = max(1 - confidence, 1e-6) * max(confidence, 0.5)
        emit_threshold, has_crossed = min(math.log1p(MIN_EMITTED_CHANGE / sensitivity), max_emit_threshold), False
        if len(thresholds) and is_predicted:
            # Decide on the rounded probabilities, so that the label is consistent with the emitted ones.
            for c in range(len(row)):
                row[c] = _round_probability(row[c], policy.is_rare[c])
            chosen = _choose_class(row, policy.decision_rule)
            decision, top_class = (ABSTAINED, top_class) if chosen < 0 else (FIRST_CLASS + chosen, chosen)
            emit_threshold = min(emit_threshold, _compute_threshold_distance(row, thresholds))
            has_crossed = _crosses_threshold(row, previous, thresholds)
        record.margin = _compute_margin(row, top_class)
        scores.emit_thresholds[index] = (
            min(emit_threshold, record.margin) if evidence > FULL_EVIDENCE_THRESHOLD else 0.0
        )
        if decision == record.decision and not (record.is_stale or has_crossed):
            has_changed = _has_changed(row, previous, policy.is_rare)
            record.is_deferred = has_changed and scores.labels_only
            if record.is_deferred or not has_changed:
                continue

        first_entry = entry_count
        for c in range(len(row)):
            previous[c] = 0
            if row[c] >= MIN_LISTED_PROBABILITY or policy.is_rare[c]:
                changed.classes[entry_count] = c
                changed.probabilities[entry_count] = _round_probability(row[c], policy.is_rare[c])
                previous[c] = changed.probabilities[entry_count]
                entry_count += 1
        confidence = _round_probability(row[top_class], policy.is_rare[top_class]) if is_predicted else 0.0
        _record_decision(emitted, node, decision, confidence)
        changed.nodes[count], changed.confidences[count] = node, confidence
        changed.lengths[count] = entry_count - first_entry
        count += 1
    return count, entry_count


@inline_kernel
def _compute_margin(probabilities: Floats, top_class: Any) -> float:
    """Return the margin in logits. A change below MIN_EMITTED_CHANGE can still flip the label of a near tie."""
    second_probability = np.float32(1e-30)
    for c in range(len(probabilities)):
        second_probability = max(second_probability, probabilities[c] if c != top_class else np.float32(0))
    return abs(math.log(max(probabilities[top_class], 1e-30) / second_probability)) if len(probabilities) else 0.0


@inline_kernel
def _round_probability(probability: Any, is_rare: Any) -> float:
    scale = 1e6 if is_rare else 1e4
    is_listed = is_rare or probability >= MIN_LISTED_PROBABILITY
    return math.floor(np.float64(probability) * scale + 0.5) / scale if is_listed else 0.0


def choose_labels(probabilities: Floats, classes: Sequence[str], settings: GraphSettings) -> list[str | None]:
    """The label for each row under `thresholds` and `min_confidence`, or None to abstain.

    >>> probabilities = np.float32([[0.3, 0.7], [0.1, 0.9], [0.15, 0.85]])
    >>> settings = GraphSettings(thresholds={"fraud": 0.2}, min_confidence=0.9)
    >>> choose_labels(probabilities, ["fraud", "ok"], settings)
    ['fraud', 'ok', None]
    """
    chosen = np.empty(len(probabilities), np.int32)
    choose_classes(np.ascontiguousarray(probabilities, np.float32), _build_decision_rule(classes, settings), chosen)
    labels: list[str | None] = np.array([*classes, None], object)[chosen].tolist()
    return labels


def build_class_policy(classes: Sequence[str], prior: Floats, settings: GraphSettings) -> ClassPolicy:
    """Determine the rare classes and the decision rule for a model's `classes` and `prior` under `settings`."""
    rule, max_prior = _build_decision_rule(classes, settings), prior.max(initial=0)
    is_rare = rule.has_threshold | ((prior < max_prior) & (max_prior >= _DOMINANT_PRIOR))
    is_rare |= (prior * _RARE_RATIO < max_prior) & (len(classes) <= _MAX_FEW_CLASS_COUNT)
    if not rule.has_threshold.any() and not settings.min_confidence:
        rule = DecisionRule(rule.thresholds[:0], rule.has_threshold[:0])
    return ClassPolicy(np.log(prior), is_rare, rule)


def _build_decision_rule(classes: Sequence[str], settings: GraphSettings) -> DecisionRule:
    thresholds = np.array([settings.thresholds.get(name, settings.min_confidence) for name in classes], np.float32)
    return DecisionRule(thresholds, np.array([name in settings.thresholds for name in classes], np.bool_))
