"""Reads structured sources into a `RawTable`: Parquet, dataframes, JSON and Python records.

Values are converted to text, so that a table has the same meaning in every format.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any, TypeGuard

import duckdb
import msgspec
import numpy as np

from rsm_stream.errors import RsmError
from rsm_stream.readers.formats import InputFile
from rsm_stream.readers.raw_table import RawTable, escape_glob_path

_INDEX_NAME = "__index_level_0__"  # the name that pandas gives to an unnamed index
_EXACT_INTEGER_LIMIT = 2**53
_MAX_COLUMNAR_WIDTH = 20
_MAX_EMPTY_CELL_COUNT = 50_000_000  # each takes about 50 bytes while it is read


def to_cell_text(value: Any) -> str:
    """Format `value` as a cell. An integral float has no point: pandas converts nullable integers to floats."""
    if type(value) is str:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, float):
        is_integer = value.is_integer() and abs(value) < _EXACT_INTEGER_LIMIT
        return "" if math.isnan(value) else str(int(value) if is_integer else value)
    if isinstance(value, set | frozenset):
        value = sorted(map(to_cell_text, value))
    if isinstance(value, list | tuple):
        return msgspec.json.encode(value, enc_hook=_to_builtin).decode()
    return value.isoformat() if isinstance(value, date) else str(value)


def _to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def create_table_from_rows(
    name: str, layout: str, names: Sequence[str] | None, rows: Iterable[Iterable[Any]], **roles: int
) -> RawTable:
    """Build a table from Python values.

    Args:
        name: The source's name in messages.
        layout: The format's description in notes.
        names: The column names, or None if a row may be the header.
        rows: The values, row by row.
        **roles: The column index of each role that the format fixes, such as `id=0`.
    """
    table = RawTable(name, layout, names)
    table.columns_by_role = roles
    try:
        text = msgspec.json.encode([list(map(to_cell_text, row)) for row in rows]).decode()
    except UnicodeError:
        raise RsmError(f"{name} holds text that is not valid Unicode.") from None
    table.load_query("""SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS cells""", rows=text)
    return table


def create_table_from_records(
    name: str, layout: str, records: Iterable[Mapping[Any, Any]], **fixed: Sequence[Any]
) -> RawTable:
    """Build a table with a column for each role in `fixed`, then one for each field of `records`."""
    flat = list(map(_flatten_record, records))
    fields = list(dict.fromkeys(field for record in flat for field in record))
    if len(flat) * len(fields) > _MAX_EMPTY_CELL_COUNT + 10 * sum(map(len, flat)):
        raise RsmError(
            f"{name} has {len(fields):,} different fields in {len(flat):,} rows, too sparse to read as a table. "
            "Give each row's as one list of tags, or use node events, or in Python a sparse matrix of features."
        )
    rows = ([*first, *map(record.get, fields)] for record, *first in zip(flat, *fixed.values(), strict=True))
    names = [f"({role})" if role in fields else role for role in fixed] + [str(field) for field in fields]
    return create_table_from_rows(name, layout, names, rows, **{role: column for column, role in enumerate(fixed)})


def _flatten_record(record: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Flatten one level of nesting: {"a": {"b": 1}} has the field a.b."""
    if dict not in map(type, record.values()):
        return record
    flat: dict[Any, Any] = {}
    for field, value in record.items():
        flat |= {f"{field}.{k}": v for k, v in value.items()} if type(value) is dict else {field: value}
    return flat


def read_json_documents(file: InputFile) -> list[Any]:
    """Parse `file` as one JSON document, or else as one document per line."""
    text = re.sub(r"(?m)^(?:#|//|```).*", "", file.read_text())  # comments and Markdown code fences
    try:
        return [_decode_json(text)]
    except ValueError as document_error:
        lines = text.split("\n")
        documents: list[Any] = []
        for number, line in enumerate(lines, 1):
            try:
                documents += [_decode_json(line)] if line.strip() else []
            except ValueError as error:
                cause = f"line {number:,}: {getattr(error, 'msg', error)}" if documents else document_error
                raise RsmError(f"{file.name} is not valid JSON: {cause}") from None
        return documents


def _decode_json(text: str) -> Any:
    try:
        return json.loads(text)  # unlike msgspec, it takes the NaN that Python writes
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def create_table_from_json(name: str, documents: list[Any], is_node_table: bool) -> RawTable:
    """Build a table from `documents`: records or rows in an array or one per line, or an object keyed by node id."""
    (first, *others), layout = documents or [[]], "JSON Lines"
    if not others and isinstance(first, dict):
        first = _unwrap_rows(first, is_node_table)
    if not others and isinstance(first, list):
        documents, layout = [row if isinstance(row, list | dict) else [row] for row in first], "a JSON array"
    elif not others and is_node_table and "id" not in first:
        return create_table_from_mapping(name, "a JSON object by node id", first)
    elif not others and all(isinstance(value, list) for value in first.values()):
        if len({len(value) for value in first.values()}) == 1 and len(first) < _MAX_COLUMNAR_WIDTH:
            raise RsmError(f"{name} may hold columns, or each node's neighbours. Give an object per edge.")
        pairs = [(src, dst) for src, neighbours in first.items() for dst in neighbours]
        if any(_is_nested(dst) for _, dst in pairs):
            raise _create_layout_error(name)
        return create_table_from_rows(name, "JSON lists of neighbours", ["src", "dst"], pairs, src=0, dst=1)
    elif not others and sum(not _is_nested(value) for value in first.values()) < (1 if is_node_table else 2):
        raise _create_layout_error(name)
    if all(isinstance(document, dict) for document in documents):
        if documents and "op" in documents[0]:
            raise RsmError(f"{name} holds events, which have to be one to a line, as `jq -c '.[]'` writes them.")
        return create_table_from_records(name, layout, documents)
    if not all(isinstance(document, list) for document in documents):
        raise RsmError(f"{name} mixes JSON objects with other values. Each row of a table is one object.")
    return create_table_from_rows(name, layout, None, documents)


