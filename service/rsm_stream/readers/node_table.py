"""Reads a table with a row per node: infers its id and label columns, and converts its rows to node events."""

from collections.abc import Collection, Iterator
from itertools import filterfalse, islice
from typing import Any
from unicodedata import normalize

import numpy as np

from rsm_stream import limits
from rsm_stream.errors import RsmError, format_names
from rsm_stream.readers import features
from rsm_stream.readers.column_parsers import is_date, parse_time_column
from rsm_stream.readers.edge_list import EdgeList, get_default_node_type
from rsm_stream.readers.event_batches import FileBatch, Note, ReadPurpose, decode_node_batch
from rsm_stream.readers.features import TableFeatures, count_nonempty_cells, has_duplicates
from rsm_stream.readers.number_formats import has_value, is_number
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import DictionaryArray, RawTable, replace_missing_with_none
from rsm_stream.readers.table import Table, normalize_column_name

ID_NAMES = ("id", "node_id", "node")
_TOTAL_ROW_NAMES = ("Total", "TOTAL", "total", "Totals", "Grand Total", "Sum")
_MIN_ID_OVERLAP = 0.2
_MAX_ID_CANDIDATE_COUNT = 50
_MIN_ROWS_PER_CLASS = 5


LABEL_NAMES = ("label", "class", "target")
_AMBIGUOUS_NULLS = ("na", "none", "-", "unknown", "unlabelled", "unlabeled")  # NA may be North America
_MAX_CLASS_COUNT = 50
_MAX_LABEL_CANDIDATE_COUNT = 200

DEFAULT_LIST_LABEL = "flagged"  # the default class of the nodes in an id list

_CELLS_PER_BATCH = 200_000
_MAX_ROWS_PER_BATCH = 10_000


def infer_id_column(table: Table, explicit_name: str | None, unassigned: list[int], edges: EdgeList) -> int:
    """Return the id column, and raise if its ids do not match the nodes of `edges`.

    It is the column `explicit_name` if that exists, and otherwise one of the `unassigned` columns.
    """
    named = table.raw_table.columns_by_role.get("id", table.find_column(explicit_name))
    if named is None:
        named = table.find_first_column(ID_NAMES, unassigned)
    candidates = list(dict.fromkeys([*([] if named is None else [named]), *unassigned[:_MAX_ID_CANDIDATE_COUNT]]))
    if not candidates:
        raise RsmError(f"--ignore leaves {table.name} no column of node ids.")
    sample_size = max(len(table.head_rows), 1)
    overlaps = {c: len(edges.node_ids.intersection(table.sample_column(c))) / sample_size for c in candidates}
    # An unnamed column is probably a row number, which matches numeric ids by coincidence.
    best = max(candidates, key=lambda column: overlaps[column] / (2 if column in table.unnamed_columns else 1))
    column = named
    if column is None:
        # Ages and classes also match numeric ids, but they have duplicates.
        is_better = table.has_header or overlaps[candidates[0]] < _MIN_ID_OVERLAP
        column = best if is_better and 2 * len(set(table.sample_column(best))) > len(table.head_rows) else candidates[0]
    ids = table.read_column(column)
    table.validate_ids(ids, [column])
    table.validate_lengths(ids, "an id", limits.MAX_ID_LENGTH)
    # The overlap is relative to the smaller set: most nodes may have no edge, or no row.
    if len(edges.node_ids.intersection(ids.values.tolist())) < _MIN_ID_OVERLAP * min(len(ids.values), len(edges.ids)):
        better_column = best if best != column and overlaps[best] >= _MIN_ID_OVERLAP else None
        raise RsmError(_format_id_mismatch(table, column, better_column, edges))
    for node_id in filterfalse(str.isascii, ids.values.tolist()):
        if node_id not in edges.node_ids and any(normalize(form, node_id) in edges.node_ids for form in ("NFC", "NFD")):
            raise RsmError(
                f"{table.name} and {edges.name} store the accents of the id {node_id!r} differently, one with its "
                "letter and one after it, so the two would be different nodes. Convert both files to Unicode NFC."
            )
    if edges.is_one_based and ids.find_first_row("0") is not None:
        raise RsmError(f"{table.name} has a node 0, and the rows of {edges.name} count from 1. Add 1 to each id.")
    for word in _TOTAL_ROW_NAMES:
        if word not in edges.node_ids and not table.raw_table.columns_by_role and ids.find_first_row(word) is not None:
            raise RsmError(f"{table.name} has a row {word!r}, which looks like a sum and not a node. Remove it.")
    return column


