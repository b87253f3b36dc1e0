"""Parses table columns as numbers or timestamps, and infers their decimal mark and date order."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache
from itertools import compress

import numpy as np

from rsm_stream.errors import RsmError, format_names
from rsm_stream.ingest.values import to_timestamp_s
from rsm_stream.numeric.arrays import Doubles
from rsm_stream.readers import number_formats
from rsm_stream.readers.number_formats import DECIMAL_COMMA_FORMAT, DECIMAL_POINT_FORMAT, has_value, is_number
from rsm_stream.readers.options import DateOrder, DecimalMark
from rsm_stream.readers.raw_table import DictionaryArray
from rsm_stream.readers.table import Table

_SAMPLE_SIZE = 2_000


SECONDS_PER_DAY = 86_400
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_SERIAL_EPOCH, _SERIAL_END = 25_569, 73_051  # 1970 and 2100 as spreadsheet serial dates
_MIN_MILLISECOND_TIMESTAMP = 1e11
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_IGNORED_WORDS = re.compile(r"(?i)\b(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|of|at)\b|(?<=\d)(?:st|nd|rd|th)\b|T\s*$")
_TIME_OF_DAY = re.compile(
    r"(?i)(?<![\d:])(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:([-+])(\d\d?)(?::?(\d\d))?(?!\d))?"
)


@dataclass
class _FormatExamples:
    """One example cell for each combination of number formats that a column's cells match."""

    non_numeric: str = ""
    only_point: str = ""
    only_comma: str = ""
    either_with_comma: str = ""
    either_with_point: str = ""

    @classmethod
    def from_column(cls, column: DictionaryArray) -> _FormatExamples:
        examples, cells = cls(), column.values.tolist()
        for index, cell in enumerate(cells):
            examples._add_cell(cell)
            if index == _SAMPLE_SIZE and examples._is_conclusive(list(filter(None, cells))):
                break
        return examples

    def _add_cell(self, cell: str) -> None:
        point, comma = DECIMAL_POINT_FORMAT.fullmatch(cell), DECIMAL_COMMA_FORMAT.fullmatch(cell)
        if point and comma:
            if "," in cell:
                self.either_with_comma = cell
            elif "." in cell:
                self.either_with_point = cell
        elif point:
            self.only_point = cell
        elif comma:
            self.only_comma = cell
        elif has_value(cell):
            self.non_numeric = self.non_numeric or cell

    def _is_conclusive(self, cells: list[str]) -> bool:
        formats = ((self.only_point, DECIMAL_POINT_FORMAT), (self.only_comma, DECIMAL_COMMA_FORMAT))
        return any(example and number_format.parse_plain_cells(cells) for example, number_format in formats)


