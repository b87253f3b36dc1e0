"""Infers the role of each column of an edge table, and reads the table into an `EdgeList`."""

import numpy as np

from rsm_stream import limits
from rsm_stream.errors import RsmError, format_names
from rsm_stream.numeric.arrays import Doubles
from rsm_stream.readers.column_parsers import NumericColumnParser, is_date, is_time_of_day, parse_time_column
from rsm_stream.readers.edge_list import DEFAULT_DIRECTED_TYPE, EDGE_FIELDS, EdgeList, derive_edge_keys
from rsm_stream.readers.event_batches import Note
from rsm_stream.readers.features import get_near_duplicate_warnings
from rsm_stream.readers.number_formats import DECIMAL_COMMA_FORMAT, DECIMAL_POINT_FORMAT, has_value, is_number
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import DictionaryArray, RawTable
from rsm_stream.readers.table import Table, normalize_column_name, validate_column_name

_ENDPOINT_WORDS = [
    ("src", "dst"), ("source", "target"), ("source", "destination"), ("source", "dest"), ("src", "dest"),
    ("from", "to"), ("sender", "receiver"), ("sender", "recipient"), ("sender", "beneficiary"), ("payer", "payee"),
    ("debtor", "creditor"), ("buyer", "seller"), ("customer", "merchant"), ("caller", "callee"),
    ("origin", "destination"), ("orig", "dest"), ("node1", "node2"), ("id1", "id2"),
]  # fmt: skip
_TEMPLATES = (
    "{}",
    "{}_id",
    "{}_node",
    "{}_node_id",
    "{}_account",
    "{}_account_id",
    "account_{}",
    "{}_address",
    "name_{}",
)
_ENDPOINT_NAMES = [tuple(map(template.format, pair)) for template in _TEMPLATES for pair in _ENDPOINT_WORDS]
_EDGE_WORDS = ("payment", "transaction", "transfer", "txn", "tx", "edge")
_EDGE_PREFIXES = ("", *(f"{word}_" for word in _EDGE_WORDS))
AMOUNT_NAMES = [f"{prefix}amount" for prefix in _EDGE_PREFIXES]
AMOUNT_NAMES += ["amt", "amount_paid", "amount_usd", "amount_eur", "amount_gbp"]
_TIME_NAMES = [prefix + word for word in ("ts", "timestamp", "datetime", "time", "date") for prefix in _EDGE_PREFIXES]
_TIME_NAMES += ["created_at", "created", "paid_at", "when"]
_NAMES_BY_FIELD = {
    "weight": ("weight", *AMOUNT_NAMES),
    "type": (*(f"{prefix}type" for prefix in _EDGE_PREFIXES), "relation", "relationship"),
    "key": ("key", *(f"{edge}_{word}" for edge in _EDGE_WORDS for word in ("id", "hash"))),
}
_KNOWN_NAMES = {"weight", "amount", "timestamp", *(name for pair in _ENDPOINT_NAMES for name in pair)}
_PLAUSIBLE_EPOCH_S = (3e8, 4e9)  # 1979 to 2096


_LINK_WORDS = ("device", "card", "phone", "email", "ipaddress")
_NORMALIZED_AMOUNT_NAMES = set(map(normalize_column_name, AMOUNT_NAMES))


