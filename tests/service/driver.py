"""Runs workers on Kafka and Redis, and reads what they write there."""

import json
import uuid
from contextlib import suppress

import redis

import reference
from polling import wait_until
from processes import WorkerProcess, run_rsm
from service.broker import BrokerClient
from stored_tables import GRAPH_TABLES, decode_stored_graph


class Deployment:
    """A Kafka broker, a Redis server and a unique consumer group."""

    def __init__(self, kafka, redis_server, directory):
        self.broker, self.redis = BrokerClient(kafka.address), redis.Redis.from_url(redis_server.url)
        self.kafka_address, self.redis_url = kafka.address, redis_server.url
        self.group = f"group-{uuid.uuid4().hex[:12]}"
        self.flags = ["--kafka", kafka.address, "--redis", redis_server.url]
        self._directory, self._workers = directory, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self._workers:
            worker.__exit__()
        self.redis.close()

    def create_graph(self):
        return GraphClient(self, f"graph-{uuid.uuid4().hex[:12]}")

    def start_worker(self, *graphs, flags=(), env=None):
        """Start a worker for `graphs`. `flags` come last, so they can also override the server addresses."""
        names = [f"--graph={graph.name}" for graph in graphs]
        self._workers.append(
            WorkerProcess(self._directory, *self.flags, "--group", self.group, *names, *flags, env=env)
        )
        return self._workers[-1]


class GraphClient:
    def __init__(self, deployment, name):
        self.name, self.sent_events = name, []
        self.events_topic = f"{name}.events"
        self.predictions_topic = f"{name}.predictions"
        self.rejected_topic = f"{name}.rejected"
        self._deployment, self._broker, self._redis = deployment, deployment.broker, deployment.redis

    def get_redis_key(self, table):
        return f"rsm:{{{self.name}}}:{table}"

    def run_rsm(self, command, *arguments, **options):
        return run_rsm(command, *self._deployment.flags, "--graph", self.name, *arguments, **options)

    def send_events(self, events, **options):
        """Produce valid `events`, and record them for `assert_consistent`."""
        self._broker.produce(self.events_topic, events, **options)
        self.sent_events += events

    def read_checkpoint(self):
        return json.loads(self._redis.hget(self.get_redis_key("meta"), "checkpoint") or "{}")

    def read_stored_offsets(self):
        return [position["offset"] for position in self.read_checkpoint().get("inputs", ())]

    def wait_until_at_rest(self, *source_topics):
        """Wait for an at-rest checkpoint at the end offsets of the events topic and `source_topics`."""
        topics = (self.events_topic, *source_topics)

        def is_at_rest():
            with suppress(redis.ConnectionError):
                end_offsets = [offset for topic in topics for offset in self._broker.get_end_offsets(topic)]
                return self.read_stored_offsets() == end_offsets and self.read_checkpoint().get("at_rest")

        wait_until(is_at_rest, f"{self.name} to be at rest")

    def read_published_predictions(self):
        """Return the latest value per key of the predictions topic, as bytes, without tombstoned keys."""
        latest = {message.key(): message.value() for message in self._broker.read_messages(self.predictions_topic)}
        return {key: value for key, value in latest.items() if value is not None}

    def read_table(self, table):
        return self._redis.hgetall(self.get_redis_key(table))

    def assert_consistent(self):
        """Assert that at rest Redis holds the reference graph of `sent_events`, and the same predictions as Kafka."""
        self.wait_until_at_rest()
        expected = reference.build_graph(self.sent_events)
        features, labels, edges = decode_stored_graph({table: self.read_table(table) for table in GRAPH_TABLES})
        assert features == expected.features
        assert labels == expected.labels
        undirected_edges = sorted((*sorted([src, dst]), weight) for src, dst, _, weight in edges)
        assert undirected_edges == sorted((src, dst, weight) for (src, dst, _, _), weight in expected.edges.items())
        predictions = self.read_table("predictions")
        assert {key.decode() for key in predictions} == features.keys()
        assert self.read_published_predictions() == predictions

    def assert_verified(self):
        self.assert_consistent()
        result = self.run_rsm("verify")
        assert result.returncode == 0, result.stdout + result.stderr
