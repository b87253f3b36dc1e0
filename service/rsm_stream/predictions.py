"""What is published about a node."""

from typing import ClassVar, Literal

from msgspec import Struct

Basis = Literal["predicted", "given", "none"]


class Prediction(Struct, gc=False):
    """A node's class. With `basis` "none", `label` is None, `confidence` 0 and `probabilities` the class prior.

    A "predicted" `label` is None if no class is likely enough for `min_confidence` or `thresholds`. Then `confidence`
    is the highest probability.
    """

    id: str
    label: str | None
    confidence: float
    probabilities: dict[str, float]
    basis: Basis
    seq: int
    model_id: int
    scored_at: int

    deleted: ClassVar[Literal[False]] = False


class Tombstone(Struct, gc=False):
    """A node was deleted, and its last prediction no longer holds."""

    id: str
    deleted: Literal[True] = True

    label: ClassVar[None] = None


PredictionUpdate = Prediction | Tombstone
