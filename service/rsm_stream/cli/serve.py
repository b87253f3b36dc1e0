"""The commands that run a worker with its backend, HTTP server and signal handlers: serve, demo and explore."""

import atexit
import gc
import logging
import os
import re
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn
lazy import asyncio
lazy import resource
lazy import tempfile

import click
import msgspec

from rsm_stream.cli import inputs
from rsm_stream.cli.options import add_config_option, add_settings_options, allow_local_decoder_imports
from rsm_stream.errors import RsmError
from rsm_stream.generator.options import PlantedGraphOptions
from rsm_stream.logs import configure_logging, report_fatal_error
from rsm_stream.readers.options import ReadOptions
from rsm_stream.settings import ConnectionSettings, GraphSettings, ServiceSettings, Source
lazy from rsm_stream.backends.base import Backend
lazy from rsm_stream.backends.kafka.backend import KafkaRedisBackend
lazy from rsm_stream.backends.sqlite import SqliteBackend
lazy from rsm_stream.generator.planted import PlantedGraph, format_class_name, format_node_id
lazy from rsm_stream.graph.state import GraphState
lazy from rsm_stream.http.api import EventsPostedCallback
lazy from rsm_stream.http.server import run_http_server
lazy from rsm_stream.ingest.decoder import iter_line_batches
lazy from rsm_stream.readers.graph_files import GraphFiles
lazy from rsm_stream.storage.tables import decode_prediction
lazy from rsm_stream.streaming.runtime import Runtime, configure_allocator
lazy from rsm_stream.streaming.worker import Worker

log = logging.getLogger(__name__)

_MAX_GC_TIME_FRACTION = 0.02  # of wall-clock time, while graphs fail repeatedly
_DEMO_GRAPH = "demo"
_DEMO_OPTIONS = PlantedGraphOptions(nodes=20_000)
_DEMO_STEP_COUNT = 5
_LINES_PER_SEND = 50_000
_SERVE_ONLY_FIELDS = set(ServiceSettings.__struct_fields__) - {"http", "http_token"}


@asynccontextmanager
async def open_worker(
    connections: ConnectionSettings,
    service: ServiceSettings,
    settings: GraphSettings,
    on_posted: EventsPostedCallback | None = None,
) -> AsyncIterator[tuple[Worker, str]]:
    """Open the backend and the HTTP server, and yield the unstarted worker and the server's base URL."""
    backend: Backend
    if connections.kafka is None and connections.redis is None:
        if service.source or service.decoder:
            raise RsmError("sources and decoders need --kafka and --redis. 'rsm replay --source' tries one on a file.")
        backend = SqliteBackend(Path(service.data_dir), connections.graph)
    else:
        backend = KafkaRedisBackend(connections, service)
    try:
        configure_allocator()
        worker = Worker(connections.graph, settings, backend, Runtime())
        async with run_http_server(worker, service, settings, on_posted) as url:
            collector = asyncio.create_task(_collect_dropped_graphs(worker))
            try:
                yield worker, url
            finally:
                collector.cancel()
    finally:
        await backend.close()


async def _collect_dropped_graphs(worker: Worker) -> None:
    """A traceback keeps a dropped graph in a reference cycle, and `run_and_exit` makes full collections rare."""
    previous_states: list[tuple[int, bool]] = []
    while True:
        await asyncio.sleep(1)
        states = [(metrics.failure_count, metrics.is_owned) for metrics in worker.metrics.values()]
        if states != previous_states and any(failures for failures, _ in states):
            start_time = time.monotonic()
            gc.collect()
            await asyncio.sleep((time.monotonic() - start_time) / _MAX_GC_TIME_FRACTION)
        previous_states = states


def install_stop_handlers() -> asyncio.Event:
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    return stop


async def run_service(connections: ConnectionSettings, service: ServiceSettings, settings: GraphSettings) -> None:
    stop = install_stop_handlers()
    async with open_worker(connections, service, settings) as (worker, url):
        backend_description = (
            f"Kafka at {connections.kafka}" if connections.kafka else f"embedded in {service.data_dir}"
        )
        log.info(
            "serving %s, %s; the explorer and API are at %s/", ", ".join(connections.graph), backend_description, url
        )
        await worker.run(stop)
    log.info("stopped")