class EdgeColumns:
    """Maps edge fields to the columns of `raw_table`, from `options` and otherwise by name or position."""

    def __init__(self, raw_table: RawTable, options: ReadOptions) -> None:
        explicit = {field: getattr(options, f"{field}_column") for field in EDGE_FIELDS}
        explicit_names = {name for name in explicit.values() if name and not name.isdecimal()}
        self.table = table = Table(raw_table, options.header, _KNOWN_NAMES | explicit_names)
        if not len(table.row_indices) and not raw_table.columns_by_role:
            raise RsmError(f"{table.name} has a header and no edges.")
        self.columns_by_field: dict[str, int] = dict(raw_table.columns_by_role)
        """The column of each field of an edge event, and in "clock" that of the time of day for a date in "ts"."""
        for field, name in explicit.items():
            if name is not None:
                self._assign_column(field, self._resolve_column(f"--{field}-column", name))
        self.link_columns = [self._resolve_column("--link-column", name) for name in options.link_column]
        # --ignore 1 or 2 more likely refers to a wide node table than to an edge's endpoint.
        ignored = {table.find_column(name) for name in options.ignore if not (name.isdecimal() and int(name) <= 2)}
        self._excluded_columns = {*table.unnamed_columns, *ignored, *self.link_columns}
        self._infer_endpoints()
        self._infer_by_name() if table.has_header else self._infer_by_position()

    @property
    def unassigned_columns(self) -> list[int]:
        assigned = {*self._excluded_columns, *self.columns_by_field.values()}
        return [column for column in range(len(self.table.column_names)) if column not in assigned]

    def _resolve_column(self, flag: str, name: str) -> int:
        validate_column_name(flag, name, [self.table])
        column = self.table.find_column(name)
        assert column is not None
        return column

    def _assign_column(self, field: str, column: int | None) -> None:
        if column in self.columns_by_field.values():
            raise RsmError(f"the {field} of an edge cannot come from a column of {self.table.name} that is in use.")
        if column is not None:
            self.columns_by_field.setdefault(field, column)

    def _infer_endpoints(self) -> None:
        table = self.table
        for names in _ENDPOINT_NAMES if {"src", "dst"} - self.columns_by_field.keys() else ():
            if None not in (columns := [table.find_column(name) for name in names]):
                for field, column in zip(("src", "dst"), columns, strict=True):
                    self._assign_column(field, column if column in self.unassigned_columns else None)
        missing = [field for field in ("src", "dst") if field not in self.columns_by_field]
        candidates = [c for c in self.unassigned_columns if normalize_column_name(table.column_names[c]) != "weight"]
        if len(candidates) < len(missing):
            raise RsmError(
                f"{table.name} needs two columns of node ids, and has only {format_names(table.column_names)}. "
                "Separate columns with commas, semicolons, tabs or spaces."
            )
        for field, column in zip(missing, candidates, strict=False):
            self._assign_column(field, column)
        is_square = len(candidates) - len(table.row_indices) in (0, 1) and len(candidates) > 4
        if missing and is_square and self._are_numbers(candidates[1:9]):
            raise RsmError(
                f"{table.name} has as many rows as columns of numbers, as an adjacency matrix does. "
                "Give a row per edge, or name the ends with --src-column and --dst-column."
            )
        src, dst = (set(table.sample_column(self.columns_by_field[field])) for field in ("src", "dst"))
        # With other candidates, the first two columns are the endpoints only if they share ids, unlike row numbers.
        is_row_number = len(src) == len(table.head_rows) > 20 and all(map(is_number, src))
        is_disjoint, others = src.isdisjoint(dst), candidates[len(missing) :]
        is_ambiguous = missing and others and (is_row_number or is_disjoint)
        if is_ambiguous and (table.has_header or (is_disjoint and self._contains_ids(others[0], dst))):
            raise RsmError(
                f"cannot tell which columns of {table.name} hold the two nodes of an edge: it has "
                f"{format_names(table.column_names)}. Name them with --src-column and --dst-column."
            )

    def _are_numbers(self, columns: list[int]) -> bool:
        return all(is_number(cell) for column in columns for cell in self.table.sample_column(column))

    def _contains_ids(self, column: int, ids: set[str]) -> bool:
        """Whether `column` contains any of `ids`. A numeric column may be weights that match by coincidence."""
        return not ids.isdisjoint(self.table.sample_column(column)) and not self._are_numbers([column])

    def _infer_by_name(self) -> None:
        table = self.table
        for field, names in _NAMES_BY_FIELD.items():
            self._assign_column(field, table.find_first_column(names, self.unassigned_columns))
        samples = {column: list(filter(has_value, table.sample_column(column))) for column in self.unassigned_columns}
        numbers, dates, times_of_day = (
            [column for column, cells in samples.items() if 2 * sum(map(predicate, cells[:9])) > len(cells[:9])]
            for predicate in (is_number, is_date, is_time_of_day)
        )
        self._assign_column("weight", table.find_first_column(["value"], numbers))
        time_column = table.find_first_column(_TIME_NAMES, dates)
        time_column = table.find_first_column(_TIME_NAMES, numbers) if time_column is None else time_column
        self._assign_column("ts", dates[0] if time_column is None and len(dates) == 1 else time_column)
        date_column = self.columns_by_field.get("ts")
        if date_column is not None and times_of_day and all(map(_is_date_only, table.sample_column(date_column)[:9])):
            self._assign_column("clock", times_of_day[0])
        # A column named "id" may be a row number, which as a key would separate the two listings of one edge.
        if {"ts", "weight"} <= self.columns_by_field.keys():
            self._assign_column("key", table.find_first_column(["id"], self.unassigned_columns))

    def _infer_by_position(self) -> None:
        """Public graph collections have two ids, then a weight, a timestamp or both."""
        table = self.table
        if table.is_ragged and self.unassigned_columns and table.raw_table.separator == " ":
            raise RsmError(f"{table.name} has rows of many lengths, as an adjacency list does. Give a row per edge.")
        if len(table.column_names) > 4 or {self.columns_by_field["src"], self.columns_by_field["dst"]} != {0, 1}:
            return
        if (last := len(table.column_names) - 1) in self.unassigned_columns and _are_times(table.sample_column(last)):
            self._assign_column("ts", last)
        if self.unassigned_columns == [2] and all(map(is_number, table.sample_column(2))):
            self._assign_column("weight", 2)


