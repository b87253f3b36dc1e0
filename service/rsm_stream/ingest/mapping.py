"""Maps a row change to events, with a source's edge, node and label rules.

A rule's values are templates such as "card:{card.id}", in which braces name a record's fields.
"""

import difflib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from string import Formatter
from typing import Any, NamedTuple

import msgspec

from rsm_stream.errors import InvalidEventError, RsmError
from rsm_stream.events import DeleteNode, Edge, Event, Label, Node
from rsm_stream.ingest.decoder import EventDecoder
from rsm_stream.ingest.records import DEBEZIUM_UNAVAILABLE_VALUE, RowChange, SourceRecord
from rsm_stream.ingest.values import (
    FIELD_FORMATS,
    Conversion,
    decode_decimal,
    is_base64,
    to_event_time,
    to_feature,
    to_number,
    to_text,
)
from rsm_stream.settings import EdgeRule, LabelRule, NodeRule, Source, to_name_sequence

log = logging.getLogger(__name__)

_ABSENT = object()


class MissingFieldError(InvalidEventError):
    """The record lacks a field that a rule names."""


class UnavailableFieldError(InvalidEventError):
    """The change omits the value of a field that it did not modify."""


class TemplateField:
    def __init__(self, name: str, format_name: str, optional: bool) -> None:
        if not name:
            raise ValueError("{} names no field")
        self.name, self.conversion, self._path, self._optional = (
            name,
            _get_conversion(format_name),
            name.split("."),
            optional,
        )

    def read_value(self, record: SourceRecord, to_target_type: Conversion) -> Any:
        """Return the field of `record`, converted by `to_target_type`, or None if it is null or empty."""
        value = record.fields.get(self.name, _ABSENT)
        if value is _ABSENT:
            value = self._read_nested_value(record.fields)
        if value is None or value == "":
            return None
        if value == DEBEZIUM_UNAVAILABLE_VALUE:
            raise UnavailableFieldError(f"{self.name}: the change leaves it out. Give the table REPLICA IDENTITY FULL")
        try:
            if type(value) is dict and value.keys() == {"scale", "value"}:
                return to_target_type(decode_decimal(value["scale"], value["value"]))  # Debezium's VariableScaleDecimal
            convert = (record.conversions and record.conversions.get(self.name)) or self.conversion
            return to_target_type(convert(value) if convert else value)
        except ValueError as error:
            raise InvalidEventError(f"{self.name}: {value!r:.60} {error}") from None

    def _read_nested_value(self, fields: Mapping[str, Any]) -> Any:
        value: Any = fields
        for part in self._path:
            if value is None:
                break
            if not isinstance(value, Mapping) or part not in value:
                if self._optional:
                    return None
                raise MissingFieldError(f"{self.name}: the record has no such field{_format_hint(part, value)}")
            value = value[part]
        return value


class FieldTemplate:
    """A parsed template. Invalid `text` raises ValueError. With `optional`, a missing field reads as null."""

    def __init__(self, text: str, optional: bool = False) -> None:
        self.text = text
        self._parts: list[str | TemplateField] = []
        for literal, name, format_name, _ in Formatter().parse(text):
            self._parts += [literal] if literal else []
            self._parts += [] if name is None else [TemplateField(name.strip(), format_name or "", optional)]
        self.fields = [part for part in self._parts if isinstance(part, TemplateField)]
        self.field_names = frozenset(field.name for field in self.fields)
        self._only_field = self.fields[0] if len(self._parts) == len(self.fields) == 1 else None

    def read_value(self, record: SourceRecord, to_target_type: Conversion = to_text) -> Any:
        """Return the filled template, converted by `to_target_type`, or None if any of its fields is null or empty."""
        if self._only_field is not None:
            return self._only_field.read_value(record, to_target_type)
        texts = [part if isinstance(part, str) else part.read_value(record, to_text) for part in self._parts]
        if None in texts:
            return None
        try:
            return to_target_type("".join(texts))
        except ValueError as error:
            raise InvalidEventError(f"{self.text}: {''.join(texts)!r:.60} {error}") from None


