"""Converts raw values to text, numbers, times and features. Each function raises ValueError for an invalid value."""

import base64
import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from rsm_stream import limits

Conversion = Callable[[Any], Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND_NS = 10**9
_FIRST_NANOSECOND_VALUE = 1e17
_MAX_DECIMAL_SCALE = 1000


def to_text(value: Any) -> str:
    """Convert `value` to an id, label or type. Equal numbers give equal text: 7, 7.0 and Decimal("7.00") are "7"."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | int | UUID | date):
        return str(value)
    if isinstance(value, Decimal) or (isinstance(value, float) and abs(value) < 2**53):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    raise ValueError("is not text or an exact number")


def to_number(value: Any) -> float:
    try:
        return float(value)
    except ValueError, TypeError, OverflowError:
        hint = ". If it is a decimal in base64, give its scale, as in {amount:decimal(2)}" * is_base64(value)
        raise ValueError("is not a number" + hint) from None


def to_event_time(value: Any) -> float | datetime:
    """Convert `value` to an event's `ts`. A number's magnitude determines its unit, from seconds to nanoseconds."""
    if isinstance(value, date):
        return value if isinstance(value, datetime) else datetime.combine(value, time())
    try:
        if isinstance(value, str) and not re.fullmatch(r"-?\d{9,}(\.\d+)?|-?\d{1,7}(\.\d+)?", value):
            return datetime.fromisoformat(value)  # eight digits are a date
        number = to_number(value)
        if abs(number) < limits.MAX_TIMESTAMP_MAGNITUDE and not isinstance(value, bool):
            return number
        if not isinstance(value, bool):
            return from_epoch_units(1000 if abs(number) < _FIRST_NANOSECOND_VALUE else 1, number)
    except ValueError:
        pass
    raise ValueError("is not a time since 1970 or ISO 8601 text")


def to_timestamp_s(value: datetime) -> float:
    """Convert `value` to epoch seconds. A datetime with no time zone is UTC."""
    return value.replace(tzinfo=value.tzinfo or UTC).timestamp()


def to_feature(value: Any) -> Any:
    """Convert `value` to a feature value. A date becomes epoch seconds, and NaN becomes None."""
    if isinstance(value, str | bool):
        return value
    if isinstance(value, list | tuple):
        return [feature for item in value if item is not None and (feature := to_feature(item)) is not None]
    if isinstance(value, date):
        return to_timestamp_s(value if isinstance(value, datetime) else datetime.combine(value, time()))
    if isinstance(value, dict):
        raise ValueError("is an object: name the fields inside it, with a dot")
    if isinstance(value, UUID):
        return str(value)
    return None if math.isnan(number := to_number(value)) else number


def is_base64(value: Any) -> bool:
    return isinstance(value, str) and not len(value) % 4 and bool(re.fullmatch(r"[A-Za-z0-9+/]{2,44}={0,2}", value))


def decode_decimal(scale: int, value: Any) -> Any:
    """Kafka Connect's decimal: a big-endian two's complement integer, in base64. A converter may send a number."""
    if isinstance(value, str):
        try:
            value = base64.b64decode(value, validate=True)
        except ValueError:
            raise ValueError("is not a decimal in base64") from None
    if not isinstance(value, bytes):
        return value
    if not isinstance(scale, int) or max(abs(scale), len(value)) > _MAX_DECIMAL_SCALE:
        raise ValueError("is too long a decimal")
    return Decimal(f"{int.from_bytes(value, signed=True)}e{-scale}")


def from_epoch_units(unit_ns: int, value: Any) -> datetime:
    count = to_number(value)
    try:
        return _EPOCH + timedelta(microseconds=count * unit_ns / 1000)
    except OverflowError:  # PostgreSQL's infinity overflows
        return datetime.max.replace(tzinfo=UTC) if count > 0 else datetime.min.replace(tzinfo=UTC)


FIELD_FORMATS: dict[str, Conversion] = {
    "text": to_text,
    "number": to_number,
    "time": to_event_time,
    "days": partial(from_epoch_units, 86_400 * _SECOND_NS),
    "seconds": partial(from_epoch_units, _SECOND_NS),
    "millis": partial(from_epoch_units, 10**6),
    "micros": partial(from_epoch_units, 10**3),
    "nanos": partial(from_epoch_units, 1),
}
