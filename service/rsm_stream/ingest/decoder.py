"""Decodes JSON lines and Python dicts into events, and rejects the invalid ones with a reason."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, BinaryIO, get_args

import msgspec

from rsm_stream import limits
from rsm_stream.errors import InvalidEventError, RejectionCode
from rsm_stream.events import Event, FeatureValue, Rejection
from rsm_stream.ingest.values import to_text

log = logging.getLogger(__name__)

_FIELDS_BY_OP = {
    event_type.__struct_config__.tag: {"op", *event_type.__struct_fields__} for event_type in get_args(Event)
}
_TEXT_FIELDS = ("id", "src", "dst", "label", "type", "key")
_MAX_WARNING_COUNT = 20
_MAX_REASON_LENGTH = 300
_MAX_BATCH_BYTES = 8 << 20
DECODE_ERRORS = (InvalidEventError, msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)

_decode_event = msgspec.json.Decoder(Event).decode


@dataclass
class DecodedBatch[Item = Event]:
    """A batch's valid events, the record index of each, and the rejections of the other records."""

    events: list[Item]
    record_indices: Sequence[int]
    rejections: list[Rejection] = field(default_factory=list)


class EventDecoder:
    """Decodes one stream. Canonical events take one msgspec call; the others are normalised in Python."""

    def __init__(self) -> None:
        self.unknown_field_count = 0
        self._warned_fields: set[str] = set()

    def decode_lines(self, lines: Sequence[bytes | None]) -> DecodedBatch:
        """Decode `lines` of one JSON object each. Null and blank lines are skipped."""
        try:
            if max(map(len, lines), default=0) <= limits.MAX_EVENT_BYTES:  # type: ignore[arg-type]
                return DecodedBatch(list(map(_decode_event, lines)), range(len(lines)))  # type: ignore[arg-type]
        except DECODE_ERRORS:
            pass
        return _decode_individually(lines, self._decode_line)

    def decode_objects(self, objects: Sequence[Mapping[str, Any]]) -> DecodedBatch:
        try:
            return DecodedBatch(_convert_events(objects), range(len(objects)))
        except DECODE_ERRORS:
            return _decode_individually(objects, self.decode_event)

    def _decode_line(self, line: bytes | None) -> Event | None:
        if not line or line.isspace():
            return None
        check_event_size(line)
        try:
            event: Event = _decode_event(line)
        except DECODE_ERRORS:
            # The json module accepts NaN and a byte-order mark, so the reason can name the invalid field.
            return self.decode_event(json.loads(line))
        return event

    def decode_event(self, value: object) -> Event:
        """Convert the dict `value` to an event, or raise one of `DECODE_ERRORS`."""
        if not isinstance(value, Mapping):
            reason = f"an event is a JSON object on a line of its own, not {type(value).__name__}"
            raise InvalidEventError(reason, "malformed")
        fields = {_normalise_name(name): item for name, item in value.items()}
        if len(fields) < len(value):
            raise InvalidEventError("two fields have names that differ only in case or spaces")
        op = fields["op"] = _normalise_name(fields.get("op"))
        if not isinstance(op, str) or op not in _FIELDS_BY_OP:
            cause = "no op" if op is None else f"unknown op {op!r}"
            raise InvalidEventError(f"{cause}: op is one of {', '.join(_FIELDS_BY_OP)}", "unknown_op")
        known_fields = {name: _to_builtin(name, item) for name, item in fields.items() if name in _FIELDS_BY_OP[op]}
        for name in _TEXT_FIELDS:
            if _is_exact_integer(known_fields.get(name)):
                known_fields[name] = to_text(int(known_fields[name]))
        if isinstance(known_fields.get("ts"), str):
            known_fields["ts"] = _parse_iso_time(known_fields["ts"])
        if isinstance(known_fields.get("features"), dict):
            _check_features(known_fields["features"])
        (event,) = _convert_events([known_fields])
        for name in fields.keys() - known_fields.keys():
            self._record_unknown_field(str(name)[: limits.MAX_NAME_LENGTH])
        return event

    def _record_unknown_field(self, name: str) -> None:
        self.unknown_field_count += 1
        if name not in self._warned_fields and len(self._warned_fields) < _MAX_WARNING_COUNT:
            self._warned_fields.add(name)
            log.warning("ignoring the unknown event field %r; a node's attributes go in 'features'", name)


