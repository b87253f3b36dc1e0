"""Algorithm 1 of "Relational Similarity Machines" (Rossi, Zhou, Ahmed and Eldardiry)."""

from rsm_stream.models.plain.algorithm import InitialBeliefs, PreparedGraph
from rsm_stream.models.plain.search import search_hyperparameters
from rsm_stream.models.training_data import MatrixTrainingData
from rsm_stream.settings import GraphSettings

_SEARCHED_SETTINGS = ("alpha", "beta", "sigma", "prior", "feature_norm", "node_norm", "graphlets")


def search_plain_settings(data: MatrixTrainingData, settings: GraphSettings) -> GraphSettings:
    """Return `settings` with each None replaced by the value that cross-validation on `data` selects."""
    if all(getattr(settings, name) is not None for name in _SEARCHED_SETTINGS):
        return settings
    graph = PreparedGraph(data, settings)
    return search_hyperparameters(graph, InitialBeliefs.from_labels(graph, data.labels), settings)
