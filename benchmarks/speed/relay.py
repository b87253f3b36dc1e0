"""The service's baseline: a loop with no model that consumes each event, produces it and writes it to Redis."""

import json
import time

import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from speed.workload import BATCH_SIZE


async def measure_relay_rate(
    kafka_address: str, store: redis.Redis, input_topic: str, output_topic: str, event_count: int
) -> float:
    """Relay the first `event_count` events of `input_topic`, and return events per second.

    The clients have their default settings: there are no transactions, and the producer is flushed only at the end.
    """
    consumer = AIOKafkaConsumer(input_topic, bootstrap_servers=kafka_address, auto_offset_reset="earliest")
    async with consumer, AIOKafkaProducer(bootstrap_servers=kafka_address) as producer:
        await producer.send_and_wait(output_topic, key=b"warm-up")  # connects before the timer starts
        relayed_count, start_s = 0, time.perf_counter()
        while relayed_count < event_count:
            batches = await consumer.getmany(timeout_ms=1_000, max_records=BATCH_SIZE)
            pipeline = store.pipeline(transaction=False)
            for records in batches.values():
                relayed_count += len(records)
                for record in records:
                    event = json.loads(record.value)
                    key = event["id" if "id" in event else "src"].encode()
                    await producer.send(output_topic, record.value, key)
                    pipeline.hset("relay", key, record.value)
            pipeline.execute()
        await producer.flush()
        return relayed_count / (time.perf_counter() - start_s)
