"""The fitted default model. All global quantities are frozen, so a score depends only on a node and its aggregate.

With X the scaled attributes, A the transformed edge weights, s = (weighted_degree + 1) ** -0.5 and S = s (A + I) s, a
node's features are:

    own            X own
    neighbourhood  S (X one_hop + S X two_hop) + s A shared
    collective     the deviation from the prior of the damped mean of its neighbours' beliefs
    context        log weighted degree and two means of it over neighbours; a few attributes at 0, 1 and 2 hops

The first three are channels, with a logit per class. Only the kernel expansion reads the context features. It and the
relation channel each add a correction to the weighted sum of the channels.
"""

from functools import cached_property

import numpy as np
from msgspec import Struct, field

from rsm_stream.graph.features import FeatureRows
from rsm_stream.models.common.id_tables import Float16Array, look_up_rows
from rsm_stream.models.common.scaling import FeatureScaler
from rsm_stream.models.rsm.edge_weights import EdgeWeightTransform
from rsm_stream.models.rsm.kernel_expansion import KernelExpansion
from rsm_stream.models.rsm.relations import RelationChannel
from rsm_stream.numeric.arrays import Floats, Hashes

_MIN_INFORMATIVE_WEIGHT = 1e-5

CHANNEL_COUNT = 3
STRUCTURAL_FEATURE_COUNT = 3
# The blocks of `RsmModel.project_features`, each with one column per class.
OWN_BLOCK, ONE_HOP_BLOCK, TWO_HOP_BLOCK, SHARED_NEIGHBOUR_BLOCK = range(4)


class RsmModel(Struct, frozen=True, dict=True):
    id: int = field(name="id")
    classes: list[str] = field(name="classes")  # empty until two are known
    prior: Floats = field(name="prior")
    edge_weight_transform: EdgeWeightTransform = field(name="weighing")
    scaler: FeatureScaler = field(name="scaling")
    projection: Floats = field(name="projection")  # (columns, 3 * classes) for 0, 1 and 2 hops
    shared_neighbour_hashes: Hashes = field(name="shared_ids")  # sorted id hashes, one per row of the next field
    shared_neighbour_weights: Float16Array = field(name="shared")  # (nodes, classes) added to the node's neighbours
    out_of_fold_hashes: Hashes = field(name="judged_ids")  # sorted id hashes, one per row of the next field
    out_of_fold_logits: Float16Array = field(name="judged")  # (nodes, 2 * classes) of the first two channels
    channel_weights: Floats = field(name="weights")  # (CHANNEL_COUNT,)
    bias: Floats = field(name="bias")  # (classes,)
    kernel_expansion: KernelExpansion | None = field(name="votes")  # None if its gain does not justify its cost
    relation_channel: RelationChannel | None = field(name="relations")  # likewise
    background_label: str | None = field(name="background")  # the class of the pseudo-negatives

    @classmethod
    def create_empty(cls, model_id: int = 0) -> RsmModel:
        empty_vector, empty_matrix = np.zeros(0, np.float32), np.zeros((0, 0), np.float32)
        return cls(
            id=model_id,
            classes=[],
            prior=empty_vector,
            edge_weight_transform=EdgeWeightTransform(1.0, {}, 1.0),
            scaler=FeatureScaler([], empty_matrix, empty_matrix, empty_vector),
            projection=empty_matrix,
            shared_neighbour_hashes=np.zeros(0, np.uint64),
            shared_neighbour_weights=empty_matrix.astype(np.float16),
            out_of_fold_hashes=np.zeros(0, np.uint64),
            out_of_fold_logits=empty_matrix.astype(np.float16),
            channel_weights=np.zeros(CHANNEL_COUNT, np.float32),
            bias=empty_vector,
            kernel_expansion=None,
            relation_channel=None,
            background_label=None,
        )

    @property
    def kernel_attribute_count(self) -> int:
        """The number of leading attribute columns that the kernel expansion reads."""
        if self.kernel_expansion is None:
            return 0
        width = len(self.kernel_expansion.landmarks.scale)
        return (width - CHANNEL_COUNT * len(self.classes) - STRUCTURAL_FEATURE_COUNT) // 3

    @property
    def has_informative_edges(self) -> bool:
        """Whether a node's edges are evidence even if they lead to no label or attribute."""
        return self.relation_channel is not None or self.background_label is not None

    @cached_property
    def _informative_columns(self) -> Floats:
        """1 for each column with a non-negligible weight, and 0 for the others."""
        mask = np.asarray(np.abs(self.projection).max(1) > _MIN_INFORMATIVE_WEIGHT, np.float32)
        mask[: self.kernel_attribute_count] = 1
        return mask

    def project_features(self, features: FeatureRows, id_hashes: Hashes) -> Floats:
        """Return a row per node: four blocks of class logits, the kernel attributes, and 1 if any is informative."""
        k, attribute_count = len(self.classes), self.kernel_attribute_count
        projected = np.zeros((len(id_hashes), 4 * k + attribute_count + 1), np.float32)
        if len(features.indices) and self.scaler.columns:
            scaled = self.scaler.transform(features)
            projected[:, : SHARED_NEIGHBOUR_BLOCK * k] = scaled @ self.projection
            if attribute_count:
                projected[:, 4 * k : -1] = scaled[:, :attribute_count].toarray()
            scaled.data[:] = 1
            projected[:, -1] = scaled @ self._informative_columns > 0
        shared = look_up_rows(self.shared_neighbour_hashes, self.shared_neighbour_weights, id_hashes)
        projected[:, SHARED_NEIGHBOUR_BLOCK * k : 4 * k] = shared
        return projected
