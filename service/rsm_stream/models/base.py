"""The protocols between the engine and a model, and the conversion of a scorer's output to probabilities."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from rsm_stream.graph.adjacency import NeighbourLists
from rsm_stream.graph.features import FeatureRows
from rsm_stream.graph.state import GraphState
from rsm_stream.models.training_data import TrainingData
from rsm_stream.numeric.arrays import Flags, Floats, Hashes, Ints, Longs, Records
from rsm_stream.numeric.jit import inline_kernel, kernel

UNSCORED = -1
UNBOUNDED = 1e30  # used for infinity, which kernels may not contain
CONVERGENCE_TOLERANCE = 2e-4
# Between these amounts of evidence, logits are interpolated from the prior, so that rounding cannot make a score jump.
NO_EVIDENCE_THRESHOLD, FULL_EVIDENCE_THRESHOLD = 1e-4, 2e-3


class Model(Protocol):
    """A fitted model: a frozen msgspec struct whose fields are its stored form."""

    @property
    def id(self) -> int: ...

    @property
    def classes(self) -> list[str]: ...

    @property
    def prior(self) -> Floats: ...


class Scorer(Protocol):
    """Keeps the scores of a changing graph current under one model. A node is dirty while it awaits rescoring."""

    @property
    def model(self) -> Model: ...

    @property
    def dirty_count(self) -> int: ...

    @property
    def has_pending_pushes(self) -> bool:
        """Whether `propagate` reached `max_visit_count` with residuals above `push_tolerance` left."""

    def is_converged(self, tolerance: float) -> bool:
        """Return whether no node is dirty and every score is within `tolerance` of its exact value."""

    def ensure_capacity(self, node_count: int) -> None: ...

    def set_node_features(
        self, nodes: Ints, features: FeatureRows, id_hashes: Hashes, labels: Mapping[int, str]
    ) -> None:
        """Store the features and labels of `nodes`. `invalidate_nodes` or `initialise_state` follows."""

    def initialise_state(self, training_data: TrainingData) -> None:
        """Compute the state in bulk, after `set_node_features` for all nodes. Every node is left to be scored."""

    def apply_edge_changes(self, graph: NeighbourLists, changes: Records) -> None:
        """Account for the edge weight `changes`, which `graph` already includes."""

    def recompute_aggregates(self, graph: NeighbourLists, nodes: Ints) -> None:
        """Account for arbitrary changes to the edges of `nodes`. `invalidate_nodes` follows."""

    def invalidate_nodes(self, nodes: Ints) -> None:
        """Schedule the changes to `nodes` for propagation."""

    def force_rescore(self, nodes: Ints) -> None:
        """Mark `nodes` dirty, whether or not they changed."""

    def propagate(
        self,
        graph: NeighbourLists,
        push_tolerance: float,
        sweep_tolerance: float,
        visit_budget: int,
        max_visit_count: int,
    ) -> None:
        """Push residuals above `push_tolerance`, visiting at most `max_visit_count` edges.

        Then push those above `sweep_tolerance` until `visit_budget` is spent.
        """

    def pop_dirty_nodes(self, max_node_count: int) -> Ints:
        """Remove and return the nodes that became dirty last. The caller must pass them to `score_nodes`."""

    def score_nodes(self, nodes: Ints) -> tuple[Ints, Floats, Floats]:
        """Return those of `nodes` whose prediction may have changed, their logits, and their amounts of evidence."""

    def set_emit_thresholds(self, nodes: Ints, thresholds: Floats) -> None:
        """Record how far the logits of `nodes` may move before their emitted predictions could change."""

    def get_emit_thresholds(self, nodes: slice) -> Floats:
        """Return the emit thresholds of `nodes`. It may be `UNSCORED` for a node that was never scored."""


class LeaveOneOutPrediction(NamedTuple):
    probabilities: Floats  # (nodes, classes)
    has_evidence: Flags


class EmittedPredictions(Protocol):
    """Read access to the last prediction that was emitted for each node."""

    @property
    def probabilities(self) -> Floats: ...

    def get_labels(self, nodes: Ints | Longs) -> list[str | None]: ...

    def is_predicted(self, nodes: Ints) -> Flags: ...


class ExplainerContext(NamedTuple):
    """What an explainer may read besides its scorer."""

    state: GraphState
    model: Model
    emitted: EmittedPredictions


class Explainer(Protocol):
    def predict_leave_one_out(self, nodes: Ints, approximate: bool = False) -> LeaveOneOutPrediction:
        """Predict each of `nodes` without its own label. `approximate` is fast enough for thousands of nodes."""

    def explain_prediction(self, node: int, favoured: int, versus: int, max_reason_count: int) -> dict[str, Any]:
        """Return the `Explanation` fields that say why class `favoured` is more probable than class `versus`."""


def encode_labels(nodes: Ints, labels: Mapping[int, str], class_indices: Mapping[str, int]) -> Ints:
    """Return each node's class index, or -1 if it has no label or one that is not in `class_indices`."""
    return np.array([class_indices.get(labels[node], -1) if node in labels else -1 for node in nodes.tolist()], "i4")


def build_class_indices(classes: list[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(classes)}


def compute_evidence_weight(evidence: float) -> float:
    """Return the weight of a node's logits relative to the prior, from 0 to 1."""
    return min(max(evidence - NO_EVIDENCE_THRESHOLD, 0.0) / (FULL_EVIDENCE_THRESHOLD - NO_EVIDENCE_THRESHOLD), 1.0)


_compute_evidence_weight = inline_kernel(compute_evidence_weight)


@kernel
def to_probabilities(logits: Floats, log_prior: Floats, evidence: Floats) -> None:
    """Overwrite `logits` with the probabilities that the emitter would compute."""
    for row in range(len(logits)):
        apply_softmax(logits[row], log_prior, evidence[row])


@inline_kernel
def apply_softmax(row: Floats, log_prior: Floats, evidence: float) -> Any:
    """Shrink the logits in `row` to the prior if `evidence` is low, apply softmax in place, and return the argmax."""
    if evidence < FULL_EVIDENCE_THRESHOLD:
        weight = _compute_evidence_weight(evidence)
        for c in range(len(row)):
            row[c] = log_prior[c] + weight * (row[c] - log_prior[c])
    top_class, max_logit = 0, np.float32(-UNBOUNDED)
    for c in range(len(row)):
        if row[c] > max_logit:
            top_class, max_logit = c, row[c]
    total = np.float32(0)
    for c in range(len(row)):
        row[c] = _approximate_exp(row[c] - max_logit)
        total += row[c]
    for c in range(len(row)):
        row[c] /= total
    return top_class


@inline_kernel
def _approximate_exp(x: Any) -> Any:
    """Return exp(x) for x <= 0, with a relative error of 1e-5. Unlike `math.exp`, it vectorises."""
    x = max(x, np.float32(-20)) * np.float32(1 / 32)
    y = np.float32(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        y = y * x + np.float32(1 / factorial)
    for _ in range(5):
        y *= y
    return y
