"""Prequential accuracy: each arriving label is checked against the prediction that was emitted before it."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, field

RECENT_CHECK_COUNT = 200


class HitCounts(Struct, frozen=True, array_like=True):
    """The number of correct predictions, overall and among the last RECENT_CHECK_COUNT checks."""

    checked: int = 0
    correct: int = 0
    latest: int = 0  # a bit per recent check, the newest lowest

    @property
    def recent_checked(self) -> int:
        return min(self.checked, RECENT_CHECK_COUNT)

    @property
    def recent_correct(self) -> int:
        return self.latest.bit_count()

    @property
    def share(self) -> float | None:
        return self.correct / self.checked if self.checked else None

    @property
    def recent_share(self) -> float | None:
        return self.recent_correct / self.recent_checked if self.checked else None

    def add_outcomes(self, outcomes: list[bool]) -> HitCounts:
        latest = self.latest
        for outcome in outcomes[-RECENT_CHECK_COUNT:]:
            latest = latest << 1 | outcome
        return HitCounts(self.checked + len(outcomes), self.correct + sum(outcomes), latest % (1 << RECENT_CHECK_COUNT))


class ClassAccuracy(Struct, frozen=True, array_like=True):
    recall: HitCounts = HitCounts()  # over the labels of this class
    precision: HitCounts = HitCounts()  # over the predictions of this class
    abstained: int = 0  # labels of this class on a node whose prediction abstained
    unpredicted: int = 0  # and on a node that was new, had no evidence, or had another label


class Accuracy(Struct, frozen=True):
    overall: HitCounts = field(default=HitCounts(), name="overall")
    classes: dict[str, ClassAccuracy] = field(default_factory=dict, name="classes")


class LiveAccuracyTracker:
    def __init__(self, max_classes: int) -> None:
        self.counts = Accuracy()
        """Immutable and replaced on each update, so that another thread may read it."""
        self._max_classes = max_classes

    def record_checks(
        self,
        checks: list[tuple[str, str]],
        abstained: Mapping[str, int],
        unpredicted: Mapping[str, int],
        active_classes: Collection[str],
    ) -> None:
        """Record `checks` of (label, predicted label), oldest first, and the counts of labels without a prediction.

        Past `max_classes`, classes that are not in `active_classes` are evicted.
        """
        outcomes = [label == predicted for label, predicted in checks]
        recalls = _group_outcomes((label for label, _ in checks), outcomes)
        precisions = _group_outcomes((predicted for _, predicted in checks), outcomes)
        classes = self.counts.classes.copy()
        for name in sorted({*recalls, *precisions, *abstained, *unpredicted}):
            old = classes.get(name) or ClassAccuracy()
            classes[name] = ClassAccuracy(
                old.recall.add_outcomes(recalls[name]) if name in recalls else old.recall,
                old.precision.add_outcomes(precisions[name]) if name in precisions else old.precision,
                old.abstained + abstained.get(name, 0),
                old.unpredicted + unpredicted.get(name, 0),
            )
        if (excess := len(classes) - self._max_classes) > 0:
            for name in [name for name in classes if name not in active_classes][:excess]:
                del classes[name]
        self.counts = Accuracy(self.counts.overall.add_outcomes(outcomes), classes)


def _group_outcomes(names: Iterable[str], outcomes: list[bool]) -> dict[str, list[bool]]:
    groups: dict[str, list[bool]] = {}
    for name, outcome in zip(names, outcomes, strict=True):
        groups.setdefault(name, []).append(outcome)
    return groups
