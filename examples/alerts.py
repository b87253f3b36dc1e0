"""Prints each account whose prediction is, or changes to, fraud. Usage: alerts.py HOST:PORT TOPIC"""

import asyncio
import json
import sys

from aiokafka import AIOKafkaConsumer


async def print_alerts(bootstrap_servers: str, topic: str) -> None:
    suspects: dict[str, float] = {}
    reported: set[str] = set()
    async with AIOKafkaConsumer(
        topic, bootstrap_servers=bootstrap_servers, isolation_level="read_committed", auto_offset_reset="earliest"
    ) as consumer:
        while True:
            for messages in (await consumer.getmany(timeout_ms=1000)).values():
                for message in messages:
                    account, prediction = message.key.decode(), json.loads(message.value or "{}")  # null: a tombstone
                    suspects.pop(account, None)
                    if (prediction.get("label"), prediction.get("basis")) == ("fraud", "predicted"):
                        suspects[account] = prediction["confidence"]
            # Only an account's latest prediction is valid, so report nothing until the consumer has caught up.
            if all(
                [await consumer.position(p) >= (consumer.last_stable_offset(p) or 0) for p in consumer.assignment()]
            ):
                for account in sorted(suspects.keys() - reported):
                    print(f"ALERT {account} {suspects[account]:.2f}", flush=True)
                reported = set(suspects)


asyncio.run(print_alerts(*sys.argv[1:]))
