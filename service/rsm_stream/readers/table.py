"""Locates the table in a `RawTable`: its first row, its column names and its data rows."""

import difflib
import re
from collections.abc import Collection, Sequence

import numpy as np

from rsm_stream.errors import RsmError, format_names
from rsm_stream.numeric.arrays import Longs
from rsm_stream.readers.number_formats import has_value, is_number
from rsm_stream.readers.raw_table import DictionaryArray, RawTable, Row

_HEAD_ROW_COUNT, _MAX_HEAD_CELL_COUNT = 1_000, 100_000
_MAX_TITLE_ROW_COUNT = 50
_COMMENT_PREFIXES = ("#", "%", "```", "sep=")  # the third is a Markdown code fence
_NULL_MARKERS = frozenset({"NULL", "null", "NaN", "nan", "NA", "N/A", "n/a", "#N/A", "<NA>", "None", "\\N"})
# Each row's length up to its last non-empty cell. It is 0 for comments, horizontal rules and repeated headers.
_ROW_LENGTHS_QUERY = r"""SELECT CASE
    WHEN unicode(first) IN (ord('#'), ord('%'), ord('`'))
        AND (regexp_matches(first, '^([#%]+(\s|$)|```)') OR len(cells) = 1 AND $is_wide OR $has_numeric_ids) THEN 0
    WHEN unicode(first) IN (ord(''), ord('-'), ord('='))
        AND regexp_full_match(array_to_string(cells, ''), '[-=:+]{3,}') THEN 0
    WHEN first IN ($first, chr(65279) || $first) AND coalesce(cells[2], '') = $second THEN 0
    WHEN cells[-1] <> '' THEN len(cells)
    ELSE coalesce(list_max(list_transform(cells, lambda cell, ordinal: CASE WHEN cell <> '' THEN ordinal END)), 0)
    END::INTEGER FROM (SELECT cells, cells[1] AS first FROM raw_rows)"""


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case and without punctuation."""
    return "".join(re.findall(r"[^\W_]+", name.casefold())) or name


class Table:
    def __init__(
        self, raw_table: RawTable, header: str, known_names: Collection[str], node_ids: Collection[str] | None = None
    ) -> None:
        """Detect the title rows, header and data rows.

        Args:
            raw_table: The rows as read.
            header: Whether there is a header: "yes", "no" or "auto".
            known_names: Column names that identify a row as the header.
            node_ids: Ids that identify a row as data.
        """
        self.raw_table, self.name, self.layout = raw_table, raw_table.name, raw_table.layout
        self._column_cache: dict[int, DictionaryArray] = {}
        self.row_indices: Longs
        head = self._read_head_rows()
        if raw_table.column_names is None:
            names = self._detect_layout(head, header, {*map(normalize_column_name, known_names)}, node_ids)
        else:
            names, self.row_indices = list(raw_table.column_names), np.arange(len(raw_table))
            self.has_header = names != [str(number) for number in range(len(names))]
        self.unnamed_columns = {column for column, name in enumerate(names) if self.has_header and name in ("", "#")}
        self.column_names = [name or str(column + 1) for column, name in enumerate(names)]
        self._normalized_names = [normalize_column_name(name) for name in self.column_names]
        data_rows = set(self.row_indices[:_HEAD_ROW_COUNT].tolist())
        self.head_rows = [row for number, row in enumerate(head) if number in data_rows]

    def find_column(self, name: str | None) -> int | None:
        """Return the index of the column with this name, or else with this 1-based number."""
        if name is None:
            return None
        if self.column_names.count(name) == 1:
            return self.column_names.index(name)
        if (count := self._normalized_names.count(normalize_column_name(name))) > 1:
            raise RsmError(f"{self.name} has {count} columns called {name!r}. Rename one.")
        if count:
            return self._normalized_names.index(normalize_column_name(name))
        return int(name) - 1 if name.isdecimal() and 0 < int(name) <= len(self.column_names) else None

    def find_first_column(self, names: Sequence[str], candidate_columns: Collection[int]) -> int | None:
        return next((column for column in map(self.find_column, names) if column in candidate_columns), None)

    def sample_column(self, column: int) -> list[str]:
        return [row[column] for row in self.head_rows if column < len(row) and row[column]]

    @property
    def is_ragged(self) -> bool:
        return len(set(map(_get_length, self.head_rows))) > 2

    def read_columns(self, columns: Sequence[int]) -> list[DictionaryArray]:
        missing = [column for column in columns if column not in self._column_cache]
        encoded = self.raw_table.iter_encoded_columns(missing, self.row_indices)
        self._column_cache.update(zip(missing, encoded, strict=True))
        return [self._column_cache[column] for column in columns]

    def read_column(self, column: int) -> DictionaryArray:
        return self.read_columns([column])[0]

    def format_row_location(self, index: int) -> str:
        """Format the file name, row number and cells of the data row at `index`."""
        (cells,) = self.raw_table.read_rows(row := int(self.row_indices[index]), row + 1)
        return f"{self.name}, row {row + 1:,} ({format_names([cell[:40] for cell in cells[: _get_length(cells)]])})"

    def validate_ids(self, ids: DictionaryArray, columns: Sequence[int]) -> None:
        """Raise if an id is missing or was rounded by a spreadsheet, either of which would merge distinct nodes."""
        texts = ids.values.tolist()
        if self.raw_table.columns_by_role:  # ids from a graph format are literal
            texts = [text for text in texts if not text]
        missing = _find_missing_id(texts)
        if (invalid_id := _find_rounded_id(texts) if missing is None else missing) is None:
            return
        index = ids.find_first_row(invalid_id) or 0
        name = self.column_names[columns[np.ravel(ids.values[ids.codes[index]]).tolist().index(invalid_id)]]
        location = self.format_row_location(index)
        if missing is not None:
            raise RsmError(f"{location} has no node id in column {name!r}. Fill it in, or remove the row.")
        raise RsmError(
            f"{location} has {invalid_id!r} in column {name!r}, which is a long id that a spreadsheet has rounded. "
            "Export the table again, with that column as text."
        )

    def validate_lengths(self, texts: DictionaryArray, description: str, max_length: int) -> None:
        if len(longest := max(texts.values, key=len, default="")) > max_length:
            location = self.format_row_location(texts.find_first_row(longest) or 0)
            raise RsmError(f"{location} has {description} of over {max_length:,} characters.")

    def _read_head_rows(self) -> list[Row]:
        rows = self.raw_table.read_rows(0, 2 * _MAX_TITLE_ROW_COUNT)
        if max(map(len, rows), default=0) * _HEAD_ROW_COUNT <= _MAX_HEAD_CELL_COUNT:
            rows = self.raw_table.read_rows(0, _HEAD_ROW_COUNT)
        width = max(map(len, rows), default=0)
        return [row + [""] * (max(width, 2) - len(row)) for row in rows]

    def _detect_layout(
        self, head: list[Row], header: str, known_names: Collection[str], node_ids: Collection[str] | None
    ) -> list[str]:
        """Set `row_indices` and `has_header`, and return the column names."""
        title_count = _count_title_rows(head, known_names, node_ids or ())
        rows = [row for row in head[title_count:] if any(row) and not _is_comment(row)]
        first = head[title_count] if title_count < len(head) else None
        if first and _is_comment(first) and _has_known_name(first, known_names):
            rows.insert(0, first)
        elif title_count and rows and header != "no" and self._is_row_number_header(head[title_count - 1], rows[0]):
            title_count, header = title_count - 1, "yes"
            rows.insert(0, head[title_count])
        if not rows:
            raise RsmError(f"{self.name} is empty.")
        self.has_header = header == "yes" or (header == "auto" and self._is_header(rows, known_names, node_ids))
        width = max(_get_length(row) for row in (rows[:1] if self.has_header else rows))
        first_row = head.index(rows[0], title_count) + self.has_header
        has_numeric_ids = 2 * sum(row[0].isdecimal() for row in rows) > len(rows)  # then no id has a comment prefix
        self._select_data_rows(first_row, width, rows[0] if self.has_header else None, has_numeric_ids)
        self.layout += ", with a header" if self.has_header else ", no header"
        self.layout += f", {title_count} title row(s) skipped" if title_count else ""
        return rows[0][:width] if self.has_header else [""] * width

    def _is_row_number_header(self, row: Row, next_row: Row) -> bool:
        """Whether # is the name of a row number column, as in a spreadsheet, and not a comment prefix."""
        return row[0] == "#" and self.raw_table.separator != " " and _get_length(row) == _get_length(next_row) > 1

    def _select_data_rows(self, first_row: int, width: int, header: Row | None, has_numeric_ids: bool) -> None:
        first, second = header[:2] if header else (None, None)
        (row_lengths,) = self.raw_table.fetch_arrays(
            _ROW_LENGTHS_QUERY, first=first, second=second, is_wide=width > 1, has_numeric_ids=has_numeric_ids
        )
        row_lengths[:first_row] = 0
        self.row_indices = np.flatnonzero(row_lengths)
        for index in np.flatnonzero(row_lengths[self.row_indices] > width)[:1].tolist():
            raise RsmError(
                f"{self.format_row_location(index)} has more than the table's {width} columns. "
                f"Put quotes around a value that holds {self.raw_table.separator!r}."
            )

    def _is_header(self, rows: list[Row], known_names: Collection[str], node_ids: Collection[str] | None) -> bool:
        first, rest = rows[0], rows[1:]
        text_cells = {column: cell for column, cell in enumerate(first) if has_value(cell) and not is_number(cell)}
        if not text_cells:
            return _is_range_header(first) and not any(map(_is_range_header, rest)) and _get_length(first) > 3
        if _has_known_name(first, known_names):
            return True
        column_cells = {column: [cell for row in rest if (cell := row[column])] for column in text_cells}
        if any(len(cells) > 1 and all(map(is_number, cells)) for cells in column_cells.values()):
            return True
        # Ids and classes recur in their column, or at least match the pattern of its cells. Column names do neither.
        if any(text in column_cells[column] for column, text in text_cells.items()):
            return False
        if all(_mask_digits(text) in map(_mask_digits, column_cells[column]) for column, text in text_cells.items()):
            return False
        if node_ids is not None:
            return not any(cell in node_ids for cell in (first[0], *text_cells.values()))
        if any(is_number(cell) for cell in first if cell):
            return False
        query = "SELECT count(*) FROM raw_rows WHERE list_has_any(cells, $words::VARCHAR[])"
        return bool(self.raw_table.fetch_rows(query, words=list(text_cells.values()))[0][0] == 1)


