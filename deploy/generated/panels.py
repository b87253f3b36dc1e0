"""Stat and time series panels, built with the Grafana Foundation SDK."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models.dashboard import FieldColorModeId, Threshold, ThresholdsMode

DATA_SOURCE = style.DataSourceRef(type_val="prometheus", uid="${source}")

type Colours = Sequence[tuple[float | None, str]]  # (lower bound, colour); the first bound is None


def build_stat_panel(title: str, description: str, unit: str, query: str, colours: Colours) -> stat.Panel:
    """Build a panel with the current value of `query`, whose background colour follows the thresholds."""
    steps = [Threshold(value, colour) for value, colour in colours]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .span(4)
        .height(4)
        .datasource(DATA_SOURCE)
        .with_target(_build_query(query, "A").instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(style.BigValueColorMode.BACKGROUND)
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.THRESHOLDS))
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )


def build_time_series_panel(
    title: str, description: str, unit: str, queries: Mapping[str, str], stacked: bool = False
) -> timeseries.Panel:
    """Build a panel that plots `queries`, a mapping from legend format to PromQL expression."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    targets: list[Any] = [
        _build_query(query, ref_id).legend_format(name).range()
        for ref_id, (name, query) in zip(ascii_uppercase, queries.items(), strict=False)
    ]
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .span(8)
        .height(8)
        .datasource(DATA_SOURCE)
        .targets(targets)
        .legend(legend.placement(style.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI))
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL)).fill_opacity(60)
    return panel.max(1) if unit == "percentunit" else panel


def _build_query(expression: str, ref_id: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATA_SOURCE).expr(expression).ref_id(ref_id)