def _get_conversion(name: str) -> Conversion | None:
    if scale := re.fullmatch(r"decimal\((-?\d{1,3})\)", name := name.strip()):
        return partial(decode_decimal, int(scale[1]))
    if name and name not in FIELD_FORMATS:
        raise ValueError(f":{name} is not one of the formats {', '.join(FIELD_FORMATS)} and decimal(SCALE)")
    return FIELD_FORMATS.get(name)


def _format_hint(name: str, fields: Any) -> str:
    if not isinstance(fields, Mapping):
        return ""
    if fields.keys() >= {"op", "after"}:
        return '. It looks like a Debezium change: set format = "debezium"'
    names = {str(key).lower(): key for key in fields}
    return "".join(
        f". Did you mean {names[match_name]}?" for match_name in difflib.get_close_matches(name.lower(), names, 1)
    )


def parse_template(setting: str, text: str, optional: bool = False, needs_field: bool = False) -> FieldTemplate:
    try:
        template = FieldTemplate(text, optional)
    except ValueError as error:
        raise ValueError(f'{setting} = "{text}": {error}') from None
    if needs_field and not template.fields:
        raise ValueError(f'{setting} = "{text}" names no field; a field goes in braces, as in "{{{text}}}"')
    return template


class _RuleMapper:
    def __init__(
        self, rule: EdgeRule | NodeRule | LabelRule, field_settings: tuple[str, ...], other_settings: tuple[str, ...]
    ):
        texts = {name: getattr(rule, name) for name in (*field_settings, *other_settings)}
        self.templates = {
            name: parse_template(name, text, rule.optional, name in field_settings)
            for name, text in texts.items()
            if isinstance(text, str)
        }

    def _read_setting(self, name: str, record: SourceRecord, *conversion: Any) -> Any:
        template = self.templates.get(name)
        return template and template.read_value(record, *conversion)

    def _build_event[Built: Event](self, event_type: type[Built], **fields: Any) -> Built:
        try:
            return msgspec.convert(fields, event_type)
        except msgspec.ValidationError:
            event = {"op": event_type.__struct_config__.tag, **fields}
            (rejection,) = EventDecoder().decode_objects([event]).rejections
            # msgspec gives the path of the invalid field only in its message.
            reason = rejection.reason
            names = (name for name in self.templates if f"`{name}`" in reason or reason.startswith(name))
            prefix = "".join(f"{self.templates[name].text}: " for name in names)
            raise InvalidEventError(prefix + reason, rejection.code) from None


class EdgeMapper(_RuleMapper):
    def __init__(self, rule: EdgeRule) -> None:
        super().__init__(rule, ("src", "dst", "key", "weight", "ts"), ("type", "src_type", "dst_type"))
        self._weight = None if isinstance(rule.weight, str) else rule.weight

    def map_upsert(self, row: SourceRecord, ts: Any, row_key: str | None) -> Iterator[Event]:
        src, dst = self._read_setting("src", row), self._read_setting("dst", row)
        if src is None or dst is None:
            return
        weight, row_ts = self._read_setting("weight", row, to_number), self._read_setting("ts", row, to_event_time)
        weight, ts = self._weight if weight is None else weight, ts if row_ts is None else row_ts
        type_name, key = self._read_setting("type", row), row_key or self._read_setting("key", row)
        yield self._build_event(Edge, src=src, dst=dst, type=type_name, key=key, weight=weight, ts=ts)
        for node_id, setting in ((src, "src_type"), (dst, "dst_type")):
            if (node_type := self._read_setting(setting, row)) is not None:
                yield self._build_event(Node, id=node_id, type=node_type, transient=True, ts=ts)


class _LabelRuleMapper(_RuleMapper):
    def __init__(self, rule: NodeRule | LabelRule, other_settings: tuple[str, ...] = ()) -> None:
        if rule.classes is not None and rule.label is None:
            raise ValueError("classes needs a label, whose values it translates")
        is_translated = rule.classes is not None
        super().__init__(rule, ("id", "label") if is_translated else ("id",), ("label", *other_settings))
        self._classes = rule.classes

    def _read_label(self, row: SourceRecord) -> str | None:
        label: str | None = self._read_setting("label", row)
        return label if self._classes is None or label is None else self._classes.get(label)


