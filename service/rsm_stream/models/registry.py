"""The list of models and baselines, and the functions that dispatch on it. To add a model, add an entry to `MODELS`.

`rsm --help` imports this module, so it must not load NumPy: an entry refers to its code inside lambdas, which resolve
the lazy imports when they are called.
"""

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import fields
lazy import numpy as np

from rsm_stream.errors import RsmError
from rsm_stream.settings import GraphSettings
lazy from rsm_stream.graph.adjacency import NeighbourLists
lazy from rsm_stream.models import baselines
lazy from rsm_stream.models.base import Explainer, ExplainerContext, Model, Scorer
lazy from rsm_stream.models.clmn.model import CopulaModel, fit_copula_model
lazy from rsm_stream.models.clmn.scorer import CopulaScorer
lazy from rsm_stream.models.common.explainer import NeighbourVoteExplainer, NonRelationalExplainer
lazy from rsm_stream.models.plain import search_plain_settings
lazy from rsm_stream.models.plain.model import PlainModel, fit_plain_model, predict_plain
lazy from rsm_stream.models.plain.scorer import PlainScorer
lazy from rsm_stream.models.rsm.explainer import RsmExplainer
lazy from rsm_stream.models.rsm.fitting import fit_rsm_model, prepare_rsm_fit
lazy from rsm_stream.models.rsm.model import RsmModel
lazy from rsm_stream.models.rsm.scorer import MessagePassingScorer
lazy from rsm_stream.models.training_data import MatrixTrainingData, TrainingData
lazy from rsm_stream.numeric.arrays import Flags, Floats

# Aliases are evaluated lazily, whereas a dataclass evaluates its annotations.
type BatchPredictor = Callable[[MatrixTrainingData, GraphSettings], tuple[Floats, Flags]]
type PreparedFit = Callable[[GraphSettings, int], Model]
type _Fit = Callable[[TrainingData, GraphSettings, int], Model]
type _PrepareFit = Callable[[TrainingData], PreparedFit]
type _SearchSettings = Callable[[MatrixTrainingData, GraphSettings], GraphSettings]
type _CreateScorer = Callable[[Any, NeighbourLists], Scorer]
type _CreateExplainer = Callable[[ExplainerContext, Any], Explainer]


class UnknownModelError(RsmError, ValueError):
    """A model name is not in the registry, or names a baseline where a streaming model is required."""


@dataclass(frozen=True, kw_only=True)
class StreamingSpec:
    """What the engine needs to run a model on a stream.

    Attributes:
        stored_kind: Identifies the model's type in the stored format, so it never changes.
        get_model_type: Returns the msgspec struct that `fit` produces.
        fit: Fits on (training data with at least two classes, settings, model id).
        create_scorer: Builds the incremental scorer from (model, graph).
        create_explainer: Builds the explainer from (context, scorer). The default works for any model.
        prepare_fit: Does the part of `fit` that no setting affects, so that trials can reuse it.
        warm_up_settings: Settings under which a small graph reaches all the model's kernels.
    """

    stored_kind: str
    get_model_type: Callable[[], type]
    fit: _Fit
    create_scorer: _CreateScorer
    create_explainer: _CreateExplainer = lambda context, _scorer: NeighbourVoteExplainer(context)
    prepare_fit: _PrepareFit | None = None
    warm_up_settings: Mapping[str, Any] = frozendict()


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    """A model or baseline. It has `streaming`, `predict`, or both.

    Attributes:
        name: The value of the `model` setting and of `--model`.
        streaming: None for a baseline, which only runs on a static graph.
        predict: Returns each node's probabilities and whether it has evidence, from (training data, settings).
            If None, batch predictions come from an engine.
        settings: The model-specific `GraphSettings` fields that it reads. A change to one triggers a refit.
        tunable_settings: The subset of `settings` that a trial in the explorer may change.
        search_settings: Replaces each setting that is None by the value that the model's search selects.
    """

    name: str
    streaming: StreamingSpec | None = None
    predict: BatchPredictor | None = None
    settings: tuple[str, ...] = ()
    tunable_settings: tuple[str, ...] = ()
    search_settings: _SearchSettings | None = None


