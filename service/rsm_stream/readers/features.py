"""Converts the columns of a node table to features: numbers, dates, categories, tags and vectors."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from rsm_stream.errors import RsmError, format_names
from rsm_stream.readers.column_parsers import SECONDS_PER_DAY, NumericColumnParser, is_date, parse_time_column
from rsm_stream.readers.event_batches import Note
from rsm_stream.readers.matrices import convert_rows_to_dicts
from rsm_stream.readers.number_formats import DECIMAL_COMMA_FORMAT, has_value
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import DictionaryArray, ObjectArray, replace_missing_with_none
from rsm_stream.readers.structured import to_cell_text
from rsm_stream.readers.table import Table

MIN_CELL_COUNT_FOR_DUPLICATES = 10  # a categorical column with this many cells has a duplicate

_BOOLEANS = {spelling: word for word in ("true", "false") for spelling in (word.title(), word.upper())}
_NEARLY_UNIQUE_RATIO = 0.9
_MIN_SPARSE_COLUMN_COUNT = 100
_MAX_SPARSE_DENSITY = 0.25
_is_version = re.compile(r"\d\.\d\d?\.\d\d|\d\d\.\d\.\d\d").fullmatch  # 1.2.10
_decode_list = msgspec.json.Decoder(list[str | int | float | None]).decode


class TableFeatures:
    def __init__(
        self, table: Table, columns: Sequence[int], ids: DictionaryArray, options: ReadOptions, keep_zeros: bool
    ) -> None:
        """Infer the kind of each column and parse it.

        Args:
            table: The node table.
            columns: The indices of its feature columns.
            ids: Its id column, for merging the tags of a node with several rows.
            options: Overrides for the inferred kinds and formats.
            keep_zeros: Whether to emit the zeros of sparse columns, which must overwrite stored values.
        """
        self._table = table
        self.columns_by_kind: dict[str, list[int]] = {}
        self._non_numeric_columns: dict[str, DictionaryArray] = {}  # the values are event feature values
        categorical = set(map(table.find_column, options.categorical))
        tag_columns = set(map(table.find_column, options.tags))
        candidates = [column for column in columns if column not in categorical | tag_columns]
        parser = NumericColumnParser(table, candidates, options.decimal_mark)
        numeric = list(filter(parser.is_numeric, candidates))
        self._matrix = parser.parse_columns(numeric, "Correct it, or give the column to --categorical or --ignore.")
        kind = "numbers with decimal commas" if parser.number_format is DECIMAL_COMMA_FORMAT else "numbers"
        self.columns_by_kind[kind] = numeric
        self._names = np.array([table.column_names[column] for column in numeric], object)
        # A missing value is 0 in a sparse column, and omitting its zeros makes word counts ten times faster to read.
        is_sparse = np.count_nonzero(self._matrix, axis=0) <= _MAX_SPARSE_DENSITY * len(self._matrix)
        self._emits_zeros = ~is_sparse | keep_zeros | (len(numeric) < _MIN_SPARSE_COLUMN_COUNT)
        non_numeric = sorted(set(columns).difference(numeric))
        for column, text in zip(non_numeric, table.read_columns(non_numeric), strict=True):
            if column in tag_columns:
                self._add_column("tags", column, _merge_tags_by_node(text, ids))
            elif column in categorical:
                self._add_column("categories", column, _parse_categories(text))
            else:
                self._infer_column_kind(column, text, options)
        name_counts = Counter(table.column_names[column] for column in self.columns)
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            raise RsmError(f"{table.name} has several columns called {format_names(duplicates)}. Rename them.")

    @property
    def columns(self) -> list[int]:
        return [column for columns in self.columns_by_kind.values() for column in columns]

    def iter_warnings(self) -> Iterable[Note]:
        for name in (self._table.column_names[column] for column in self.columns_by_kind.get("categories", ())):
            yield from get_near_duplicate_warnings(name, self._non_numeric_columns[name].values.tolist())

    def read_rows(self, start: int, stop: int) -> list[dict[str, Any]]:
        block = self._matrix[start:stop]
        rows = convert_rows_to_dicts(block, self._emits_zeros | (block != 0), self._names)
        for name, (values, codes) in self._non_numeric_columns.items():
            for row, value in zip(rows, values[codes[start:stop]].tolist(), strict=True):
                row[name] = value
        return rows

    def _infer_column_kind(self, column: int, text: DictionaryArray, options: ReadOptions) -> None:
        """A column with a distinct text in every row, such as a name, does not generalise and is omitted."""
        cells = list(filter(has_value, text.values[:20]))
        if lists := parse_list_column(text):
            self._add_column(lists[0], column, DictionaryArray(lists[1], text.codes))
        elif cells and all(map(is_date, cells)) and not any(map(_is_version, cells)):
            days = parse_time_column(self._table, column, options.date_order)[0] / SECONDS_PER_DAY
            self._add_column("dates", column, DictionaryArray.from_cells(replace_missing_with_none(days)))
        elif cells and (has_duplicates(text) or count_nonempty_cells(text) < MIN_CELL_COUNT_FOR_DUPLICATES):
            self._add_column("categories", column, _parse_categories(text))

    def _add_column(self, kind: str, column: int, values: DictionaryArray) -> None:
        self.columns_by_kind.setdefault(kind, []).append(column)
        self._non_numeric_columns[self._table.column_names[column]] = values


def count_nonempty_cells(text: DictionaryArray) -> int:
    return int(text.count_values()[text.values != ""].sum())


def has_duplicates(text: DictionaryArray) -> bool:
    return bool((text.count_values()[text.values != ""] > 1).any())


def is_nearly_unique(distinct_count: int, cell_count: int) -> bool:
    """Whether few of `cell_count` values are duplicates, as in a column of names."""
    return distinct_count > _NEARLY_UNIQUE_RATIO * cell_count


def normalize_unicode(cell: str) -> str:
    """Return `cell` in NFC, so that precomposed and decomposed (macOS) accents compare equal."""
    return unicodedata.normalize("NFC", cell)


def get_near_duplicate_warnings(column: str, values: Collection[str | None]) -> list[Note]:
    spellings: dict[str, list[str]] = {}
    for value in sorted(set(filter(None, values))):
        spellings.setdefault(unicodedata.normalize("NFKC", value).casefold().strip().rstrip("."), []).append(value)
    for group in spellings.values():
        if len(group) > 1:
            return [Note.create_warning(f"{format_names(group)} in column {column!r} look alike, and are kept apart")]
    return []


def parse_list_column(text: DictionaryArray) -> tuple[str, ObjectArray] | None:
    """Parse lists of text, or of integers with varying length, as "tags", and other lists as "vectors"."""
    try:
        # Python writes its lists with single quotes.
        cells = (cell.replace("'", '"') if cell.startswith("['") else cell for cell in text.values)
        lists = [_decode_list(cell) if has_value(cell) else None for cell in cells]
    except msgspec.MsgspecError:
        return None
    if not (lengths := {len(items) for items in lists if items}):
        return None
    all_items = [item for items in lists if items for item in items]
    discrete_items = {item for item in all_items if type(item) is not float or item.is_integer()}
    has_fractions = any(type(item) is float and item not in discrete_items for item in all_items)
    if str not in map(type, discrete_items) and (len(lengths) == 1 or has_fractions):
        return "vectors", _to_object_array(lists)
    return "tags", _to_object_array([items and list(filter(None, map(to_cell_text, items))) for items in lists])


def _parse_categories(text: DictionaryArray) -> DictionaryArray:
    categories = [_BOOLEANS.get(cell, normalize_unicode(cell)) or None for cell in text.values]
    return DictionaryArray(_to_object_array(categories), text.codes)


def _merge_tags_by_node(text: DictionaryArray, ids: DictionaryArray) -> DictionaryArray:
    """Collect each node's tags, which may be in one cell or in several rows, in its last row."""
    cells = (normalize_unicode(cell).strip("[]") for cell in text.values)
    tags_by_code = [[tag.strip(" '\"") for tag in re.split(r"[,;|]", cell)] for cell in cells]
    tags: list[list[str]] = [[] for _ in ids.values]
    for node, code in zip(ids.codes.tolist(), text.codes.tolist(), strict=True):
        tags[node] += filter(None, tags_by_code[code])
    last_rows = np.zeros(len(tags), np.int64)
    last_rows[ids.codes] = np.arange(len(ids.codes))
    is_last_row = last_rows[ids.codes] == np.arange(len(ids.codes))
    return DictionaryArray(_to_object_array([*tags, None]), np.where(is_last_row, ids.codes, -1))


def _to_object_array(values: list[Any]) -> ObjectArray:
    return np.fromiter(values, object, len(values))
