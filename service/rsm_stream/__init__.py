"""Labels the nodes of a changing graph while it changes."""

from rsm_stream.errors import RsmError
from rsm_stream.predictions import Prediction, Tombstone
lazy from rsm_stream.classification import classify
lazy from rsm_stream.engine.classifier import Classifier

__all__ = ["Classifier", "Prediction", "RsmError", "Tombstone", "classify"]
