"""Feeds mutated events to the decoder and the engine. For a long run: python tests/fuzzing.py 1000000"""

import json
import logging
import math
import random
import sys

from rsm_stream.engine.classifier import Classifier
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.storage.tables import build_table_writes

SEED_EVENTS = [
    {"op": "node", "id": "a", "features": [0.1, 2.0], "label": "fraud"},
    {
        "op": "node",
        "id": "b",
        "type": "user",
        "features": {"age": 31, "country": "DE", "tags": ["x", "y"], "v": [1, 2]},
    },
    {"op": "edge", "src": "a", "dst": "b", "weight": 1.0, "type": "pays", "key": "tx-1", "ts": 1700000000},
    {"op": "edge", "src": "c", "dst": "b", "ts": "2024-01-02T03:04:05+01:00"},
    {"op": "label", "id": "b", "label": "ok"},
    {"op": "delete_edge", "src": "a", "dst": "b", "type": "pays", "key": "tx-1"},
    {"op": "delete_node", "id": "a"},
]
BOUNDARY_VALUES = [
    *(
        None,
        True,
        0,
        -1,
        -0.0,
        7.0,
        2**63,
        -(2**64),
        10**400,
        1e15,
        1e-45,
        1e-320,
        3e38,
        -3e38,
        1e308,
        math.nan,
        math.inf,
    ),
    *(
        "",
        " ",
        "\0",
        "\ud800",
        "é",
        "😀" * 300,
        "x" * 1025,
        "node",
        "0001-01-01T00:00+23:59",
        "9999-12-31T23:59:59-12:00",
    ),
    *([], {}, [[]], [None], [True], ["a", 1], [3e38, -3e38], {"": 1}, {"a": {"b": 1}}, {"age": [1e-45]}, {"v": "a"}),
]
BOUNDARY_BYTES = [
    b'"',
    b"\\",
    b"\\u0000",
    b"{",
    b"}",
    b"[" * 2000,
    b",",
    b":",
    b"\xff",
    b"\0",
    b"1e9",
    b"-",
    b"9" * 5000,
]
BATCH_SIZE = 500


def generate_mutated_line(rng):
    event = json.loads(json.dumps(rng.choice(SEED_EVENTS)))
    for _ in range(rng.choice([0, 1, 1, 2])):
        target = event["features"] if isinstance(event.get("features"), dict) and rng.random() < 0.5 else event
        target[rng.choice([*target, "weight", "label", "extra"])] = json.loads(json.dumps(rng.choice(BOUNDARY_VALUES)))
    line = json.dumps(event).encode()
    for _ in range(rng.choice([0, 0, 1, 3])):
        offset = rng.randrange(len(line))
        line = (
            line[:offset]
            + rng.choice([rng.choice(BOUNDARY_BYTES), rng.randbytes(1), b""])
            + line[offset + rng.randrange(3) :]
        )
    return line


def run_fuzzer(input_count, seed):
    """Return the numbers of applied and rejected inputs. Any other outcome raises."""
    rng, applied_count, rejected_count = random.Random(seed), 0, 0

    def build_writes(_events, delta):
        build_table_writes(delta, classifier.engine.state)

    for start in range(0, input_count, BATCH_SIZE):
        if start % (20 * BATCH_SIZE) == 0:
            classifier = Classifier(max_classes=8)
        batch = RecordBatch([generate_mutated_line(rng) for _ in range(BATCH_SIZE)])
        result = classifier.apply_records(batch, build_writes)
        assert all(reason.encode() for _, reason in result.rejections)
        for update in classifier.refit_and_emit():
            assert update.deleted or not update.probabilities or 0.99 < sum(update.probabilities.values()) < 1.01
        applied_count += result.counts["applied"]
        rejected_count += len(result.rejections)
        assert applied_count + rejected_count == start + BATCH_SIZE
    return applied_count, rejected_count


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("{:,} applied, {:,} rejected, nothing else".format(*run_fuzzer(int(sys.argv[1]), seed=1)))
