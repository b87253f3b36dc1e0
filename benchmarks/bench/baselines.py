"""Throughput relative to the baselines of the `speed` package."""

import subprocess
import sys
from itertools import batched

import numpy as np

from bench.inputs import SEED
from bench.timing import measure_duration_s
from public_graphs import DATA_DIRECTORY, load_public_graph
from rsm_stream import Classifier
from speed.graphsage import measure_graphsage_rate
from speed.workload import BATCH_SIZE, TIMED_BATCH_COUNT
from streams import make_edge, make_label


def measure_ratios() -> None:
    for mode, shape in (("engine", "arxiv"), ("engine", "million"), ("service", "arxiv")):
        subprocess.run([sys.executable, "-m", "speed", mode, shape, f"--seed={SEED}"], check=True)


def measure_in_time_order() -> None:
    """Compare on a real graph with few classes and edges in time order, the best case for GraphSAGE."""
    if DATA_DIRECTORY is None:
        print("Skipped: GRAPH_DATA_DIR is not set")
        return
    graph, classifier, durations_s = load_public_graph("arxiv_ai_temporal"), Classifier(), []
    pending_labels = set(np.flatnonzero(np.random.default_rng(SEED).random(len(graph.classes)) < 0.1).tolist())
    for pairs in batched(graph.edges[len(graph.edges) % BATCH_SIZE :].tolist(), BATCH_SIZE, strict=True):
        labelled_nodes = pending_labels.intersection(node for pair in pairs for node in pair)
        pending_labels -= labelled_nodes
        events = [make_edge(f"n{src}", f"n{dst}") for src, dst in pairs]
        events += [make_label(f"n{node}", f"c{graph.classes[node]}") for node in sorted(labelled_nodes)]
        durations_s.append(measure_duration_s(classifier.apply, events))
    rate = BATCH_SIZE / np.median(durations_s[-TIMED_BATCH_COUNT:])
    baseline_rate = measure_graphsage_rate(graph.edges, graph.classes)
    print(f"arxiv_ai_temporal: {rate:,.0f} edges/s, baseline {baseline_rate:,.0f}, ratio {rate / baseline_rate:.2f}")
