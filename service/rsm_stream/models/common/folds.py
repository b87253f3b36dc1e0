"""Stratified cross-validation folds over the labelled nodes, and the smoothed class prior."""

from dataclasses import dataclass

import numpy as np

from rsm_stream.numeric.arrays import Flags, Floats, Ints, Longs

FOLD_COUNT = 5
MAX_OUT_OF_FOLD_COUNT = 5_000  # beyond this many labels, a single fold is held out


def compute_smoothed_prior(one_hot: Floats | Flags) -> Floats:
    """Return the class frequencies of `one_hot`, (labels, classes), with add-one smoothing."""
    counts = one_hot.sum(0) + 1
    return np.asarray(counts / counts.sum(), np.float32)


@dataclass(frozen=True)
class StratifiedFolds:
    """Each fold defines a split that trains on the labels outside it. A final split trains on all labels."""

    one_hot: Floats  # (labels, classes)
    held_out: list[Longs]  # per fold, indices into the labels

    @classmethod
    def from_labels(cls, classes: Ints, class_count: int, fold_count: int = FOLD_COUNT) -> StratifiedFolds:
        """Assign labels to folds round-robin within each class, so that rare classes are spread over all folds."""
        order = np.argsort(classes, kind="stable")
        if len(classes) <= MAX_OUT_OF_FOLD_COUNT:
            held_out = [order[fold::fold_count] for fold in range(min(fold_count, len(classes)))]
        else:
            held_out = [order[:: max(FOLD_COUNT, -(-len(classes) // MAX_OUT_OF_FOLD_COUNT))]]
        return cls(np.eye(class_count, dtype=np.float32)[classes], held_out)

    @property
    def out_of_fold_indices(self) -> Longs:
        """Indices of the held-out labels, in the row order of out-of-fold tables."""
        return np.concatenate(self.held_out)

    @property
    def fold_indices(self) -> Longs:
        return np.repeat(np.arange(len(self.held_out)), list(map(len, self.held_out)))

    @property
    def split_count(self) -> int:
        return len(self.held_out) + 1

    def build_training_mask(self) -> Floats:
        """Return a (labels, splits, 1) mask that is 1 where a split trains on a label."""
        mask = np.ones((len(self.one_hot), self.split_count, 1), np.float32)
        for fold, held_out in enumerate(self.held_out):
            mask[held_out, fold] = 0
        return mask

    def select_out_of_fold(self, scores: Floats) -> Floats:
        """From (labels, splits, classes) `scores`, select each held-out label's row in the split that excludes it."""
        return np.concatenate([scores[held_out, fold] for fold, held_out in enumerate(self.held_out)])
