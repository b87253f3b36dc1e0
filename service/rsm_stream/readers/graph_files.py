"""Opens the files that describe one graph, as batches of events."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rsm_stream.errors import RsmError
from rsm_stream.readers.edge_list import EdgeList, get_default_node_type
from rsm_stream.readers.edge_table import EdgeColumns, read_edge_table
from rsm_stream.readers.event_batches import BatchReader, EventFileReader, FileBatch, Note, ReadPurpose
from rsm_stream.readers.formats import InputFile, open_input_file
from rsm_stream.readers.graph_formats import GraphTables, parse_node_link_document, read_networkx_file
from rsm_stream.readers.matrices import convert_matrix_to_edges, read_matrix_market
from rsm_stream.readers.node_table import NodeTableReader, open_node_table
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.raw_table import RawTable, read_delimited_table
from rsm_stream.readers.structured import create_table_from_json, read_json_documents, read_parquet_table
from rsm_stream.readers.table import Table, validate_column_name
from rsm_stream.settings import GraphSettings

Paths = Path | Sequence[Path] | None

DEFAULT_BACKGROUND_LABEL = "other"  # the default class of the nodes that an id list omits


@dataclass
class GraphFiles:
    """Either an `event_reader`, or `edges` with `node_readers`."""

    event_reader: EventFileReader | None = None
    edges: EdgeList | None = None
    node_readers: list[BatchReader] = field(default_factory=list)
    implied_settings: dict[str, Any] = field(default_factory=dict)
    """The graph settings that the events need in order to have the meaning of the files."""

    def merge_settings(self, explicit: GraphSettings) -> GraphSettings:
        """Return `explicit`, with the implied settings in its unset fields."""
        implied = {name: value for name, value in self.implied_settings.items() if not getattr(explicit, name)}
        directed = dict.fromkeys((*explicit.directed_types, *self.implied_settings.get("directed_types", ())))
        return replace(explicit, **implied | {"directed_types": tuple(directed)})

    def get_notes(self) -> list[Note]:
        readers = (self.event_reader, self.edges, *self.node_readers)
        return [note for reader in readers if reader for note in reader.get_notes()]

    def iter_batches(self) -> Iterator[FileBatch]:
        """Yield the nodes, then the edges in time order."""
        yield from self.iter_node_batches()
        yield from self.event_reader.iter_batches() if self.event_reader else ()
        yield from self.edges.iter_edge_batches() if self.edges else ()

    def iter_node_batches(self) -> Iterator[FileBatch]:
        yield from self.edges.iter_node_batches() if self.edges else ()
        for reader in self.node_readers:
            yield from reader.iter_batches()


@contextmanager
def open_graph_files(
    file: Path | InputFile, nodes: Paths, labels: Path | None, options: ReadOptions, purpose: ReadPurpose = "graph"
) -> Iterator[GraphFiles]:
    """Open a graph's files. Any of them may be a pipe, and one may be - for stdin.

    Args:
        file: Edges, a whole graph or events.
        nodes: Tables of node ids and attributes.
        labels: A table of labels, or a list of ids.
        options: Overrides for the inferred layout.
        purpose: The use of the events, which decides whether zeros and label times are read.
    """
    nodes = [nodes] if isinstance(nodes, Path) else nodes or []
    if [str(path) for path in (file, *nodes, labels)].count("-") > 1:
        raise RsmError("only one file can be read from stdin.")
    with ExitStack() as stack:
        input_file = file if isinstance(file, InputFile) else stack.enter_context(open_input_file(file))
        if input_file.format != "events":
            yield build_graph_files(read_graph_file(input_file, options), nodes, labels, options, purpose)
        elif nodes or labels or options != ReadOptions():
            raise RsmError(f"{input_file.name} holds events, and --nodes, --labels and column options are for tables.")
        else:
            yield GraphFiles(event_reader=EventFileReader(input_file))


def read_graph_file(file: InputFile, options: ReadOptions) -> RawTable | GraphTables | EdgeList:
    """Read `file` as an edge table, a pair of graph tables or an edge list, according to its format."""
    if file.format == "Matrix Market":
        return convert_matrix_to_edges(file.name, read_matrix_market(file), 1, options)
    if file.format in ("GraphML", "GEXF", "GML"):
        return read_networkx_file(file, options)
    if file.format == "JSON":
        documents = read_json_documents(file)
        graph = parse_node_link_document(file.name, documents[0])
        return graph or create_table_from_json(file.name, documents, is_node_table=False)
    return _read_raw_table(file, None)


def build_graph_files(
    graph: RawTable | GraphTables | EdgeList,
    nodes: Sequence[Path | RawTable],
    labels: Path | RawTable | None,
    options: ReadOptions,
    purpose: ReadPurpose = "graph",
) -> GraphFiles:
    """Parse all tables in full, so that an error is raised before any event is used.

    `graph` is a result of `read_graph_file`. The other parameters are those of `open_graph_files`.
    """
    with ExitStack() as stack:
        edge_tables = []
        if isinstance(graph, EdgeList):
            edges = graph
        else:
            raw_table, directed = (graph.edges, graph.is_directed) if isinstance(graph, GraphTables) else (graph, False)
            nodes = [graph.nodes, *nodes] if isinstance(graph, GraphTables) else nodes
            columns = EdgeColumns(stack.enter_context(raw_table), options)
            edges = read_edge_table(columns, options, directed if options.directed is None else options.directed)
            edge_tables = [columns.table]
        sources = [source for source in (*nodes, labels) if source is not None]
        raw_tables = [stack.enter_context(_read_node_source(source, edges)) for source in sources]
        tables = [open_node_table(raw_table, options, edges) for raw_table in raw_tables]
        _validate_column_options(options, tables, edge_tables)
        readers = [NodeTableReader(table, options, edges, purpose) for table in tables]
        label_reader = _read_labels(readers, options, has_label_file=labels is not None)
        for reader in readers[: len(nodes)]:
            reader.read_features(label_reader)
    return GraphFiles(edges=edges, node_readers=[*readers], implied_settings=_infer_settings(edges, readers, options))


def _read_node_source(source: Path | RawTable, edges: EdgeList) -> RawTable:
    if isinstance(source, RawTable):
        return source
    with open_input_file(source) as file:
        return _read_raw_table(file, edges)


def _read_raw_table(file: InputFile, edges: EdgeList | None) -> RawTable:
    match file.format:
        case "text":
            return read_delimited_table(file, edges.node_ids if edges else ())
        case "Parquet":
            return read_parquet_table(file)
        case "JSON":
            return create_table_from_json(file.name, read_json_documents(file), is_node_table=True)
    raise RsmError(f"{file.name} holds {file.format}, and --nodes and --labels take a table with a row per node.")


def _validate_column_options(options: ReadOptions, node_tables: list[Table], edge_tables: list[Table]) -> None:
    for option in ("id_column", "label_column", "node_type_column", "categorical", "tags", "ignore"):
        value, tables = getattr(options, option), edge_tables + node_tables if option == "ignore" else node_tables
        for name in filter(None, [value] if isinstance(value, str) else value or ()):
            validate_column_name(f"--{option.replace('_', '-')}", name, tables)


def _read_labels(readers: list[NodeTableReader], options: ReadOptions, has_label_file: bool) -> NodeTableReader | None:
    if options.listed_as and not has_label_file:
        raise RsmError("--listed-as names the class of the ids in --labels. Give that file too.")
    if has_label_file:
        label_readers = readers[-1:]
    else:
        candidates = [] if options.unlabelled else [reader for reader in readers if reader.has_label_candidate]
        label_readers = [reader for reader in candidates if reader.has_named_label_column] or candidates[-1:]
    for reader in label_readers:
        reader.read_labels(is_label_file=has_label_file)
    return label_readers[-1] if label_readers else None


def _infer_settings(edges: EdgeList, readers: list[NodeTableReader], options: ReadOptions) -> dict[str, Any]:
    implied: dict[str, Any] = {"directed_types": tuple(edges.directed_types)}
    if edges.link_types:
        types = [get_default_node_type(options), options.dst_type]
        types += [node_type for reader in readers for node_type in reader.node_types]
        implied["predict_types"] = tuple(name for name in dict.fromkeys(types) if name and name not in edges.link_types)
    if readers and readers[-1].list_label:
        implied["background_label"] = DEFAULT_BACKGROUND_LABEL
    return {name: value for name, value in implied.items() if value}
