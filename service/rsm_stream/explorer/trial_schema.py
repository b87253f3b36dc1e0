"""The request and response types of a trial, and the export of its settings as rsm.toml."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rsm_stream.errors import RsmError
from rsm_stream.explorer.queries import NodeIds
from rsm_stream.models import registry
from rsm_stream.settings import GraphSettings

SettingValue = str | int | float | bool | None

TUNABLE_SETTINGS = registry.get_tunable_settings()
# The page builds its form from this schema.
_MODEL_SCHEMA = {
    "enum": list(registry.get_model_names()),
    "x-tunable-settings": {entry.name: list(entry.tunable_settings) for entry in registry.MODELS},
    "x-models-with-search": [entry.name for entry in registry.MODELS if entry.search_settings],
}
_TOML_HEADER = (
    b"# Settings tried in the explorer. Put your graph, kafka and redis above them, and any [[source]] below.\n"
)


class InvalidTrialError(RsmError):
    """The trial cannot run as requested. The error is not retriable."""


class ModelSelection(Struct, kw_only=True, forbid_unknown_fields=True):
    """A model, and the settings that override production's."""

    model: Annotated[str, Meta(extra_json_schema=_MODEL_SCHEMA)]
    settings: Annotated[dict[str, SettingValue], Meta(description=f"Any of: {', '.join(TUNABLE_SETTINGS)}.")] = {}

    def __post_init__(self) -> None:
        registry.get_entry(self.model)  # rejects an unknown name

    def override_settings(self, production: GraphSettings) -> GraphSettings:
        """Return `production` with this selection applied, or raise `InvalidTrialError`."""
        if unknown_names := self.settings.keys() - set(TUNABLE_SETTINGS):
            raise InvalidTrialError(
                f"{min(unknown_names)!r} is not tunable; the tunable settings are {', '.join(TUNABLE_SETTINGS)}"
            )
        changes = self.settings | ({"model": self.model} if registry.get_entry(self.model).streaming else {})
        try:
            validated = msgspec.convert(changes, GraphSettings)
        except msgspec.ValidationError as error:
            raise InvalidTrialError(str(error).replace("`$.", "`")) from None
        return msgspec.structs.replace(production, **{name: getattr(validated, name) for name in changes})


def render_settings_file(selection: ModelSelection, production: GraphSettings) -> bytes:
    """Render an rsm.toml with the non-default values of `production`, after applying `selection`."""
    if selection.model not in (streaming_names := registry.get_streaming_model_names()):
        raise InvalidTrialError(f"{selection.model} is a baseline; the service runs {', '.join(streaming_names)}")
    values, defaults = map(msgspec.to_builtins, (selection.override_settings(production), GraphSettings()))
    changed = {name: value for name, value in values.items() if value != defaults[name] or name == "model"}
    return _TOML_HEADER + msgspec.toml.encode(changed)


class TrialRequest(ModelSelection, kw_only=True):
    ids: Annotated[NodeIds, Meta(description="The nodes to predict. A sample of a large graph includes them.")] = []
    copy: Annotated[str | None, Meta(description="An earlier trial's copy, reused if it contains `ids`.")] = None
    target: Annotated[str | None, Meta(description="A feature to predict in place of the label.")] = None
    ignored: Annotated[list[str], Meta(max_length=10_000, description="Features to exclude.")] = []
    attributes: Annotated[bool, Meta(description="False excludes every feature.")] = True
    known: Annotated[float, Meta(gt=0, lt=1, description="The fraction of each class's labels used for training.")] = (
        0.5
    )
    local: Annotated[bool, Meta(description="Score on `ids` alone, and also fit a model on their subgraph.")] = False


class TrialCalibrationBin(Struct):
    """Held-out nodes in one confidence bin."""

    confidence: float
    accuracy: float
    count: int


class TrialScores(Struct):
    """One model's scores on the held-out labels."""

    known: int
    held_out: int
    accuracy: float
    macro_f1: float
    calibration_error: float
    confusion: Annotated[list[list[int]], Meta(description="A row per true class, and a column per predicted class.")]
    calibration: list[TrialCalibrationBin]
    seconds: float


class TrialPrediction(Struct, gc=False):
    label: str | None
    entropy: float
    given: Annotated[bool, Meta(description="True for a training label.")]
    truth: Annotated[str | None, Meta(description="The held-out label, if any.")]


class TrialResult(Struct):
    copy: str
    whole: Annotated[bool, Meta(description="False if the copy is a sample of the graph.")]
    nodes: int
    edges: int
    features: list[str]
    targets: list[str]
    classes: list[str]
    presumed: Annotated[str | None, Meta(description="The `background_label`, as which unlabelled nodes are scored.")]
    settings: Annotated[dict[str, SettingValue], Meta(description="Includes the values that the search selected.")]
    overall: TrialScores
    local: TrialScores | None
    guesses: dict[str, TrialPrediction]
