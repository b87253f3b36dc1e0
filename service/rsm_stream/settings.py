"""Every setting, with its default and its help. Flags, RSM_* variables and rsm.toml all come from these types."""

import ipaddress
import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from rsm_stream.limits import MAX_NAME_LENGTH

_SECONDS_BY_UNIT = {
    name: duration_s
    for names, duration_s in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
        "w week weeks": 7 * 86_400,
    }.items()
    for name in names.split()
}
_DURATION_PART = r"(\d+(?:\.\d+)?) *([a-z]+) *"
_MAX_DURATION_S = 1e11
TopicName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,249}\Z")]
NameOrNames = str | tuple[str, ...]
# What Kafka allows in a topic's name, less the length of the suffixes.
GraphName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,199}\Z")]
SimilarityName = Literal["rbf", "linear", "polynomial", "sigmoid", "cauchy"]
NormName = Literal["none", "l1", "l2", "min-max"]
Proportion = Annotated[float, Meta(ge=0, le=1)]
Duration = str | float  # as `parse_duration_s` takes it


def parse_duration_s(duration: float | str) -> float:
    """Return the seconds in `duration`: a number, or text such as 30d, 12 hours or 1h30m."""
    try:
        duration_s = float(duration)
    except ValueError:
        text = re.sub(r"(?<![A-Z])M\b", "months", str(duration)).strip().lower()  # 6M means months, which are refused
        parts = re.findall(_DURATION_PART, text) if re.fullmatch(f"(?:{_DURATION_PART})+", text) else []
        if not parts or any(unit not in _SECONDS_BY_UNIT for _, unit in parts):
            raise ValueError(f"{duration!r} is not seconds, or a duration such as 90s, 15m, 12h, 30d or 2w") from None
        duration_s = sum(float(count) * _SECONDS_BY_UNIT[unit] for count, unit in parts)
    if not 0.001 <= duration_s <= _MAX_DURATION_S:
        raise ValueError(f"a duration must be from 1 ms to 3,000 years, not {duration!r}")
    return duration_s


def is_loopback(host: str | None) -> bool:
    """Whether `host` is `localhost` or a loopback IP address. No other name is resolved."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class _Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Text in a rule is a template, in which {name} stands for the record's field."""

    optional: bool = False  # a field that the record lacks counts as null


class EdgeRule(_Rule, frozen=True, kw_only=True):
    src: str
    dst: str
    type: str | None = None
    key: str | None = None
    weight: str | float | None = None
    ts: str | None = None
    src_type: str | None = None
    dst_type: str | None = None


class NodeRule(_Rule, frozen=True, kw_only=True):
    id: str
    type: str | None = None
    features: tuple[str, ...] | dict[str, str] = ()
    label: str | None = None
    classes: dict[str, str] | None = None
    transient: bool = False
    on_delete: Literal["delete", "keep"] | None = None


class LabelRule(_Rule, frozen=True, kw_only=True):
    id: str
    label: str
    classes: dict[str, str] | None = None