class NodeMapper(_LabelRuleMapper):
    def __init__(self, rule: NodeRule, primary_key: frozenset[str], may_hide_decimals: bool) -> None:
        super().__init__(rule, ("type",))
        texts = rule.features
        if not isinstance(texts, dict):
            texts = {name.strip("{}").partition(":")[0]: f"{{{name.strip('{}')}}}" for name in texts}
        self._features = {
            name: parse_template(f"features.{name}", text, needs_field=True) for name, text in texts.items()
        }
        self._transient, self._may_hide_decimals = rule.transient or None, may_hide_decimals
        self._is_row_node = self.templates["id"].field_names == primary_key
        if rule.on_delete == "delete" and not self._is_row_node:
            raise ValueError('on_delete = "delete" needs an id that is made of the primary_key')
        self._deletes_node = self._is_row_node and rule.on_delete != "keep"
        self._warned_features: set[str] = set()

    def map_upsert(self, change: RowChange, ts: Any) -> Iterator[Event]:
        row = change.after
        if row is None or (node_id := self._read_setting("id", row)) is None:
            return
        type_name, features, label = (
            self._read_setting("type", row),
            dict(self._read_features(row)) or None,
            self._read_label(row),
        )
        yield self._build_event(
            Node, id=node_id, type=type_name, features=features, label=label, transient=self._transient, ts=ts
        )
        if label is None and change.is_update and self._had_label(node_id, change.before):
            yield self._build_event(Label, id=node_id, label=None, ts=ts)

    def map_deletion(self, row: SourceRecord, ts: Any) -> Iterator[Event]:
        if self._deletes_node and (node_id := self._read_setting("id", row)) is not None:
            yield self._build_event(DeleteNode, id=node_id, ts=ts)

    def _had_label(self, node_id: str, before: SourceRecord | None) -> bool:
        """Whether this row set the node's label. A node with several rows may have its label from another row."""
        if before is None:
            return self._is_row_node and "label" in self.templates
        return self._read_label(before) is not None and self._read_setting("id", before) == node_id

    def _read_features(self, row: SourceRecord) -> Iterator[tuple[str, Any]]:
        """Skip the features that `row` omits, so that they keep their values."""
        for name, template in self._features.items():
            try:
                value = template.read_value(row, to_feature)
            except UnavailableFieldError:
                continue
            except MissingFieldError as error:
                if name not in self._warned_features:
                    self._warned_features.add(name)
                    log.warning("leaving out a feature where it is absent; %s", error)
                continue
            is_untyped = self._may_hide_decimals and row.conversions is None and not template.fields[0].conversion
            if is_untyped and isinstance(value, str) and value.endswith("=") and is_base64(value):
                field = template.fields[0].name
                raise InvalidEventError(
                    f"{field}: {value!r} looks like a decimal in base64. "
                    f"Give its scale, as in {{{field}:decimal(2)}}, or write {{{field}:text}}"
                )
            yield name, value


class LabelMapper(_LabelRuleMapper):
    def map_upsert(self, row: SourceRecord, ts: Any) -> Iterator[Event]:
        if (node_id := self._read_setting("id", row)) is not None:
            yield self._build_event(Label, id=node_id, label=self._read_label(row), ts=ts)

    def map_deletion(self, row: SourceRecord, ts: Any) -> Iterator[Event]:
        try:
            node_id = self._read_setting("id", row)
        except MissingFieldError:
            node_id = None
        if node_id is None:
            raise InvalidEventError(
                f"{self.templates['id'].text}: the deleted row does not hold it, so its label cannot be retracted. "
                "Give the table REPLICA IDENTITY FULL"
            )
        yield self._build_event(Label, id=node_id, label=None, ts=ts)

    def map_id_change(self, before: SourceRecord, after: SourceRecord, ts: Any) -> Iterator[Event]:
        if self._read_setting("id", before) not in (None, self._read_setting("id", after)):
            yield from self.map_deletion(before, ts)


class RowEdges(NamedTuple):
    """The complete current edges of the row with `key`. The ingestor looks up its previous edges in the graph."""

    key: str
    types: Sequence[str] | None  # the possible types of the row's edges; None is any
    edges: Sequence[Edge]


MappedEvent = Event | RowEdges


