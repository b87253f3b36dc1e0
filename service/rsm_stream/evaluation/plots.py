"""Plots of an evaluation report as PNG files. Requires matplotlib, from the extra `plots`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from rsm_stream.evaluation.report import EvaluationReport, format_class_name

_MAX_CLASS_COUNT = 30
_MIN_BIN_SIZE = 5
# A class name such as "$5 to $10" must not be parsed as mathtext.
_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}


@contextmanager
def open_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=100)


def save_plots(report: EvaluationReport, output_directory: Path) -> None:
    """Write the score, calibration and average precision plots of `report` to `output_directory`."""
    with open_figure(output_directory / "scores.png", 11, 1.2 + 0.35 * len(report.models)) as figure:
        _draw_scores(report, figure)
    with open_figure(output_directory / "calibration.png", 6.5, 4.5) as figure:
        _draw_reliability(report, figure)
    height = 1.5 + 0.35 * min(len(report.classes), _MAX_CLASS_COUNT)
    with open_figure(output_directory / "average-precision.png", 8, height) as figure:
        _draw_precision(report, figure)


def _draw_scores(report: EvaluationReport, figure: Figure) -> None:
    summaries = list(report.models.values())
    panels = {
        "Accuracy": ([s.accuracy for s in summaries], [s.accuracy_sd for s in summaries]),
        "Macro F1": ([s.macro_f1 for s in summaries], [s.macro_f1_sd for s in summaries]),
        "Calibration error (less is better)": ([s.calibration_error for s in summaries], None),
        "Seconds per run": ([s.seconds for s in summaries], None),
    }
    colours = [f"C{index}" for index in range(len(summaries))]
    for axes, (title, (values, errors)) in zip(figure.subplots(1, 4, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(list(report.models), values, xerr=errors, color=colours), fmt="%.3f", padding=3)
        axes.set_title(title, fontsize="medium")
        axes.margins(x=0.3)
        axes.set_xticks([])
        axes.yaxis.set_inverted(True)


def _draw_reliability(report: EvaluationReport, figure: Figure) -> None:
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
    for name, summary in report.models.items():
        bins = [bin_ for bin_ in summary.reliability if bin_.count >= _MIN_BIN_SIZE and bin_.confidence]
        axes.plot([bin_.confidence for bin_ in bins], [bin_.accuracy for bin_ in bins], "o-", label=name)
    axes.set(xlabel="Confidence", ylabel="Share that was right", title="Calibration")
    figure.legend(loc="outside right center", frameon=False)


def _draw_precision(report: EvaluationReport, figure: Figure) -> None:
    axes, counts = figure.subplots(), report.classes
    names = sorted(filter(counts.get, counts), key=lambda name: -counts[name])[:_MAX_CLASS_COUNT]
    rows = np.arange(len(names))
    axes.plot([counts[name] / report.scored for name in names], rows, "|", color="grey", markersize=14, label="chance")
    offsets = np.linspace(-0.3, 0.3, len(report.models) + 2)[1:-1]
    for offset, (model, summary) in zip(offsets, report.models.items(), strict=True):
        axes.plot([summary.average_precision[name] for name in names], rows + offset, "o", label=model)
    axes.set_yticks(rows, [format_class_name(name) for name in names])
    axes.grid(axis="y", alpha=0.3)
    scope = "each class" if len(counts) <= _MAX_CLASS_COUNT else f"the {len(names)} largest classes"
    axes.set(xlim=(0, 1.02), ylim=(len(names) - 0.5, -0.5), title=f"Average precision of {scope}")
    figure.legend(loc="outside right center", frameon=False)
