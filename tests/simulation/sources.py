"""A windowed stream over a Debezium topic and the own topic, with late edges and late deletions."""

import asyncio
from itertools import count

import debezium_messages
from reference_window import apply_window
from simulation.clock import get_time_ms
from simulation.streams import DIRECTED_TYPES, encode_message, generate_messages

TTL_S = 8
_TOPIC = debezium_messages.PAYMENTS_SOURCE.topic
_START_S, _YEAR_5000_S = 1_600_000_000, 95_617_584_000


class SourceProducer:
    def __init__(self, rng, broker):
        self._last_timestamp_ms = 0
        self.events, self.invalid_positions = [], []
        self._rng, self._broker = rng, broker
        self._now_s, self._rows, self._unused_ids = _START_S, {}, count(100)
        self._deferred_sends = []

    def send_own_events(self):
        for message in generate_messages(self._rng, self._rng.choice([1, 3, 8]), list("abcde"), "AB"):
            if isinstance(message, dict) and message["op"] == "edge":
                message["ts"] = self._advance_time()
            self._send_own(message)

    def send_outlier_edge(self):
        """Its timestamp becomes the watermark, which depends on the read order, so the edge is deleted later."""
        endpoints = {"src": "a", "dst": f"w{next(self._unused_ids)}"}
        self._send_own({"op": "edge", "ts": _YEAR_5000_S, **endpoints})
        self._deferred_sends.append(lambda: self._send_own({"op": "delete_edge", **endpoints}))

    def send_row_change(self):
        row_id, rng = self._rng.randrange(5), self._rng
        if old := self._rows.pop(row_id, None):
            self.events.append(old | {"op": "delete_edge"})
        if rng.random() < 0.7:
            endpoints = rng.sample("pqrs", 2)
            self._rows[row_id] = self._put_row(
                "u" if old else rng.choice("cr"), row_id, *endpoints, self._advance_time()
            )
            return
        if rng.random() < 0.7:  # or compaction has dropped it
            self._send_row(row_id, debezium_messages.make_payment_change("d", row_id, ts=self._now_s))
        self._send_row(row_id, None)

    def send_invalid_record(self):
        message = self._rng.choice(
            [
                debezium_messages.make_payment_change("u", 1, "p", "z", amount=-1),
                debezium_messages.make_change("t"),
                b"\xff",
            ]
        )
        self.invalid_positions.append((_TOPIC, 1, self._send_row(1, message)))

    def send_late_edge(self):
        """A payment to a node that is deleted just after it, in another topic, whichever is read first."""
        self._put_row("c", next(self._unused_ids), "p", "q", self._advance_time())
        row_id, ts = next(self._unused_ids), self._now_s
        self._send_own({"op": "delete_node", "id": f"x{row_id}", "ts": ts + 1})
        self._deferred_sends.append(
            lambda: self._send_row(row_id, debezium_messages.make_payment_change("c", row_id, f"x{row_id}", "p", ts=ts))
        )

    def send_late_deletion(self):
        """A node's deletion that is sent after a newer payment to it, in another topic. Only the older data goes."""
        node_id, row_id = f"y{next(self._unused_ids)}", next(self._unused_ids)
        self._send_own({"op": "node", "id": node_id, "features": {"size": 1.0}, "ts": self._now_s})
        self._send_own({"op": "edge", "src": node_id, "dst": "a", "ts": self._now_s})
        deletion = {"op": "delete_node", "id": node_id, "ts": self._now_s}
        self.events.append(deletion)
        self._now_s += 1
        self._put_row("c", row_id, node_id, "p", self._now_s)
        self._deferred_sends.append(lambda: self._send_records([encode_message(deletion)]))

    def send_deferred(self):
        while self._deferred_sends:
            self._deferred_sends.pop()()

    def _advance_time(self):
        self._now_s += self._rng.randrange(4)
        return self._now_s

    def _put_row(self, op, row_id, payer, payee, ts):
        amount = self._rng.choice([0.5, 2.0])
        self._send_row(row_id, debezium_messages.make_payment_change(op, row_id, payer, payee, amount, ts))
        event = {"op": "edge", "src": payer, "dst": payee, "type": "pays", "key": row_id, "weight": amount, "ts": ts}
        self.events.append(event)
        return event

    def _send_row(self, row_id, message):
        return self._send_records(
            [encode_message(message)], row_id % 2, topic=_TOPIC, key=debezium_messages.encode_key(row_id)
        )[0]

    def _send_records(self, *arguments, **options):
        """Use increasing record timestamps: the watermark depends on the order, and ties are not merged as sent."""
        self._last_timestamp_ms = max(self._last_timestamp_ms + 1, get_time_ms())
        return self._broker.send(*arguments, **options, timestamp=self._last_timestamp_ms)

    def _send_own(self, message):
        (offset,) = self._send_records([encode_message(message)])
        if isinstance(message, dict):
            self.events.append(message)
        elif message is not None:
            self.invalid_positions.append((0, offset))


async def produce_source_events(rng, cluster):
    producer = SourceProducer(rng, cluster.broker)
    action_weights = {
        producer.send_own_events: 5,
        producer.send_row_change: 8,
        producer.send_late_edge: 2,
        producer.send_late_deletion: 2,
    }
    action_weights |= {producer.send_outlier_edge: 1, producer.send_invalid_record: 1, producer.send_deferred: 1}
    cluster.allow_faults(rng.randint(1, 8))
    for action in rng.choices(list(action_weights), list(action_weights.values()), k=rng.randint(5, 30)):
        action()
        await asyncio.sleep(rng.choice([0, 0, 0.02, 0.3]))
    await asyncio.sleep(rng.uniform(0, 1.5))
    producer.send_deferred()
    await asyncio.sleep(rng.uniform(0, 1))
    cluster.allow_faults(0)
    return apply_window(producer.events, TTL_S, DIRECTED_TYPES), producer.invalid_positions
