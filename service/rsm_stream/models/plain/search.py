"""Cross-validation of the settings that were not given.

Each candidate is evaluated by one iteration on held-out labels. Alpha and beta only mix that iteration's four weight
vectors, so their grid costs next to nothing.
"""

from itertools import chain, product
from typing import Any, NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from rsm_stream.models.common.folds import StratifiedFolds
from rsm_stream.models.common.similarities import Similarity, compute_squared_norms
from rsm_stream.models.plain import algorithm
from rsm_stream.models.plain.algorithm import PROBE_NODE_COUNT, InitialBeliefs, PreparedGraph, RawIteration
from rsm_stream.models.plain.iteration import compute_updated_probabilities
from rsm_stream.numeric.arrays import Doubles, Floats, Ints, Longs
from rsm_stream.numeric.jit import kernel
from rsm_stream.settings import GraphSettings, NormName

# In each grid, the first value wins ties and serves when there are too few labels to search.
MIXING_WEIGHT_GRID = (0.5, 0.75, 0.25, 0.99, 0.1, 1.0, 0.01, 0.0)
# Sigma is tried as a multiple of the features' spread, which depends on their number and their normalisation.
_DISTANCE_WIDTHS = (0.18, 0.09, 0.045, 0.36)
_PRODUCT_WIDTHS = (1.0, 0.5, 2.0)
_STAGES: tuple[dict[str, tuple[Any, ...]], ...] = (
    {"prior": ("propagated", "classes"), "graphlets": (False, True)},
    {"feature_norm": ("min-max", "none", "l1", "l2")},
    {"node_norm": get_args(NormName)},
)
_WITHOUT_RELATIONS = {"alpha": 0.0, "beta": 0.0, "prior": "classes", "inference": "none", "hops": 1}
_DEVIATION_PENALTY = 0.25  # in score units, per square root of the held-out label count
_MIN_LABEL_COUNT = 20
_MAX_HELD_OUT_COUNT = 1_000
_PROPAGATION_TOLERANCE = 1e-2


class _Fold:
    def __init__(self, initial: InitialBeliefs, held_out: Longs) -> None:
        self._initial, self.held_out = initial, held_out
        self._cache: dict[tuple[object, ...], RawIteration] = {}

    def get_raw_iteration(self, graph: PreparedGraph, settings: GraphSettings) -> RawIteration:
        """Cache the last result, since most consecutive candidates differ only in normalisation."""
        if (key := (settings.prior, settings.graphlets)) not in self._cache:
            state = self._initial.build_iteration_state(graph, settings)
            self._cache = {key: RawIteration.from_state(graph, state, settings, iteration=1)}
        return self._cache[key]


class _Trial(NamedTuple):
    score: float
    settings: GraphSettings  # sigma is still a multiple of the spread, unless it was given


def search_hyperparameters(graph: PreparedGraph, initial: InitialBeliefs, requested: GraphSettings) -> GraphSettings:
    """Return `requested` with a cross-validated value in every field that is None, for `graph` and `initial`."""
    if requested.model == "rsm-iid":
        requested = replace(requested, **_WITHOUT_RELATIONS)
        if requested.graphlets is None and not graph.attributes.width:
            requested = replace(requested, graphlets=True)
    if None not in (getattr(requested, name) for name in chain(("alpha", "beta", "sigma"), *_STAGES)):
        return requested
    stages = [{name: _get_grid(getattr(requested, name), grid) for name, grid in stage.items()} for stage in _STAGES]
    best = defaults = replace(requested, **{name: grid[0] for stage in stages for name, grid in stage.items()})
    folds = _build_folds(graph)

    trials: dict[tuple[Any, ...], _Trial] = {}  # by the stages' values
    for stage in stages if folds else [{}]:
        for values in product(*stage.values()):
            candidate = replace(best, **dict(zip(stage, values, strict=True)))
            if (key := tuple(getattr(candidate, name) for name in chain(*stages))) not in trials:
                deviation_count = sum(getattr(candidate, name) != getattr(defaults, name) for name in chain(*stages))
                trials[key] = _evaluate_candidate(graph, folds, candidate, deviation_count)
        chosen = max(trials.values(), key=lambda trial: trial.score).settings
        best = replace(chosen, sigma=requested.sigma, alpha=requested.alpha, beta=requested.beta)
    if requested.sigma is not None:
        return chosen
    assert chosen.sigma is not None
    unscaled = replace(chosen, sigma=1.0)
    step, _ = algorithm.prepare_iteration(graph, initial.build_iteration_state(graph, unscaled), unscaled, 1)
    return replace(chosen, sigma=float(np.clip(chosen.sigma * _compute_spread(graph, step.features), 1e-12, 1e12)))