def _unwrap_rows(document: dict[str, Any], is_node_table: bool) -> Any:
    """Extract the rows from a pandas export or an API response. Any other object is returned unchanged."""
    columns, rows, values = document.get("columns"), document.get("data"), list(document.values())
    if _is_list_of(columns, str | int) and _is_list_of(rows, list):
        return [dict(zip(columns, row, strict=False)) for row in rows]
    if len(tables := [value for value in values if _is_list_of(value, dict)]) == 1:
        return tables[0]
    has_uniform_keys = _is_list_of(values, dict) and all(value.keys() == values[0].keys() for value in values)
    # Rows have numeric keys and columns have names. An object keyed by node id may too, but has fewer inner keys.
    are_columns = has_uniform_keys and "".join(values[0]).isdecimal() and not any(map(str.isdecimal, document))
    is_tall = are_columns and len(values) < min(len(values[0]), _MAX_COLUMNAR_WIDTH)
    if are_columns and (not is_node_table or "id" in document or is_tall):
        return [{name: column[row] for name, column in document.items()} for row in values[0]]
    return document


def _is_list_of(value: Any, item_type: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value) and all(isinstance(item, item_type) for item in value)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict)


def _create_layout_error(name: str) -> RsmError:
    return RsmError(f"{name} is one JSON object, in a layout that is not read. Give an array with an object per row.")


def create_table_from_mapping(name: str, layout: str, by_id: Mapping[Any, Any]) -> RawTable:
    def to_record(value: Any) -> Mapping[Any, Any]:
        return value if isinstance(value, dict) else {"values" if isinstance(value, list) else "value": value}

    records = ({} if value is None else to_record(value) for value in by_id.values())
    return create_table_from_records(name, layout, records, id=list(by_id))


def read_parquet_table(file: InputFile) -> RawTable:
    table = RawTable(file.name, "Parquet")
    with table.use_connection() as connection:
        _load_relation(table, connection.read_parquet(escape_glob_path(file.path), hive_partitioning=False))
    return table


def create_table_from_dataframe(name: str, frame: Any, is_node_table: bool) -> RawTable:
    """Read a pandas dataframe, or any `frame` that exports an Arrow stream, such as one of Polars."""
    table = RawTable(name, "a dataframe")
    is_pandas = hasattr(frame, "reset_index")
    if is_pandas and (is_node_table or any(frame.index.names)):  # the index may hold ids
        frame = frame.reset_index(names=[name or _INDEX_NAME for name in frame.index.names], allow_duplicates=True)
    if is_pandas and (unsupported := np.flatnonzero(list(map(_is_pandas_only, frame.dtypes))).tolist()):
        frame = frame.copy(deep=False)
        for index in unsupported:
            frame.isetitem(index, list(map(to_cell_text, frame.iloc[:, index])))
    with table.use_connection() as connection:
        relation = connection.from_df(frame) if is_pandas else connection.from_arrow(frame.__arrow_c_stream__())
        _load_relation(table, relation)
    return table


def _is_pandas_only(dtype: Any) -> bool:
    """Whether DuckDB rejects `dtype`, as it does the intervals from `pandas.cut`."""
    values = dtype.categories.dtype if dtype.name == "category" else dtype
    return bool(values.name.startswith(("period", "interval", "Sparse")))


def _load_relation(table: RawTable, relation: duckdb.DuckDBPyRelation) -> None:
    columns = []
    for number, (name, column_type) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        columns += _build_column_expressions("" if name == _INDEX_NAME else name, f"#{number}", column_type)
    table.column_names, cells = [name for name, _ in columns], ", ".join(cell for _, cell in columns)
    relation.create_view("source")
    table.load_query(f"SELECT list_transform([{cells}], lambda cell: coalesce(cell, '')) AS cells FROM source")


def _build_column_expressions(name: str, column: str, column_type: Any) -> list[tuple[str, str]]:
    """Return (name, SQL expression) pairs. A struct is flattened, like a JSON object."""
    if column_type.id != "struct":
        return [(name, _build_text_expression(column, column_type.id))]
    return [
        (f"{name}.{field}", _build_text_expression(f"struct_extract_at({column}, {number})", field_type.id))
        for number, (field, field_type) in enumerate(column_type.children, 1)
    ]


def _build_text_expression(column: str, column_type: str) -> str:
    """The SQL equivalent of `to_cell_text`."""
    if column_type in ("float", "double"):
        return rf"nullif(regexp_replace({column}::VARCHAR, '\.0$', ''), 'nan')"
    if column_type == "blob":  # as older writers of Parquet store text
        return f"coalesce(try(decode({column})), {column}::VARCHAR)"
    if column_type == "boolean":
        return f"CASE {column} WHEN true THEN 'True' WHEN false THEN 'False' END"
    return f"to_json({column})::VARCHAR" if column_type in ("list", "array") else f"{column}::VARCHAR"
