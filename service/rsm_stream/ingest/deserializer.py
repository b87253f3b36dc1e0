"""Deserializes the records of any of a graph's topics into events, without reading the graph."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any, cast

import msgspec

from rsm_stream.errors import InvalidEventError, NonRetriableError, UnavailableError
from rsm_stream.events import Rejection
from rsm_stream.ingest import records
from rsm_stream.ingest.decoder import DECODE_ERRORS, DecodedBatch, EventDecoder, check_event_size, to_rejection
from rsm_stream.ingest.mapping import MappedEvent, SourceMapping
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.settings import Source


class RecordDeserializer:
    """Deserializes each record as its topic's source specifies. Other topics hold JSON events.

    Args:
        sources: The graph's sources.
        decoder: Decodes JSON events. Share one to log each unknown field only once.
    """

    def __init__(self, sources: Sequence[Source], decoder: EventDecoder | None = None) -> None:
        self.decoder = decoder or EventDecoder()
        self._by_topic = {
            source.topic: SourceDeserializer(source, self.decoder) for source in sources if not source.has_native_events
        }
        self.has_mapped_sources = bool(self._by_topic)  # with a mapping or a decoder

    def deserialize_batch(self, batch: RecordBatch) -> DecodedBatch[MappedEvent]:
        """Return the events of `batch`. A record produces either all its events or one rejection."""
        if not self.has_mapped_sources:
            return cast(DecodedBatch[MappedEvent], self.decoder.decode_lines(batch.values))
        events, record_indices, rejections, start = list[MappedEvent](), list[int](), list[Rejection](), 0
        for topic, run in groupby(batch.partitions, itemgetter(0)):
            stop = start + len(list(run))
            if (source := self._by_topic.get(topic)) is None:
                decoded = self.decoder.decode_lines(batch.values[start:stop])
                events += decoded.events
                record_indices += (start + index for index in decoded.record_indices)
                rejections += (rejection.with_position(start + rejection.position) for rejection in decoded.rejections)
            else:
                for index in range(start, stop):
                    try:
                        record_events = source.deserialize_record(batch.values[index], batch.tombstone_keys.get(index))
                    except DECODE_ERRORS as error:
                        rejections.append(to_rejection(index, error))
                        continue
                    events += record_events
                    record_indices += repeat(index, len(record_events))
            start = stop
        return DecodedBatch(events, record_indices, rejections)


class SourceDeserializer:
    """Deserializes the records of one `source` that has a mapping or a decoder."""

    def __init__(self, source: Source, decoder: EventDecoder) -> None:
        self._mapping, self._event_decoder = SourceMapping(source) if source.is_mapped else None, decoder
        self._is_debezium, self._decoder_name = source.format == "debezium", source.decoder
        self._decode = None if source.decoder is None else _import_decoder(source.decoder)

    def deserialize_record(self, value: bytes | None, tombstone_key: bytes | None) -> list[MappedEvent]:
        if value:
            return self._deserialize_value(value)
        return self._deserialize_tombstone(tombstone_key) if tombstone_key else []

    def _deserialize_value(self, message: bytes) -> list[MappedEvent]:
        if self._decode is None and message.isspace():
            return []
        check_event_size(message, "message")
        if self._mapping is None:
            return [self._event_decoder.decode_event(value) for value in self._call_decoder(message)]
        events: list[MappedEvent] = []
        for value, conversions in self._parse_message(message):
            record = records.to_source_record(value, conversions)
            change = records.parse_debezium_change(record) if self._is_debezium else records.parse_plain_change(record)
            events += [] if change is None else self._mapping.map_change(change)
        msgspec.msgpack.encode(events)  # fails on a lone surrogate, which could be neither stored nor published
        return events

    def _deserialize_tombstone(self, key: bytes) -> list[MappedEvent]:
        """Compaction removes a row's delete record and keeps the tombstone, so a lagging consumer has only `key`."""
        if self._mapping is None or not self._mapping.has_primary_key:
            return []
        try:
            ((value, conversions),) = self._parse_message(key)
        except InvalidEventError, ValueError:
            value, conversions = key.decode(), None  # a key is often plain text
        row = records.to_source_record(self._mapping.to_key_fields(value), conversions, "a tombstone's key")
        return self._mapping.map_deletion(row, None, is_key_only=True)

    def _parse_message(self, message: bytes) -> list[tuple[Any, records.FieldConversions | None]]:
        if self._decode is not None:
            return [(value, {}) for value in self._call_decoder(message)]
        value, conversions = records.parse_payload(message, "after" if self._is_debezium else None)
        return [] if value is None else [(value, conversions)]

    def _call_decoder(self, message: bytes) -> list[Any]:
        assert self._decode is not None
        try:
            result = self._decode(message)
            if isinstance(result, Iterable) and not isinstance(result, Mapping | str | bytes):
                return list(result)
        except UnavailableError:
            raise  # the decoder requests a retry
        except (Exception, SystemExit) as error:
            raise InvalidEventError(f"{self._decoder_name} raised {type(error).__name__}: {error}", "decoder") from None
        return [] if result is None else [result]


def _import_decoder(name: str) -> Callable[[bytes], Any]:
    try:
        function: Callable[[bytes], Any] = pkgutil.resolve_name(name)
    except Exception as error:
        raise NonRetriableError(
            f"cannot load the decoder {name} ({type(error).__name__}: {error}). "
            "Give MODULE:FUNCTION, for a module that is installed or in the current directory."
        ) from None
    if not callable(function):
        raise NonRetriableError(f"the decoder {name} is not a function. Give MODULE:FUNCTION.")
    return function