def validate_column_name(flag: str, name: str, tables: Sequence[Table]) -> None:
    """Raise if `name`, the value of `flag`, is a column of none of `tables`."""
    if all(table.find_column(name) is None for table in tables):
        names = [name for table in tables for name in table.column_names]
        suggestion = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, names, 1))
        available = "; ".join(f"{table.name} has {format_names(table.column_names)}" for table in tables)
        raise RsmError(f"{flag} {name!r} names no column: {available or 'give --nodes or --labels'}.{suggestion}")


def _find_missing_id(ids: list[str]) -> str | None:
    """A null marker may be a real id (NA is Namibia), unless every other id contains a digit."""
    if "" in ids:
        return ""
    if not (markers := _NULL_MARKERS.intersection(ids)) or len(markers) == len(ids):
        return None
    return min(markers) if all(text in markers or re.search(r"\d", text) for text in ids) else None


def _find_rounded_id(ids: list[str]) -> str | None:
    if "E+" not in "".join(ids):
        return None
    return next((text for text in ids if re.fullmatch(r"\d([.,]\d{1,5})?E\+[1-9]\d", text)), None)


def _get_length(row: Row) -> int:
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _is_comment(row: Row) -> bool:
    return bool(re.match(r"[#%]+(\s|$)|```", row[0]))


