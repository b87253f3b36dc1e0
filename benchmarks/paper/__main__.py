"""The command `python -m paper`. It reads the graphs from GRAPH_DATA_DIR."""

import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as `rsm` does; must precede the import of NumPy

import click

from paper import figures, tables
from paper.experiments import ExperimentRunner

_PARTS: dict[str, Callable[[ExperimentRunner], str]] = {
    "table-1": tables.build_homophily_table,
    "table-1-gap": tables.build_accuracy_gap_table,
    "table-2": tables.build_heterophily_table,
    "table-3": tables.build_time_per_node_table,
    "table-4": tables.build_normalisation_table,
    "figure-2": figures.plot_parallel_scaling,
    "figure-5": figures.plot_feature_classes,
    "figure-6": figures.plot_outer_iterations,
}
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.option("--docs", type=_DIRECTORY, default=Path(__file__).parents[2] / "docs", help="The directory of paper.md.")
@click.option("--only", type=click.Choice(list(_PARTS)), multiple=True, help="A table or figure to build. Repeatable.")
def main(docs: Path, only: tuple[str, ...]) -> None:
    """Run the experiments, and rewrite the marked blocks of paper.md and its figures."""
    runner, start_s = ExperimentRunner(docs), time.monotonic()
    runner.warm_up()
    for name in only or _PARTS:
        click.echo(f"[{time.monotonic() - start_s:.0f} s] {name}", err=True)
        _write_block(docs / "paper.md", name, _PARTS[name](runner))
    if not only:
        _write_block(docs / "paper.md", "run", f"Times are from {os.cpu_count()} {platform.machine()} cores.")


def _write_block(page: Path, name: str, text: str) -> None:
    start_marker, end_marker = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = re.compile(f"{start_marker}.*?{end_marker}", re.DOTALL)
    new_text, match_count = block.subn(lambda _: f"{start_marker}\n{text}\n{end_marker}", page.read_text("utf-8"))
    if match_count != 1:
        raise click.ClickException(f"{page} needs one pair of lines {start_marker} and {end_marker}.")
    page.write_text(new_text, "utf-8")


main()
