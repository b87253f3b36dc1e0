"""One-time classification of a whole graph, for `rsm classify` and `rsm_stream.classify`."""

import logging
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, overload

import msgspec
from msgspec.structs import replace

from rsm_stream.engine.engine import Engine
from rsm_stream.engine.refit import select_classes
from rsm_stream.errors import RsmError, format_names
from rsm_stream.graph.state import GraphState
from rsm_stream.models import registry
from rsm_stream.predictions import Prediction
from rsm_stream.readers.event_batches import Note
from rsm_stream.readers.graph_files import GraphFiles, build_graph_files
from rsm_stream.readers.loading import load_graph_files
from rsm_stream.readers.matrices import MatrixFeatureReader
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.output import get_column_names, get_probability_rows
from rsm_stream.readers.python_objects import convert_node_input, create_graph_input
from rsm_stream.readers.structured import to_cell_text
from rsm_stream.settings import GraphSettings
lazy from rsm_stream.evaluation.predictors import iter_predictions, predict_batch

log = logging.getLogger(__name__)

_DEFAULT_MODEL = GraphSettings().model
_TEXT_OPTIONS = {"background_label", "listed_as", "node_type", "dst_type"}


class ClassificationResult(NamedTuple):
    predictions: list[Prediction]
    classes: list[str]


def classify_files(
    files: GraphFiles,
    model: str,
    settings: GraphSettings,
    log_note: Callable[[Note], None],
    progress: Callable[[str], None] = lambda _: None,
) -> ClassificationResult:
    """Load a graph, fit a model and predict every classified node.

    Args:
        files: The opened input.
        model: The name of the model or baseline.
        settings: Graph settings, to which those implied by `files` are added.
        log_note: Called with each note on the loaded graph.
        progress: Called with progress messages.
    """
    is_streaming = registry.get_entry(model).streaming
    settings = files.merge_settings(replace(settings, model=model) if is_streaming else settings)
    state = GraphState(settings)
    for note in (*load_graph_files(files, state, state, progress), *_validate_graph(state)):
        log_note(note)
    progress("fitting")
    if is_streaming:
        engine = Engine(state)
        engine.refit_model()
        predictions = engine.predict_all()
    else:
        predictions = list(iter_predictions(predict_batch(model, state, settings), state))
    return ClassificationResult(predictions, sorted({*state.class_sizes, *select_classes(state)}))


def _validate_graph(state: GraphState) -> Iterator[Note]:
    """Raise if no node is classified, and yield a warning if fewer than two classes have labels."""
    settings = state.settings
    if settings.predict_types and len(state.nodes) and not state.classified.any():
        types = sorted(set(state.node_types.values()))
        raise RsmError(
            f"no node has a type of --predict-types ({format_names(settings.predict_types)}); "
            f"{f'the types are {format_names(types)}' if types else 'none has any'}. Give them one with --node-type."
        )
    if len({*state.class_sizes, settings.background_label} - {None}) < 2:
        remediation = "if the other nodes are mostly of one class, name it with --background-label"
        remediation = remediation if state.labels else "see --labels"
        yield Note.create_warning(f"nothing can be predicted without labels of two classes; {remediation}")


