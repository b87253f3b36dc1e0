"""Loads the graphs, and scores models on them the way `rsm evaluate` does."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from public_graphs import load_public_graph
from rsm_stream.evaluation import holdout
from rsm_stream.evaluation.options import HoldoutOptions
from rsm_stream.evaluation.report import EvaluationReport, ModelMetrics
from rsm_stream.events import Event
from rsm_stream.graph.state import GraphState
from rsm_stream.models.registry import get_model_names
from rsm_stream.settings import GraphSettings

LABELLED_FRACTION = 0.1  # as in the paper
# Held constant while another setting varies. alpha and beta are those of the paper's Figure 5.
FIXED_SETTINGS: dict[str, Any] = {
    "alpha": 0.5,
    "beta": 0.5,
    "prior": "propagated",
    "feature_norm": "min-max",
    "node_norm": "none",
    "graphlets": False,
}
NO_SEARCH_SETTINGS = FIXED_SETTINGS | {"sigma": 0.5}  # disables the hyperparameter search


class ExperimentRunner:
    def __init__(self, docs_directory: Path) -> None:
        self.docs_directory = docs_directory
        self._graphs: dict[str, GraphState] = {}

    def warm_up(self) -> None:
        """Compile every kernel, so that no measurement includes compilation."""
        self.evaluate_models("ENZYMES349", get_model_names(), splits=1, known=0.5)

    def load_graph(self, name: str) -> GraphState:
        if name not in self._graphs:
            self._graphs[name] = _load_graph_state(name)
        return self._graphs[name]

    def evaluate_models(
        self, graph: str, models: Sequence[str], splits: int, known: float = LABELLED_FRACTION, **settings: Any
    ) -> EvaluationReport:
        options = HoldoutOptions(known=known, splits=splits)
        return holdout.evaluate_holdout(self.load_graph(graph), models, options, GraphSettings(**settings))

    def evaluate_model(
        self, graph: str, model: str, splits: int, known: float = LABELLED_FRACTION, **settings: Any
    ) -> ModelMetrics:
        return self.evaluate_models(graph, [model], splits, known, **settings).models[model]


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, separator, *rows))


def _load_graph_state(name: str) -> GraphState:
    try:
        events = load_public_graph(name).to_events(label_prefix="")
    except FileNotFoundError as error:
        raise click.ClickException(f"{error}\ndocs/paper.md lists the graphs and their format.") from error
    state = GraphState(GraphSettings())
    state.apply_events(msgspec.convert(events, list[Event]))
    return state
