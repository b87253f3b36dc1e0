"""Duration and memory of `rsm` commands, from process start to exit."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from bench.inputs import CACHE_DIRECTORY, ensure_stream_file
from public_graphs import DATA_DIRECTORY, get_data_path

RSM = Path(sys.executable).with_name("rsm")


def time_command(*arguments: object, environment: dict[str, str] | None = None) -> tuple[float, int]:
    """Run `rsm` with `arguments`, and return its duration in seconds and its peak RSS in MB."""
    start_s, command = time.perf_counter(), [RSM, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stderr_file:
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=stderr_file, env=os.environ | (environment or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            stderr_file.seek(0)
            raise RuntimeError(f"{command} failed: {stderr_file.read()}")
    return time.perf_counter() - start_s, usage.ru_maxrss // 1024


def measure_start_up() -> None:
    print(f"rsm --help: {min(time_command('--help')[0] for _ in range(5)):.2f} s")
    if DATA_DIRECTORY is None:
        print("Skipped: GRAPH_DATA_DIR is not set")
        return
    cora = get_data_path("files/cora_linqs")
    with tempfile.TemporaryDirectory() as cache_directory:
        command = ("classify", cora / "cora.cites", "--nodes", cora / "cora.content.gz")
        environment = {"NUMBA_CACHE_DIR": cache_directory}
        print(f"rsm classify on Cora, first use: {time_command(*command, environment=environment)[0]:.1f} s")
        cached_s = min(time_command(*command, environment=environment)[0] for _ in range(3))
        print(f"rsm classify on Cora, kernels cached: {cached_s:.2f} s")


def measure_large_file() -> None:
    columns = "{op: TEXT, id: TEXT, src: TEXT, dst: TEXT, label: TEXT}"
    events = f"read_json('{ensure_stream_file('million')}', columns = {columns})"
    edges, labels = CACHE_DIRECTORY / "edges.csv", CACHE_DIRECTORY / "labels.csv"
    duckdb.sql(f"COPY (SELECT src, dst FROM {events} WHERE op = 'edge') TO '{edges}'")
    duckdb.sql(f"COPY (SELECT id, label FROM {events} WHERE label IS NOT NULL) TO '{labels}'")
    duration_s, peak_mb = time_command("classify", edges, "--labels", labels)
    print(f"rsm classify on 10M edges: {duration_s:.1f} s, {peak_mb:,} MB")
