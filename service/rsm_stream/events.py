"""The five events that change a graph, and the rejection of an invalid one."""

from datetime import UTC, datetime
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Struct

from rsm_stream import limits
from rsm_stream.errors import RejectionCode

# An integer is equivalent to its decimal string. The node index converts a batch of them at look-up.
_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Id = Annotated[str, Meta(min_length=1, max_length=limits.MAX_ID_LENGTH)] | _Int64
Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_LENGTH)] | _Int64
EdgeKey = Annotated[str, Meta(max_length=limits.MAX_ID_LENGTH)] | _Int64
TypeName = Annotated[str, Meta(max_length=limits.MAX_NAME_LENGTH)] | _Int64
Weight = Annotated[float, Meta(ge=0, le=limits.MAX_EDGE_WEIGHT)]
Time = Annotated[float, Meta(ge=-limits.MAX_TIMESTAMP_MAGNITUDE, le=limits.MAX_TIMESTAMP_MAGNITUDE)] | datetime

Number = Annotated[float, Meta(ge=-limits.MAX_FEATURE_MAGNITUDE, le=limits.MAX_FEATURE_MAGNITUDE)]
FeatureName = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
Category = Annotated[str, Meta(max_length=limits.MAX_ID_LENGTH)]
FeatureValue = Number | bool | Category | list[Number | Category] | None

# As seconds this is the year 5138, and as milliseconds 1973.
_FIRST_MILLISECOND_VALUE = 1e11


class _Event(Struct, tag_field="op", forbid_unknown_fields=True, omit_defaults=True, kw_only=True, gc=False):
    ts: Time | None = None


class Node(_Event, tag="node"):
    """Creates a node or updates it. An absent or null field keeps its current value."""

    id: Id
    type: TypeName | None = None
    features: list[Number] | dict[FeatureName, FeatureValue] | None = None
    label: Name | None = None
    transient: bool | None = None  # in a window, this event does not retain the node after its last edge expires

    def __post_init__(self) -> None:
        if isinstance(self.features, dict) and list in set(map(type, self.features.values())):
            for name, value in self.features.items():
                if isinstance(value, list) and len(set(map(type, value))) > 1:
                    raise ValueError(f"feature {name!r} mixes numbers and strings: send a vector or a list of tags")


class Label(_Event, tag="label"):
    """Gives a node its known class; null retracts it."""

    id: Id
    label: Name | None


class _EdgeEvent(_Event):
    src: Id
    dst: Id
    type: TypeName | None = None
    key: EdgeKey | None = None
    weight: Weight | None = None


class Edge(_EdgeEvent, tag="edge"):
    """Adds an edge, or replaces the weight of the one with the same nodes, type and key."""


class DeleteEdge(_EdgeEvent, tag="delete_edge"):
    """Removes the edge with these nodes, type and key, whatever its weight."""


class DeleteNode(_Event, tag="delete_node"):
    """Removes a node with its features, label and edges."""

    id: Id


Event = Node | Label | Edge | DeleteEdge | DeleteNode


def to_timestamp_ms(ts: float | datetime) -> int:
    """Convert an event's `ts` to epoch milliseconds. A datetime with no time zone is UTC."""
    if isinstance(ts, datetime):
        return round(1000 * (ts if ts.tzinfo else ts.replace(tzinfo=UTC)).timestamp())
    return round(ts if abs(ts) >= _FIRST_MILLISECOND_VALUE else 1000 * ts)


class _RejectionFields(NamedTuple):
    position: int
    reason: str


class Rejection(_RejectionFields):
    """Why the event at `position` in its batch was not applied.

    It unpacks and compares as the pair `(position, reason)`. `code`, the category of `reason`, is only an attribute.
    """

    code: RejectionCode = "invalid_field"

    def __new__(cls, position: int, reason: str, code: RejectionCode = "invalid_field") -> Self:
        rejection = super().__new__(cls, position, reason)
        rejection.code = code
        return rejection

    def with_position(self, position: int) -> Rejection:
        return Rejection(position, self.reason, self.code)
