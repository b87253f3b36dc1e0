"""An open-loop load generator. Latency counts from the scheduled send time, which avoids coordinated omission."""

import time
import uuid
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from confluent_kafka import OFFSET_END, Consumer, Producer, TopicPartition
from numpy.typing import NDArray

_TICK_S = 0.004
_TIMEOUT_S = 120


def measure_latencies_s(
    deployment: Any, graph: Any, lines: Iterator[bytes], rate: float, should_continue: Callable[[float], bool]
) -> NDArray[np.float64]:
    """Produce `lines` at `rate` events per second while `should_continue(elapsed_s)`, and return probe latencies.

    Each tick ends with a probe: an edge to a new node. Its latency ends at that node's first committed prediction.
    """
    config, prefix = {"bootstrap.servers": deployment.kafka_address}, f"probe-{uuid.uuid4().hex[:6]}-".encode()
    producer = Producer(config | {"linger.ms": 1, "socket.nagle.disable": True})
    consumer = Consumer(
        config | {"group.id": "bench", "isolation.level": "read_committed", "enable.auto.commit": False}
    )
    consumer.assign([TopicPartition(graph.predictions_topic, 0, OFFSET_END)])
    producer.list_topics(graph.events_topic)
    consumer.consume(timeout=2)
    pending_probes: dict[bytes, float] = {}
    latencies_s, tick, start_s, is_sending = [], 0, time.perf_counter(), True
    while is_sending or pending_probes:
        while is_sending and (scheduled_s := start_s + tick * _TICK_S) <= time.perf_counter():
            chunk = list(islice(lines, round(rate * _TICK_S) - 1))
            for line in chunk:
                producer.produce(graph.events_topic, line)
            pending_probes[key := b"%s%d" % (prefix, tick)] = scheduled_s
            producer.produce(graph.events_topic, b'{"op":"edge","src":"%s","dst":"n%d"}' % (key, tick))
            producer.poll(0)
            tick, is_sending = tick + 1, bool(chunk) and should_continue(scheduled_s - start_s)
        for message in consumer.consume(10_000, timeout=0.002):
            if (sent_s := pending_probes.pop(message.key(), None)) is not None:
                latencies_s.append(time.perf_counter() - sent_s)
        if time.perf_counter() > scheduled_s + _TIMEOUT_S:
            raise TimeoutError(f"{len(pending_probes)} probes had no prediction after {_TIMEOUT_S} s")
    producer.flush()
    consumer.close()
    return np.array(latencies_s)
