"""Behaviour at extreme sizes. Runs the scenarios named as arguments (hub, churn, takeover, cardinality), or all."""

import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

from bench.servers import read_memory_mb, run_deployment
from polling import wait_until
from processes import RSM_COMMAND, to_json_lines
from rsm_stream import Classifier
from streams import generate_planted_graph, make_edge, make_edge_deletion, make_label, make_node, make_node_deletion

Event = dict[str, Any]


def send_and_wait(graph: Any, events: Iterable[Event]) -> None:
    for batch in batched(events, 500_000, strict=False):
        graph.run_rsm("send", "-", stdin=to_json_lines(batch)).check_returncode()
    graph.wait_until_at_rest()


def measure_hub() -> None:
    print("One hub in a fitted graph, through Classifier in batches of 1,000, refits included: µs per edge")
    for edge_count in (10_000, 100_000, 1_000_000):
        classifier, costs_us = Classifier(), {}
        classifier.apply([*generate_planted_graph(nodes=2_000)[0], make_edge("hub", "n0")])
        for phase, make_event in (("added", make_edge), ("repeated", make_edge), ("deleted", make_edge_deletion)):
            events = (make_event("hub", f"leaf{index}") for index in range(edge_count))
            batches = list(map(list, batched(events, 1_000, strict=True)))
            start_s = time.perf_counter()
            for batch in batches:
                classifier.apply(batch)
            costs_us[phase] = 1e6 * (time.perf_counter() - start_s) / edge_count
        cells = ", ".join(f"{phase} {cost:.1f}" for phase, cost in costs_us.items())
        print(f"{edge_count:>11,} edges: {cells}", flush=True)


def measure_churn() -> None:
    def generate_churn_events(indices: range, window: int = 20_000) -> Iterator[Event]:
        for index in indices:
            features = {"size": index % 7 + index % 2, "token": f"t{index}"}
            yield make_node(index, features, f"c{index % 2}" if index % 11 == 0 else None)
            yield from (make_edge(index, index - back, key=index) for back in (2, 6))
            yield make_node_deletion(index - window)

    print("Nodes that are created and deleted, 20,000 alive at a time, each with a feature value of its own")
    with run_deployment() as deployment:
        graph = deployment.create_graph()
        worker = deployment.start_worker(graph).wait_until_ready()
        for start in range(0, 2_000_000, 250_000):
            send_and_wait(graph, generate_churn_events(range(start, start + 250_000)))
            redis_mb = deployment.redis.info("memory")["used_memory"] / 2**20
            worker_mb = read_memory_mb(worker, "VmRSS")
            print(f"{start + 250_000:>11,} nodes: worker {worker_mb} MB, Redis {redis_mb:.1f} MB", flush=True)


def measure_takeover() -> None:
    with run_deployment() as deployment:
        graph = deployment.create_graph()
        owner = deployment.start_worker(graph).wait_until_ready()
        stream = subprocess.check_output([*RSM_COMMAND, "generate", "--nodes", "100000", "--degree", "20.2"], text=True)
        graph.run_rsm("send", "-", stdin=stream).check_returncode()
        graph.wait_until_at_rest()
        sizes, standby = graph.read_checkpoint()["sizes"], deployment.start_worker(graph).wait_until_ready()
        start_s = time.perf_counter()
        owner.kill()
        graph.send_events([make_edge("n0", "newcomer")])
        wait_until(
            lambda: deployment.redis.hexists(graph.get_redis_key("predictions"), "newcomer"), "the standby's prediction"
        )
        print(
            f"Takeover of {sizes['nodes']:,} nodes and {sizes['edges']:,} edges, from kill -9 to a new event's "
            f"prediction: {time.perf_counter() - start_s:.1f} s, standby {read_memory_mb(standby, 'VmHWM')} MB"
        )


def measure_cardinality() -> None:
    initial_events = generate_planted_graph(nodes=200_000, degree=4)[0]
    cases = {
        "a feature with a new value on each": (make_node(f"n{n}", {"token": f"t{n}"}) for n in range(1_000_000)),
        "a label of its own on each": (make_label(f"n{n}", f"own{n}") for n in range(1_000_000)),
    }
    for name, events in cases.items():
        with run_deployment() as deployment:
            graph = deployment.create_graph()
            worker = deployment.start_worker(graph).wait_until_ready()
            send_and_wait(graph, initial_events)
            start_s = time.perf_counter()
            send_and_wait(graph, events)
            rejected_count = worker.get_metric("rsm_rejected_events_total", graph.name)
            print(
                f"A million nodes, {name}: at rest in {time.perf_counter() - start_s:.0f} s, "
                f"{rejected_count:,.0f} rejected, peak {read_memory_mb(worker, 'VmHWM')} MB",
                flush=True,
            )


if __name__ == "__main__":
    functions = (measure_hub, measure_churn, measure_takeover, measure_cardinality)
    scenarios = {function.__name__.removeprefix("measure_"): function for function in functions}
    for name in sys.argv[1:] or scenarios:
        scenarios[name]()
