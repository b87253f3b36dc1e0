"""A graph's edges as column arrays, independent of the file format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsm_stream.events import Edge, Event, Node
from rsm_stream.numeric.arrays import Doubles, Ints, Longs
from rsm_stream.readers.event_batches import FileBatch, Note
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import DictionaryArray, ObjectArray, replace_missing_with_none

EDGE_FIELDS = ("src", "dst", "weight", "ts", "type", "key")
DEFAULT_DIRECTED_TYPE = "directed"  # the type of an untyped directed edge: direction is a property of the type
DEFAULT_NODE_TYPE = "node"  # the default type of the nodes that link columns connect

_EVENTS_PER_BATCH = 20_000


@dataclass
class EdgeList:
    """A column is None if it has no values. Otherwise a missing value is NaN or ''."""

    name: str
    ids: ObjectArray
    endpoints: Ints  # (edge_count, 2) indices into `ids`
    weights: Doubles | None = None
    times_s: Doubles | None = None
    types: ObjectArray | None = None
    keys: ObjectArray | None = None
    node_types: ObjectArray | None = None  # parallel to `ids`
    directed_types: list[str] = field(default_factory=list)
    link_types: list[str] = field(default_factory=list)
    endpoint_columns: list[str] = field(default_factory=list)
    is_one_based: bool = False  # Matrix Market numbers nodes from 1
    duplicate_link_count: int = 0
    duplicate_description: str = "either way round"  # how duplicate rows of an edge are related, for the summary
    notes: list[Note] = field(default_factory=list)

    @cached_property
    def node_ids(self) -> set[str]:
        return set(self.ids.tolist())

    def set_directed(self) -> None:
        self.types = _fill_if_none(self.types, len(self.endpoints))
        self.types[self.types == ""] = DEFAULT_DIRECTED_TYPE
        self.directed_types = list(dict.fromkeys(self.types.tolist()))

    def assign_node_types(self, options: ReadOptions) -> None:
        if default := get_default_node_type(options):
            self.node_types = np.full(len(self.ids), options.dst_type or default, object)
            self.node_types[self.endpoints[:, 0]] = default

    def add_link_column(self, name: str, column: DictionaryArray) -> None:
        """Add a node of type `name` for each value of `column`, and link it to the source node of its rows."""
        has_value = column.values != ""
        rows = np.flatnonzero(has_value[column.codes])
        nodes = (len(self.ids) + np.cumsum(has_value) - 1)[column.codes[rows]]
        links = np.column_stack((self.endpoints[rows, 0], nodes)).astype(np.int32)
        self.endpoints = np.concatenate((self.endpoints, links))
        value_count, prior_edge_count = np.count_nonzero(has_value), len(self.endpoints) - len(rows)
        self.node_types = np.append(_fill_if_none(self.node_types, len(self.ids)), np.full(value_count, name, object))
        self.ids = np.append(self.ids, f"{name}:" + column.values[has_value])
        self.types = np.append(_fill_if_none(self.types, prior_edge_count), np.full(len(rows), name, object))
        self.link_types.append(name)
        self.duplicate_link_count += len(rows) - len(np.unique(self.endpoints[prior_edge_count:].view(np.int64)))
        if self.keys is not None:
            self.keys = np.append(self.keys, np.full(len(rows), "", object))
        if self.times_s is not None:
            self.times_s = np.append(self.times_s, self.times_s[rows])
        if self.weights is not None:  # a link gets the median weight, which is in the table's unit
            positive = self.weights[self.weights > 0]
            self.weights = np.append(self.weights, np.full(len(rows), np.median(positive) if len(positive) else 1))

    def get_notes(self) -> list[Note]:
        return self.notes

    def iter_node_batches(self) -> Iterator[FileBatch]:
        """Yield events for the nodes that have a type, or no edge that would create them."""
        types = _fill_if_none(self.node_types, len(self.ids))
        nodes = np.flatnonzero((types != "") | (np.bincount(self.endpoints.ravel(), minlength=len(self.ids)) == 0))
        for rows in _iter_batches(nodes):
            pairs = zip(self.ids[rows].tolist(), types[rows].tolist(), strict=True)
            yield FileBatch([Node(id=node_id, type=name or None) for node_id, name in pairs], lambda _: self.name)

    def argsort_by_time(self) -> Longs:
        return np.arange(len(self.endpoints)) if self.times_s is None else np.argsort(self.times_s, kind="stable")

    def iter_edge_batches(self) -> Iterator[FileBatch]:
        for rows in _iter_batches(self.argsort_by_time()):
            columns = (self.weights, self.times_s, self.types, self.keys)
            optional = (_select_optional(column, rows) for column in columns)
            fields = zip(*self.ids[self.endpoints[rows].T].tolist(), *optional, strict=False)
            events: list[Event] = [Edge(src=s, dst=d, weight=w, ts=ts, type=t, key=k) for s, d, w, ts, t, k in fields]
            yield FileBatch(events, lambda _: self.name)


def get_default_node_type(options: ReadOptions) -> str | None:
    return options.node_type or (DEFAULT_NODE_TYPE if options.link_column or options.dst_type else None)


def _fill_if_none(column: ObjectArray | None, length: int) -> ObjectArray:
    return np.full(length, "", object) if column is None else column


def _iter_batches(rows: Longs) -> Iterator[Longs]:
    return (rows[start : start + _EVENTS_PER_BATCH] for start in range(0, len(rows), _EVENTS_PER_BATCH))


def _select_optional(column: NDArray[Any] | None, rows: Longs) -> Sequence[Any] | Iterator[None]:
    return repeat(None) if column is None else list(replace_missing_with_none(column[rows]).tolist())


def derive_edge_keys(edges: EdgeList, type_codes: Ints) -> ObjectArray | None:
    """Return the keys of `edges`, adding keys to parallel rows so that their weights sum.

    A key is derived from its row's values, so resending a file is idempotent and a later file adds to it. A reversed
    row with the same weight and time is the same edge, and gets the same key. `type_codes` has each row's type.
    """
    rows = np.arange(len(edges.endpoints)) if edges.keys is None else np.flatnonzero(edges.keys == "")
    src, dst = edges.endpoints[rows].T.astype(np.int64)
    pairs = np.minimum(src, dst) * len(edges.ids) + np.maximum(src, dst)
    if edges.times_s is None:
        duplicates = _find_duplicates(pairs)
        rows, pairs, src, dst = rows[duplicates], pairs[duplicates], src[duplicates], dst[duplicates]
    attributes = [column[rows] for column in (edges.times_s, edges.weights) if column is not None]
    bits = [column.view(np.int64) for column in attributes]  # NaN then equals NaN
    _, ranks = _rank_equal_rows(pairs, src > dst, type_codes[rows], *bits)
    needs_key = np.ones(len(rows), np.bool_)
    if edges.times_s is None:  # a pair's first edge gets no key, so a `delete_edge` without a key matches it
        first, _ = _rank_equal_rows(pairs, type_codes[rows])
        needs_key = np.any([ranks > 0, *(column != column[first] for column in bits)], axis=0)
    if not needs_key.any():
        return edges.keys
    keys = _fill_if_none(edges.keys, len(edges.endpoints))
    key_format = "%.15g/" * len(attributes) + "%d"
    key_parts = (column[needs_key].tolist() for column in (*attributes, ranks + 1))
    keys[rows[needs_key]] = [key_format % parts for parts in zip(*key_parts, strict=True)]
    return keys


def _find_duplicates(values: Longs) -> Longs:
    """Return the indices of the values that occur more than once."""
    order = np.argsort(values)
    equals_next = np.diff(values[order]) == 0
    indices: Longs = order[np.append(equals_next, False)[: len(order)] | np.append(False, equals_next)[: len(order)]]
    return np.sort(indices)


def _rank_equal_rows(*columns: NDArray[Any]) -> tuple[Longs, Longs]:
    """For each row, return the first row that equals it in every column, and its rank among those rows."""
    order = np.lexsort(columns)
    indices = np.arange(len(order))
    starts = np.any([column[order] != column[np.roll(order, 1)] for column in columns], axis=0)
    start = np.maximum.accumulate(np.where(starts, indices, 0))
    first, ranks = np.empty_like(order), np.empty_like(order)
    first[order], ranks[order] = order[start], indices - start
    return first, ranks
