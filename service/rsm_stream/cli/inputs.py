"""The input files of `classify`, `send`, `evaluate` and `explore`: their options, and reports on stderr."""

import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from rsm_stream.cli.options import Command, add_settings_options, format_flag
from rsm_stream.readers.options import ReadOptions
from rsm_stream.settings import GraphSettings
lazy from rsm_stream.engine.engine import Engine
lazy from rsm_stream.graph.state import GraphState
lazy from rsm_stream.readers.event_batches import Note, ReadPurpose
lazy from rsm_stream.readers.formats import InputFile
lazy from rsm_stream.readers.graph_files import GraphFiles, Paths, open_graph_files
lazy from rsm_stream.readers.loading import load_graph_files

INPUT_FILE_TYPE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
_PROGRESS_INTERVAL_S = 3.0


def add_graph_file_options(command: Command) -> Command:
    """Pass the command `file`, `nodes`, `labels` and `read_options`."""
    for decorate in (
        add_settings_options("read_options", ReadOptions),
        click.option(
            "--labels", type=INPUT_FILE_TYPE, help="A table of node ids and their known labels, or a list of ids."
        ),
        click.option(
            "--nodes",
            type=INPUT_FILE_TYPE,
            multiple=True,
            callback=lambda _context, _option, paths: paths or None,
            help="A table of node ids and attributes, and labels if no --labels. Repeat it for more.",
        ),
        click.argument("file", type=INPUT_FILE_TYPE),
    ):
        command = decorate(command)
    return command


class ProgressReporter:
    """Prints a progress message to stderr, at most once per `_PROGRESS_INTERVAL_S`."""

    def __init__(self) -> None:
        self._start_time = self._last_print_time = time.monotonic()

    def __call__(self, text: str) -> None:
        if (now := time.monotonic()) - self._last_print_time >= _PROGRESS_INTERVAL_S:
            self._last_print_time = now
            click.echo(f"[{now - self._start_time:.0f} s] {text}", err=True)


def print_notes(notes: Iterable[Note]) -> None:
    click.echo("\n".join(note.text for note in notes), err=True)


def format_flags(settings: Mapping[str, Any]) -> str:
    """Format graph settings as command-line flags."""
    arguments = []
    for name, value in settings.items():
        for item in value if isinstance(value, tuple) else [value]:
            arguments += [format_flag(name), item if item.isprintable() else repr(item)]
    return shlex.join(arguments)


def apply_implied_settings(files: GraphFiles, explicit: GraphSettings) -> GraphSettings:
    """Return `explicit` merged with the settings that `files` imply, and print those that were added."""
    settings = files.merge_settings(explicit)
    implied = {name: getattr(settings, name) for name in files.implied_settings}
    if added := {name: value for name, value in implied.items() if value != getattr(explicit, name)}:
        click.echo(f"the input implies {format_flags(added)}", err=True)
    return settings


@contextmanager
def open_inputs(
    file: Path | InputFile, nodes: Paths, labels: Path | None, options: ReadOptions, purpose: ReadPurpose = "graph"
) -> Iterator[GraphFiles]:
    """Call `open_graph_files` and print its notes. Like `replay`, exit with 1 at the end if an event was rejected."""
    with open_graph_files(file, nodes, labels, options, purpose) as files:
        print_notes(files.get_notes())
        try:
            yield files
        finally:
            if (reader := files.event_reader) and reader.rejected_count:
                click.echo(f"{reader.rejected_count:,} events rejected; first {reader.first_rejection}", err=True)
    if files.event_reader and files.event_reader.rejected_count:
        sys.exit(1)


def load_inputs(files: GraphFiles, target: GraphState | Engine, state: GraphState, progress: ProgressReporter) -> None:
    """Apply every event to `target`, which is `state` or its engine, and print a summary."""
    print_notes(load_graph_files(files, target, state, progress))
