"""Runs the figures named as arguments, or all of them. Needs Linux and an otherwise idle machine."""

import sys

from bench import baselines, commands, explorer_page, library, scaling, scripts, streaming

FIGURES = (
    baselines.measure_ratios,
    baselines.measure_in_time_order,
    streaming.measure_latency,
    streaming.measure_source_latency,
    streaming.measure_million,
    streaming.measure_agreement,
    library.measure_deletions,
    commands.measure_start_up,
    commands.measure_large_file,
    scaling.measure_calls,
    scaling.measure_routes,
    scripts.measure_plain,
    scripts.measure_generator,
    scripts.measure_sources,
    explorer_page.measure_redraw,
    scripts.measure_many_graphs,
)

figures_by_name = {figure.__name__.removeprefix("measure_"): figure for figure in FIGURES}
if unknown_names := set(sys.argv[1:]) - figures_by_name.keys():
    sys.exit(f"Unknown figure {min(unknown_names)}. Expected one of {', '.join(figures_by_name)}.")
sys.stdout.reconfigure(line_buffering=True)
for name in sys.argv[1:] or figures_by_name:
    print(f"\n## {name}")
    figures_by_name[name]()