def _create_baseline_entry(name: str, get_function: Callable[[], Any], attribute_hops: int | None = None) -> ModelEntry:
    """Wrap a function that returns only probabilities. Nodes without evidence get the class prior."""

    def predict(data: MatrixTrainingData, settings: GraphSettings) -> tuple[Floats, Flags]:
        has_evidence = data.compute_evidence_mask(attribute_hops)
        with warnings.catch_warnings():
            # With few labels in many classes, scikit-learn suspects a regression target.
            warnings.filterwarnings("ignore", "The number of unique classes")
            probabilities = get_function()(data, settings)
        return np.where(has_evidence[:, None], probabilities, baselines.compute_class_prior(data)), has_evidence

    return ModelEntry(name=name, predict=predict)


_SIMILARITY_SETTINGS = ("similarity", "polynomial_degree", "similarity_offset")
_PLAIN_TUNABLE_SETTINGS = (
    *_SIMILARITY_SETTINGS,
    *("alpha", "beta", "sigma", "prior", "feature_norm", "node_norm", "graphlets", "inference", "semi_supervised"),
)
_PLAIN_SETTINGS = (
    *_PLAIN_TUNABLE_SETTINGS,
    *("feedback", "hops", "sample_size", "sampling", "promoted_share", "iterations", "stop_below", "max_attributes"),
)
_RELATIONAL_SETTINGS = ("alpha", "beta", "prior", "inference")
_PLAIN_STREAMING = StreamingSpec(
    stored_kind="plain",
    get_model_type=lambda: PlainModel,
    fit=lambda data, settings, model_id: fit_plain_model(data.matrices, settings, model_id),
    create_scorer=lambda model, graph: PlainScorer(model, graph),
    warm_up_settings={"graphlets": True},
)

MODELS = [
    ModelEntry(
        name="rsm",
        streaming=StreamingSpec(
            stored_kind="fitted",
            get_model_type=lambda: RsmModel,
            fit=lambda data, settings, model_id: fit_rsm_model(data, settings, model_id),
            create_scorer=lambda model, _graph: MessagePassingScorer(model),
            create_explainer=lambda context, scorer: RsmExplainer(context, scorer),
            prepare_fit=lambda data: prepare_rsm_fit(data),
        ),
        settings=_SIMILARITY_SETTINGS,
        tunable_settings=_SIMILARITY_SETTINGS,
    ),
    ModelEntry(
        name="rsm-plain",
        streaming=_PLAIN_STREAMING,
        predict=lambda data, settings: predict_plain(data, settings),
        settings=_PLAIN_SETTINGS,
        tunable_settings=_PLAIN_TUNABLE_SETTINGS,
        search_settings=lambda data, settings: search_plain_settings(data, settings),
    ),
    ModelEntry(
        name="rsm-iid",
        streaming=replace(_PLAIN_STREAMING, create_explainer=lambda context, _scorer: NonRelationalExplainer(context)),
        predict=lambda data, settings: predict_plain(data, settings),
        settings=_PLAIN_SETTINGS,
        tunable_settings=tuple(name for name in _PLAIN_TUNABLE_SETTINGS if name not in _RELATIONAL_SETTINGS),
    ),
    ModelEntry(
        name="clmn",
        streaming=StreamingSpec(
            stored_kind="copula",
            get_model_type=lambda: CopulaModel,
            fit=lambda data, _settings, model_id: fit_copula_model(data.matrices, model_id),
            create_scorer=lambda model, graph: CopulaScorer(model, graph),
        ),
    ),
    _create_baseline_entry("wvrn", lambda: baselines.predict_wvrn),
    _create_baseline_entry("svm-g", lambda: baselines.predict_svm_g),
    _create_baseline_entry("rpt", lambda: baselines.predict_rpt, attribute_hops=1),
    _create_baseline_entry("lr", lambda: baselines.predict_logistic_regression, attribute_hops=0),
    _create_baseline_entry("gmn", lambda: baselines.predict_gaussian_markov_network),
]


