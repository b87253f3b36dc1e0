"""The merge of partitions by record timestamp, against the standard library's."""

import heapq
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from rsm_stream.backends.kafka.consumer import PartitionMerger
from rsm_stream.ingest.records import Partition, RecordBatch


class Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


def build_partitions(timestamps):
    """Offsets have gaps, as compaction and transaction markers leave them."""
    return {
        Partition("t", number): [
            Record(2 * index, ms, None, f"{number}/{index}".encode()) for index, ms in enumerate(row)
        ]
        for number, row in enumerate(timestamps)
    }


@given(st.lists(st.lists(st.integers(0, 6), max_size=8), min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_the_order_does_not_depend_on_fetches_batches_or_restarts(timestamps, rng):
    partitions = build_partitions(timestamps)
    end_offsets = {partition: 2 * len(records) for partition, records in partitions.items()}
    expected = [record.value for record in heapq.merge(*partitions.values(), key=lambda record: record.timestamp)]

    merger, values = PartitionMerger(dict.fromkeys(partitions, 0)), []
    while merger.next_offsets != end_offsets:
        partition = rng.choice(list(partitions))
        start = merger.fetch_offsets[partition] // 2
        records = partitions[partition][start : start + rng.randint(0, 4)]
        merger.add_records(partition, records, 2 * (start + len(records)))
        max_record_count = rng.randint(1, 5)
        merger.merge_into(batch := RecordBatch(), end_offsets, max_record_count)
        values += batch.values
        assert len(batch.values) <= max_record_count
        assert batch.lag == 2 * (len(expected) - len(values))
        assert batch.values == [
            b"%d/%d" % (p.number, o // 2) for p, o in zip(batch.partitions, batch.offsets, strict=True)
        ]
        if rng.random() < 0.1:
            merger = PartitionMerger(batch.next_offsets)
    assert values == expected


def test_records_past_the_end_offsets_wait_for_the_next_ones():
    first, second = partitions = build_partitions([[1, 5], [3]])
    merger = PartitionMerger({first: 0, second: 0})
    merger.add_records(first, partitions[first], 4)
    merger.merge_into(batch := RecordBatch(), {first: 2, second: 0}, 10)
    assert (batch.timestamps_ms, batch.lag) == ([1], 2)
    merger.add_records(second, partitions[second], 2)
    merger.merge_into(batch, {first: 4, second: 2}, 10)
    assert (batch.timestamps_ms, batch.lag) == ([1, 3, 5], 0)
