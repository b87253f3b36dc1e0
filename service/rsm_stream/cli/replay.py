"""`rsm replay`: classifies a file of events in this process, without Kafka or Redis."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import BinaryIO

import click
import msgspec

from rsm_stream.cli.options import add_config_option, add_settings_options, allow_local_decoder_imports, find_sources
from rsm_stream.errors import RsmError
from rsm_stream.settings import GraphSettings, Source
lazy from rsm_stream.engine.classifier import Classifier
lazy from rsm_stream.events import Event, Rejection
lazy from rsm_stream.graph.state import GraphDelta
lazy from rsm_stream.ingest.decoder import iter_line_batches
lazy from rsm_stream.ingest.records import RecordBatch

_LINES_PER_BATCH = 1_000
_IGNORED_COUNTERS = {"self_loops": "self-loops", "late": "expired edges", "unknown_fields": "unknown fields"}


def report_rejections(first_line: int, rejections: Sequence[Rejection]) -> None:
    """Print `rejections` to stderr. `first_line` is the line number of their batch's first record."""
    if lines := [f"line {first_line + position}: rejected: {reason}" for position, reason in rejections]:
        click.echo("\n".join(lines), err=True)


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--final", is_flag=True, help="Print only each live node's exact prediction, at the end.")
@click.option("--source", "topic", metavar="TOPIC", help="Read each line as a message of this [[source]] of rsm.toml.")
@click.option("--decoder", envvar="RSM_DECODER", metavar="MODULE:FUNCTION", help="Decode each line with this.")
@click.option("--events", "show_events", is_flag=True, help="Print the events that the lines give, not predictions.")
@add_settings_options("settings", GraphSettings)
@add_config_option
def replay(
    file: BinaryIO, final: bool, topic: str | None, decoder: str | None, show_events: bool, settings: GraphSettings
) -> None:
    """Classify a JSON Lines file of events, or - for stdin.

    Predictions go to stdout, and rejected events and a summary to stderr. The exit code is 1 if any was rejected.
    """
    classifier, source = Classifier(**msgspec.structs.asdict(settings)), _find_source(topic, decoder)
    if source.decoder is not None:
        allow_local_decoder_imports()
    classifier.set_engine(classifier.engine, [source])
    encoder, counts, start_s = msgspec.json.Encoder(), Counter[str](), time.perf_counter()

    def write_lines(items: Sequence[object]) -> None:
        sys.stdout.buffer.write(encoder.encode_lines(items))
        sys.stdout.buffer.flush()
        counts["written"] += len(items)

    def write_applied_events(events: Sequence[Event], delta: GraphDelta) -> None:
        rejected_indices = {rejection.position for rejection in delta.rejections}
        write_lines([event for index, event in enumerate(events) if index not in rejected_indices])

    for first_line, lines in iter_line_batches(file, _LINES_PER_BATCH):
        batch = RecordBatch.from_lines(lines, source.topic)
        result = classifier.apply_records(batch, write_applied_events if show_events else None)
        report_rejections(first_line, result.rejections)
        counts.update(result.counts, rejected=len(result.rejections))
        if not (show_events or final):
            write_lines(classifier.refit_and_emit())
    if not show_events:
        write_lines(list(classifier.predictions().values()) if final else classifier.settle())

    state = classifier.engine.state
    click.echo(
        f"{counts['applied']:,} events applied, {counts['rejected']:,} rejected"
        + "".join(f", {counts[name]:,} {noun} ignored" for name, noun in _IGNORED_COUNTERS.items() if counts[name])
        + f"; {len(state.nodes):,} nodes, {state.adjacency.edge_count:,} edges, {len(state.labels):,} labels in "
        f"{len(state.class_sizes):,} classes; {counts['written']:,} lines out "
        f"in {time.perf_counter() - start_s:.1f} s",
        err=True,
    )
    if counts["rejected"] and not counts["applied"] and topic is None and (sources := find_sources()):
        click.echo(f"To read these lines with a mapping, add --source {sources[0].topic}.", err=True)
    sys.exit(1 if counts["rejected"] else 0)


def _find_source(topic: str | None, decoder: str | None) -> Source:
    if topic is None:
        return Source(topic="file", decoder=decoder)
    if not (sources := find_sources(topic)):
        names = ", ".join(source.topic for source in find_sources()) or "none"
        raise RsmError(f"the settings file has no [[source]] with the topic {topic}; it has {names}.")
    return msgspec.structs.replace(sources[0], decoder=sources[0].decoder or decoder)
