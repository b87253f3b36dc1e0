"""Times each interface on two inputs that differ tenfold in size, to expose superlinear costs."""

import json
import random
import tempfile
from collections.abc import Callable
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from bench.commands import time_command
from bench.servers import run_deployment
from bench.timing import measure_duration_s
from public_graphs import DATA_DIRECTORY
from rsm_stream import Classifier
from streams import generate_planted_graph, make_edge, make_node
from temporal import load_temporal_events

Events = list[dict[str, Any]]
_NODE_COUNTS = (5_000, 50_000)


def _generate_sparse_feature_events(node_count: int) -> Events:
    rng, (events, truth) = random.Random(0), generate_planted_graph(nodes=node_count, features=0)
    words = (
        [f"w{rng.randrange(50_000)}" for _ in range(45)] + [f"{name}.{rng.randrange(500)}" for _ in range(5)]
        for name in truth.values()
    )
    return [make_node(node_id, {"words": tags}) for node_id, tags in zip(truth, words, strict=True)] + events


def _generate_hub_events(node_count: int) -> Events:
    events = generate_planted_graph(nodes=node_count)[0] + [
        make_edge("hub", f"n{index}") for index in range(node_count)
    ]
    return random.Random(0).sample(events, len(events))


def _generate_typed_edge_events(node_count: int) -> Events:
    rng, events = random.Random(0), generate_planted_graph(nodes=node_count)[0]
    return [
        e | {"type": rng.choice("abc"), "weight": rng.lognormvariate(3, 2)} if e["op"] == "edge" else e for e in events
    ]


_CASES: dict[str, Callable[[int], Events]] = {
    "usual": lambda node_count: generate_planted_graph(nodes=node_count)[0],
    "wide sparse features": _generate_sparse_feature_events,
    "200 classes": lambda node_count: generate_planted_graph(nodes=node_count, classes=200)[0],
    "50% labelled": lambda node_count: generate_planted_graph(nodes=node_count, known=0.5)[0],
    "a hub": _generate_hub_events,
    "types and amounts": _generate_typed_edge_events,
}


def _print_call_durations(title: str, events: Events, single_event_count: int = 1_000) -> None:
    classifier = Classifier()
    batches = batched(events[:-single_event_count], 1_000, strict=False)
    batch_durations_s = [measure_duration_s(classifier.apply, list(batch)) for batch in batches]
    event_durations_s = [measure_duration_s(classifier.apply, [event]) for event in events[-single_event_count:]]
    node_id = next(event["dst"] for event in reversed(events) if event["op"] == "edge")
    cells = [
        f"{1e3 * np.mean(batch_durations_s):.0f}",
        f"{1e3 * np.median(batch_durations_s[-20:]):.1f}",
        f"{1e6 * np.median(event_durations_s):.0f}",
        f"{1e3 * measure_duration_s(classifier.engine.refit_model):,.0f}",
        f"{1e3 * measure_duration_s(classifier.predictions):,.0f}",
        f"{1e3 * measure_duration_s(classifier.explain, node_id):.0f}",
        f"{1e3 * measure_duration_s(classifier.worth_labelling, 20):.0f}",
    ]
    print(f"| {title} | {len(classifier.engine.state.nodes):,} | {' | '.join(cells)} |")


def measure_calls() -> None:
    Classifier().apply(_generate_typed_edge_events(2_000))
    print("Graph, nodes; µs per event with refits, at the end, one by one; ms to refit, predict all, explain, suggest")
    for title, generate_events in _CASES.items():
        for node_count in _NODE_COUNTS:
            _print_call_durations(title, generate_events(node_count))
    if DATA_DIRECTORY is not None:
        events = msgspec.to_builtins(list(load_temporal_events("arxiv_ai_temporal")))
        _print_call_durations(
            "arxiv_ai_temporal", [event for event in events if event["op"] == "edge" or int(event["id"]) % 10 == 0]
        )


def measure_routes() -> None:
    with run_deployment() as deployment, tempfile.TemporaryDirectory() as directory:
        for node_count in _NODE_COUNTS:
            worker = deployment.start_worker(graph := deployment.create_graph()).wait_until_ready()
            events = generate_planted_graph(nodes=node_count)[0]
            file, graph_path = Path(directory, "events.jsonl"), f"/v1/graphs/{graph.name}"
            file.write_bytes(msgspec.json.Encoder().encode_lines(events))
            flags = (*deployment.flags, "--graph", graph.name)
            durations_s = {"send": time_command("send", file, *flags)[0]}
            worker.wait_until_at_rest(graph.name, len(events), timeout_s=600)
            durations_s |= {name: time_command(name, *flags)[0] for name in ("status", "verify")}
            durations_s |= {name: time_command(name, file)[0] for name in ("replay", "classify", "evaluate")}
            durations_s["generate"] = time_command("generate", "--nodes", node_count)[0]
            print(
                f"{node_count:,} nodes, s: " + ", ".join(f"{name} {value:.1f}" for name, value in durations_s.items())
            )
            requests = {
                "/metrics": ("/metrics",),
                "node": (f"{graph_path}/nodes/n1",),
                "explanation": (f"{graph_path}/nodes/n1/explanation",),
                "worth-labelling": (f"{graph_path}/worth-labelling",),
                "1,000 events": (f"{graph_path}/events", "\n".join(map(json.dumps, events[-1_000:]))),
            }
            assert all(worker.request(*request).status in (200, 202) for request in requests.values())
            latencies_s = {
                name: np.median([measure_duration_s(worker.request, *request) for _ in range(9)])
                for name, request in requests.items()
            }
            print(
                f"{node_count:,} nodes, ms: "
                + ", ".join(f"{name} {1e3 * value:.1f}" for name, value in latencies_s.items())
            )
            worker.kill()