class Source(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A [[source]] table of rsm.toml: an existing topic, and how its records become events. See docs/topics.md."""

    topic: TopicName
    graph: NameOrNames = ()
    format: Literal["json", "debezium"] = "json"
    decoder: str | None = None
    primary_key: NameOrNames = ()
    ts: str | None = None
    edge: tuple[EdgeRule, ...] = ()
    node: tuple[NodeRule, ...] = ()
    label: tuple[LabelRule, ...] = ()

    @property
    def is_mapped(self) -> bool:
        return self != Source(topic=self.topic, graph=self.graph, decoder=self.decoder)

    @property
    def has_native_events(self) -> bool:
        return self.decoder is None and not self.is_mapped


def to_name_sequence(names: NameOrNames) -> Sequence[str]:
    return (names,) if isinstance(names, str) else names


class GraphSettings(Struct, frozen=True, kw_only=True):
    """What events mean, and how they are classified.

    A field's name is both its public name and its stored name, so it never changes.
    """

    model: Annotated[
        str, Meta(description="The model. The default needs no tuning; docs/models.md compares the others.")
    ] = "rsm"
    directed_types: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        Meta(description="An edge type for which a to b and b to a are two edges."),
    ] = ()
    predict_types: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        Meta(description="A node type to classify. Once one is named, other nodes only link them."),
    ] = ()
    edge_ttl: Annotated[
        Duration | None, Meta(description="An edge is dropped this long after its ts: seconds, or such as 12h or 30d.")
    ] = None
    background_label: Annotated[
        Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)] | None,
        Meta(description="The class of most nodes, for when only the others get labels."),
    ] = None
    thresholds: Annotated[
        dict[str, Proportion], Meta(description="CLASS=PROBABILITY: a node that reaches it gets that label.")
    ] = {}
    min_confidence: Annotated[Proportion, Meta(description="A prediction below this has no label.")] = 0.0
    max_classes: Annotated[
        int, Meta(ge=2, le=1000, description="A label that would add a class past this many is rejected.")
    ] = 256
    max_scores: Annotated[
        int,
        Meta(ge=1, description="Nodes times classes. Past it, only thresholded and large classes are predicted."),
    ] = 64_000_000
    similarity: Annotated[SimilarityName, Meta(description="How two nodes' features are compared.")] = "rbf"
    polynomial_degree: Annotated[int, Meta(ge=1, le=8, description="The polynomial similarity's degree.")] = 2
    similarity_offset: Annotated[
        float, Meta(ge=-100, le=100, description="The constant in the polynomial and sigmoid similarities.")
    ] = 1.0

    # The remaining settings are for rsm-plain and rsm-iid. Cross-validation chooses those that are None.
    alpha: Annotated[
        Proportion | None, Meta(description="rsm-plain: labelled neighbours' share of the vote. Searched if not given.")
    ] = None
    beta: Annotated[
        Proportion | None,
        Meta(description="rsm-plain: unlabelled neighbours' share of the vote. Searched if not given."),
    ] = None
    sigma: Annotated[
        Annotated[float, Meta(ge=1e-12, le=1e12)] | None,
        Meta(description="rsm-plain: the similarity's width. Searched if not given."),
    ] = None
    prior: Annotated[
        Literal["propagated", "classes"] | None,
        Meta(description="rsm-plain: start from propagated beliefs or from class sizes. Searched if not given."),
    ] = None
    feature_norm: Annotated[
        NormName | None, Meta(description="rsm-plain: how each column is normalised. Searched if not given.")
    ] = None
    node_norm: Annotated[
        NormName | None, Meta(description="rsm-plain: how each node's row is then normalised. Searched if not given.")
    ] = None
    graphlets: Annotated[
        bool | None, Meta(description="rsm-plain: use degree, core and graphlet counts. Searched if not given.")
    ] = None
    inference: Annotated[
        Literal["none", "ci", "ri", "rci"],
        Meta(description="rsm-plain: add features from neighbours' classes (ci), attributes (ri) or both (rci)."),
    ] = "rci"
    feedback: Annotated[bool, Meta(description="rsm-plain: add each node's own probabilities as features.")] = False
    semi_supervised: Annotated[bool, Meta(description="rsm-plain: let unlabelled nodes vote too.")] = True
    hops: Annotated[int, Meta(ge=1, le=3, description="rsm-plain: the neighbourhood radius in hops.")] = 1
    sample_size: Annotated[
        int, Meta(ge=1, le=20_000, description="rsm-plain: labelled nodes, and unlabelled, to compare each node with.")
    ] = 256
    sampling: Annotated[
        Literal["stratified", "uniform"], Meta(description="rsm-plain: draw that sample class by class, or not.")
    ] = "stratified"
    promoted_share: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="rsm-plain: the fraction of nodes, most confident first, that each iteration labels.",
        ),
    ] = 0.1
    iterations: Annotated[int, Meta(ge=1, le=1000, description="rsm-plain: the maximum outer iterations.")] = 5
    stop_below: Annotated[
        float, Meta(ge=0, le=1, description="rsm-plain: stop once a smaller share of nodes changes class.")
    ] = 0.001
    max_attributes: Annotated[
        int,
        Meta(
            ge=1, le=100_000, description="rsm-plain: wider attributes are reduced to this many principal components."
        ),
    ] = 32
    threads: Annotated[int, Meta(ge=0, le=256, description="rsm-plain: threads to score on; 0 is one per core.")] = 0

    def __post_init__(self) -> None:
        if self.edge_ttl is not None:
            force_setattr(self, "edge_ttl", parse_duration_s(self.edge_ttl))


class ConnectionSettings(Struct, frozen=True, kw_only=True):
    """The addresses and credentials of Kafka and Redis, and the graph names."""

    graph: Annotated[
        tuple[GraphName, ...], Meta(min_length=1, description="A graph's name, which its topics and keys start with.")
    ] = ("default",)
    kafka: Annotated[str | None, Meta(description="Kafka's bootstrap servers: HOST:PORT, comma-separated.")] = None
    redis: Annotated[str | None, Meta(description="Redis's URL: redis[s]://[USER:PASSWORD@]HOST:PORT")] = None
    kafka_tls: Annotated[bool, Meta(description="Use TLS with Kafka. Giving one of the next files implies it.")] = False
    kafka_ca_file: Annotated[str | None, Meta(description="Trust this CA for Kafka, not the system's.")] = None
    kafka_cert_file: Annotated[str | None, Meta(description="A client certificate for Kafka.")] = None
    kafka_key_file: Annotated[str | None, Meta(description="That certificate's key, if it is a separate file.")] = None
    kafka_username: Annotated[str | None, Meta(description="Log in to Kafka with SASL as this user.")] = None
    kafka_password: Annotated[
        str | None, Meta(description="That user's password. Prefer the variable: other users can see flags.")
    ] = None
    kafka_sasl_mechanism: Annotated[
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], Meta(description="How to log in to Kafka.")
    ] = "PLAIN"
    kafka_allow_cleartext_password: Annotated[
        bool, Meta(description="Allow SASL PLAIN without TLS to a host that is not loopback.")
    ] = False
    io_timeout_s: Annotated[float, Meta(ge=1, le=600, description="The timeout of a call to Kafka or Redis.")] = 30.0

    def __repr__(self) -> str:
        return f"ConnectionSettings(graph={self.graph!r}, kafka={self.kafka!r})"  # the other fields may hold secrets


class ServiceSettings(Struct, frozen=True, kw_only=True):
    """How a worker runs."""

    http: Annotated[str, Meta(description="HOST:PORT for health, metrics and the API.")] = "127.0.0.1:8000"
    http_token: Annotated[
        Annotated[str, Meta(min_length=16)] | None,
        Meta(description="The bearer token that the API asks for. Without one, it answers only on loopback."),
    ] = None
    data_dir: Annotated[str, Meta(description="Where graphs are kept when there is no Kafka and Redis.")] = "rsm-data"
    group: Annotated[
        str, Meta(min_length=1, description="The Kafka consumer group that assigns graphs to workers.")
    ] = "rsm-stream"
    session_timeout_s: Annotated[
        float, Meta(ge=1, le=300, description="A worker with no heartbeat for this long loses its graphs.")
    ] = 10.0
    source: Annotated[
        tuple[Source | TopicName, ...], Meta(description="An existing topic to read as well as the graph's own.")
    ] = ()
    decoder: Annotated[
        str | None, Meta(description="MODULE:FUNCTION that decodes the sources' messages, or with none, the events.")
    ] = None
    predictions_topic: Annotated[str, Meta(description="The topic for predictions.")] = "{graph}.predictions"
    rejected_topic: Annotated[str, Meta(description="The topic for rejected messages.")] = "{graph}.rejected"
    deletion_ttl: Annotated[
        Duration, Meta(description="How long a node's deletion blocks older events from other partitions.")
    ] = "7d"
    log_format: Annotated[
        Literal["auto", "text", "json"], Meta(description="The log format. auto is text on a terminal, else JSON.")
    ] = "auto"

    def __post_init__(self) -> None:
        parse_duration_s(self.deletion_ttl)

    def __repr__(self) -> str:
        return f"ServiceSettings(http={self.http!r}, group={self.group!r})"
