"""Result types of explanations, doubtful labels and labelling suggestions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rsm_stream.errors import RsmError
from rsm_stream.predictions import Basis

ChannelName = Literal["own", "neighbourhood", "collective", "similarity", "relations"]

_Id = Annotated[str, Meta(description="The node's id.")]
_GivenLabel = Annotated[str | None, Meta(description="The label that the node was given, if any.")]
_WEIGHT_DESCRIPTION = "Its contribution to the log odds of `favoured` against `versus`."
_Weight = Annotated[float, Meta(description=_WEIGHT_DESCRIPTION)]


class NotClassifiedError(RsmError, LookupError):
    """An id is unknown, or its node has a type that is not classified."""


class Channel(Struct, frozen=True):
    """One kind of evidence."""

    name: Annotated[
        ChannelName,
        Meta(
            description="own: the node's features. neighbourhood: its neighbours' features and identities. "
            "collective: labels propagated along edges. similarity: its similarity to sampled labelled nodes. "
            "relations: its edges by type and direction."
        ),
    ]
    weight: _Weight
    share: Annotated[float, Meta(description="Its absolute weight over the sum of all channels' absolute weights.")]


class Neighbour(Struct, frozen=True):
    """A node that an edge joins to the explained one."""

    id: _Id
    label: Annotated[str | None, Meta(description="Its given label, or else the one last published for it.")]
    given: Annotated[bool, Meta(description="Whether that label was given.")]
    edge_weight: Annotated[float, Meta(description="The total weight of the edges between the two, as sent.")]
    weight: Annotated[
        float | None, Meta(description=f"{_WEIGHT_DESCRIPTION} Null if the model's score is not additive.")
    ]


class SimilarNode(Struct, frozen=True):
    """A labelled node that resembles the explained one, linked to it or not."""

    id: _Id
    label: Annotated[str, Meta(description="Its given label.")]
    similarity: Annotated[float, Meta(description="Higher is more similar. The default similarity is at most 1.")]


class Feature(Struct, frozen=True):
    """A number, category, tag or entry of a vector that discriminates between the two classes."""

    name: Annotated[str, Meta(description="As `age`, `country=DE` or `embedding[3]`.")]
    of: Annotated[Literal["node", "neighbours"], Meta(description="Whose feature it is.")]
    value: Annotated[
        float, Meta(description="The node's value, with 1 for a category or tag, or the neighbours' mean of that.")
    ]
    weight: _Weight


class Explanation(Struct, frozen=True, kw_only=True):
    """A node's current prediction and its attribution. A labelled node is predicted without its own label."""

    id: _Id
    basis: Annotated[Basis, Meta(description="As in the node's prediction.")]
    given_label: _GivenLabel
    label: Annotated[str | None, Meta(description="The model's own label. Null if it has no evidence, or abstains.")]
    probabilities: Annotated[dict[str, float], Meta(description="The model's own probability of each class.")]
    favoured: Annotated[
        str | None, Meta(description="The class that positive weights support: `label`, or else the most probable.")
    ] = None
    versus: Annotated[
        str | None, Meta(description="The contrast class: a doubtful given label, or else the runner-up.")
    ] = None
    baseline: Annotated[
        float | None,
        Meta(description="The log odds of `favoured` against `versus`, before the channels' weights are added."),
    ] = None
    channels: Annotated[list[Channel], Meta(description="By descending absolute weight, as are the other lists.")] = []
    neighbours: Annotated[list[Neighbour], Meta(description="Those with the largest weights.")] = []
    similar: Annotated[
        list[SimilarNode],
        Meta(
            description="The labelled nodes with the largest weights in the similarity channel. "
            "Without that channel, the nearest by features."
        ),
    ] = []
    features: Annotated[list[Feature], Meta(description="Informative features of the node and neighbours.")] = []
    degree: Annotated[int, Meta(description="How many edges the node has.")]
    model_id: Annotated[int, Meta(description="The model that is explained.")]
    note: Annotated[str | None, Meta(description="What limits this explanation, in a sentence.")] = None


class DoubtfulLabel(Struct, frozen=True):
    """A given label that the model contradicts."""

    id: _Id
    given_label: Annotated[str, Meta(description="The label that the node was given.")]
    given_probability: Annotated[float, Meta(description="The model's own probability of that label.")]
    label: Annotated[str, Meta(description="The model's most probable class.")]
    confidence: Annotated[float, Meta(description="Its probability of that class.")]


class Suggestion(Struct, frozen=True):
    """An unlabelled node whose label would be informative."""

    id: _Id
    label: Annotated[str | None, Meta(description="Its published label.")]
    uncertainty: Annotated[float, Meta(description="1 minus its highest probability.")]
    degree: Annotated[int, Meta(description="How many edges it has.")]
    score: Annotated[float, Meta(description="The uncertainty in its neighbourhood that earlier entries do not cover.")]
