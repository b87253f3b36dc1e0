"""Debezium's messages, as its JSON converter writes them for PostgreSQL."""

import base64
import json

from rsm_stream.settings import EdgeRule, Source

PAYMENTS_SOURCE = Source(
    topic="pg.public.payments",
    format="debezium",
    primary_key="id",
    edge=(EdgeRule(src="{payer}", dst="{payee}", type="pays", weight="{amount}", src_type="account"),),
)


def make_change(op, before=None, after=None, ts=1_700_000_000):
    source = {"connector": "postgresql", "name": "pg", "ts_ms": 1000 * ts, "snapshot": str(op == "r").lower()}
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": 1000 * ts + 400, "transaction": None}


def make_payment_change(op, row_id, payer="", payee="", amount=1, ts=1_700_000_000):
    """Under the default replica identity, an update has no `before`, and a delete's has blanks beside the key."""
    row = {"id": row_id, "payer": payer, "payee": payee, "amount": amount}
    return make_change(op, before=row, ts=ts) if op == "d" else make_change(op, after=row, ts=ts)


def encode_key(row_id):
    return json.dumps({"id": row_id}).encode()


def wrap_with_schema(payload, *columns):
    parts = [{"type": "struct", "optional": True, "field": part, "fields": columns} for part in ("before", "after")]
    return {"schema": {"type": "struct", "fields": parts, "name": "pg.public.t.Envelope"}, "payload": payload}


def encode_decimal(unscaled):
    return base64.b64encode(unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True)).decode()