def _are_times(cells: list[str]) -> bool:
    if not (numbers := DECIMAL_POINT_FORMAT.parse_plain_cells(cells)):
        return any(map(is_date, cells[:1]))
    earliest, latest = _PLAUSIBLE_EPOCH_S
    return any(earliest < min(numbers) / scale <= max(numbers) / scale < latest for scale in (1, 1e3, 1e6, 1e9))


def _is_date_only(cell: str) -> bool:
    return is_date(cell) and ":" not in cell


def read_edge_table(columns: EdgeColumns, options: ReadOptions, directed: bool) -> EdgeList:
    """Parse and validate the table of `columns` according to `options`. `directed` applies to all of its edges."""
    table, fields = columns.table, columns.columns_by_field
    ids = table.raw_table.encode_columns_jointly(endpoint_columns := [fields["src"], fields["dst"]], table.row_indices)
    table.validate_ids(ids, endpoint_columns)
    if options.dst_prefix:
        ids = _prefix_dst_ids(ids, options.dst_prefix)
    table.validate_lengths(ids, "an id", limits.MAX_ID_LENGTH)
    edges = EdgeList(table.name, *ids, endpoint_columns=[table.column_names[column] for column in endpoint_columns])
    formats: dict[str, str] = {}
    if "weight" in fields:
        edges.weights, formats["weight"] = _parse_weights(table, fields["weight"], options)
    if "ts" in fields:
        edges.times_s, formats["ts"] = parse_time_column(table, fields["ts"], options.date_order, fields.get("clock"))
    type_codes = np.zeros(len(table.row_indices), np.int32)
    if "type" in fields:
        types = _read_edge_types(table, fields["type"])
        edges.types, type_codes = types.decode_cells(), types.codes
    if "key" in fields:
        keys = table.raw_table.read_unencoded_column(fields["key"], table.row_indices)
        table.validate_lengths(keys, "a key", limits.MAX_ID_LENGTH)
        edges.keys = keys.values
    # Rows with only two ids are a set of pairs. With more columns, each row is a separate occurrence.
    if len(table.column_names) - len(table.unnamed_columns) > 2:
        edges.keys = derive_edge_keys(edges, type_codes)
        edges.duplicate_description = "with the same key" if "key" in fields else "in reverse"
    if directed:
        edges.set_directed()
    elif "type" in fields and options.directed is None:  # Gephi stores the direction in the type column
        edges.directed_types = [name for name in types.values if name.lower() == DEFAULT_DIRECTED_TYPE]
    edges.assign_node_types(options)
    for column in columns.link_columns:
        name = table.column_names[column][: limits.MAX_NAME_LENGTH]
        values, codes = table.read_column(column)
        table.validate_lengths(table.read_column(column), "a link", limits.MAX_ID_LENGTH - len(name) - 1)
        edges.add_link_column(name, DictionaryArray(np.where([*map(has_value, values)], values, ""), codes))
    edges.notes = _build_notes(columns, formats, bool(edges.directed_types))
    return edges