class NumericColumnParser:
    """DuckDB parses columns of float literals. Only the other columns are parsed value by value."""

    def __init__(self, table: Table, columns: Sequence[int], mark: DecimalMark) -> None:
        self._table, self._decimal_mark = table, mark
        self._matrix_indices = {column: index for index, column in enumerate(columns)}
        rows = table.row_indices
        self._matrix = table.raw_table.parse_plain_numbers(columns, rows) if columns else np.empty((len(rows), 0))
        self._formatted_columns = set(compress(columns, np.isinf(self._matrix).any(0)))
        self._empty_columns = set(compress(columns, np.isnan(self._matrix).all(0)))
        table.read_columns(sorted(self._formatted_columns))
        self.number_format = DECIMAL_POINT_FORMAT

    def is_numeric(self, column: int) -> bool:
        """Whether most of the column's values are numbers."""
        if column not in self._formatted_columns:
            return column not in self._empty_columns
        text = self._table.read_column(column)
        cells, counts = text.values[:_SAMPLE_SIZE].tolist(), text.count_values()[:_SAMPLE_SIZE].tolist()
        pairs = zip(cells, counts, strict=True)
        return sum(count if is_number(cell) else -count for cell, count in pairs if has_value(cell)) > 0

    def parse_columns(self, columns: Sequence[int], remediation: str) -> Doubles:
        """Return shape (row_count, column_count), with NaN for missing values.

        `remediation` ends the message of the error for a non-numeric cell.
        """
        examples = self._collect_examples([c for c in columns if c in self._formatted_columns], remediation)
        # If commas may be decimal marks, a float literal such as 1.234 is ambiguous too.
        has_commas = any(item.only_comma or item.either_with_comma for item in examples.values())
        if has_commas or self._decimal_mark == "comma" or self._table.raw_table.separator == ";":
            examples |= self._collect_examples([c for c in columns if c not in examples], remediation)
        self.number_format = self._infer_number_format(examples)
        matrix = self._matrix.take([self._matrix_indices[column] for column in columns], axis=1)
        for index, column in enumerate(columns):
            if column in examples:
                values, codes = self._table.read_column(column)
                matrix[:, index] = np.array(self.number_format.parse_cells(values.tolist()))[codes]
        return matrix

    def _collect_examples(self, columns: Sequence[int], remediation: str) -> dict[int, _FormatExamples]:
        table, examples = self._table, {}
        for column, text in zip(columns, table.read_columns(columns), strict=True):
            examples[column], name = _FormatExamples.from_column(text), table.column_names[column]
            if cell := examples[column].non_numeric:
                location = table.format_row_location(text.find_first_row(cell) or 0)
                raise RsmError(f"{location} has {cell[:40]!r} among the numbers of column {name!r}. {remediation}")
            if len(units := sorted(set(number_formats.find_units("\n".join(text.values))))) > 1:
                raise RsmError(f"{table.name} mixes {format_names(units)} in column {name!r}. Convert them to one.")
        return examples

    def _infer_number_format(self, examples: dict[int, _FormatExamples]) -> number_formats.NumberFormat:
        def format_example(*fields: str) -> str | None:
            names = self._table.column_names
            cells = ((getattr(examples[column], field), names[column]) for column in examples for field in fields)
            return next((f"{cell!r} in column {name!r}" for cell, name in cells if cell), None)

        file, mark = self._table.name, self._decimal_mark
        point, comma = format_example("only_point"), format_example("only_comma")
        if point and comma:
            raise RsmError(f"{file} mixes decimal points, as in {point}, with decimal commas, as in {comma}. Use one.")
        if conflict := {"point": comma, "comma": point}.get(mark):
            raise RsmError(f"{file} has {conflict}, which is no number with --decimal-mark {mark}.")
        # Locales that group thousands with a point use semicolons as separators.
        is_semicolon_separated = self._table.raw_table.separator == ";"
        ambiguous = format_example("either_with_comma", *(["either_with_point"] if is_semicolon_separated else []))
        if ambiguous and mark == "auto" and not (point or comma):
            raise RsmError(
                f"{file} has {ambiguous}, where the mark may stand before decimals or between thousands. "
                "Give --decimal-mark comma or --decimal-mark point."
            )
        return DECIMAL_COMMA_FORMAT if comma or mark == "comma" else DECIMAL_POINT_FORMAT


def is_time_of_day(cell: str) -> bool:
    return bool(_TIME_OF_DAY.fullmatch(cell))


def is_date(cell: str) -> bool:
    for order in _DATE_ORDERS:
        with suppress(ValueError):
            return not math.isnan(_parse_datetime(cell, _create_date_parser(order)))
    return False


def parse_time_column(
    table: Table, column: int, order: DateOrder, time_of_day_column: int | None = None
) -> tuple[Doubles, str]:
    """Return each row's epoch seconds (NaN if missing), and a description of the format. The default zone is UTC.

    Args:
        table: The table to read.
        column: The index of the column of dates or timestamps.
        order: The order of day, month and year, or "auto" to infer it.
        time_of_day_column: The index of a separate column with the time of day.
    """
    if time_of_day_column is None:
        iso_times = table.raw_table.parse_iso_times(column, table.row_indices)
        if not np.isinf(iso_times).any():
            return iso_times, "ISO 8601"
    text = table.read_column(column)
    if time_of_day_column is not None:
        days = text.decode_cells()
        datetimes = np.where(days == "", "", days + " " + table.read_column(time_of_day_column).decode_cells())
        text = DictionaryArray.from_cells(datetimes)
    is_present = np.fromiter(map(has_value, text.values), np.bool_, len(text.values))
    cells, seconds = text.values[is_present].tolist(), np.full(len(text.values), np.nan)
    try:
        seconds[is_present], description = _parse_numeric_times(cells) or _parse_text_times(cells, order)
    except _TimeParseError as error:
        cell, reason = error.args
        location, name = table.format_row_location(text.find_first_row(cell) or 0), table.column_names[column]
        raise RsmError(f"{location} has {cell[:40]!r} in column {name!r}, {reason}") from None
    return seconds[text.codes], description


class _TimeParseError(Exception):
    """Its arguments are the cell and the reason."""


