"""Kafka producer, consumer and admin calls, through a client library other than the one that the service uses."""

import json

import confluent_kafka as kafka
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from polling import TIMEOUT_S, wait_until

# A killed broker cannot register again until its last session has timed out.
FAST_RESTART_CONFIG = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 300}


def wait_for_results(futures):
    return [future.result(TIMEOUT_S) for future in futures.values()]


class BrokerClient:
    def __init__(self, address):
        self.address = address
        self._options = {"bootstrap.servers": address, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self.admin = AdminClient(self._options)

    def create_producer(self, options=None):
        return kafka.Producer(self._options | {"enable.idempotence": True} | (options or {}))

    def produce(self, topic, events, producer=None, partition=0, key=None):
        """Produce dicts as JSON and other values unchanged, and wait until all are acknowledged."""
        producer, delivery_errors = self.create_producer() if producer is None else producer, []
        for event in events:
            value = json.dumps(event) if isinstance(event, dict) else event
            producer.produce(topic, value, key, partition=partition, on_delivery=lambda e, _: delivery_errors.append(e))
        producer.list_topics(topic, TIMEOUT_S)  # otherwise a new topic's metadata is polled only once a second
        assert producer.flush(TIMEOUT_S) == 0
        assert not any(delivery_errors)

    def read_messages(self, topic):
        """Return all committed messages of `topic`."""
        options = {"group.id": "subscriber", "enable.partition.eof": True, "isolation.level": "read_committed"}
        consumer = kafka.Consumer(self._options | options | {"fetch.wait.max.ms": 10, "enable.auto.commit": False})
        pending_partitions, messages = set(self.list_partitions(topic)), []
        consumer.assign(
            [kafka.TopicPartition(topic, partition, kafka.OFFSET_BEGINNING) for partition in pending_partitions]
        )
        while pending_partitions:
            message = consumer.poll(TIMEOUT_S)
            assert message is not None, f"timed out before the end of {topic}"
            if message.error() is None:
                messages.append(message)
            else:
                assert message.error().code() == kafka.KafkaError._PARTITION_EOF, message.error()
                pending_partitions.discard(message.partition())
        consumer.close()
        return messages

    def list_topics(self):
        return self.admin.list_topics(timeout=TIMEOUT_S).topics

    def list_partitions(self, topic):
        metadata = self.list_topics().get(topic)
        return sorted(metadata.partitions) if metadata else []

    def get_end_offsets(self, topic):
        specs = {
            kafka.TopicPartition(topic, partition): OffsetSpec.latest() for partition in self.list_partitions(topic)
        }
        return [result.offset for result in wait_for_results(self.admin.list_offsets(specs))] if specs else []

    def get_group_offsets(self, group, topic):
        (result,) = wait_for_results(
            self.admin.list_consumer_group_offsets([kafka.ConsumerGroupTopicPartitions(group)])
        )
        return [
            offset for _, offset in sorted((p.partition, p.offset) for p in result.topic_partitions if p.topic == topic)
        ]

    def get_topic_config(self, topic):
        (entries,) = wait_for_results(self.admin.describe_configs([ConfigResource("topic", topic)]))
        return {name: entry.value for name, entry in entries.items()}

    def create_topic(self, topic, partitions=1, settings=None):
        wait_for_results(self.admin.create_topics([NewTopic(topic, partitions, config=settings or {})]))
        wait_until(lambda: self.list_partitions(topic), f"the topic {topic}")

    def set_config(self, topic, name, value):
        entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        wait_for_results(
            self.admin.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=[entry])])
        )
        wait_until(lambda: self.get_topic_config(topic)[name] == str(value), f"{name}={value} on {topic}")

    def delete_topic(self, topic):
        wait_for_results(self.admin.delete_topics([topic]))

    def increase_partitions(self, topic, partitions):
        wait_for_results(self.admin.create_partitions([NewPartitions(topic, partitions)]))
        wait_until(lambda: len(self.list_partitions(topic)) == partitions, "the new partitions")

    def delete_records_before(self, topic, offset):
        """Truncate partition 0, as retention does."""
        wait_for_results(self.admin.delete_records([kafka.TopicPartition(topic, 0, offset)]))
