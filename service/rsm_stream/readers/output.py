"""Writes predictions as JSON Lines, Parquet, or CSV that is safe from formula injection."""

import re
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import BinaryIO, Literal, get_args
lazy import shutil
lazy import tempfile

import msgspec
lazy import duckdb

from rsm_stream.predictions import Prediction
lazy from rsm_stream.readers.raw_table import connect_duckdb, escape_glob_path

OutputFormat = Literal["csv", "tsv", "jsonl", "parquet"]
OUTPUT_FORMATS: tuple[OutputFormat, ...] = get_args(OutputFormat)

_FIELDS = ("id", "label", "confidence", "basis")
_ROWS_PER_BATCH = 10_000
# A signed number is not a formula, and must stay unescaped so that it joins with the input.
_starts_formula = re.compile(r"(?![-+]\d+(\.\d+)?\Z)[-+=@\t\r]").match
# A superset of what the csv module quotes: a spreadsheet may split at these, and evaluate the rest as a formula.
_needs_quotes = re.compile(r'[",;\t\r\n]').search
_encode_lines = msgspec.json.Encoder().encode_lines


def write_predictions(
    stream: BinaryIO, predictions: Sequence[Prediction], classes: Sequence[str], output_format: OutputFormat = "csv"
) -> None:
    """Write `predictions` to `stream` in `output_format`. A table has a probability column for each of `classes`."""
    if output_format == "jsonl":
        stream.writelines(map(_encode_lines, batched(predictions, _ROWS_PER_BATCH, strict=False)))
    elif output_format == "parquet":
        _write_parquet(stream, predictions, classes)
    else:
        _write_delimited(stream, predictions, classes, "," if output_format == "csv" else "\t")


def get_column_names(classes: Sequence[str]) -> list[str]:
    """Return the output's column names. A class whose name collides with a field gets a trailing underscore."""
    names = list(_FIELDS)
    for name in classes:
        if name.lower() in _FIELDS:
            while (name := name + "_") in classes:
                pass
        names.append(name)
    return names


def get_probability_rows(predictions: Sequence[Prediction], classes: Sequence[str]) -> list[list[float]]:
    zeros = [0.0] * len(classes)
    return [list(map(prediction.probabilities.get, classes, zeros, strict=False)) for prediction in predictions]


def _write_delimited(
    stream: BinaryIO, predictions: Sequence[Prediction], classes: Sequence[str], separator: str
) -> None:
    stream.write(f"{separator.join(map(_escape_cell, get_column_names(classes)))}\n".encode())
    labels = {name: _escape_cell(name) for name in ("", *classes)}
    for batch in batched(predictions, _ROWS_PER_BATCH, strict=False):
        # The JSON encoder writes floats several times as fast as Python does.
        numbers = _encode_lines(get_probability_rows(batch, classes)).decode().replace("[]", "").replace("]", "")
        suffixes = numbers.replace("[", ",").replace(",", separator).split("\n")
        ids = [prediction.id for prediction in batch]
        ids = ids if "".join(ids).isalnum() else list(map(_escape_cell, ids))
        lines = [
            f"{node_id}{separator}{labels[row.label or '']}{separator}{row.confidence}{separator}{row.basis}{suffix}\n"
            for node_id, row, suffix in zip(ids, batch, suffixes, strict=False)
        ]
        stream.write("".join(lines).encode())


def _escape_cell(text: str) -> str:
    if _starts_formula(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _needs_quotes(text) else text


def _write_parquet(stream: BinaryIO, predictions: Sequence[Prediction], classes: Sequence[str]) -> None:
    types = dict(zip(_FIELDS, ("VARCHAR", "VARCHAR", "DOUBLE", "VARCHAR"), strict=True), probabilities="DOUBLE[]")
    expressions = [*_FIELDS, *(f"probabilities[{number}]" for number in range(1, len(classes) + 1))]
    with tempfile.TemporaryDirectory(prefix="rsm-") as directory, connect_duckdb() as connection:
        json_path, parquet_path = Path(directory, "rows.jsonl"), Path(directory, "table.parquet")
        with json_path.open("wb") as file:
            for batch in batched(predictions, _ROWS_PER_BATCH, strict=False):
                pairs = zip(batch, get_probability_rows(batch, classes), strict=True)
                values = ((row.id, row.label, row.confidence, row.basis, vector) for row, vector in pairs)
                file.write(_encode_lines([dict(zip(types, record, strict=True)) for record in values]))
        relation = connection.read_json(escape_glob_path(json_path), columns=types, format="newline_delimited")
        aliases = zip(expressions, get_column_names(classes), strict=True)
        relation = relation.select(*(duckdb.SQLExpression(expression).alias(name) for expression, name in aliases))
        relation.write_parquet(str(parquet_path))
        with parquet_path.open("rb") as parquet_file:
            shutil.copyfileobj(parquet_file, stream)
