"""The options of an evaluation. `rsm --help` imports this module, so it must not load NumPy."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct


class HoldoutOptions(Struct, frozen=True, kw_only=True):
    known: Annotated[
        float, Meta(gt=0, lt=1, description="The share of each class's labels that models see. The rest are scored.")
    ] = 0.8
    splits: Annotated[int, Meta(ge=1, le=1000, description="How many random splits to average over.")] = 5
    seed: Annotated[int, Meta(ge=0, description="The same seed gives the same splits.")] = 0


class LabelDelay(NamedTuple):
    """The delay between a label's position in a stream and its delivery to the models."""

    amount: float = 0
    unit: Literal["events", "seconds"] = "events"
