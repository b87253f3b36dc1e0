"""Files generated from the code. `make generated` writes them, and a test checks that they are current."""

from pathlib import Path

from generated.dashboard import render_dashboard
from generated.metrics_table import replace_metrics_table
from generated.schemas import render_event_schema, render_prediction_schema

ROOT = Path(__file__).resolve().parents[2]


def render_files() -> dict[Path, str]:
    return {
        ROOT / "deploy/grafana/dashboards/rsm-stream.json": render_dashboard(),
        ROOT / "docs/runbook.md": replace_metrics_table((ROOT / "docs/runbook.md").read_text("utf-8")),
        ROOT / "docs/schemas/event.json": render_event_schema(),
        ROOT / "docs/schemas/prediction.json": render_prediction_schema(),
    }