def validate_id_list(table: Table, ids: DictionaryArray, edges: EdgeList) -> None:
    """Raise if `ids` look like one numeric class per node, the label format of some graph collections."""
    has_row_per_node = len(table.row_indices) >= len(edges.ids) >= _MIN_ROWS_PER_CLASS * len(ids.values)
    if has_row_per_node and "".join(ids.values).isdecimal():
        raise RsmError(
            f"{table.name} has a line for each node and only {len(ids.values):,} different ones, so these look like "
            "classes with no ids. Put each node's id before its class. If it is a list of cases, give --listed-as."
        )


def _format_id_mismatch(table: Table, column: int, better_column: int | None, edges: EdgeList) -> str:
    names = table.column_names
    remediation = "Ids are compared as text. Check how each file writes them, or give --id-column."
    if better_column is not None:
        remediation = f"Try --id-column {names[better_column]!r}, which does."
    return (
        f"the ids in column {names[column]!r} of {table.name} ({format_names(table.sample_column(column)[:3])}) "
        f"barely match the nodes of {edges.name} ({format_names(list(islice(edges.ids, 3)))}). {remediation}"
    )


def find_named_label_column(table: Table, unassigned: Collection[int], options: ReadOptions) -> int | None:
    if options.label_column is None:
        return table.find_first_column(LABEL_NAMES, unassigned)
    return table.find_column(options.label_column)


def infer_label_column(table: Table, unassigned: list[int], options: ReadOptions, remediation: str) -> int:
    """Return the label column among `unassigned`. `remediation` ends the error message if there may be none."""
    column = find_named_label_column(table, unassigned, options)
    if column is None and options.label_column is not None and table.has_header:
        column = table.find_first_column(LABEL_NAMES, unassigned)
    if column is None and (len(unassigned) == 1 or not table.has_header):
        column = unassigned[-1]
    if column is None:
        raise RsmError(
            f"cannot tell which column of {table.name} holds the labels: it has {format_names(table.column_names)}. "
            f"{_suggest_label_column(table, unassigned) or 'Name it with --label-column.'} {remediation}"
        )
    name = table.column_names[column]
    if column not in unassigned:
        raise RsmError(f"column {name!r} of {table.name} cannot be the labels and ids or ignored.")
    text, is_inferred = table.read_column(column), options.label_column is None
    cell_count, distinct_count = count_nonempty_cells(text), int(np.count_nonzero(text.values != ""))
    if not has_duplicates(text) or (is_inferred and features.is_nearly_unique(distinct_count, cell_count)):
        suggestion = _suggest_label_column(table, [other for other in unassigned if other != column])
        if cell_count >= (3 if suggestion and is_inferred else features.MIN_CELL_COUNT_FOR_DUPLICATES):
            raise RsmError(
                f"{'nearly ' * has_duplicates(text)}every label in column {name!r} of {table.name} is "
                "different, so they are not classes. "
                + (suggestion or f"Name the column of classes with --label-column. {remediation}")
            )
    return column


def parse_labels(text: DictionaryArray, unknown: Collection[str]) -> DictionaryArray:
    """Replace `unknown` labels and null markers with None. `_AMBIGUOUS_NULLS` count only among numeric classes."""
    classes = [cell for cell in text.values if has_value(cell) and cell.lower() not in _AMBIGUOUS_NULLS]
    are_numbers = bool(classes) and all(map(is_number, classes))

    def is_known(cell: str) -> bool:
        return cell not in unknown and (not are_numbers if cell.lower() in _AMBIGUOUS_NULLS else has_value(cell))

    labels = [features.normalize_unicode(cell) if is_known(cell) else None for cell in text.values]
    return DictionaryArray(np.array(labels, object), text.codes)


