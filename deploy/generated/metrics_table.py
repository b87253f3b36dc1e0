"""The manual's table of metrics, generated from `METRIC_DEFINITIONS`."""

import re

from rsm_stream.streaming.metrics import METRIC_DEFINITIONS

_HEADER = "| Metric | Kind | Label | Meaning |\n|---|---|---|---|\n"


def replace_metrics_table(page: str) -> str:
    rows = "".join(
        f"| `{metric.name}` | {metric.kind} | {metric.label and f'`{metric.label}`'} | {metric.description} |\n"
        for metric in METRIC_DEFINITIONS
    )
    prefix, suffix = re.split(rf"{re.escape(_HEADER)}(?:\|.*\n)*", page)
    return f"{prefix}{_HEADER}{rows}{suffix}"
