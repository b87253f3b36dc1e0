"""Measures rsm-stream and a baseline on one workload. A rate is reported only if the predictions are accurate."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import batched

import numpy as np

from bench.servers import produce_lines, run_deployment
from polling import wait_until
from rsm_stream import Classifier
from speed.graphsage import measure_graphsage_rate
from speed.relay import measure_relay_rate
from speed.workload import BATCH_SIZE, SHAPES, TIMED_BATCH_COUNT, Workload, generate_workload

_MIN_ACCURACY = 0.92  # a batch fit reaches 0.96 to 0.99 on these graphs
_DRAIN_TIMEOUT_S = 1_800
_SCRAPE_INTERVAL_S = 0.25  # each scrape takes CPU time from the worker


def _check_accuracy(workload: Workload, published_labels: Mapping[str, str | None]) -> None:
    """Exit if too few labels are correct, so that skipping work cannot raise the rate."""
    correct_count = sum(published_labels.get(f"n{node}") == f"c{c}" for node, c in enumerate(workload.classes.tolist()))
    accuracy = correct_count / workload.count_connected_nodes()
    print(f"Accuracy of the published labels: {accuracy:.3f}")
    if accuracy < _MIN_ACCURACY:
        raise SystemExit(f"Accuracy {accuracy:.3f} is below {_MIN_ACCURACY}, so the rate is not valid.")


def _measure_batch_durations(workload: Workload) -> list[float]:
    """Return the seconds that `Classifier.apply` takes for each full batch."""
    classifier, durations_s, published_labels = Classifier(), [], {}
    for batch in map(list, batched(workload.iter_events(), BATCH_SIZE, strict=False)):
        start_s = time.perf_counter()
        predictions = classifier.apply(batch)
        if len(batch) == BATCH_SIZE:
            durations_s.append(time.perf_counter() - start_s)
        published_labels |= {prediction.id: prediction.label for prediction in predictions}
    _check_accuracy(workload, published_labels)
    print(f"With refits: {BATCH_SIZE / np.mean(durations_s):,.0f} events/s; slowest batch {max(durations_s):.2f} s")
    return durations_s


def _measure_engine(workload: Workload) -> tuple[float, float]:
    median_s = np.median(_measure_batch_durations(workload)[-TIMED_BATCH_COUNT:])
    return BATCH_SIZE / median_s, measure_graphsage_rate(workload.edges, workload.classes)


def _measure_stream(workload: Workload) -> tuple[float, float]:
    mean_s = np.mean(_measure_batch_durations(workload))
    return BATCH_SIZE / mean_s, measure_graphsage_rate(workload.edges, workload.classes)


def _measure_service(workload: Workload) -> tuple[float, float]:
    event_count = len(workload.edges) + workload.count_connected_nodes()
    with run_deployment() as deployment:
        graph = deployment.create_graph()
        deployment.start_worker(graph).wait_until_ready().stop()  # creates the topics and compiles the kernels
        produce_lines(deployment, graph, (json.dumps(event).encode() for event in workload.iter_events()))
        worker = deployment.start_worker(graph)
        get_applied_count = partial(worker.get_metric, "rsm_events_total", graph.name)
        initial_count, start_s = wait_until(get_applied_count, "the first checkpoint"), time.perf_counter()
        wait_until(lambda: get_applied_count() >= event_count, "the last event", _DRAIN_TIMEOUT_S, _SCRAPE_INTERVAL_S)
        end_s = time.perf_counter()
        worker.wait_until_at_rest(graph.name, event_count, timeout_s=_DRAIN_TIMEOUT_S, interval_s=_SCRAPE_INTERVAL_S)
        print(f"At rest {time.perf_counter() - end_s:.1f} s after the last event")
        worker.stop()
        predictions = deployment.redis.hscan_iter(graph.get_redis_key("predictions"), count=10_000)
        _check_accuracy(workload, {node_id.decode(): json.loads(value)["label"] for node_id, value in predictions})
        topics = graph.events_topic, graph.predictions_topic
        relay_rate = asyncio.run(measure_relay_rate(deployment.kafka_address, deployment.redis, *topics, event_count))
    return (event_count - initial_count) / (end_s - start_s), relay_rate


# Each function returns the events per second of rsm-stream and of the baseline.
MODES: dict[str, Callable[[Workload], tuple[float, float]]] = {
    "engine": _measure_engine,
    "stream": _measure_stream,
    "service": _measure_service,
}


def print_comparison(mode: str, shape: str, seed: int) -> None:
    """Print both rates and their ratio, for a key of `MODES` and a key of `SHAPES`."""
    rate, baseline_rate = MODES[mode](generate_workload(SHAPES[shape], seed))
    print(f"{mode} on {shape}: {rate:,.0f} events/s, baseline {baseline_rate:,.0f}, ratio {rate / baseline_rate:.2f}")
