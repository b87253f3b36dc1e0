"""Replays two graphs in time order with delayed labels, against wvrn. Usage: temporal.py [NAME...]"""

import sys
from collections.abc import Iterator

import numpy as np

from public_graphs import load_public_graph
from rsm_stream.evaluation import progressive
from rsm_stream.evaluation.options import LabelDelay
from rsm_stream.evaluation.report import format_report
from rsm_stream.events import Edge, Event, Label
from rsm_stream.settings import GraphSettings

GRAPHS = ("elliptic_nofeatures", "arxiv_ai_temporal")
DAY_S = 86_400
DELAYS = {"500 events": LabelDelay(500, "events"), "one period": LabelDelay(DAY_S, "seconds")}


def load_temporal_events(name: str) -> Iterator[Event]:
    """Yield each period's edges, then the shuffled labels of its new nodes. Periods are one day apart."""
    graph, rng = load_public_graph(name), np.random.default_rng(0)
    edges, edge_times, node_times, classes = graph.edges, graph.edge_times, graph.node_times, graph.classes
    for period, time in enumerate(np.unique(edge_times), 1):
        for src, dst in edges[edge_times == time].tolist():
            yield Edge(src=str(src), dst=str(dst), ts=period * DAY_S)
        for node in rng.permutation(np.flatnonzero((node_times == time) & (classes >= 0))).tolist():
            yield Label(id=str(node), label=f"c{classes[node]}", ts=period * DAY_S)


def main(*graphs: str) -> None:
    for name in graphs or GRAPHS:
        for title, delay in DELAYS.items():
            events = load_temporal_events(name)
            report = progressive.evaluate_progressive(events, ["rsm", "wvrn"], delay, GraphSettings())
            print(f"## {name}, labels {title} late\n{format_report(report)}\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
