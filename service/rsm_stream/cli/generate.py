"""`rsm generate`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
import msgspec
from click.core import ParameterSource
from msgspec.structs import replace

from rsm_stream.cli.inputs import INPUT_FILE_TYPE, ProgressReporter, apply_implied_settings, load_inputs, open_inputs
from rsm_stream.cli.options import add_config_option, add_settings_options, format_flag
from rsm_stream.cli.send import SendBatch, send_batches, validate_single_graph
from rsm_stream.generator.options import GraphSamplingOptions, PlantedGraphOptions, StreamOptions
from rsm_stream.readers.options import ReadOptions
from rsm_stream.settings import ConnectionSettings, GraphSettings
lazy from rsm_stream.events import Event
lazy from rsm_stream.generator.fitting import compare_graphs, fit_graph
lazy from rsm_stream.generator.graph_sampler import MAX_GENERATED_NODE_COUNT, GeneratedGraph, sample_graph
lazy from rsm_stream.generator.planted import create_planted_spec
lazy from rsm_stream.generator.stream import StreamGenerator, throttle_batches
lazy from rsm_stream.graph.state import GraphState

_SHARED_FLAGS = {"nodes", "known", "seed"}  # the fields of PlantedGraphOptions that also apply with --like
_MAX_CLASS_COUNT = 1000


@click.command()
@click.option("--like", type=INPUT_FILE_TYPE, help="Imitate this graph: any file that `rsm classify` takes.")
@click.option("--labels", type=INPUT_FILE_TYPE, help="With --like: a table of node ids and their known labels.")
@click.option(
    "--nodes",
    metavar="COUNT|FILE",
    multiple=True,
    help=f"How many nodes [default: {PlantedGraphOptions().nodes}]. "
    "With --like, a table of node ids and attributes, or several.",
)
@add_settings_options("sampling_options", GraphSamplingOptions)
@add_settings_options("stream_options", StreamOptions)
@add_settings_options("planted_options", PlantedGraphOptions, excluded_fields=_SHARED_FLAGS)
@add_settings_options("read_options", ReadOptions)
@add_settings_options(
    "settings", GraphSettings, excluded_fields=set(GraphSettings.__struct_fields__) - {"directed_types"}
)
@add_settings_options("connections", ConnectionSettings, excluded_fields={"redis"})
@add_config_option
def generate(
    like: Path | None,
    labels: Path | None,
    nodes: tuple[str, ...],
    sampling_options: GraphSamplingOptions,
    stream_options: StreamOptions,
    planted_options: PlantedGraphOptions,
    read_options: ReadOptions,
    settings: GraphSettings,
    connections: ConnectionSettings,
) -> None:
    """Write a synthetic event stream to stdout, or with the flag --kafka to a graph's events topic.

    The graph has planted classes, or with --like imitates a real one; stderr then compares the two. A look-alike has
    no id of the original, but that is no guarantee of privacy.
    """
    # RSM_KAFKA and rsm.toml name the cluster of the other commands, and must not turn a pipe into a load test.
    to_kafka = bool(_filter_explicit_flags(["kafka"]))
    if to_kafka:
        validate_single_graph(connections)
    else:
        _reject_flags(["graph"], "is for sending to Kafka, which takes the flag --kafka HOST:PORT")
    if like:
        planted_flags = set(PlantedGraphOptions.__struct_fields__) - _SHARED_FLAGS
        _reject_flags(planted_flags, "shapes the planted graph, not a look-alike")
        nodes_option = next(option for option in generate.params if option.name == "nodes")
        tables = [INPUT_FILE_TYPE(path, nodes_option) for path in nodes]
        with open_inputs(like, tables, labels, read_options) as files:
            state = GraphState(apply_implied_settings(files, replace(settings, max_classes=_MAX_CLASS_COUNT)))
            load_inputs(files, state, state, ProgressReporter())
        graph = _sample_fitted_graph(state, sampling_options)
        del files, state  # the stream may be endless
    else:
        read_flags = ["labels", "directed_types", *ReadOptions.__struct_fields__]
        _reject_flags(read_flags, "is for reading the graph of --like FILE")
        graph = _sample_planted_graph(planted_options, nodes[-1] if nodes else None, sampling_options)
        if stream_options.known is None:
            stream_options = replace(stream_options, known=planted_options.known)

    batches = StreamGenerator(graph, stream_options).iter_batches()
    if stream_options.rate:
        batches = throttle_batches(batches, stream_options.rate)
    if to_kafka:
        send_batches((SendBatch(list(map(msgspec.json.encode, batch)), len(batch)) for batch in batches), connections)
    else:
        _print_events(batches)


def _filter_explicit_flags(names: Iterable[str]) -> list[str]:
    get_source = click.get_current_context().get_parameter_source
    return sorted(name for name in names if get_source(name) is ParameterSource.COMMANDLINE)


def _reject_flags(names: Iterable[str], reason: str) -> None:
    for name in _filter_explicit_flags(names):
        raise click.UsageError(f"{format_flag(name)} {reason}.")


def _sample_planted_graph(
    options: PlantedGraphOptions, nodes: str | None, sampling: GraphSamplingOptions
) -> GeneratedGraph:
    if nodes is not None:
        if not nodes.isdecimal() or not 2 <= int(nodes) <= MAX_GENERATED_NODE_COUNT:
            message = f"Give a count from 2 to {MAX_GENERATED_NODE_COUNT}. A table of nodes needs --like FILE."
            raise click.BadParameter(message, param_hint="--nodes")
        options = replace(options, nodes=int(nodes))
    return sample_graph(create_planted_spec(replace(options, seed=sampling.seed)), sampling)


def _sample_fitted_graph(state: GraphState, sampling_options: GraphSamplingOptions) -> GeneratedGraph:
    if not state.labels:
        click.echo("warning: the graph has no labels, so the stream will have none; see --labels", err=True)
    original = fit_graph(state, sampling_options)
    graph = sample_graph(original.spec, sampling_options)
    click.echo(f"\n{compare_graphs(original, graph).to_text()}", err=True)
    return graph


def _print_events(batches: Iterator[list[Event]]) -> None:
    encoder, stdout = msgspec.json.Encoder(), sys.stdout.buffer
    for batch in batches:
        stdout.write(encoder.encode_lines(batch))
        stdout.flush()