def _prefix_dst_ids(ids: DictionaryArray, prefix: str) -> DictionaryArray:
    texts, codes = np.unique(np.append(ids.values, prefix + ids.values), return_inverse=True)
    return DictionaryArray.from_codes(texts, codes[ids.codes + np.array([0, len(ids.values)])])


def _parse_weights(table: Table, column: int, options: ReadOptions) -> tuple[Doubles, str]:
    name, parser = table.column_names[column], NumericColumnParser(table, [column], options.decimal_mark)
    remediation = f"Correct it, or leave the column out with --ignore {name!r}."
    weights = parser.parse_columns([column], remediation)[:, 0]
    formats = ["decimal commas"] if parser.number_format is DECIMAL_COMMA_FORMAT else []
    if normalize_column_name(name) in _NORMALIZED_AMOUNT_NAMES and (weights < 0).any():
        # A refund connects two accounts as strongly as a payment does.
        weights, formats = np.abs(weights), [*formats, "without its sign"]
    for index in np.flatnonzero((weights < 0) | (weights > limits.MAX_EDGE_WEIGHT))[:1].tolist():
        raise RsmError(
            f"{table.format_row_location(index)} has {weights[index]:g} in column {name!r}, "
            f"and a weight is from 0 to {limits.MAX_EDGE_WEIGHT:g}. {remediation}"
        )
    return weights, ", ".join(formats)


def _read_edge_types(table: Table, column: int) -> DictionaryArray:
    types = table.read_column(column)
    table.validate_lengths(types, "a type", limits.MAX_NAME_LENGTH)
    if len(types.values) > limits.MAX_EDGE_TYPE_COUNT:
        raise RsmError(
            f"column {table.column_names[column]!r} of {table.name} has {len(types.values):,} values, "
            f"and a graph has at most {limits.MAX_EDGE_TYPE_COUNT:,} edge types. Give it to --key-column or --ignore."
        )
    return types


def _build_notes(columns: EdgeColumns, formats: dict[str, str], directed: bool) -> list[Note]:
    table, names = columns.table, columns.table.column_names
    roles = [
        f"{field} = {names[column]!r}" + (f" ({formats[field]})" if formats.get(field) else "")
        for field, column in columns.columns_by_field.items()
        if field not in table.raw_table.columns_by_role
    ]
    used = {*columns.columns_by_field.values(), *columns.link_columns, *table.unnamed_columns}
    unused = [name for column, name in enumerate(names) if column not in used]
    undirected = "undirected but for any --directed-types" if "type" in columns.columns_by_field else "undirected"
    parts = [table.layout, ", ".join([*roles, "directed" if directed else undirected])]
    if columns.link_columns:
        parts.append(f"links: {format_names([names[column] for column in columns.link_columns])}")
    if unused:
        parts.append(f"not used: {format_names(unused)}")
    notes = [Note("; ".join(parts))]
    for column in columns.unassigned_columns:
        if normalize_column_name(names[column]).startswith(_LINK_WORDS):
            notes.append(Note(f"tip: --link-column {names[column]!r} would link the nodes that share one"))
    if (type_column := columns.columns_by_field.get("type")) is not None:
        notes += get_near_duplicate_warnings(names[type_column], table.read_column(type_column).values.tolist())
    return [note.add_file_name(table.name) for note in notes]
