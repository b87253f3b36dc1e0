"""Rows of text cells from any source, stored in DuckDB and fetched as column arrays; and the delimited text reader."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple, Self

import duckdb
import numpy as np
from numpy.typing import NDArray

from rsm_stream import limits
from rsm_stream.errors import RsmError
from rsm_stream.numeric.arrays import Doubles, Ints, Longs
from rsm_stream.readers.formats import InputFile

Row = list[str]
ObjectArray = NDArray[np.object_]

# By default, DuckDB downloads extensions and spills to the working directory.
_DUCKDB_CONFIG: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
_CELLS_PER_BATCH = 8_000_000

_LENIENT_OPTIONS = """header = false, skip = 0, comment = '', null_padding = true, strict_mode = false,
    parallel = false, hive_partitioning = false, compression = 'none'"""
_QUOTE_OPTIONS = """quote = '"', escape = '"'"""
_LINES_QUERY = f"""SELECT coalesce(line, '') AS line FROM read_csv($path, {_LENIENT_OPTIONS},
    delim = chr(31), quote = '', escape = '', auto_detect = false, columns = {{line: 'TEXT'}})"""
_SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar", " ": "space"}
_SAMPLE_LINE_COUNT = 1_000
_TRIM_CELL = "lambda cell: coalesce(trim(cell), '')"
# An edge's suffix in a whitespace-separated list: a comment, or networkx's attribute dict.
_EDGE_SUFFIX = r"""\s+(?:#\s.*|\{(?:.*?['"]weight['"]: (?:np\.\w+\()?([^,})]+))?.*\})\s*$"""


class DictionaryArray(NamedTuple):
    """Dictionary-encoded cells, so that each distinct text is parsed or looked up only once."""

    values: ObjectArray
    codes: Ints

    @classmethod
    def from_codes(cls, values: ObjectArray, codes: NDArray[Any]) -> Self:
        """Keep only the `values` that `codes` refer to, in order of first occurrence."""
        flat = codes.ravel()
        if len(values) > 2 * len(flat):
            used, flat = np.unique(flat, return_inverse=True)
            values = values[used]
        first_indices = np.full(len(values), len(flat))
        first_indices[flat[::-1]] = np.arange(len(flat))[::-1]
        order = np.argsort(first_indices)[: np.count_nonzero(first_indices < len(flat))]
        renumbered = np.empty(len(values), np.int32)
        renumbered[order] = np.arange(len(order))
        return cls(values[order], renumbered[flat].reshape(codes.shape))

    @classmethod
    def from_cells(cls, cells: ObjectArray) -> Self:
        """Wrap `cells` without deduplicating them."""
        return cls(cells, np.arange(len(cells), dtype=np.int32))

    def decode_cells(self) -> ObjectArray:
        return self.values[self.codes]

    def count_values(self) -> Longs:
        return np.bincount(self.codes.ravel(), minlength=len(self.values))

    def find_first_row(self, value: str) -> int | None:
        """Return the index of the first row that contains `value`."""
        matches = np.flatnonzero(self.values == value)
        return int(np.nonzero(self.codes == matches[0])[0][0]) if len(matches) else None


class RawTable:
    """A row is one list, so that no query grows with the column count. An empty cell is ''. User text is never SQL."""

    def __init__(self, name: str, layout: str = "", names: Sequence[str] | None = None) -> None:
        self.name, self.layout = name, layout
        self.column_names = names
        """Set for formats that store them separately from the rows. Otherwise a row may be a header."""
        self.columns_by_role: Mapping[str, int] = {}
        """Columns whose meaning the format fixes, such as "src" or "id"."""
        self.separator = ""
        self._connection = connect_duckdb()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def load_query(self, query: str, **parameters: object) -> None:
        """Fill the table from `query`, which selects a list of text named `cells`."""
        self.fetch_rows(f"CREATE OR REPLACE TABLE raw_rows AS {query}", **parameters)

    def fetch_rows(self, query: str, **parameters: object) -> list[Any]:
        with self.use_connection() as connection:
            return connection.execute(query, parameters).fetchall()

    def fetch_arrays(self, query: str, **parameters: object) -> list[NDArray[Any]]:
        with self.use_connection() as connection:
            return [np.asarray(array) for array in connection.execute(query, parameters).fetchnumpy().values()]

    @contextmanager
    def use_connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            yield self._connection
        except duckdb.Error as error:
            raise RsmError(f"cannot read {self.name} as a table: {_format_duckdb_error(error)}") from None

    def __len__(self) -> int:
        return int(self.fetch_rows("SELECT count(*) FROM raw_rows")[0][0])

    def read_rows(self, start: int, stop: int) -> list[Row]:
        query = "SELECT cells FROM raw_rows WHERE rowid >= $start AND rowid < $stop"
        return [cells for (cells,) in self.fetch_rows(query, start=start, stop=stop)]

    def encode_columns_jointly(self, columns: Sequence[int], rows: Longs) -> DictionaryArray:
        """Encode `columns` with one dictionary. The codes have shape (row_count, column_count)."""
        query = _build_cells_query(columns)
        self.fetch_rows(f"CREATE OR REPLACE TABLE cells AS SELECT coalesce(cell, '') AS cell FROM ({query})")
        self.fetch_rows("CREATE OR REPLACE TABLE dictionary AS SELECT DISTINCT cell FROM cells")
        (values,) = self.fetch_arrays("SELECT cell FROM dictionary")
        query = "SELECT cells.rowid, dictionary.rowid::INTEGER FROM cells JOIN dictionary USING (cell)"
        cell_indices, cell_codes = self.fetch_arrays(query)
        codes = np.empty(len(cell_indices), np.int32)
        codes[cell_indices] = cell_codes
        return DictionaryArray.from_codes(values, codes.reshape(-1, len(columns))[rows])

    def iter_encoded_columns(self, columns: Sequence[int], rows: Longs) -> Iterator[DictionaryArray]:
        batch_size = max(_CELLS_PER_BATCH // max(len(rows), 1), 1)
        for start in range(0, len(columns), batch_size):
            values, codes = self.encode_columns_jointly(columns[start : start + batch_size], rows)
            yield from (DictionaryArray.from_codes(values, column) for column in codes.T)

    def read_unencoded_column(self, column: int, rows: Longs) -> DictionaryArray:
        """Read a high-cardinality column without deduplicating it, so the result's values may repeat."""
        (cells,) = self.fetch_arrays(f"SELECT coalesce(cell, '') FROM ({_build_cells_query([column])})")
        return DictionaryArray.from_cells(cells[rows])

    def parse_iso_times(self, column: int, rows: Longs) -> Doubles:
        """Return epoch seconds for ISO 8601 text with no offset, NaN for an empty cell, and infinity otherwise."""
        is_plain = r"regexp_full_match(cell, '\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d+)?Z?)?')"
        number_sql = f"CASE WHEN {is_plain} THEN epoch(try_cast(cell AS TIMESTAMP)) END"
        return self._parse_numbers(number_sql, [column], rows)[:, 0]

    def parse_plain_numbers(self, columns: Sequence[int], rows: Longs) -> Doubles:
        """Return shape (row_count, column_count): NaN for an empty cell, infinity for one that is no float literal."""
        # Wide tables are mostly zeros. DuckDB would read 1_2 as 12.
        number_sql = "CASE WHEN cell = '0' THEN 0 WHEN NOT contains(cell, '_') THEN try_cast(cell AS DOUBLE) END"
        return self._parse_numbers(number_sql, columns, rows)

    def _parse_numbers(self, number_sql: str, columns: Sequence[int], rows: Longs) -> Doubles:
        value = f"CASE WHEN cell <> '' THEN coalesce({number_sql}, 'inf') ELSE 'nan' END"
        (numbers,) = self.fetch_arrays(f"SELECT {value} FROM ({_build_cells_query(columns)})")
        return numbers.reshape(-1, len(columns))[rows]


def replace_missing_with_none(values: NDArray[Any]) -> ObjectArray:
    """Replace NaN and empty text with None, as events require."""
    cells = values.astype(object)
    cells[values == "" if values.dtype == object else np.isnan(values)] = None
    return cells


def connect_duckdb() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={**_DUCKDB_CONFIG, "threads": min(os.cpu_count() or 1, 4)})
    connection.execute("SET enable_progress_bar = false")  # it would go to stdout
    # This optimiser pass is quadratic in the column count.
    connection.execute("SET disabled_optimizers = 'common_subexpressions'")
    return connection


def escape_glob_path(path: Path) -> str:
    """Escape `path`, which DuckDB would treat as a glob pattern."""
    return glob.escape(str(path.resolve()))


def _build_cells_query(columns: Sequence[int]) -> str:
    sql_indices = [column + 1 for column in columns]
    return f"SELECT unnest(list_select(cells, '{sql_indices}'::BIGINT[])) AS cell FROM raw_rows"


def _format_duckdb_error(error: duckdb.Error) -> str:
    text = str(error)
    if "Invalid unicode" in text or "not utf-8 encoded" in text:
        return "it is not UTF-8 text. Save it as 'CSV UTF-8'."
    if "Maximum line size" in text:
        return "a row is over 2 MB long. Is a quote opened and never closed?"
    return text.partition("\n")[0]


def read_delimited_table(file: InputFile, node_ids: Collection[str] = ()) -> RawTable:
    """Read `file` and detect its separator. `node_ids` distinguish a list of ids that contain spaces from a table."""
    table, path = RawTable(file.name), escape_glob_path(file.path)
    sample = f"SELECT line FROM ({_LINES_QUERY}) WHERE trim(line) <> '' LIMIT {_SAMPLE_LINE_COUNT}"
    # DuckDB matches _EDGE_SUFFIX in linear time. Python's backtracking is quadratic in the line length.
    query = f"SELECT line, regexp_replace(line, $tail, '') FROM ({sample})"
    rows = table.fetch_rows(query, path=path, tail=_EDGE_SUFFIX)
    lines, data_lines = [line for line, _ in rows], [line for _, line in rows[len(rows) // 2 :]]
    is_id_list = 2 * sum(line.strip() in node_ids for line in data_lines) > len(data_lines)
    separator = "," if is_id_list and " " in "".join(data_lines) else _detect_separator(table, path, data_lines)
    table.separator = separator
    table.layout = f"{_SEPARATOR_NAMES[separator]}-separated"
    # Quotes are rare in large files, and splitting lines is twice as fast as parsing them.
    has_quotes = any(re.search(r'(^|[\s,;|])"', line) for line in lines if not line.startswith(("#", "%")))
    if has_quotes or not _load_split_lines(table, path):
        _load_quoted_csv(table, path, width=max(line.count(separator) for line in lines) + 1)
        _validate_closed_quotes(table, median_low(line.count(separator) for line in data_lines))
    return table


def _detect_separator(table: RawTable, path: str, lines: list[str]) -> str:
    """DuckDB never tries a space and can be misled by a title row, so its choice must occur in `lines`."""
    candidates = [s for s in _SEPARATOR_NAMES if 2 * sum(s in line.strip(" ") for line in lines) >= len(lines)]
    if len(set(candidates) - {" "}) > 1:
        source = f"""sniff_csv($path, {_LENIENT_OPTIONS}, {_QUOTE_OPTIONS},
            all_varchar = true, sample_size = {_SAMPLE_LINE_COUNT})"""
        with suppress(RsmError):
            rows = table.fetch_rows(f"SELECT Delimiter FROM {source}", path=path)
            candidates = [s for (s,) in rows if s in candidates] + candidates
    separator = next(iter(candidates), ",")
    return " " if _is_whitespace_separated(lines, separator) else separator


def _is_whitespace_separated(lines: list[str], separator: str) -> bool:
    """Whether whitespace separates the cells, and `separator` only aligns columns or marks decimals."""
    if len(widths := {len(line.split()) for line in lines}) != 1:
        return False
    if separator == "\t":
        return len({line.strip().count("\t") for line in lines}) > 1 or all("\t\t" in line.strip() for line in lines)
    return separator == "," and min(widths) > 2 and all(re.fullmatch(r"[^,]+ -?\d+(,\d+)?", line) for line in lines)


def _load_split_lines(table: RawTable, path: str) -> bool:
    """Load the lines by splitting them. Returns False if a cell is quoted, which needs the CSV parser."""
    if table.separator == " ":
        needs_cleanup = r"regexp_matches(line, '^ | $|  |[\t#{]')"
        tokens = r"list_filter(regexp_split_to_array(regexp_replace(line, $tail, ' \1'), '\s+'), lambda w: w <> '')"
        cleaned_cells, parameters = tokens, {"tail": _EDGE_SUFFIX}
    else:
        needs_cleanup = "contains(line, ' ') OR strlen(line) <> length(line)"
        cleaned_cells, parameters = f"list_transform(string_split(line, $separator), {_TRIM_CELL})", {}
    query = f"""SELECT CASE WHEN {needs_cleanup} THEN {cleaned_cells} ELSE string_split(line, $separator) END AS cells,
        contains(line, '"') AND line[1] NOT IN ('#', '%') AS quoted FROM ({_LINES_QUERY})"""
    table.load_query(query, path=path, separator=table.separator, **parameters)
    return not table.fetch_rows("SELECT 1 FROM raw_rows WHERE quoted LIMIT 1")


def _load_quoted_csv(table: RawTable, path: str, width: int) -> None:
    if width > limits.MAX_QUOTED_TABLE_COLUMN_COUNT:
        raise RsmError(
            f"{table.name} has a line with {width:,} fields, "
            f"and a table with quotes is limited to {limits.MAX_QUOTED_TABLE_COLUMN_COUNT:,}."
        )
    # One extra column, so that a surplus separator in a later row is detected and not truncated.
    types = ", ".join(f"c{column}: 'VARCHAR'" for column in range(width + 1))
    source = f"""read_csv($path, {_LENIENT_OPTIONS}, {_QUOTE_OPTIONS},
        delim = $separator, auto_detect = false, columns = {{{types}}})"""
    cells = f"list_transform(list_value(*COLUMNS(*)), {_TRIM_CELL})"
    if table.separator == " ":
        cells = f"list_filter({cells}, lambda cell: cell <> '')"
    table.load_query(f"SELECT {cells} AS cells FROM {source}", path=path, separator=table.separator)


def _validate_closed_quotes(table: RawTable, separator_count: int) -> None:
    """DuckDB reads an unclosed quote as one cell whose later lines are complete rows."""
    query = "SELECT * FROM (SELECT rowid, unnest(cells) AS cell FROM raw_rows) WHERE contains(cell, chr(10))"
    for row, cell in table.fetch_rows(query):
        first, *lines = (line for line in cell.split("\n") if line.strip() or not cell.strip())
        if lines and all(line.count(table.separator) >= separator_count for line in lines):
            raise RsmError(f"{table.name}, row {row + 1:,} ({first[:40]!r}) opens a quote and does not close it.")
