"""CPU time per message, from its bytes to the graph, with a window, a mapping or Debezium. No model is fitted."""

import argparse
import json
import random
import time
from collections.abc import Callable
from typing import Any

from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.ingestor import Ingestor
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.settings import EdgeRule, GraphSettings, Source

_BATCH_SIZE, _START_S = 10_000, 1_600_000_000
_RULES = (EdgeRule(src="{src}", dst="{dst}", type="pays", weight="{weight}", ts="{ts}"),)
_EVENT_SOURCE, _RECORD_SOURCE = Source(topic="t"), Source(topic="t", edge=_RULES)
_DEBEZIUM_SOURCE = Source(topic="t", format="debezium", primary_key="key", edge=_RULES)

Row = dict[str, Any]


def measure_cost_us(source: Source, wrap_row: Callable[[Row], Row], count: int, ttl_s: float | None) -> float:
    rng, state, cpu_s = random.Random(0), GraphState(GraphSettings(edge_ttl=ttl_s)), 0.0
    ingestor = Ingestor(state, state.apply_events, [source])
    for start in range(0, count, _BATCH_SIZE):
        endpoints = ([f"n{rng.randrange(count // 10)}" for _ in range(_BATCH_SIZE)] for _ in range(2))
        rows = (
            {"src": src, "dst": dst, "type": "pays", "key": index, "weight": 2.5, "ts": _START_S + index}
            for index, (src, dst) in enumerate(zip(*endpoints, strict=True), start)
        )
        batch = RecordBatch.from_lines([json.dumps(wrap_row(row)).encode() for row in rows], "t")
        start_s = time.process_time()
        result = ingestor.ingest_batch(batch)
        cpu_s += time.process_time() - start_s
        assert result.counts["applied"] == _BATCH_SIZE
    return 1e6 * cpu_s / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, nargs="+", default=[100_000, 1_000_000])
    cases: dict[str, tuple[Source, Callable[[Row], Row], bool]] = {
        "events": (_EVENT_SOURCE, lambda row: {"op": "edge", **row}, False),
        "events, window of a quarter": (_EVENT_SOURCE, lambda row: {"op": "edge", **row}, True),
        "mapped records": (_RECORD_SOURCE, dict, False),
        "Debezium changes": (_DEBEZIUM_SOURCE, lambda row: {"op": "c", "before": None, "after": row}, False),
    }
    counts = parser.parse_args().messages
    for name, (source, wrap_row, windowed) in cases.items():
        measure_cost_us(source, wrap_row, 2 * _BATCH_SIZE, _BATCH_SIZE if windowed else None)  # compiles the kernels
        costs_us = {
            count: measure_cost_us(source, wrap_row, count, count / 4 if windowed else None) for count in counts
        }
        print(f"{name:30}", "   ".join(f"{cost:5.1f} µs at {count:,}" for count, cost in costs_us.items()), flush=True)


if __name__ == "__main__":
    main()
