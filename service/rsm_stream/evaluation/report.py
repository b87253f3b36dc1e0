"""Classification metrics, the evaluation report, and its text format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from sklearn.metrics import average_precision_score, f1_score

from rsm_stream.engine.decisions import choose_labels
from rsm_stream.numeric.arrays import Flags, Floats, Ints
from rsm_stream.settings import GraphSettings

_BIN_COUNT = 10
_DEFAULT_SETTINGS = GraphSettings()
_MAX_NAME_LENGTH = 40
_MIN_RELIABLE_LABEL_COUNT = 50


class EvaluationRun(NamedTuple):
    """A model's predictions for some hidden labels."""

    true_classes: Ints  # an index into the classes
    probabilities: Floats  # (labels, classes); all zero where no classes were known yet
    has_evidence: Flags
    duration_s: float

    @property
    def argmax_classes(self) -> Ints:
        """The most probable class, which is the majority class without evidence; -1 if no class was known."""
        return np.where(self.probabilities.any(1), self.probabilities.argmax(1), -1).astype(np.int32)

    def decide_classes(self, classes: Sequence[str], settings: GraphSettings) -> Ints:
        """Return the classes that `thresholds` and `min_confidence` select, or -1, which counts as an error."""
        index = {name: position for position, name in enumerate(classes)}
        labels = choose_labels(self.probabilities, classes, settings)
        chosen = np.array([-1 if label is None else index[label] for label in labels], np.int32)
        return np.where(self.probabilities.any(1), chosen, -1).astype(np.int32)


class RunMetrics(Struct):
    accuracy: float
    macro_f1: float
    calibration_error: float
    answered: float
    seconds: float
    average_precision: dict[str, float]  # of the classes that have a hidden label


class CalibrationBin(Struct):
    """Predictions of about the same confidence."""

    confidence: float
    accuracy: float
    count: int


class ModelMetrics(RunMetrics):
    """A model's mean scores over its runs."""

    accuracy_sd: float
    macro_f1_sd: float
    reliability: list[CalibrationBin]
    runs: list[RunMetrics]


class EvaluationReport(Struct):
    protocol: str
    scored: int  # labels in each run
    classes: dict[str, int]  # how many of them each class has
    models: dict[str, ModelMetrics]


def compute_run_metrics(run: EvaluationRun, classes: Sequence[str], settings: GraphSettings) -> RunMetrics:
    truth, predicted, present = run.true_classes, run.decide_classes(classes, settings), np.unique(run.true_classes)
    gaps = [abs(bin_.confidence - bin_.accuracy) * bin_.count for bin_ in compute_calibration_bins(run)]
    return RunMetrics(
        accuracy=float(np.mean(predicted == truth)),
        macro_f1=float(f1_score(truth, predicted, labels=present, average="macro", zero_division=0)),
        calibration_error=sum(gaps) / len(truth),
        answered=float(np.mean(run.has_evidence & (predicted >= 0))),
        seconds=run.duration_s,
        average_precision={
            classes[label]: float(average_precision_score(truth == label, run.probabilities[:, label]))
            for label in present.tolist()
        },
    )


def compute_calibration_bins(run: EvaluationRun) -> list[CalibrationBin]:
    confidence, is_correct = run.probabilities.max(1), run.argmax_classes == run.true_classes
    bins = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    masks = [bins == index for index in np.unique(bins)]
    return [CalibrationBin(float(confidence[m].mean()), float(is_correct[m].mean()), int(m.sum())) for m in masks]


def summarise_runs(runs: Sequence[EvaluationRun], classes: Sequence[str], settings: GraphSettings) -> ModelMetrics:
    scores = [compute_run_metrics(run, classes, settings) for run in runs]
    table = np.array([[s.accuracy, s.macro_f1, s.calibration_error, s.answered, s.seconds] for s in scores])
    accuracy, macro_f1, calibration_error, answered, seconds = table.mean(0).tolist()
    accuracy_sd, macro_f1_sd = table[:, :2].std(0, ddof=int(len(runs) > 1)).tolist()
    names = scores[0].average_precision
    precision = {name: float(np.mean([score.average_precision[name] for score in scores])) for name in names}
    truths, tables, flags, _ = zip(*runs, strict=True)
    pooled = EvaluationRun(np.concatenate(truths), np.concatenate(tables), np.concatenate(flags), 0)
    means, bins = (accuracy, macro_f1, calibration_error, answered, seconds), compute_calibration_bins(pooled)
    return ModelMetrics(*means, precision, accuracy_sd, macro_f1_sd, bins, scores)


def build_report(
    protocol: str,
    runs: dict[str, list[EvaluationRun]],
    classes: Sequence[str],
    settings: GraphSettings = _DEFAULT_SETTINGS,
) -> EvaluationReport:
    """Summarise the `runs` of each model, which must all have the same label count per class."""
    truth = next(iter(runs.values()))[0].true_classes
    counts = dict(zip(classes, np.bincount(truth, minlength=len(classes)).tolist(), strict=True))
    summaries = {name: summarise_runs(model_runs, classes, settings) for name, model_runs in runs.items()}
    return EvaluationReport(protocol, len(truth), counts, summaries)


def format_report(report: EvaluationReport) -> str:
    """Return `report` as text tables for a terminal."""
    overview = [
        ["model", "accuracy", "macro F1", "calibration error", "answered", "seconds"],
        *([name, *_format_cells(summary)] for name, summary in report.models.items()),
    ]
    by_class = [["class", "labels", *report.models]]
    for name, count in report.classes.items():
        precisions = [summary.average_precision.get(name) for summary in report.models.values()]
        cells = ["-" if precision is None else f"{precision:.3f}" for precision in precisions]
        by_class.append([format_class_name(name), f"{count:,}", *cells])
    baseline = f"Always answering the commonest class scores {max(report.classes.values()) / report.scored:.1%}."
    if report.scored < _MIN_RELIABLE_LABEL_COUNT:
        baseline += " With so few labels to score, all these figures are rough."
    precision_table = "Average precision\n" + _format_table(by_class)
    return "\n\n".join([report.protocol, _format_table(overview), baseline, precision_table])


def format_class_name(name: str) -> str:
    """Return `name` truncated, with control characters escaped."""
    text = name if name.isprintable() else repr(name)
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - 3] + "..."


def _format_cells(summary: ModelMetrics) -> list[str]:
    repeated = len(summary.runs) > 1
    return [
        f"{summary.accuracy:.1%}" + (f" (sd {100 * summary.accuracy_sd:.1f})" if repeated else ""),
        f"{summary.macro_f1:.3f}" + (f" (sd {summary.macro_f1_sd:.3f})" if repeated else ""),
        f"{summary.calibration_error:.3f}",
        f"{summary.answered:.1%}",
        f"{summary.seconds:.2f}",
    ]


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=False)]) for name, *cells in rows)
    return "\n".join(lines)