def _get_grid(given: Any, grid: tuple[Any, ...]) -> tuple[Any, ...]:
    return grid if given is None else (given,)


def _build_folds(graph: PreparedGraph) -> list[_Fold]:
    labels = graph.training_data.labels
    labelled = graph.nodes[labels[graph.nodes] >= 0]
    folds: list[_Fold] = []
    if len(labelled) < _MIN_LABEL_COUNT:
        return folds
    for indices in StratifiedFolds.from_labels(labels[labelled], len(graph.training_data.classes)).held_out:
        visible = labels.copy()
        visible[labelled[indices]] = -1
        initial = InitialBeliefs.from_labels(graph, visible, _PROPAGATION_TOLERANCE)
        folds.append(_Fold(initial, labelled[np.sort(indices)[:_MAX_HELD_OUT_COUNT]]))
        if sum(len(fold.held_out) for fold in folds) >= _MAX_HELD_OUT_COUNT:
            break
    return folds


def _evaluate_candidate(
    graph: PreparedGraph, folds: list[_Fold], settings: GraphSettings, deviation_count: int
) -> _Trial:
    """Find the best sigma, alpha and beta for `settings`, which has `deviation_count` non-default values."""
    by_distance = Similarity.from_settings(settings).is_distance_based
    widths = _get_grid(settings.sigma, _DISTANCE_WIDTHS if by_distance else _PRODUCT_WIDTHS)
    pairs = list(product(_get_grid(settings.alpha, MIXING_WEIGHT_GRID), _get_grid(settings.beta, MIXING_WEIGHT_GRID)))
    # The maximum over thousands of candidates overfits, so each deviation from the defaults must exceed the noise.
    pair_distances = np.abs(np.array(pairs) - pairs[0]).sum(1)
    noise = _DEVIATION_PENALTY * np.sqrt(sum(len(fold.held_out) for fold in folds))
    scores = -noise * (deviation_count + pair_distances + (np.arange(len(widths)) > 0)[:, None] / 2)
    for fold in folds:
        raw, held_out = fold.get_raw_iteration(graph, settings), fold.held_out
        step, _ = raw.normalise_features(graph, replace(settings, sigma=settings.sigma or 1.0))
        unit = 1 / settings.sigma if settings.sigma else _compute_spread(graph, step.features)
        current, labels = step.state.beliefs[held_out], graph.training_data.labels[held_out]
        for row, width in enumerate(widths):
            weights = step.compute_weights(held_out, current, Similarity.from_settings(settings, width * unit))
            _add_scores(compute_updated_probabilities(weights, current, pairs), labels, scores[row])
    width, pair = np.unravel_index(scores.round(3).argmax(), scores.shape)
    alpha, beta = pairs[pair]
    return _Trial(float(scores[width, pair].round(3)), replace(settings, sigma=widths[width], alpha=alpha, beta=beta))


@kernel
def _add_scores(probabilities: Floats, labels: Ints, scores: Doubles) -> None:
    """Add each pair's count of correct labels, minus its Brier score, which breaks near ties."""
    for row, label in enumerate(labels):
        for pair in range(len(scores)):
            top_class, predicted = 0, probabilities[row, pair]
            for c in range(len(predicted)):
                top_class = c if predicted[c] > predicted[top_class] else top_class
                scores[pair] -= (predicted[c] - (c == label)) ** 2
            scores[pair] += top_class == label


def _compute_spread(graph: PreparedGraph, features: Floats) -> float:
    """Return the RMS norm of the rows, which are centred for a distance-based similarity."""
    spread = float(np.sqrt(compute_squared_norms(features[graph.nodes[:PROBE_NODE_COUNT]]).mean(dtype=np.float64)))
    return spread if spread > 1e-12 else 1.0
