"""The `evaluate` command."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import click
import msgspec

from rsm_stream.cli.inputs import (
    ProgressReporter,
    add_graph_file_options,
    apply_implied_settings,
    load_inputs,
    open_inputs,
    print_notes,
)
from rsm_stream.cli.options import add_config_option, add_settings_options
from rsm_stream.errors import RsmError
from rsm_stream.evaluation.options import HoldoutOptions, LabelDelay
from rsm_stream.models import registry
from rsm_stream.readers.options import ReadOptions
from rsm_stream.settings import GraphSettings, parse_duration_s
lazy from rsm_stream.engine.classifier import compile_kernels
lazy from rsm_stream.evaluation import holdout, progressive
lazy from rsm_stream.evaluation.plots import save_plots
lazy from rsm_stream.evaluation.report import format_report
lazy from rsm_stream.graph.state import GraphState
lazy from rsm_stream.readers.loading import BackgroundLabelReader, iter_events_by_time

_ALL_MODELS = registry.get_model_names()
_STREAM_MODELS = ("rsm", "wvrn")
_QUICK_MODELS = ("rsm", "wvrn", "rpt")
_LARGE_NODE_COUNT = 20_000  # past this, the other models take minutes


def _parse_models(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    choice = click.Choice(_ALL_MODELS, case_sensitive=False)
    names = [choice.convert(name.strip(), option, context) for value in values for name in value.split(",")]
    return list(dict.fromkeys(names))


def _parse_delay(_context: click.Context, _option: click.Parameter, text: str | None) -> LabelDelay | None:
    if text is None:
        return None
    if text.isdecimal():
        return LabelDelay(int(text), "events")
    if text[-1:].isalpha():
        with suppress(ValueError):
            return LabelDelay(0 if text[:-1] == "0" else parse_duration_s(text), "seconds")
    raise click.BadParameter("Give a number of events, as in 500, or a time, as in 90s, 15m, 2h or 30d.")


@click.command()
@add_graph_file_options
@click.option(
    "--model",
    "--models",
    "models",
    multiple=True,
    metavar="NAME",
    callback=_parse_models,
    help=f"One of {', '.join(_ALL_MODELS)}. Repeat it for more.  [default: all that are quick on this input]",
)
@add_settings_options("splits", HoldoutOptions)
@click.option(
    "--label-delay",
    metavar="DELAY",
    callback=_parse_delay,
    help="On a stream, models learn each label this much later: a number of events, or a time by ts such as 2h.",
)
@click.option("--final", is_flag=True, help="Score the graph that a stream ends with, over splits.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option("--plots", type=click.Path(file_okay=False, path_type=Path), help="Also write PNGs to this directory.")
@add_settings_options("settings", GraphSettings, excluded_fields={"model"})
@add_config_option
def evaluate(
    file: Path,
    nodes: Sequence[Path] | None,
    labels: Path | None,
    read_options: ReadOptions,
    models: list[str],
    splits: HoldoutOptions,
    label_delay: LabelDelay | None,
    final: bool,
    as_json: bool,
    plots: Path | None,
    settings: GraphSettings,
) -> None:
    """Hide labels, and score models side by side.

    On tables, as `classify` takes, models see a random share of the labels and are scored on the rest. On events, as
    `replay` takes, each label is scored against the prediction made before it. So it is on a table with --ts-column
    or --label-delay, which is replayed in the order of time.
    """
    if plots:
        _prepare_plot_directory(plots)
    by_time = bool(label_delay or (read_options.ts_column and splits == HoldoutOptions())) and not final
    with open_inputs(file, nodes, labels, read_options, "timeline" if by_time else "graph") as files:
        is_progressive, progress = by_time or (files.event_reader and not final), ProgressReporter()
        settings = apply_implied_settings(files, settings)
        if is_progressive and (background_reader := BackgroundLabelReader(files, settings)).ids:
            print_notes(background_reader.get_notes())
            files.node_readers.append(background_reader)
            settings = msgspec.structs.replace(settings, background_label=None)
        if is_progressive and splits != HoldoutOptions():
            raise RsmError("a stream is scored in its own order. For --known, --splits and --seed, add --final.")
        if label_delay and not is_progressive:
            raise RsmError("--label-delay is for a stream, or a table with times, without --final.")
        if is_progressive:
            file_events = (event for batch in files.iter_batches() for event in batch.events)
            events = file_events if files.event_reader else iter_events_by_time(files)
            names, delay = _compile_models(models or _STREAM_MODELS), label_delay or LabelDelay()
            report = progressive.evaluate_progressive(events, names, delay, settings, progress)
        else:
            state = GraphState(settings)
            load_inputs(files, state, state, progress)
            if not models and len(state.nodes) > _LARGE_NODE_COUNT:
                click.echo("Only the quick models are run on a graph this large; --model picks others.", err=True)
                models = list(_QUICK_MODELS)
            report = holdout.evaluate_holdout(state, _compile_models(models or _ALL_MODELS), splits, settings, progress)
        click.echo(msgspec.json.format(msgspec.json.encode(report)) if as_json else format_report(report).encode())
        if plots:
            save_plots(report, plots)


def _compile_models(models: Sequence[str]) -> Sequence[str]:
    """Compile the kernels of `models` and return `models`, so that timings exclude compilation."""
    for model in set(models).intersection(registry.get_streaming_model_names()):
        compile_kernels(model)
    return models


def _prepare_plot_directory(output_directory: Path) -> None:
    """Check before a long run that plots can be written."""
    if find_spec("matplotlib") is None:
        raise RsmError("--plots needs matplotlib. Install the extra, in the checkout: pip install '.[plots]'")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RsmError(f"cannot create the directory {output_directory} for --plots: {error.strerror}") from None
