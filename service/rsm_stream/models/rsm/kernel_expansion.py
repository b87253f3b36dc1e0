"""The sampled similarity: a kernel expansion over landmarks, which are labelled nodes that need not be neighbours."""

from copy import replace

import numpy as np
from msgspec import Struct, field

from rsm_stream.models.common.similarities import Similarity, compute_squared_norms
from rsm_stream.models.rsm.ridge import compute_rms_norm
from rsm_stream.numeric.arrays import Floats, Hashes, Ints, Longs

LANDMARK_COUNT = 128
_MIN_STD = 0.05  # of a context feature, so that a constant one does not amplify noise
_MAX_COORDINATE = 1e3  # keeps squares finite


class KernelLandmarks(Struct, frozen=True):
    """Landmarks and their metric. A descriptor is `(readout - centre) * scale`; labelled nodes are about 1 apart."""

    centre: Floats = field(name="centre")  # (readout columns,)
    scale: Floats = field(name="scale")  # (readout columns,)
    descriptors: Floats = field(name="descriptors")  # (landmarks, readout columns)
    similarity: Similarity = field(name="similarity")
    id_hashes: Hashes = field(name="id_hashes")  # (landmarks,)

    def absorb_affine_transform(self, gains: Floats, shifts: Floats) -> KernelLandmarks:
        """Return equivalent landmarks for a readout to which `readout * gains - shifts` has not been applied."""
        return replace(self, centre=(self.centre + shifts) / gains, scale=self.scale * gains)

    def compute_similarities(self, readout: Floats) -> Floats:
        return self.similarity.compute_pairwise(_standardise(readout, self.centre, self.scale), self.descriptors)

    def compute_whitening(self) -> Floats:
        """Return the map from similarities to coordinates in which an L2 penalty is the kernel norm."""
        gram = self.similarity.compute_pairwise(self.descriptors, self.descriptors)
        values, vectors = np.linalg.eigh(gram.astype(np.float64))
        return np.asarray(vectors / np.sqrt(np.abs(values) + 1e-3), np.float32)


def select_landmarks(classes: Ints, class_count: int) -> Longs:
    """Return the indices of the first labels in `classes`, with a minimum quota for each class."""
    by_class = np.argsort(classes, kind="stable")
    ranks = np.empty(len(classes), np.int64)
    ranks[by_class] = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.sort(np.argsort(ranks >= LANDMARK_COUNT // (4 * class_count), kind="stable")[:LANDMARK_COUNT])


def fit_landmarks(
    readout: Floats,
    one_hot: Floats,
    probe: Floats,
    logit_count: int,
    similarity: Similarity,
    landmarks: tuple[Longs, Hashes],
) -> KernelLandmarks:
    """Learn a diagonal metric, and return the landmarks under it.

    Args:
        readout: Out-of-fold readout of the labelled nodes.
        one_hot: Their labels. A row of zeros hides that label.
        probe: Readout of the probe nodes.
        logit_count: Number of leading logit columns, which start with the same total weight as the other columns.
        similarity: The kernel.
        landmarks: Their indices in `readout`, and their id hashes.
    """
    centre, context = probe.mean(0), probe[:, logit_count:]
    scale = np.full(len(centre), 1 / max(compute_rms_norm(probe[:, :logit_count]), _MIN_STD), np.float32)
    scale[logit_count:] = 1 / (np.maximum(context.std(0), _MIN_STD) * np.sqrt(context.shape[1]))
    scale *= readout.any(0) | probe.any(0)  # ignore all-zero columns
    is_training = one_hot.any(1)
    scale *= _compute_relevance(_standardise(readout[is_training], centre, scale), one_hot[is_training])
    descriptors = _standardise(readout, centre, scale)
    distances = compute_squared_norms(descriptors - np.roll(descriptors, 1, axis=0))
    scale /= np.float32(np.sqrt(max(float(np.median(distances)), 0.01)))
    return KernelLandmarks(centre, scale, _standardise(readout[landmarks[0]], centre, scale), similarity, landmarks[1])


def _standardise(readout: Floats, centre: Floats, scale: Floats) -> Floats:
    descriptors = readout - centre
    descriptors *= scale
    return np.clip(descriptors, -_MAX_COORDINATE, _MAX_COORDINATE, out=descriptors)


def _compute_relevance(descriptors: Floats, one_hot: Floats) -> Floats:
    """Return column scales that grow with a linear fit's weights, so that irrelevant columns do not dominate."""
    centred = descriptors - descriptors.mean(0, dtype=np.float64)
    penalised = centred.T @ centred + 0.01 * len(centred) * np.eye(centred.shape[1])
    norms = np.linalg.norm(np.linalg.solve(penalised, centred.T @ one_hot), axis=1)
    return np.asarray(norms / (norms.mean() + 1e-12) + 0.3, np.float32)


class KernelExpansion(Struct, frozen=True):
    """The sampled similarity's part of the logits."""

    landmarks: KernelLandmarks = field(name="sample")
    coefficients: Floats = field(name="table")  # (landmarks, classes)
    logit_scale: float = field(name="weight")  # RMS norm of the logits that it adds

    def compute_logits(self, readout: Floats) -> Floats:
        return self.landmarks.compute_similarities(readout) @ self.coefficients
