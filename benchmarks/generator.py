"""Speed and fidelity of the generator, for docs/generator.md.

Usage: generator.py speed [MILLIONS OF EDGES ...]
       generator.py fidelity [NAME ...]   (graphs in GRAPH_DATA_DIR)
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from generator_harness import PUBLIC_GRAPHS, STRUCTURES, build_graph_state, generate_graph_events, measure_accuracy
from public_graphs import load_public_graph
from rsm_stream.generator.fitting import compare_graphs, fit_graph
from rsm_stream.generator.graph_sampler import sample_graph
from rsm_stream.generator.options import GraphSamplingOptions

GENERATE_COMMAND = [sys.executable, "-m", "rsm_stream", "generate"]
SEEDS = range(3)
STATISTICS = ("homophily", "clustering", "attribute_correlation_across_edges", "attribute_correlation_with_class")


def measure_speed(*millions: str) -> None:
    """Time `rsm generate` from start to exit, on graphs with 10 edges and 16 features per node."""
    print("| Graph | Edges | Seconds | CPU seconds | Events/s | Peak MB |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.NamedTemporaryFile() as template_file:
        subprocess.run([*GENERATE_COMMAND, "--nodes", "10000", "--degree", "20"], stdout=template_file, check=True)
        for edge_count in (round(float(size) * 1e6) for size in millions or ("1", "10")):
            for structure in STRUCTURES:
                flags = ("--nodes", edge_count // 10, "--degree", 20, "--structure", structure)
                _time_generation(f"planted, `{structure}`", edge_count, *flags)
            flags = ("--like", template_file.name, "--scale", edge_count / 100_000)
            _time_generation("look-alike, `fcl`", edge_count, *flags)


def _time_generation(title, edge_count, *options) -> None:
    start_s = time.perf_counter()
    process = subprocess.Popen(
        [*GENERATE_COMMAND, *map(str, options)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    event_count = sum(block.count(b"\n") for block in iter(lambda: process.stdout.read(1 << 20), b""))
    _, status, usage = os.wait4(process.pid, 0)
    duration_s, cpu_s = time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime
    assert status == 0, options
    cells = f"{duration_s:.1f} | {cpu_s:.1f} | {event_count / duration_s:,.0f} | {usage.ru_maxrss // 1024:,}"
    print(f"| {title} | {edge_count:,} | {cells} |", flush=True)


def measure_fidelity(*names: str) -> None:
    header = "Edges | Largest degree | Degree distance | Homophily | Clustering | Across edges | With class | Accuracy"
    print(f"| Graph | | {header} |\n|---|---|{'--:|' * 8}")
    for name in names or PUBLIC_GRAPHS:
        events = load_public_graph(name).to_events()
        state = build_graph_state(events)
        originals = [fit_graph(state, GraphSamplingOptions(seed=seed)) for seed in SEEDS]
        original_statistics = compare_graphs(
            originals[0], sample_graph(originals[0].spec, GraphSamplingOptions())
        ).original
        _print_row(
            name, "original", [original_statistics], [np.nan], [measure_accuracy(events, seed) for seed in SEEDS]
        )
        for structure in STRUCTURES:
            for rejection in (True, False):
                seed_options = [GraphSamplingOptions(structure=structure, seed=seed) for seed in SEEDS]
                graphs = [
                    sample_graph(original.spec, options, rejection)
                    for original, options in zip(originals, seed_options, strict=True)
                ]
                comparisons = list(map(compare_graphs, originals, graphs, strict=False))
                scores = (
                    [measure_accuracy(generate_graph_events(graph), graph.seed) for graph in graphs]
                    if rejection
                    else [np.nan]
                )
                title = f"`{structure}`" + ("" if rejection else " alone")
                distances = [comparison.degree_distance for comparison in comparisons]
                _print_row("", title, [comparison.generated for comparison in comparisons], distances, scores)


def _print_row(name, title, statistics, distances, scores) -> None:
    means = [np.mean(distances), *(np.mean([getattr(row, field) for row in statistics]) for field in STATISTICS)]
    counts = np.mean([(row.edges, row.largest_degree) for row in statistics], axis=0)
    cells = [*map("{:,.0f}".format, counts), *map("{:.3f}".format, means), f"{np.mean(scores):.1%}"]
    print("|", " | ".join([name, title, *("" if "nan" in cell else cell for cell in cells)]), "|", flush=True)


if __name__ == "__main__":
    commands = {"speed": measure_speed, "fidelity": measure_fidelity}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