def run_and_exit(main: Coroutine[Any, Any, None]) -> NoReturn:
    """Run `main`, then exit the process without joining the refit thread, which cannot be interrupted."""
    # A batch allocates tens of thousands of short-lived objects, and a full collection traverses every node's objects.
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    # Threads often return from a kernel or a socket call, and each time wait up to this interval for the GIL.
    sys.setswitchinterval(0.0005)
    # Each graph holds several sockets or files, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):  # macOS refuses a limit of infinity
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    exit_code = 0
    try:
        asyncio.new_event_loop().run_until_complete(main)
    except RsmError as error:
        report_fatal_error(error)
        exit_code = 1
    atexit._run_exitfuncs()  # os._exit skips them, and multiprocessing would warn of leaked semaphores
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


@click.command()
@add_settings_options("connections", ConnectionSettings)
@add_settings_options("service", ServiceSettings)
@add_settings_options("settings", GraphSettings)
@add_config_option
def serve(connections: ConnectionSettings, service: ServiceSettings, settings: GraphSettings) -> None:
    """Run the service: events from NAME.events, predictions to NAME.predictions, state in Redis.

    Without --kafka and --redis it runs embedded: it takes events over HTTP and keeps graphs in --data-dir.
    """
    configure_logging(service.log_format)
    if service.decoder or any(isinstance(source, Source) and source.decoder for source in service.source):
        allow_local_decoder_imports()
    run_and_exit(run_service(connections, service, settings))


async def run_demo(http: str, keep_serving: bool) -> None:
    logging.getLogger("rsm_stream.streaming").setLevel(logging.WARNING)
    stop = install_stop_handlers()
    with tempfile.TemporaryDirectory(prefix="rsm-demo-") as data_directory:
        service = ServiceSettings(http=http, data_dir=data_directory)
        async with open_worker(ConnectionSettings(graph=(_DEMO_GRAPH,)), service, GraphSettings()) as (worker, url):
            worker_task = asyncio.create_task(worker.run(stop))
            demo_task = asyncio.create_task(_stream_demo_events(worker))
            await asyncio.wait([worker_task, demo_task], return_when=asyncio.FIRST_COMPLETED)
            if demo_task.done():
                demo_task.result()
                if keep_serving:
                    node_url = f"{url}/v1/graphs/{_DEMO_GRAPH}/nodes/{format_node_id(1)}"
                    click.echo(f"\nOpen the explorer at {url}/\nor try {node_url} and {url}/metrics. Ctrl-C stops.")
                else:
                    stop.set()
            await worker_task


async def _stream_demo_events(worker: Worker) -> None:
    graph, metrics = PlantedGraph(_DEMO_OPTIONS), worker.metrics[_DEMO_GRAPH]
    lines = list(map(msgspec.json.encode, graph.iter_events()))
    summary = f"{_DEMO_OPTIONS.nodes:,} nodes in {_DEMO_OPTIONS.classes} classes arrive as {len(lines):,} events"
    click.echo(f"{summary}; {_DEMO_OPTIONS.known:.0%} of the nodes carry a label.")
    await _wait_until(lambda: not worker.get_readiness_errors())

    click.echo(f"\n{'events':>9} {'nodes':>8} {'edges':>8} {'labels':>7}   right, of the unlabelled")
    seconds = 0.0
    for step in range(_DEMO_STEP_COUNT):
        end, start_time = len(lines) * (step + 1) // _DEMO_STEP_COUNT, time.perf_counter()
        await worker.backend.send_events(_DEMO_GRAPH, lines[metrics.event_count : end])
        await _wait_until(lambda end=end: metrics.event_count >= end)  # type: ignore[misc]
        seconds += time.perf_counter() - start_time
        await _wait_until(lambda: metrics.at_rest)
        sizes, accuracy = metrics.sizes, await _compute_accuracy(worker, graph)
        counts = f"{metrics.event_count:9,} {sizes.node_count:8,} {sizes.edge_count:8,} {sizes.label_count:7,}"
        click.echo(f"{counts}   {accuracy:.1%}")

    click.echo(f"\nAccuracy {accuracy:.1%}, at {len(lines) / seconds:,.0f} events/s with checkpoints. A prediction:")
    click.echo(await worker.backend.get_state_store(_DEMO_GRAPH).get_field("predictions", format_node_id(1).encode()))


