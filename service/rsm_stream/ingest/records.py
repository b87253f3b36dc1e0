"""Batches of raw records, and parsers for Kafka Connect's schema envelope and Debezium's change format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import msgspec
from xxhash import xxh3_64_intdigest

from rsm_stream.errors import InvalidEventError
from rsm_stream.ingest.values import FIELD_FORMATS, Conversion, decode_decimal, to_event_time

FieldConversions = Mapping[str, Conversion]  # by a field's dotted name

DEBEZIUM_UNAVAILABLE_VALUE = "__debezium_unavailable_value"  # replaces a large value that an update did not change

_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."
_TIME_CONVERSIONS: FieldConversions = {
    _CONNECT + "Date": FIELD_FORMATS["days"],
    _CONNECT + "Timestamp": FIELD_FORMATS["millis"],
    _DEBEZIUM + "Date": FIELD_FORMATS["days"],
    _DEBEZIUM + "Timestamp": FIELD_FORMATS["millis"],
    _DEBEZIUM + "MicroTimestamp": FIELD_FORMATS["micros"],
    _DEBEZIUM + "NanoTimestamp": FIELD_FORMATS["nanos"],
    _DEBEZIUM + "ZonedTimestamp": to_event_time,
    _DEBEZIUM + "IsoTimestamp": to_event_time,
}


class Partition(NamedTuple):
    topic: str
    number: int


@dataclass
class RecordBatch:
    """Consumed records, as one list per field."""

    values: list[bytes | None] = field(default_factory=list)
    timestamps_ms: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    partitions: list[Partition] = field(default_factory=list)
    tombstone_keys: dict[int, bytes] = field(default_factory=dict)  # of the null values, by record index
    next_offsets: dict[Partition, int] = field(default_factory=dict)
    lag: int = 0  # offsets still to read

    @classmethod
    def from_lines(cls, lines: Sequence[bytes | None], topic: str) -> Self:
        """Wrap `lines` as records of `topic`, without timestamps or offsets."""
        return cls(list(lines), partitions=[Partition(topic, 0)] * len(lines))


def compute_record_digest(value: bytes | None, time_ms: int) -> int:
    """Return a hash that distinguishes a record from another at the same offset of a recreated topic."""
    return xxh3_64_intdigest(value or b"", seed=time_ms % 2**64)


class SourceRecord(NamedTuple):
    fields: Mapping[str, Any]
    conversions: FieldConversions | None = None  # from its schema, if it came with one


class RowChange(NamedTuple):
    """A change of one row. A plain record is an upsert with no `before`."""

    before: SourceRecord | None
    after: SourceRecord | None
    ts: Any = None
    is_update: bool = False


class _Schema(msgspec.Struct):
    field: str | None = None
    name: str | None = None
    parameters: dict[str, Any] | None = None
    fields: list[_Schema] | None = None


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    schema: msgspec.Raw
    payload: Any


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def parse_payload(message: bytes, row_field: str | None = None) -> tuple[Any, FieldConversions | None]:
    """Return a JSON message's payload, and its schema's conversions for the payload or its field `row_field`."""
    if b'"payload"' in message:
        try:
            envelope = _decode_envelope(message)
            return envelope.payload, _parse_conversions(bytes(envelope.schema), row_field)
        except msgspec.DecodeError:
            pass  # "payload" occurs in a record that is not an envelope
    try:
        return msgspec.json.decode(message), None
    except msgspec.DecodeError:
        return json.loads(message), None  # accepts NaN and a byte-order mark, and reports an error's position


def to_source_record(value: Any, conversions: FieldConversions | None, subject: str = "a record") -> SourceRecord:
    if not isinstance(value, dict | Mapping):
        raise InvalidEventError(f"{subject} is an object with named fields, not {type(value).__name__}", "malformed")
    return SourceRecord(value, conversions)


def parse_debezium_change(message: SourceRecord) -> RowChange | None:
    """Return the row change in `message`, or None for a logical decoding message."""
    fields = message.fields
    if (op := fields.get("op")) == "m":
        return None
    if op == "t":
        raise InvalidEventError(
            "op: a truncate does not say which rows it removed, so the graph keeps them. Delete rows instead"
        )
    if op not in ("c", "r", "u", "d"):
        cause = "has no op" if op is None else f"has the unknown op {op!r}"
        raise InvalidEventError(f'the message {cause}, so it is no Debezium change; plain rows need format = "json"')
    row_field = "before" if op == "d" else "after"
    row = to_source_record(fields.get(row_field), message.conversions, f"the change's {row_field}")
    source = fields.get("source")
    ts = (source.get("ts_ms") if isinstance(source, dict) else None) or fields.get("ts_ms")
    if op == "d":
        return RowChange(row, None, ts)
    before = fields.get("before")
    return RowChange(
        SourceRecord(before, message.conversions) if isinstance(before, dict) else None, row, ts, op == "u"
    )


def parse_plain_change(record: SourceRecord) -> RowChange:
    """Debezium's flattening transform marks a deleted row with a field."""
    return RowChange(record, None) if record.fields.get("__deleted") in ("true", True) else RowChange(None, record)


@lru_cache(64)
def _parse_conversions(schema: bytes, row_field: str | None) -> FieldConversions | None:
    if (root := msgspec.json.decode(schema, type=_Schema | None)) is None:
        return None
    row_schemas = (child for child in root.fields or () if row_field and child.field == row_field)
    return _collect_conversions(next(row_schemas, root), "")


def _collect_conversions(schema: _Schema, prefix: str) -> dict[str, Conversion]:
    conversions: dict[str, Conversion] = {}
    for child in schema.fields or ():
        name = f"{prefix}{child.field}"
        if child.name == _CONNECT + "Decimal":
            conversions[name] = partial(decode_decimal, int((child.parameters or {}).get("scale", 0)))
        elif child.name and child.name in _TIME_CONVERSIONS:
            conversions[name] = _TIME_CONVERSIONS[child.name]
        conversions |= _collect_conversions(child, f"{name}.")
    return conversions
