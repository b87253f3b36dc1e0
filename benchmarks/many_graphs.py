"""Resource usage of one worker with many small, idle graphs.

PYTHONPATH=deploy:tests python benchmarks/many_graphs.py [--graphs 1000] [--embedded]
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from local_servers import run_temporary_kafka, run_temporary_redis
from polling import wait_until
from processes import WorkerProcess, to_json_lines
from service.streams import generate_events

IDLE_S = 60


def measure_worker(worker, graphs):
    start_s = time.monotonic()
    wait_until(lambda: worker.request("/readyz").status == 200, "/readyz", 1800, interval_s=1)
    print(f"{len(graphs):,} graphs are ready after {time.monotonic() - start_s:.0f} s")
    events = to_json_lines(generate_events(60))
    for graph in graphs:
        assert worker.request(f"/v1/graphs/{graph}/events", events).status == 202

    def are_all_at_rest():
        lines = worker.request("/metrics").text.splitlines()
        return all(float(line.split()[-1]) for line in lines if line.startswith(("rsm_at_rest", "rsm_events_total")))

    wait_until(are_all_at_rest, "all graphs to be at rest", 1800, interval_s=5)
    start_s = time.monotonic()
    exposition = worker.request("/metrics").text
    print(f"/metrics takes {time.monotonic() - start_s:.2f} s for {len(exposition.splitlines()):,} lines")
    before_s = read_cpu_time_s(worker)
    time.sleep(IDLE_S)
    print(f"idle, the worker uses {(read_cpu_time_s(worker) - before_s) / IDLE_S:.1%} of a core")
    rss_bytes, fd_count = worker.get_metric("process_resident_memory_bytes"), worker.get_metric("process_open_fds")
    print(f"it holds {rss_bytes / 1e6:,.0f} MB and {fd_count:,.0f} files or sockets")
    start_s = time.monotonic()
    worker.stop()
    print(f"it stops in {time.monotonic() - start_s:.1f} s")


def read_cpu_time_s(worker):
    """Read the CPU time from /proc, because a scrape of /metrics would add to it."""
    fields = Path(f"/proc/{worker.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--embedded", action="store_true", help="without Kafka and Redis")
    options = parser.parse_args()
    graphs = [f"g{index}" for index in range(options.graphs)]
    with ExitStack() as stack:
        directory, flags = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        if not options.embedded:
            kafka, redis = stack.enter_context(run_temporary_kafka()), stack.enter_context(run_temporary_redis())
            flags = ["--kafka", kafka.address, "--redis", redis.url]
        worker = WorkerProcess(directory, *flags, env={"RSM_GRAPH": ",".join(graphs)})
        stack.callback(worker.kill)
        measure_worker(worker, graphs)
        print(f"it logged {worker.log.count(' WARNING '):,} warnings")


if __name__ == "__main__":
    main()
