"""Injects faults into workers and servers under load, and checks that no event is lost.

For a long run: PYTHONPATH=deploy:tests python -m service.faults --count 100
"""

import argparse
import json
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

from local_servers import run_temporary_kafka, run_temporary_redis
from polling import TIMEOUT_S, wait_until
from service.broker import FAST_RESTART_CONFIG
from service.driver import Deployment
from service.streams import stream_random_events

_SHORT_TIMEOUT_FLAGS = ("--session-timeout-s", 3, "--io-timeout-s", 3)
_EVENTS_PER_TICK, _TICK_S = 5, 0.05


class FaultInjector:
    """Two workers on two graphs, with a method for each fault."""

    def __init__(self, kafka, redis_server, deployment, seed):
        self._kafka, self._redis_server, self._deployment = kafka, redis_server, deployment
        self._rng = random.Random(seed)
        self.graphs = [deployment.create_graph(), deployment.create_graph()]
        self.workers = [self._start_worker(), self._start_worker()]
        for worker in self.workers:
            worker.wait_until_ready()

    def inject_fault(self, fault):
        time.sleep(self._rng.random())  # random delay, so that faults hit every step of a checkpoint
        fault(self)
        self._wait_for_progress()

    def kill_worker(self):
        target = self._select_owner()
        target.kill()
        self.workers[self.workers.index(target)] = self._start_worker()

    def freeze_worker(self):
        target = self._select_owner()
        (standby,) = (worker for worker in self.workers if worker is not target)
        target.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: all(standby.is_owner_of(graph.name) for graph in self.graphs), "a takeover")
        self._wait_for_progress()
        target.process.send_signal(signal.SIGCONT)

    def restart_broker(self):
        self._rng.choice([self._kafka.kill, self._kafka.stop])()
        self._kafka.start()

    def lose_redis_writes(self):
        self._deployment.redis.save()
        self._wait_for_progress()
        self._redis_server.kill()
        self._redis_server.start()

    def fill_redis(self):
        self._deployment.redis.config_set("maxmemory", 1)
        wait_until(lambda: any("out of memory" in worker.request("/readyz").text for worker in self.workers), "OOM")
        self._deployment.redis.config_set("maxmemory", 0)

    def _start_worker(self):
        return self._deployment.start_worker(*self.graphs, flags=_SHORT_TIMEOUT_FLAGS)

    def _select_owner(self):
        graph = self._rng.choice(self.graphs)
        return wait_until(
            lambda: next((worker for worker in self.workers if worker.is_owner_of(graph.name)), None), "an owner"
        )

    def _wait_for_progress(self):
        for graph in self.graphs:
            previous_offsets = graph.read_stored_offsets()
            wait_until(lambda: graph.read_stored_offsets() > previous_offsets, f"{graph.name} to make progress")  # noqa: B023


FAULTS = (
    FaultInjector.kill_worker,
    FaultInjector.freeze_worker,
    FaultInjector.restart_broker,
    FaultInjector.lose_redis_writes,
    FaultInjector.fill_redis,
)


@contextmanager
def _generate_load(broker, graphs, seed):
    """Produce events inside the context, and assert on exit that all were acknowledged."""
    producer, stop_event, delivery_errors = broker.create_producer({"message.timeout.ms": 0}), threading.Event(), []
    # Many node ids, so that a later event rarely masks a lost one.
    streams = [stream_random_events(seed + index, nodes=3000) for index in range(len(graphs))]

    def produce_events():
        while not stop_event.wait(_TICK_S):
            for graph, stream in zip(graphs, streams, strict=True):
                for event in islice(stream, _EVENTS_PER_TICK):
                    graph.sent_events.append(event)
                    producer.produce(
                        graph.events_topic, json.dumps(event), on_delivery=lambda e, _: delivery_errors.append(e)
                    )
            producer.poll(0)

    thread = threading.Thread(target=produce_events)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    producer.flush(TIMEOUT_S)
    assert delivery_errors == [None] * sum(len(graph.sent_events) for graph in graphs)


def run_fault_injection(count, seed, log_directory):
    """Inject `count` faults, evenly divided among `FAULTS`, and return the number of events sent."""
    faults = list(islice(cycle(FAULTS), count))
    random.Random(seed).shuffle(faults)
    with (
        run_temporary_kafka(FAST_RESTART_CONFIG) as kafka,
        run_temporary_redis({"appendonly": "no"}) as redis_server,
        Deployment(kafka, redis_server, log_directory) as deployment,
    ):
        injector = FaultInjector(kafka, redis_server, deployment, seed)
        with _generate_load(deployment.broker, injector.graphs, seed):
            for index, fault in enumerate(faults, 1):
                print(f"{time.strftime('%X')} fault {index}: {fault.__name__}", flush=True)
                injector.inject_fault(fault)
        for graph in injector.graphs:
            graph.assert_verified()
        for worker in injector.workers:
            worker.wait_until_ready()
    assert not [path.name for path in log_directory.glob("*.log") if "Traceback" in path.read_text()]
    print(dict(Counter(fault.__name__ for fault in faults)))
    return sum(len(graph.sent_events) for graph in injector.graphs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, start_s = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        event_count = run_fault_injection(arguments.count, arguments.seed, Path(name))
    print(f"{arguments.count} faults and {event_count:,} events in {time.monotonic() - start_s:.0f} s: nothing lost")