class SourceMapping:
    """All the rules of `source`. An invalid rule raises RsmError."""

    def __init__(self, source: Source) -> None:
        self._topic, names = source.topic, to_name_sequence(source.primary_key)
        is_debezium = source.format == "debezium"
        try:
            _validate_source(source)
            self._primary_key = [parse_template("primary_key", f"{{{name.strip('{}')}}}") for name in names]
            self._ts = None if source.ts is None else parse_template("ts", source.ts, needs_field=True)
            key_names = frozenset(field.name for part in self._primary_key for field in part.fields)
            self._edges = _build_mappers("edge", source.edge, EdgeMapper)
            self._nodes = _build_mappers("node", source.node, lambda rule: NodeMapper(rule, key_names, is_debezium))
            self._labels = _build_mappers("label", source.label, LabelMapper)
        except ValueError as error:
            raise RsmError(f"the source {source.topic}: {error}.") from None
        types = [rule.type or "" for rule in source.edge]
        self._edge_types = None if any("{" in name for name in types) else sorted(set(types))

    @property
    def has_primary_key(self) -> bool:
        return bool(self._primary_key)

    def map_change(self, change: RowChange) -> list[MappedEvent]:
        before, after, changed_at = change.before, change.after, change.ts
        if after is None:
            assert before is not None
            return self.map_deletion(before, changed_at)
        row_ts = self._ts and self._ts.read_value(after, to_event_time)
        ts, key = changed_at if row_ts is None else row_ts, self._read_row_key(after)
        items: list[MappedEvent] = []
        if before is not None and self._read_row_key(before) != key:
            items += self.map_deletion(before, changed_at)
        elif before is not None:
            items += (event for mapper in self._labels for event in mapper.map_id_change(before, after, ts))
        # Edges come first, since a window deletes a transient node that has none.
        events = [event for mapper in self._edges for event in mapper.map_upsert(after, ts, key)]
        if key is not None and self._edges:
            items.append(RowEdges(key, self._edge_types, [event for event in events if type(event) is Edge]))
        items += events
        items += (event for mapper in self._nodes for event in mapper.map_upsert(change, ts))
        items += (event for mapper in self._labels for event in mapper.map_upsert(after, ts))
        return items

    def map_deletion(self, row: SourceRecord, ts: Any, is_key_only: bool = False) -> list[MappedEvent]:
        if (key := self._read_row_key(row)) is None:
            raise InvalidEventError(
                "__deleted: the row is deleted, and the source has no primary_key to tell which it is"
            )
        items: list[MappedEvent] = [RowEdges(key, self._edge_types, ())] if self._edges else []
        for mapper in self._labels:
            if not is_key_only or mapper.templates["id"].field_names <= row.fields.keys():
                items += mapper.map_deletion(row, ts)
        items += (event for mapper in self._nodes for event in mapper.map_deletion(row, ts))
        return items

    def to_key_fields(self, key: Any) -> Any:
        """Return a record's `key` as named fields. It may be the bare value of a single-field primary key."""
        is_bare = len(self._primary_key) == 1 and not isinstance(key, dict)
        return {self._primary_key[0].fields[0].name: key} if is_bare else key

    def _read_row_key(self, row: SourceRecord) -> str | None:
        if not self._primary_key:
            return None
        values = [part.read_value(row) for part in self._primary_key]
        if None in values:
            raise InvalidEventError(f"{self._primary_key[values.index(None)].text}: the primary key is null or empty")
        return "/".join([self._topic, *(value.replace("%", "%25").replace("/", "%2F") for value in values)])


def _validate_source(source: Source) -> None:
    if not (source.edge or source.node or source.label):
        raise ValueError("format, primary_key and ts need a [[source.edge]], [[source.node]] or [[source.label]] rule")
    if source.format == "debezium" and not source.primary_key:
        raise ValueError('Debezium changes need the table\'s key, such as primary_key = "id"')
    if source.primary_key and any(rule.key is not None for rule in source.edge):
        raise ValueError("the primary_key is already the key of a row's edges, so remove key from [[source.edge]]")


def _build_mappers[Rule, Mapper](
    rule_kind: str, rules: Sequence[Rule], build_mapper: Callable[[Rule], Mapper]
) -> list[Mapper]:
    mappers = []
    for number, rule in enumerate(rules, 1):
        try:
            mappers.append(build_mapper(rule))
        except ValueError as error:
            raise ValueError(f"in {rule_kind} rule {number}, {error}") from None
    return mappers