def iter_line_batches(
    stream: BinaryIO, batch_size: int, should_flush: Callable[[], bool] | None = None
) -> Iterator[tuple[int, list[bytes]]]:
    """Yield batches of lines, including blank ones, each after the number of its first line.

    Args:
        stream: JSON Lines. An oversized line is truncated just past the limit, so that the decoder rejects it.
        batch_size: The maximum line count of a batch.
        should_flush: Called after each line. True ends the batch.
    """
    batch: list[bytes] = []
    first_line, batch_bytes, read_limit = 1, 0, limits.MAX_EVENT_BYTES + 2
    while line := stream.readline(read_limit):
        remainder = line
        while len(remainder) == read_limit and not remainder.endswith(b"\n"):
            remainder = stream.readline(read_limit)
        batch.append(line.rstrip(b"\r\n") if remainder is line else line)
        batch_bytes += len(line)
        if len(batch) == batch_size or batch_bytes > _MAX_BATCH_BYTES or (should_flush and should_flush()):
            yield first_line, batch
            first_line, batch, batch_bytes = first_line + len(batch), [], 0
    if batch:
        yield first_line, batch


def filter_sendable_lines(lines: Iterable[bytes]) -> list[bytes]:
    """Drop blank and oversized `lines`. Other invalid lines are kept, so that they reach the rejected topic."""
    return [line for line in lines if 0 < len(line) <= limits.MAX_EVENT_BYTES and not line.isspace()]


def _decode_individually[Raw](items: Sequence[Raw], decode: Callable[[Raw], Event | None]) -> DecodedBatch:
    events, record_indices, rejections = [], [], []
    for index, item in enumerate(items):
        try:
            event = decode(item)
        except DECODE_ERRORS as error:
            rejections.append(to_rejection(index, error))
            continue
        if event is not None:
            events.append(event)
            record_indices.append(index)
    return DecodedBatch(events, record_indices, rejections)


def _convert_events(objects: Sequence[Mapping[str, Any]]) -> list[Event]:
    events = msgspec.convert(objects, list[Event])
    msgspec.msgpack.encode(events)  # fails on a lone surrogate, which could be neither stored nor published
    return events


def _to_builtin(name: str, value: Any, depth: int = 0) -> Any:
    """Replace NumPy types in `value` with built-in ones, and reject NaN and infinity."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidEventError(f"{name} holds {value}: numbers must be finite, and null marks a missing feature")
    if depth < 2 and isinstance(value, dict):
        return {key: _to_builtin(f"{name}.{key}", item, depth + 1) for key, item in value.items()}
    if depth < 2 and isinstance(value, list | tuple):
        return [_to_builtin(name, item, depth + 1) for item in value]
    return value


def _check_features(features: Mapping[Any, Any]) -> None:
    """Validate each feature separately, because msgspec's message would not name it."""
    for name, value in features.items():
        try:
            msgspec.convert(value, FeatureValue)
        except msgspec.ValidationError as error:
            raise InvalidEventError(f"features.{name}: {error}") from None


def _normalise_name(name: Any) -> Any:
    return name.strip().lower() if isinstance(name, str) else name


def _is_exact_integer(value: object) -> bool:
    # From 2**53, a float cannot distinguish consecutive ids.
    return type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)


def _parse_iso_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise InvalidEventError(f"ts is epoch seconds, epoch milliseconds or ISO 8601 text, not {text!r}") from None


def check_event_size(message: bytes, subject: str = "event") -> None:
    if len(message) > limits.MAX_EVENT_BYTES:
        raise InvalidEventError(f"the {subject} is larger than {limits.MAX_EVENT_BYTES:,} bytes", "too_large")


def to_rejection(record_index: int, error: Exception) -> Rejection:
    """Convert one of `DECODE_ERRORS` to a rejection whose reason is short, valid UTF-8."""
    code: RejectionCode = "malformed"
    match error:
        case RecursionError():
            reason = "the event is nested too deeply"
        case json.JSONDecodeError():
            reason = f"malformed JSON: {error.msg} at character {error.pos}"
        case UnicodeError():
            reason = "the event is not valid Unicode text"
        case _:
            reason = str(error).replace("$[0].", "").replace(" - at `$[0]`", "")
            code = error.code if isinstance(error, InvalidEventError) else "invalid_field"
    return Rejection(record_index, reason[:_MAX_REASON_LENGTH].encode(errors="replace").decode(), code)
