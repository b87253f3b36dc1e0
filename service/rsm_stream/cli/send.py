"""`rsm send`, and the producer loop that it shares with `rsm generate`."""

import io
import select
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn
lazy import asyncio

import click
import msgspec

from rsm_stream import limits
from rsm_stream.cli.inputs import add_graph_file_options, format_flags, open_inputs
from rsm_stream.cli.options import add_config_option, add_settings_options
from rsm_stream.cli.replay import report_rejections
from rsm_stream.errors import RsmError
from rsm_stream.readers.options import ReadOptions
from rsm_stream.settings import ConnectionSettings
lazy from rsm_stream.backends.kafka.cluster import KafkaCluster
lazy from rsm_stream.backends.kafka.event_log import EventSender
lazy from rsm_stream.ingest.decoder import EventDecoder, filter_sendable_lines, iter_line_batches
lazy from rsm_stream.readers.event_batches import FileBatch
lazy from rsm_stream.readers.formats import detect_format, open_binary_stream, open_input_file
lazy from rsm_stream.readers.graph_files import GraphFiles

_LINES_PER_BATCH = 20_000


class SendBatch(NamedTuple):
    messages: list[bytes]
    valid_count: int
    rejected_count: int = 0
    input_location: str = "some events"  # for the error message if sending fails


def validate_single_graph(connections: ConnectionSettings) -> None:
    if len(connections.graph) > 1:
        raise RsmError("give one --graph to send to.")


def send_batches(batches: Iterator[SendBatch], connections: ConnectionSettings) -> int:
    """Send `batches` to the events topic of the graph in `connections`, and return the rejected event count.

    The counts are printed even if sending is interrupted.
    """

    async def send_all_batches() -> int:
        (graph,), sender = connections.graph, EventSender(KafkaCluster(connections))
        valid_count, rejected_count, unsent_location = 0, 0, "the input"
        try:
            await sender.send_events(graph, [])
            try:
                # Building or awaiting a batch must not block the producer's tasks.
                while batch := await asyncio.to_thread(next, batches, None):
                    unsent_location = batch.input_location
                    await sender.send_events(graph, batch.messages)
                    valid_count, rejected_count = valid_count + batch.valid_count, rejected_count + batch.rejected_count
            finally:
                click.echo(f"{valid_count:,} events sent to {graph}.events, {rejected_count:,} rejected", err=True)
        except RsmError as error:
            raise RsmError(f"{error} ({unsent_location} may not have been sent)") from None
        finally:
            await sender.close()
        return rejected_count

    return asyncio.run(send_all_batches())


@click.command()
@add_graph_file_options
@add_settings_options("connections", ConnectionSettings)
@add_config_option
def send(
    file: Path,
    nodes: Sequence[Path] | None,
    labels: Path | None,
    read_options: ReadOptions,
    connections: ConnectionSettings,
) -> None:
    """Send a graph to its events topic: JSON Lines events, or tables and graph files as `classify` takes. - is stdin.

    Invalid event lines are reported, and the exit code is then 1. They are sent too, to reach the rejected topic.
    """
    if connections.kafka is None:
        raise RsmError("give --kafka HOST:PORT. A service without Kafka takes events by POST /v1/graphs/NAME/events.")
    validate_single_graph(connections)
    has_no_table_options = not (nodes or labels or read_options != ReadOptions())
    with open_binary_stream(file) as stream:
        # A pipe of events may never end, so it is not copied first as other pipes are.
        if has_no_table_options and isinstance(stream, io.BufferedReader) and detect_format(stream.peek()) == "events":
            _send_and_exit(_iter_event_line_batches(stream), connections)
        with open_input_file(file, stream) as input_file:
            if has_no_table_options and (input_file.format == "events" or not input_file.path.stat().st_size):
                with input_file.path.open("rb") as lines:
                    _send_and_exit(_iter_event_line_batches(lines), connections)
            with open_inputs(input_file, nodes, labels, read_options, "topic") as files:
                if files.implied_settings:
                    flags = format_flags(files.implied_settings)
                    click.echo(f"the input implies {flags}; give `rsm serve` the same", err=True)
                _send_and_exit(_iter_table_batches(files), connections)


def _iter_event_line_batches(file: BinaryIO) -> Iterator[SendBatch]:
    decoder = EventDecoder()
    # A batch also ends when a pipe has no data, so that a slow writer's events are not delayed.
    should_flush = None if file.seekable() else lambda: not select.select([file], [], [], 0)[0]
    for first_line, lines in iter_line_batches(file, _LINES_PER_BATCH, should_flush):
        decoded = decoder.decode_lines(lines)
        report_rejections(first_line, decoded.rejections)
        location = f"lines from {first_line:,} on"
        yield SendBatch(filter_sendable_lines(lines), len(decoded.events), len(decoded.rejections), location)


def _iter_table_batches(files: GraphFiles) -> Iterator[SendBatch]:
    def encode_batches(file_batches: Iterable[FileBatch]) -> Iterator[SendBatch]:
        for batch in file_batches:
            messages = list(map(msgspec.json.encode, batch.events))
            if len(largest := max(messages, key=len)) > limits.MAX_EVENT_BYTES:
                location = batch.format_location(messages.index(largest))
                raise RsmError(f"{location} is over {limits.MAX_EVENT_BYTES:,} bytes as JSON.")
            yield SendBatch(messages, len(messages), 0, "some rows")

    deque(encode_batches(files.iter_node_batches()), maxlen=0)  # validate all nodes before anything is sent
    return encode_batches(files.iter_batches())


def _send_and_exit(batches: Iterator[SendBatch], connections: ConnectionSettings) -> NoReturn:
    sys.exit(1 if send_batches(batches, connections) else 0)