@overload
def classify(
    graph: Any, label: Hashable = None, *, as_frame: Literal[False] = False, **options: Any
) -> dict[Any, Prediction]: ...
@overload
def classify(graph: Any, label: Hashable = None, *, as_frame: Literal[True], **options: Any) -> Any: ...
def classify(
    graph: Any,
    label: Hashable = None,
    *,
    as_frame: bool = False,
    nodes: Any = None,
    labels: Any = None,
    features: Any = None,
    model: str = _DEFAULT_MODEL,
    **options: Any,
) -> Any:
    """Predict every node of a graph.

    Args:
        graph: A networkx graph, a dataframe or file of edges, or a sparse adjacency matrix.
        label: The node attribute or column to predict.
        as_frame: Whether to return a pandas dataframe, and not a dict of predictions by node.
        nodes: A table of node attributes, or a list of tables.
        labels: The known labels by node, as an alternative to `label`.
        features: A matrix with a row per node.
        model: The name of the model or baseline.
        **options: The flags of `rsm classify`, as in `src_column`.

    >>> import networkx as nx
    >>> graph = nx.Graph([("ann", "bob"), ("cy", "dan")])
    >>> nx.set_node_attributes(graph, {"ann": "red", "dan": "blue"}, "team")
    >>> classify(graph, label="team")["bob"].label
    'red'
    """
    if unknown := options.keys() - {*ReadOptions.__struct_fields__, *GraphSettings.__struct_fields__}:
        raise TypeError(f"{min(unknown)} is not an option; those are the flags of `rsm classify`, as in src_column")
    registry.get_entry(model)  # reject an unknown name before reading the input
    if as_frame and find_spec("pandas") is None:
        raise ModuleNotFoundError("as_frame=True needs pandas. Install it: pip install pandas", name="pandas")
    options = options if label is None else options | {"label_column": str(label)}
    read_options, settings = _convert_options(options, ReadOptions), _convert_options(options, GraphSettings)
    try:
        source = create_graph_input(graph, read_options)
        node_inputs = [] if nodes is None else nodes if isinstance(nodes, list | tuple) else [nodes]
        tables = [convert_node_input("nodes", table, source) for table in node_inputs]
        label_table = None if labels is None else convert_node_input("labels", labels, source, is_label_input=True)
        files = build_graph_files(source.graph, tables, label_table, read_options)
        if features is not None:
            files.node_readers.append(MatrixFeatureReader("features", features, source.get_ordered_ids()))
        for note in files.get_notes():
            _log_note(note)
        result = classify_files(files, model, settings, _log_note)
    except RsmError as error:
        raise RsmError(_convert_flags_to_keywords(str(error))) from None
    by_node = source.map_predictions_to_nodes(result.predictions, files.edges)
    return _build_dataframe(by_node, result) if as_frame else by_node


def _convert_options[T: (ReadOptions, GraphSettings)](options: Mapping[str, Any], options_type: type[T]) -> T:
    """Build `options_type` from `options`. Numeric class, type and column names become text."""
    defaults, values = options_type(), {}
    for name in options.keys() & set(options_type.__struct_fields__):
        value = options[name]
        if isinstance(getattr(defaults, name), tuple):
            items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            value = list(map(to_cell_text, items))
        elif name == "thresholds" and isinstance(value, Mapping):
            value = {to_cell_text(label): float(probability) for label, probability in value.items()}
        elif value is not None and (name.endswith("_column") or name in _TEXT_OPTIONS):
            value = to_cell_text(value)
        values[name] = value
    return msgspec.convert(values, options_type)


def _log_note(note: Note) -> None:
    log.log(note.level, "%s", _convert_flags_to_keywords(note.text))


def _convert_flags_to_keywords(message: str) -> str:
    """Rewrite flags as keyword arguments: --id-column 'x' becomes id_column='x'."""

    def format_keyword(flag: re.Match[str]) -> str:
        name = "label" if flag[1] == "label-column" else flag[1].replace("-", "_")
        return name + ("=" if flag[2] else "")

    return re.sub(r"(?<= )--([a-z]+(?:-[a-z]+)*)( (?='))?", format_keyword, " " + message)[1:]


def _build_dataframe(by_node: Mapping[Any, Prediction], result: ClassificationResult) -> Any:
    pd = import_module("pandas")
    predictions = list(by_node.values())
    pairs = zip(predictions, get_probability_rows(predictions, result.classes), strict=True)
    rows = [[prediction.label, prediction.confidence, prediction.basis, *row] for prediction, row in pairs]
    index = pd.Index(list(by_node), name="id", tupleize_cols=False)
    return pd.DataFrame(rows, index, get_column_names(result.classes)[1:])
