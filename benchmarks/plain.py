"""The speed of `rsm-plain`: per node against the paper's Table III, and on two threads against one.

The first part needs the graphs of Table III in GRAPH_DATA_DIR; docs/paper.md lists them.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as `rsm` does; must precede the import of NumPy

import click
import numpy as np
import scipy.sparse as sp
from msgspec.structs import replace

from bench.timing import measure_duration_s
from paper import published
from paper.experiments import NO_SEARCH_SETTINGS, ExperimentRunner
from public_graphs import DATA_DIRECTORY
from rsm_stream.graph.features import FeatureRows
from rsm_stream.models.plain import model
from rsm_stream.models.plain.algorithm import InitialBeliefs, PreparedGraph, prepare_iteration, update_beliefs
from rsm_stream.models.training_data import MatrixTrainingData
from rsm_stream.settings import GraphSettings

_NODE_COUNT, _EDGE_COUNT, _CLASS_COUNT, _FEATURE_COUNT = 100_000, 600_000, 4, 16
_REPEAT_COUNT = 5


@click.command(help=__doc__)
def main() -> None:
    click.echo(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    if DATA_DIRECTORY is not None:
        _measure_time_per_node(ExperimentRunner(docs_directory=Path()))
    _measure_thread_speedup()


def _measure_time_per_node(runner: ExperimentRunner) -> None:
    for graph, (_, paper_ms) in published.TIMES.items():
        runner.evaluate_models(graph, ["rsm-plain"], splits=1, **NO_SEARCH_SETTINGS)  # loads the kernels
        report = runner.evaluate_models(graph, ["rsm-plain"], 2 * _REPEAT_COUNT, **NO_SEARCH_SETTINGS)
        node_ms = 1000 * median(run.seconds for run in report.models["rsm-plain"].runs) / report.scored
        click.echo(
            f"{graph:24} {node_ms:.4f} ms per node, {paper_ms / node_ms:5.1f}x faster than the paper's {paper_ms:.2f}"
        )


def _measure_thread_speedup() -> None:
    training_data, settings = _generate_training_data(), GraphSettings(model="rsm-plain", **NO_SEARCH_SETTINGS)
    graph = PreparedGraph(training_data, settings)
    inputs, _ = prepare_iteration(
        graph,
        InitialBeliefs.from_labels(graph, training_data.labels).build_iteration_state(graph, settings),
        settings,
        iteration=1,
    )
    unlabelled = np.flatnonzero(training_data.labels < 0)
    jobs: dict[str, Callable[[GraphSettings], object]] = {
        "batch scoring": lambda job_settings: update_beliefs(inputs._replace(settings=job_settings), unlabelled),
        "a whole run": partial(model.predict_plain, training_data),
    }
    for name, job in jobs.items():
        runs = [
            [measure_duration_s(job, replace(settings, threads=threads)) for threads in (1, 2)]
            for _ in range(_REPEAT_COUNT)
        ]
        serial_s, parallel_s = np.median(runs, axis=0)
        durations = f"{serial_s:.3f} s on one thread, {parallel_s:.3f} s on two"
        click.echo(f"{name:24} {durations}: {serial_s / parallel_s:.2f}x ({_NODE_COUNT:,} nodes)")


def _generate_training_data() -> MatrixTrainingData:
    """Generate a homophilous graph with 10% of its nodes labelled."""
    rng, classes = np.random.default_rng(0), np.arange(_NODE_COUNT, dtype=np.int32) % _CLASS_COUNT
    src, dst = rng.integers(_NODE_COUNT, size=(2, _EDGE_COUNT), dtype=np.int32)
    dst = np.where(rng.random(_EDGE_COUNT) < 0.6, dst - classes[dst] + classes[src], dst)
    directed = sp.csr_array(((src != dst).astype(np.float32), (src, dst)), shape=(_NODE_COUNT, _NODE_COUNT))
    features = (
        rng.normal(size=(_NODE_COUNT, _FEATURE_COUNT)) + rng.normal(0, 0.3, (_CLASS_COUNT, _FEATURE_COUNT))[classes]
    )
    rows = sp.csr_array(features, dtype=np.float32)
    return MatrixTrainingData(
        directed + directed.T,
        FeatureRows(rows.indptr.astype(np.int64), rows.indices, rows.data, [("x", n) for n in range(_FEATURE_COUNT)]),
        np.ones(_NODE_COUNT, np.bool_),
        rng.integers(2**63, size=_NODE_COUNT).astype(np.uint64),
        np.where(rng.random(_NODE_COUNT) < 0.1, classes, -1).astype(np.int32),
        [f"c{n}" for n in range(_CLASS_COUNT)],
    )


if __name__ == "__main__":
    main()