def _is_range_header(row: Row) -> bool:
    """Whether `row` is 0, 1, 2..., the header that pandas writes for unnamed columns."""
    cells = row[not row[0] : _get_length(row)]
    return cells == [str(number) for number in range(len(cells))]


def _has_known_name(row: Row, known_names: Collection[str]) -> bool:
    return any(normalize_column_name(cell) in known_names for cell in set(row) if cell)


def _count_title_rows(head: list[Row], known_names: Collection[str], node_ids: Collection[str]) -> int:
    """Count the rows above the table: comments, single cells, and anything above a header of `known_names`."""
    top = head[:_MAX_TITLE_ROW_COUNT]
    content_rows = [row for row in head if any(row) and not _is_comment(row)]
    max_length = max(map(_get_length, content_rows[min(len(content_rows), _MAX_TITLE_ROW_COUNT) // 2 :]), default=0)
    if max_length == 1:
        return _count_id_list_titles(top, node_ids)

    def is_title(row: Row) -> bool:
        # An id such as a hashtag may have a comment prefix, but then its row is full and no space follows.
        is_hashtag = _get_length(row) == max_length and " " not in row[0] and len(row[0]) != 1
        is_comment = row[0].startswith(_COMMENT_PREFIXES) and not is_hashtag
        return _get_length(row) < min(2, max_length) or not any(row) or is_comment

    for index, row in enumerate(top):
        names = {normalize_column_name(cell) for cell in set(row) if cell}
        if len(names.intersection(known_names)) > 1 and (not _is_comment(row) or _get_length(row) == max_length):
            return index
    start = next((index for index, row in enumerate(top) if not is_title(row)), 0)
    # A header is as wide as its table, so a short row above one is a title too.
    for index in range(start + 1, min(start + 6, len(top))):
        if _get_length(top[index]) > max(map(_get_length, top[start:index])) and _has_known_name(
            top[index], known_names
        ):
            return index
    return start


def _count_id_list_titles(top: list[Row], node_ids: Collection[str]) -> int:
    """In an id list, the last leading line that matches no id pattern is the header, and earlier lines are titles."""
    patterns = {_mask_digits(row[0]) for row in top if row[0] in node_ids}
    first_id = next((index for index, row in enumerate(top) if _mask_digits(row[0]) in patterns), 0)
    if any(re.search(r"\d", pattern) for pattern in patterns):
        return next((index for index in reversed(range(first_id)) if any(top[index])), 0)
    # Ids without digits have no pattern to match, so only an empty line ends a title.
    return next((index + 1 for index in reversed(range(first_id - 1)) if not any(top[index])), 0)