def _parse_numeric_times(cells: list[str]) -> tuple[Doubles, str] | None:
    if not (literals := DECIMAL_POINT_FORMAT.parse_plain_cells(cells) or DECIMAL_COMMA_FORMAT.parse_plain_cells(cells)):
        return None
    numbers = np.array(literals)
    if all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d(\d{6})?", cell) for cell in cells):
        with suppress(ValueError):
            return np.array([_parse_iso_time(f"{cell[:8]}T{cell[8:] or '00'}") for cell in cells]), "year first"
    if numbers.min() >= _SERIAL_EPOCH and numbers.max() < _SERIAL_END:
        return np.round((numbers - _SERIAL_EPOCH) * SECONDS_PER_DAY), "a spreadsheet's days"
    unit_thresholds = _MIN_MILLISECOND_TIMESTAMP * 1e3 ** np.arange(3)
    unit_index = int(np.searchsorted(unit_thresholds, np.median(np.abs(numbers)), "right"))
    numbers, unit = numbers / 1e3**unit_index, ("seconds", "milliseconds", "microseconds", "nanoseconds")[unit_index]
    for index in np.flatnonzero(~(np.abs(numbers) < _MIN_MILLISECOND_TIMESTAMP))[:1].tolist():
        raise _TimeParseError(cells[index], f"which is too large for a time in {unit}, as the others are.")
    return numbers, unit


def _parse_text_times(cells: list[str], order: DateOrder) -> tuple[Doubles, str]:
    with suppress(ValueError):
        return np.array(list(map(_parse_iso_time, cells))), "ISO 8601"
    times_by_order: dict[str, Doubles] = {}
    max_parsed_count = 0
    for candidate in _get_candidate_orders(cells[0]) if order == "auto" else [order]:
        parse_date, seconds = _create_date_parser(candidate), []
        with suppress(ValueError):
            for cell in cells:
                seconds.append(_parse_datetime(cell, parse_date))
            times_by_order[candidate] = np.array(seconds)
        max_parsed_count = max(max_parsed_count, len(seconds))
    if not times_by_order:
        raise _TimeParseError(
            cells[max_parsed_count],
            "which is no date or time like the others. Correct it, with any zone as an offset such as +01:00, "
            "or leave the column out with --ignore.",
        )
    (first_order, first), *others = times_by_order.items()
    for _, other in others:
        for index in np.flatnonzero(first != other)[:1].tolist():
            choices = " or ".join(f"--date-order {name}" for name in times_by_order)
            reason = f"and no date there shows which part is the day. Give {choices}."
            raise _TimeParseError(cells[index], reason)
    return first, "dates" if others else _DATE_ORDERS[first_order]


def _get_candidate_orders(cell: str) -> list[str]:
    """Dates with points are never month first, and a leading two-digit year is rare."""
    return ["dmy"] if re.match(r"\d\d?\.\s?\d\d?\.", cell) else ["dmy", "mdy"]


def _parse_iso_time(cell: str) -> float:
    return to_timestamp_s(datetime.fromisoformat(cell))


def _parse_datetime(cell: str, parse_date: Callable[[str], int]) -> float:
    if not (match := _TIME_OF_DAY.search(cell)):
        return SECONDS_PER_DAY * parse_date(cell)
    hours, minutes, seconds, meridiem, sign, zone_hours, zone_minutes = match.groups("")
    hour = int(hours) % 12 + 12 * (meridiem.lower() == "p") if meridiem else int(hours)
    if int(hours) > 24 or int(minutes) > 59:
        raise ValueError(cell)
    zone_s = int(f"{sign}1") * (3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0))
    day = cell[: match.start()] + " " + cell[match.end() :]
    minute_start_s = SECONDS_PER_DAY * parse_date(day) + 3600 * hour + 60 * int(minutes)
    return minute_start_s + float(seconds.replace(",", ".") or 0) - zone_s


def _create_date_parser(order: str) -> Callable[[str], int]:
    @cache
    def parse_date(text: str) -> int:
        """Return days since 1970. A four-digit year or a month name determines the order."""
        first, second, third = parts = re.findall(r"\d+|[^\W\d_]+", _IGNORED_WORDS.sub(" ", text))
        effective_order = "ymd" if first.isdecimal() and len(first) == 4 else "mdy" if first.isalpha() else order
        effective_order = "dmy" if second.isalpha() and effective_order == "mdy" else effective_order
        year, month, day = (parts[effective_order.index(letter)] for letter in "ymd")
        if len(year) not in (2, 4) or not third.isdecimal() or len(day) > 2 or (month.isdecimal() and len(month) > 2):
            raise ValueError(text)
        century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
        number = _MONTHS.index(month[:3].lower()) + 1 if month.isalpha() else int(month)
        return date(century + int(year), number, int(day)).toordinal() - _EPOCH_ORDINAL

    return parse_date