async def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.005)


async def _compute_accuracy(worker: Worker, graph: PlantedGraph) -> float:
    truth = {format_node_id(node): format_class_name(label) for node, label in enumerate(graph.labels.tolist())}
    is_correct = [
        prediction.label == truth[prediction.id]
        async for fields in worker.backend.get_state_store(_DEMO_GRAPH).scan_table("predictions")
        for prediction in map(decode_prediction, fields.values())
        if prediction.basis != "given"
    ]
    return sum(is_correct) / len(is_correct)


@click.command()
@click.option("--serve", "keep_serving", is_flag=True, help="Keep serving afterwards, with the explorer.")
@click.option("--http", metavar="HOST:PORT", help="The address to listen on.  [default: 127.0.0.1:8000 with --serve]")
def demo(keep_serving: bool, http: str | None) -> None:
    """Run the real pipeline on a generated stream, with nothing external."""
    run_and_exit(run_demo(http or (ServiceSettings().http if keep_serving else "127.0.0.1:0"), keep_serving))


async def run_explorer(
    file: Path,
    nodes: Sequence[Path] | None,
    labels: Path | None,
    read_options: ReadOptions,
    service: ServiceSettings,
    settings: GraphSettings,
) -> None:
    logging.getLogger("rsm_stream.streaming").setLevel(logging.WARNING)
    graph = "-".join(re.findall(r"[A-Za-z0-9_]+", file.name.partition(".")[0])).strip("_-")[:60] or "graph"
    with tempfile.TemporaryDirectory(prefix="rsm-explore-") as data_directory, tempfile.TemporaryFile() as events:
        # `open_inputs` reports rejected lines and exits. The explorer continues with the valid events.
        with suppress(SystemExit), inputs.open_inputs(file, nodes, labels, read_options) as files:
            _write_events(files, settings := inputs.apply_implied_settings(files, settings), events)
        del files  # frees the loaded tables
        stop, service = install_stop_handlers(), msgspec.structs.replace(service, data_dir=data_directory)
        async with open_worker(ConnectionSettings(graph=(graph,)), service, settings, _print_events) as (worker, url):
            events.seek(0)
            for _, lines in iter_line_batches(events, _LINES_PER_SEND):
                if not stop.is_set():
                    await worker.backend.send_events(graph, lines)
            click.echo(f"\nOpen the explorer at {url}/  Ctrl-C stops.", err=True)
            await worker.run(stop)


def _write_events(files: GraphFiles, settings: GraphSettings, events: BinaryIO) -> None:
    """Validate `files` as `classify` does, then write them to `events` as JSON Lines."""
    inputs.load_inputs(files, state := GraphState(settings), state, inputs.ProgressReporter())
    if files.event_reader:
        files.event_reader.rejected_count = 0  # the second pass counts them again
    for batch in files.iter_batches():
        events.write(msgspec.json.Encoder().encode_lines(batch.events))


def _print_events(lines: Sequence[bytes]) -> None:
    """The data directory is temporary, so stdout is the only record of the labels that the user sets."""
    for line in lines:
        click.echo(line.strip())


@click.command()
@inputs.add_graph_file_options
@add_settings_options("service", ServiceSettings, excluded_fields=_SERVE_ONLY_FIELDS)
@add_settings_options("settings", GraphSettings)
@add_config_option
def explore(
    file: Path,
    nodes: Sequence[Path] | None,
    labels: Path | None,
    read_options: ReadOptions,
    service: ServiceSettings,
    settings: GraphSettings,
) -> None:
    """Open the inputs of classify in the explorer: see the graph, ask why, and try models on it.

    The files are never changed. Each label that you set on the page is printed on stdout, as an event.
    """
    run_and_exit(run_explorer(file, nodes, labels, read_options, service, settings))
