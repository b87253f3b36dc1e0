"""Mutations that each disable one safeguard of the protocol. The simulation must detect every one."""

from unittest import mock

from rsm_stream.backends.kafka.consumer import PartitionMerger
from rsm_stream.graph.watermark import Watermark
from rsm_stream.ingest.deletions import DeletionTracker, OriginTracker
from rsm_stream.streaming import recovery
from simulation.servers import InMemoryBroker, InMemoryDatabase


async def _find_no_ids(*_):
    return set()


def disable_output_reconciliation():
    return mock.patch.object(recovery, "find_unreconciled_ids", _find_no_ids)


def disable_producer_fencing():
    return mock.patch.object(InMemoryBroker, "check_epoch", return_value=None)


def disable_stored_deletions():
    return mock.patch.object(DeletionTracker, "take_changes", return_value={})


def disable_stored_origins():
    initialise = OriginTracker.__init__

    def initialise_empty(tracker, state, edges, _attributes):
        initialise(tracker, state, edges[:0], {})

    return mock.patch.object(OriginTracker, "__init__", initialise_empty)


def disable_timestamp_merge():
    def add_records(merger, partition, records, fetch_offset):
        merger.buffers[partition] += (record._replace(timestamp=1) for record in records)
        merger.fetch_offsets[partition] = fetch_offset

    return mock.patch.object(PartitionMerger, "add_records", add_records)


def disable_stored_watermark():
    return mock.patch.object(Watermark, "from_bytes", side_effect=lambda _: Watermark.create_unset())


def disable_store_fencing():
    return mock.patch.object(InMemoryDatabase, "has_expected_meta", return_value=True)