def iter_label_warnings(column: str, labels: DictionaryArray, ids: DictionaryArray) -> Iterator[Note]:
    classes = sorted(filter(None, labels.values))
    yield from features.get_near_duplicate_warnings(column, classes)
    for label in classes:
        if label.lower() in (*_AMBIGUOUS_NULLS, "-1"):
            remediation = f"if it means 'not known', give --unknown-label={label}"
            yield Note.create_warning(f"{label!r} is read as a class; {remediation}")
    is_known, label_count = labels.values.astype(np.bool_)[labels.codes], len(labels.values)
    nodes = np.unique(ids.codes[is_known].astype(np.int64) * label_count + labels.codes[is_known]) // label_count
    if conflicts := ids.values[np.unique(nodes[1:][np.diff(nodes) == 0])].tolist():
        yield Note.create_warning(f"{format_names(conflicts)} have rows with different labels, and the last one holds")


def _suggest_label_column(table: Table, unassigned: list[int]) -> str | None:
    columns = unassigned[:_MAX_LABEL_CANDIDATE_COUNT]
    # Prefer a conventional name, then the column with the most missing values.
    names = table.column_names
    ranking = sorted(
        (normalize_column_name(names[column]) not in LABEL_NAMES, count_nonempty_cells(text), class_count, column)
        for column, text in zip(columns, table.read_columns(columns), strict=True)
        if has_duplicates(text) and 2 <= (class_count := np.count_nonzero(text.values != "")) <= _MAX_CLASS_COUNT
    )
    if not ranking:
        return None
    first, *others = (names[column] for *_, column in ranking)
    alternatives = f" Or one of {format_names(others)}." if others else ""
    return f"Try --label-column {first!r}, which has {ranking[0][2]} values.{alternatives}"


def open_node_table(raw_table: RawTable, options: ReadOptions, edges: EdgeList) -> Table:
    named = {name for name in (options.id_column, options.label_column) if name and not name.isdecimal()}
    return Table(raw_table, options.header, {*ID_NAMES, *LABEL_NAMES, *named}, edges.node_ids)


