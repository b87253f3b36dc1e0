"""Parses formatted numbers: decimal point or comma, thousands separators, currency symbols and null markers."""

import math
import re
from contextlib import suppress

_NULL_MARKERS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n", "-", "?"})
_UNIT = r"(?:[$€£¥₹%]|(?<![A-Za-z])(?:USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY|BRL|SEK|NOK|DKK|PLN)(?![A-Za-z]))"
_MINUS = "\u2212"

find_units = re.compile(_UNIT).findall


class NumberFormat:
    def __init__(self, decimal_mark: str, group_separators: str) -> None:
        group_separators += " '\u2019\u00a0\u202f"
        point = re.escape(decimal_mark)
        integer = rf"(?:[1-9]\d{{0,2}}(?:[{group_separators}]\d{{2,3}})*[{group_separators}]\d{{3}}|\d+)"
        magnitude = rf"(?:{integer}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"
        sign = f"[-+{_MINUS}]?"
        amount = rf"{sign}(?:{_UNIT}\s?{sign})?{magnitude}(?:\s?{_UNIT})?"
        # Accounting formats write a negative number in parentheses, or with a trailing minus.
        self.fullmatch = re.compile(rf"{amount}-?|\({amount}\)").fullmatch
        self._decimal_mark, self._has_formatting = decimal_mark, re.compile(rf"[^-+0-9eE\n{point}]").search
        self._search_magnitude = re.compile(magnitude).search
        self._translation = str.maketrans({decimal_mark: ".", **dict.fromkeys(group_separators)})

    def parse_plain_cells(self, cells: list[str]) -> list[float] | None:
        """Parse `cells` if none has thousands separators or units, or return None. This is ten times faster."""
        if not self._has_formatting(text := "\n".join(cells)):
            with suppress(ValueError):
                numbers = list(map(float, text.replace(self._decimal_mark, ".").split("\n")))
                return numbers if len(numbers) == len(cells) else None
        return None

    def parse_cells(self, cells: list[str]) -> list[float]:
        """Parse `cells`, each of which matches this format or is a null marker, which gives NaN."""
        return self.parse_plain_cells(cells) or list(map(self._parse_cell, cells))

    def _parse_cell(self, cell: str) -> float:
        if not (match := self._search_magnitude(cell)):
            return math.nan
        magnitude = float(match[0].translate(self._translation))
        return -magnitude if {"-", _MINUS, "("}.intersection(cell[: match.start()] + cell[match.end() :]) else magnitude


DECIMAL_POINT_FORMAT, DECIMAL_COMMA_FORMAT = NumberFormat(".", ","), NumberFormat(",", ".")


def has_value(cell: str) -> bool:
    return bool(cell) and cell.lower() not in _NULL_MARKERS


def is_number(cell: str) -> bool:
    return bool(DECIMAL_POINT_FORMAT.fullmatch(cell) or DECIMAL_COMMA_FORMAT.fullmatch(cell))