def get_model_names() -> tuple[str, ...]:
    return tuple(entry.name for entry in MODELS)


def get_streaming_model_names() -> tuple[str, ...]:
    return tuple(entry.name for entry in MODELS if entry.streaming)


def get_tunable_settings() -> tuple[str, ...]:
    """Return the settings that a trial may change for at least one model."""
    return tuple(dict.fromkeys(name for entry in MODELS for name in entry.tunable_settings))


def get_unused_settings(name: str) -> set[str]:
    """Return the settings that only models other than `name` read."""
    return {setting for entry in MODELS for setting in entry.settings} - set(get_entry(name).settings)


def get_entry(name: str) -> ModelEntry:
    """Return the entry of the model or baseline `name`, or raise `UnknownModelError`."""
    if name not in (names := get_model_names()):
        raise UnknownModelError(f"model is one of {', '.join(names)}, not {name!r}")
    return MODELS[names.index(name)]


def get_streaming_spec(name: str) -> StreamingSpec:
    """Return the spec of the streaming model `name`. Raises `UnknownModelError` for a baseline too."""
    for entry in MODELS:
        if entry.name == name and entry.streaming:
            return entry.streaming
    raise UnknownModelError(f"model is one of {', '.join(get_streaming_model_names())}, not {name!r}")


def get_spec_of_model(model: Model, preferred_name: str = "") -> StreamingSpec:
    """Return the spec for the type of `model`: that of the entry `preferred_name` if several entries share the type.

    The `model` setting alone does not identify it, since a model of another type serves until the next refit.
    """
    entries = sorted(MODELS, key=lambda entry: entry.name != preferred_name)
    return next(spec for entry in entries if (spec := entry.streaming) and type(model) is spec.get_model_type())


def create_empty_model(model_id: int = 0) -> Model:
    """Return the model without classes, which stands for every kind until two classes have labels."""
    return RsmModel.create_empty(model_id)


def fit_model(data: TrainingData, settings: GraphSettings, model_id: int) -> Model:
    """Fit the model that `settings.model` names on `data`, and give it the id `model_id`."""
    spec = get_streaming_spec(settings.model)
    return spec.fit(data, settings, model_id) if data.classes else create_empty_model(model_id)


class _Header(Struct):
    """Stored in one map with the model's own fields."""

    kind: str = field(name="kind")
    fitted_with: GraphSettings = field(name="fitted_with")


def serialise_model(model: Model, fitted_with: GraphSettings) -> bytes:
    """Encode `model` and the settings of its fit as MessagePack, with each array in NumPy's .npy format.

    A stored struct gives each field an explicit stored name, so renaming an attribute does not change the format.
    """
    structs: tuple[Any, ...] = _Header(get_spec_of_model(model).stored_kind, fitted_with), model
    stored = {info.encode_name: getattr(struct, info.name) for struct in structs for info in fields(struct)}
    return msgspec.msgpack.encode(stored, enc_hook=_encode_array)


def deserialise_model(data: bytes) -> tuple[Model, GraphSettings]:
    """Return the arguments from which `serialise_model` produced `data`."""
    header = msgspec.msgpack.decode(data, type=_Header)
    for entry in MODELS:
        if (spec := entry.streaming) and spec.stored_kind == header.kind:
            return msgspec.msgpack.decode(data, type=spec.get_model_type(), dec_hook=_decode_array), header.fitted_with
    raise msgspec.ValidationError(f"unknown stored model kind {header.kind!r}")


def _encode_array(array: Any) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _decode_array(_type: type, data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