class NodeTableReader:
    """The constructor finds the id column. `read_labels` and `read_features` select the other columns to read."""

    def __init__(self, table: Table, options: ReadOptions, edges: EdgeList, purpose: ReadPurpose) -> None:
        self.table, self._options, self._edges, self._purpose = table, options, edges, purpose
        ignored = {table.find_column(name) for name in options.ignore}
        unassigned = [column for column in range(len(table.column_names)) if column not in ignored]
        self._roles = {"id": infer_id_column(table, options.id_column, unassigned, edges)}
        self._unassigned = [c for c in unassigned if c != self._roles["id"] and c not in table.unnamed_columns]
        self._fields = {"id": table.read_column(self._roles["id"])}  # by node event field
        self._features: TableFeatures | None = None
        self.list_label: str | None = None
        """The class of every node in the table, if it is an id list."""

    @property
    def has_named_label_column(self) -> bool:
        return find_named_label_column(self.table, self._unassigned, self._options) is not None

    @property
    def has_label_candidate(self) -> bool:
        columns = map(self.table.read_column, self._unassigned)
        return len(self._unassigned) > 1 or any(features.parse_list_column(column) is None for column in columns)

    @property
    def node_types(self) -> list[str]:
        return list(filter(None, self._fields["type"].values)) if "type" in self._fields else []

    def read_labels(self, is_label_file: bool) -> None:
        """Select the label column. If `is_label_file`, the table may be an id list, and may have label timestamps."""
        table, options = self.table, self._options
        candidates = self._unassigned[:3] if is_label_file else []
        date_columns = [column for column in candidates if any(map(is_date, table.sample_column(column)[:1]))]
        if (date_column := table.find_column(options.ts_column) if table.has_header else None) not in self._unassigned:
            date_column = date_columns[0] if len(date_columns) == 1 else None
        date_column = None if date_column == find_named_label_column(table, self._unassigned, options) else date_column
        unassigned = [column for column in self._unassigned if column != date_column]
        if is_label_file and (options.listed_as or not unassigned):
            if not options.listed_as:
                validate_id_list(table, self._fields["id"], self._edges)
            self.list_label = options.listed_as or DEFAULT_LIST_LABEL
            codes = np.zeros(len(table.row_indices), np.int32)
            self._fields["label"] = DictionaryArray(np.array([self.list_label], object), codes)
        else:
            remediation = "If it has none, give --unlabelled."
            if is_label_file:
                remediation = "If it is a list of one class, give --listed-as."
            column = infer_label_column(table, unassigned or self._unassigned, options, remediation)
            self._assign_column("label", column)
            self._fields["label"] = parse_labels(table.read_column(column), options.unknown_label)
        if self._purpose == "timeline" and date_column in self._unassigned:
            assert date_column is not None
            times_s, _ = parse_time_column(table, self._assign_column("ts", date_column), options.date_order)
            self._fields["ts"] = DictionaryArray.from_cells(replace_missing_with_none(times_s))

    def read_features(self, label_reader: NodeTableReader | None) -> None:
        """Select all remaining columns, except ids and copies of the labels of `label_reader`, which would leak."""
        table, options = self.table, self._options
        excluded = {*self._find_label_copies(label_reader), *map(table.find_column, ID_NAMES)}
        columns = [column for column in self._unassigned if column not in excluded]
        type_names = [options.node_type_column] if options.node_type_column else ["node_type", "type"]
        if (column := table.find_first_column(type_names, columns)) is not None:
            self._roles["type"], text = column, table.read_column(column)
            self._fields["type"] = DictionaryArray(replace_missing_with_none(text.values), text.codes)
        self._features = TableFeatures(table, columns, self._fields["id"], options, keep_zeros=self._purpose == "topic")

    def get_notes(self) -> list[Note]:
        names, attributes = self.table.column_names, self._features
        used = {*self._roles.values(), *(attributes.columns if attributes else ()), *self.table.unnamed_columns}
        unused = [column for column in range(len(names)) if column not in used]
        groups = {**(attributes.columns_by_kind if attributes else {}), "not used": unused}
        fixed_roles = self.table.raw_table.columns_by_role
        roles = [f"{role} = {names[column]!r}" for role, column in self._roles.items() if role not in fixed_roles]
        parts = [
            self.table.layout if len(names) > 1 else "",
            ", ".join(roles) if len(names) > 1 else "",
            f"a list of nodes of the class {self.list_label!r}" if self.list_label else "",
            *(f"{kind}: {format_names([names[c] for c in columns])}" for kind, columns in groups.items() if columns),
        ]
        warnings = list(attributes.iter_warnings()) if attributes else []
        if "label" in self._roles:
            warnings += iter_label_warnings(names[self._roles["label"]], self._fields["label"], self._fields["id"])
        notes = [Note("; ".join(filter(None, parts))), *warnings]
        return [note.add_file_name(self.table.name) for note in notes if note.text]

    def iter_batches(self) -> Iterator[FileBatch]:
        batch_size = min(_CELLS_PER_BATCH // len(self.table.column_names) + 1, _MAX_ROWS_PER_BATCH)
        for start in range(0, len(self.table.row_indices), batch_size):
            yield decode_node_batch(self.table.name, self._build_node_events(start, start + batch_size))

    def _build_node_events(self, start: int, stop: int) -> list[dict[str, Any]]:
        fields = {field: values[codes[start:stop]].tolist() for field, (values, codes) in self._fields.items()}
        if self._features and self._features.columns:
            fields["features"] = self._features.read_rows(start, stop)
        nodes = [dict(zip(fields, row, strict=True), op="node") for row in zip(*fields.values(), strict=True)]
        if default_type := get_default_node_type(self._options):
            for node in nodes:  # nodes with edges get their type from the edge list
                if node.get("type") is None and node["id"] not in self._edges.node_ids:
                    node["type"] = default_type
        return nodes

    def _assign_column(self, role: str, column: int) -> int:
        self._unassigned.remove(column)
        self._roles[role] = column
        return column

    def _find_label_copies(self, label_reader: NodeTableReader | None) -> list[int | None]:
        if label_reader is None or label_reader is self:
            return []
        table, label_table, column = self.table, label_reader.table, label_reader._roles.get("label")
        if table.has_header:
            name = label_table.column_names[column] if column is not None and label_table.has_header else None
            return [find_named_label_column(table, self._unassigned, self._options), table.find_column(name)]
        # Without a header, the last column copies the labels if it agrees wherever both tables have a value.
        known = dict(zip(*(label_reader._fields[field].decode_cells() for field in ("id", "label")), strict=True))
        last, ids = len(table.column_names) - 1, self._fields["id"].decode_cells()
        pairs = zip(map(known.get, ids), table.read_column(last).decode_cells(), strict=True)
        agreements = [label == cell for label, cell in pairs if label and cell]
        return [last] if agreements and all(agreements) else []
