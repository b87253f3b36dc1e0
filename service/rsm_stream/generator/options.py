"""The generator's options. They have their own module so that `--help` does not import NumPy."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_Fraction = Annotated[float, Meta(ge=0, le=1)]


class GraphSamplingOptions(Struct, frozen=True, kw_only=True):
    """How a graph is sampled from a `GraphSpec`."""

    structure: Annotated[
        Literal["fcl", "tcl", "kpgm"],
        Meta(description="What proposes edges: Chung-Lu, transitive Chung-Lu (for triangles) or a Kronecker model."),
    ] = "fcl"
    scale: Annotated[float, Meta(gt=0, le=1e8, description="This many times the nodes and edges.")] = 1.0
    seed: Annotated[int, Meta(ge=0, description="The same seed gives the same stream.")] = 0


class StreamOptions(Struct, frozen=True, kw_only=True):
    """How a graph becomes a stream."""

    known: Annotated[
        _Fraction | None, Meta(description="The share of labels that the stream emits.  [default: 0.1; 1 with --like]")
    ] = None
    label_delay: Annotated[
        Annotated[int, Meta(ge=0, le=10**12)] | None,
        Meta(description="Events between a node and its label.  [default: a tenth of the nodes and edges]"),
    ] = None
    deletions: Annotated[_Fraction, Meta(description="The share of edges that are deleted later.")] = 0.0
    drift: Annotated[
        _Fraction, Meta(description="The share of new nodes that, by the end, look like one class and have another.")
    ] = 0.0
    endless: Annotated[bool, Meta(description="Once the graph has grown, keep replacing its oldest node.")] = False
    rate: Annotated[
        Annotated[float, Meta(ge=0.001, le=1e9)] | None,
        Meta(description="Events a second.  [default: as fast as they are read]"),
    ] = None


class PlantedGraphOptions(Struct, frozen=True, kw_only=True):
    """The parameters of a planted partition graph."""

    nodes: Annotated[int, Meta(ge=2, le=100_000_000, description="How many nodes.")] = 10_000
    degree: Annotated[float, Meta(ge=0, le=10_000, description="Without --like: the mean degree.")] = 12.0
    classes: Annotated[int, Meta(ge=2, le=1000, description="Without --like: how many classes.")] = 4
    features: Annotated[int, Meta(ge=0, le=10_000, description="Without --like: features per node.")] = 16
    homophily: Annotated[_Fraction, Meta(description="Without --like: the share of edges drawn inside a class.")] = 0.6
    known: Annotated[_Fraction, Meta(description="The share of nodes that get their label.")] = 0.1
    seed: Annotated[int, Meta(ge=0, description="The same seed gives the same stream.")] = 0
