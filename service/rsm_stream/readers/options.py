"""The options for reading tables. They have their own module so that `--help` does not import the readers."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rsm_stream.limits import MAX_NAME_LENGTH

DecimalMark = Literal["auto", "point", "comma"]
DateOrder = Literal["auto", "dmy", "mdy", "ymd"]
_Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]


class ReadOptions(Struct, frozen=True, kw_only=True):
    """A column is given by its name, in any case, or by its number from 1."""

    src_column: Annotated[str | None, Meta(description="The column with an edge's source node.")] = None
    dst_column: Annotated[str | None, Meta(description="The column with an edge's destination node.")] = None
    weight_column: Annotated[str | None, Meta(description="The column with an edge's weight.")] = None
    ts_column: Annotated[str | None, Meta(description="The column with an edge's date or time.")] = None
    type_column: Annotated[str | None, Meta(description="The column with an edge's type.")] = None
    key_column: Annotated[str | None, Meta(description="The column with an edge's own id, such as a payment's.")] = None
    link_column: Annotated[
        tuple[str, ...], Meta(description="A column, such as a device, that links source nodes.")
    ] = ()
    directed: Annotated[bool | None, Meta(description="Edges are directed. A graph file declares this itself.")] = None
    id_column: Annotated[str | None, Meta(description="The column of node ids in --nodes and --labels.")] = None
    label_column: Annotated[str | None, Meta(description="The column to predict. An empty cell is unknown.")] = None
    unknown_label: Annotated[tuple[str, ...], Meta(description="A label that stands for 'not known'.")] = ()
    listed_as: Annotated[_Name | None, Meta(description="The class of every node in --labels, a list of ids.")] = None
    unlabelled: Annotated[bool, Meta(description="--nodes holds attributes only, and no labels.")] = False
    node_type_column: Annotated[str | None, Meta(description="The column of --nodes with a node's type.")] = None
    node_type: Annotated[_Name | None, Meta(description="The type of nodes that have no other.")] = None
    dst_type: Annotated[_Name | None, Meta(description="The type of nodes that are never an edge's source.")] = None
    dst_prefix: Annotated[_Name | None, Meta(description="A prefix that separates destination from source ids.")] = None
    categorical: Annotated[tuple[str, ...], Meta(description="A column of --nodes whose numbers are codes.")] = ()
    tags: Annotated[tuple[str, ...], Meta(description="A column of --nodes with several values, as in a|b.")] = ()
    ignore: Annotated[tuple[str, ...], Meta(description="A column to skip.")] = ()
    header: Annotated[Literal["auto", "yes", "no"], Meta(description="Whether tables name their columns.")] = "auto"
    decimal_mark: Annotated[DecimalMark, Meta(description="Whether a half is written 0.5 or 0,5.")] = "auto"
    date_order: Annotated[DateOrder, Meta(description="The order of day, month and year in 01/02/03.")] = "auto"
