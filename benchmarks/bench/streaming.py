"""The service on real Kafka and Redis: latency, pauses, memory, and label staleness under a backlog."""

import asyncio
import time
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import msgspec
import numpy as np
from matplotlib.figure import Figure

from bench.explorer_page import measure_explorer_overhead
from bench.inputs import ROOT, ensure_stream_file, read_stream_lines
from bench.open_loop import measure_latencies_s
from bench.servers import produce_lines, read_memory_mb, run_deployment
from rsm_stream.backends.redis import RedisClient, RedisStore
from rsm_stream.settings import GraphSettings
from rsm_stream.storage.checkpoint import read_checkpoint
from rsm_stream.storage.tables import load_stored_graph
from rsm_stream.streaming.runtime import Runtime

_DURATION_S_BY_RATE = {10_000: 60, 1_000: 15, 5_000: 15, 20_000: 30, 40_000: 15}
_LONG_WAIT = {"timeout_s": 3_600, "interval_s": 0.2}


def measure_latency() -> None:
    lines, rows = read_stream_lines("arxiv"), {}
    with run_deployment() as deployment:
        for rate, duration_s in _DURATION_S_BY_RATE.items():
            worker = deployment.start_worker(graph := deployment.create_graph()).wait_until_ready()
            produce_lines(deployment, graph, lines[: (half_count := len(lines) // 2)])
            worker.wait_until_at_rest(graph.name, half_count, **_LONG_WAIT)
            refit_count = worker.get_metric("rsm_refits_total", graph.name)
            latencies_s = measure_latencies_s(
                deployment, graph, iter(lines[half_count:]), rate, lambda elapsed_s, end_s=duration_s: elapsed_s < end_s
            )
            rows[rate] = median, p99, longest = 1000 * np.quantile(latencies_s, [0.5, 0.99, 1])
            refit_count = worker.get_metric("rsm_refits_total", graph.name) - refit_count
            print(
                f"{rate:,} events/s for {duration_s} s, {refit_count:.0f} refits: "
                f"median {median:.0f} ms, p99 {p99:.0f} ms, longest {longest:.0f} ms"
            )
            worker.kill()
    _plot_latency(dict(sorted(rows.items())))


def measure_source_latency() -> None:
    """Compare latency through the graph's events topic and through a source topic, after an initial burst."""
    lines = read_stream_lines("arxiv")[:300_000]
    with run_deployment() as deployment:
        for name in ("own topic", "source"):
            graph, flags = deployment.create_graph(), []
            if name == "source":
                graph.events_topic = f"{graph.name}.source"
                deployment.broker.create_topic(graph.events_topic)
                flags = ["--source", graph.events_topic]
            worker = deployment.start_worker(graph, flags=flags).wait_until_ready()
            produce_lines(deployment, graph, lines[:200_000])
            latencies_ms = 1000 * measure_latencies_s(
                deployment, graph, iter(lines[200_000:]), 2_000, lambda elapsed_s: elapsed_s < 30
            )
            median, p99 = np.quantile(latencies_ms, [0.5, 0.99])
            print(f"{name}: mean {latencies_ms.mean():.0f} ms, median {median:.0f} ms, p99 {p99:.0f} ms")
            worker.kill()


def _plot_latency(rows: dict[int, Any]) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for column, name in ((1, "p99"), (0, "median")):
        axes.plot(list(rows), [row[column] for row in rows.values()], marker="o", label=name)
    axes.set(xlabel="Events a second", ylabel="Event to subscriber (ms)", ylim=(0, None), xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/latency.png", dpi=110)


def measure_million() -> None:
    with run_deployment() as deployment:
        graph = deployment.create_graph()
        worker = deployment.start_worker(graph, flags=["--session-timeout-s", 60]).wait_until_ready()
        with ensure_stream_file("million").open("rb") as file:
            produce_lines(deployment, graph, file)
        worker.wait_until_at_rest(graph.name, deployment.broker.get_end_offsets(graph.events_topic)[0], **_LONG_WAIT)
        sizes, rest_mb = graph.read_checkpoint()["sizes"], read_memory_mb(worker, "VmRSS")

        print(f"Worker: {rest_mb:,} MB at rest, {read_memory_mb(worker, 'VmHWM'):,} MB at its peak")
        refit_count, swap_times_s = worker.get_metric("rsm_refits_total", graph.name), [np.inf]
        call_counter = count()

        def should_continue(elapsed_s: float) -> bool:
            if next(call_counter) % 250 == 0 and worker.get_metric("rsm_refits_total", graph.name) > refit_count:
                swap_times_s.append(elapsed_s)
            return elapsed_s < min(swap_times_s) + 15

        edges = _generate_random_edges(sizes["nodes"])
        events_with_new_class = chain(islice(edges, 10_000), [b'{"op":"label","id":"n0","label":"new"}'], edges)
        latencies_s = measure_latencies_s(deployment, graph, events_with_new_class, 5_000, should_continue)
        p99, longest = 1000 * np.quantile(latencies_s, [0.99, 1])
        print(f"A refit at 5,000 events/s, {min(swap_times_s):.0f} s: p99 {p99:.0f} ms, longest wait {longest:.0f} ms")
        print(f"With that class, its peak is {read_memory_mb(worker, 'VmHWM'):,} MB")
        for table, unit in {"nodes": "nodes", "predictions": "nodes", "model": "nodes", "edges": "edges"}.items():
            size_bytes = deployment.redis.memory_usage(graph.get_redis_key(table), 1000)
            print(f"Redis {table}: {size_bytes / sizes[unit]:.0f} bytes for each of the {unit}")
        worker.wait_until_at_rest(graph.name, deployment.broker.get_end_offsets(graph.events_topic)[0], **_LONG_WAIT)
        measure_explorer_overhead(deployment, worker, graph, islice(edges, 6_000_000))


def _generate_random_edges(node_count: int) -> Iterator[bytes]:
    rng = np.random.default_rng(0)
    while True:
        yield from (
            b'{"op":"edge","src":"n%d","dst":"n%d"}' % (a, b)
            for a, b in rng.integers(node_count, size=(1000, 2)).tolist()
        )


def measure_agreement() -> None:
    """Kill the worker during a backlog, and compare its published labels with a full recomputation by its model."""
    lines = read_stream_lines("arxiv")
    with run_deployment() as deployment:
        for fraction in (0.5, 0.75, 0.95):
            deployment.start_worker(graph := deployment.create_graph()).wait_until_ready().stop()
            produce_lines(deployment, graph, lines)
            worker = deployment.start_worker(graph)
            while sum(graph.read_stored_offsets()) < fraction * len(lines):
                time.sleep(0.05)
            worker.kill()
            stored_labels = {
                key.decode(): msgspec.json.decode(value)["label"]
                for key, value in graph.read_table("predictions").items()
            }
            exact_predictions = asyncio.run(_recompute_predictions(deployment.redis_url, graph.name))
            agreement = np.mean(
                [stored_labels.get(prediction.id) == prediction.label for prediction in exact_predictions]
            )
            progress, model_id = sum(graph.read_stored_offsets()) / len(lines), graph.read_checkpoint()["model_id"]
            assert model_id, "no model was fitted before the kill, so there are no labels to compare"
            print(f"{progress:.0%} through the backlog, with model {model_id}: {agreement:.2%} agree")


async def _recompute_predictions(url: str, graph: str) -> Any:
    store = RedisStore(RedisClient(url, 60), graph)
    stored_graph = await load_stored_graph(
        store, await read_checkpoint(store, graph), graph, GraphSettings(), Runtime().run_compute
    )
    return stored_graph.engine.predict_all()
