"""The order of node deletions and the events of other partitions."""

from unittest import mock

import msgspec
import pytest

from debezium_messages import encode_key, make_change
from rsm_stream.graph.state import GraphState
from rsm_stream.ingest.deletions import DeletionTracker, NodeDeletion, OriginTracker, get_event_origins
from rsm_stream.ingest.ingestor import Ingestor
from rsm_stream.ingest.records import Partition, RecordBatch
from rsm_stream.settings import GraphSettings, NodeRule, Source
from rsm_stream.storage.tables import build_tracker_writes
from simulation.streams import encode_message
from streams import make_edge, make_node, make_node_deletion

START_S = 1_600_000_000
ACCOUNTS = Source(topic="accounts", format="debezium", primary_key="id", node=(NodeRule(id="{id}"),))


class DeletionHarness:
    def __init__(self, **settings):
        self.state = GraphState(GraphSettings(**settings))
        self._origins = OriginTracker(self.state, get_event_origins([], [], RecordBatch()), {})
        self._stored_deletions = {}

    def ingest(self, topic, time_s, *messages):
        """Reload the deletions from their stored form first, as a restart does. A tombstone has the key "a"."""
        stored = {
            node_id.decode(): msgspec.msgpack.decode(value, type=NodeDeletion)
            for node_id, value in self._stored_deletions.items()
        }
        deletions = DeletionTracker(stored, 3600, lambda: 1000 * START_S)
        batch = RecordBatch.from_lines(list(map(encode_message, messages)), topic)
        batch.timestamps_ms = [1000 * (START_S + time_s)] * len(messages)
        batch.tombstone_keys = dict.fromkeys(range(len(messages)), encode_key("a"))
        result = Ingestor(self.state, self.state.apply_events, [ACCOUNTS], deletions, self._origins).ingest_batch(batch)
        assert result.rejections == []
        self._stored_deletions |= build_tracker_writes(deletions, self._origins)["deletions"]

    def get_sizes(self):
        return len(self.state.nodes), self.state.adjacency.edge_count


DELETE_ROW = make_change("d", {"id": "a"}, ts=START_S)


@pytest.mark.parametrize("first_deletion", [[None], [DELETE_ROW], [DELETE_ROW, None]])
def test_tombstone_deletes_a_recreated_row(first_deletion):
    harness = DeletionHarness()
    harness.ingest("accounts", 0, *first_deletion)
    harness.ingest("accounts", 1, make_change("c", after={"id": "a"}, ts=START_S + 1))
    harness.ingest("events", 2, make_edge("a", "b"))
    assert harness.get_sizes() == (2, 1)
    harness.ingest("accounts", 3, None)
    assert harness.get_sizes() == (1, 0)


@pytest.mark.parametrize(("first_deletion", "expected_sizes"), [(None, (1, 0)), (DELETE_ROW, (2, 1))])
def test_tombstone_repeats_only_a_non_tombstone_deletion(first_deletion, expected_sizes):
    harness = DeletionHarness()
    harness.ingest("accounts", 0, first_deletion)
    harness.ingest("events", 1, make_edge("a", "b"))
    harness.ingest("accounts", 2, None)
    assert harness.get_sizes() == expected_sizes


def test_stored_deletion_without_the_flag_is_decoded():
    deletion = msgspec.msgpack.decode(msgspec.msgpack.encode([1, 2, ["accounts", 0]]), type=NodeDeletion)
    assert deletion == NodeDeletion(1, 2, Partition("accounts", 0), expects_tombstone=False)


@pytest.mark.parametrize("skew_s", [30, 3600])
def test_edge_with_a_ts_ahead_of_its_record_does_not_survive_a_later_deletion(skew_s):
    harness = DeletionHarness()
    harness.ingest("events", 0, make_edge("a", "b", ts=START_S + skew_s))
    harness.ingest("accounts", 1, None)
    assert harness.get_sizes() == (1, 0)


def test_late_deletions_in_a_window_take_a_linear_number_of_lookups():
    def count_lookups(node_count):
        harness = DeletionHarness(edge_ttl="30d")
        harness.ingest("profiles", 10, *(make_node(index, {"age": 1}) for index in range(node_count)))
        nodes = harness.state.nodes
        with mock.patch.object(nodes, "find_nodes", wraps=nodes.find_nodes) as find_nodes:
            harness.ingest("events", 0, *map(make_node_deletion, range(node_count)))
        assert harness.get_sizes() == (node_count, 0)
        return sum(len(call.args[0]) for call in find_nodes.call_args_list)

    assert count_lookups(200) <= 2 * count_lookups(100)
