"""`rsm classify`."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import BinaryIO, cast
lazy import gzip

import click

from rsm_stream.cli import inputs
from rsm_stream.cli.options import add_config_option, add_settings_options
from rsm_stream.errors import RsmError
from rsm_stream.models import registry
from rsm_stream.readers.options import ReadOptions
from rsm_stream.readers.output import OUTPUT_FORMATS, OutputFormat, write_predictions
from rsm_stream.settings import GraphSettings
lazy from rsm_stream.classification import classify_files

_OBJECTS_PER_COLLECTION = 200_000
_FORMATS_BY_EXTENSION: dict[str, OutputFormat] = {name: name for name in OUTPUT_FORMATS}
_FORMATS_BY_EXTENSION |= {"ndjson": "jsonl", "pq": "parquet"}


@click.command()
@inputs.add_graph_file_options
@click.option(
    "--model",
    type=click.Choice(registry.get_model_names(), case_sensitive=False),
    default=GraphSettings().model,
    envvar="RSM_MODEL",
    show_default=True,
    help="The model or baseline.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path),
    default="-",
    help="Write to this file, in the format that its name ends in.  [default: stdout]",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(OUTPUT_FORMATS, case_sensitive=False),
    help="The output format.  [default: csv]",
)
@add_settings_options("settings", GraphSettings, excluded_fields={"model"})
@add_config_option
def classify(
    file: Path,
    nodes: Sequence[Path] | None,
    labels: Path | None,
    read_options: ReadOptions,
    model: str,
    output: Path,
    output_format: OutputFormat | None,
    settings: GraphSettings,
) -> None:
    """Classify every node of a graph.

    FILE is a table of edges (CSV, TSV, whitespace, Parquet or JSON), a graph (GraphML, GML, GEXF or Matrix Market) or
    JSON Lines events, plain or gzipped. The output has id, label, confidence, basis and a probability per class.
    Stderr reports how the input was read.
    """
    output_format = _resolve_output_format(output, output_format, [file, *(nodes or ()), *([labels] if labels else ())])
    with _optimise_one_time_run(), inputs.open_inputs(file, nodes, labels, read_options) as files:
        settings, progress = inputs.apply_implied_settings(files, settings), inputs.ProgressReporter()
        predictions, classes = classify_files(files, model, settings, lambda note: inputs.print_notes([note]), progress)
        predictions.sort(key=lambda prediction: prediction.id)
        predictions.sort(key=lambda prediction: len(prediction.id))  # 9 before 10
        if str(output) == "-":
            write_predictions(sys.stdout.buffer, predictions, classes, output_format)
            sys.stdout.buffer.flush()
            return
        try:
            with gzip.open(output, "wb", 6) if output.suffix.lower() == ".gz" else output.open("wb") as stream:
                write_predictions(cast(BinaryIO, stream), predictions, classes, output_format)
        except OSError as error:
            raise RsmError(f"cannot write {output}: {error.strerror}") from None


@contextmanager
def _optimise_one_time_run() -> Iterator[None]:
    """Import the engine while DuckDB reads, and run the garbage collector less often: few objects are in cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    import_module("rsm_stream.readers.graph_files")  # first, so that the two threads do not import the same modules
    import_thread = Thread(target=import_module, args=["rsm_stream.classification"])
    import_thread.start()
    try:
        yield
    finally:
        import_thread.join()
        gc.set_threshold(*thresholds)
        atexit.register(gc.freeze)


def _resolve_output_format(
    output: Path, output_format: OutputFormat | None, input_paths: Sequence[Path]
) -> OutputFormat:
    """Return the output format. Raises before the long run starts if `output` cannot be written."""
    if str(output) == "-":
        if output_format == "parquet" and sys.stdout.isatty():
            raise RsmError("Parquet is not for a terminal. Give --output FILE.")
        return output_format or "csv"
    if not output.exists() and not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise RsmError(f"cannot write {output}: its directory is missing or read-only.")
    if output.is_file() and any(path.exists() and output.samefile(path) for path in input_paths):
        raise RsmError(f"--output {output} would overwrite an input. Choose another name.")
    extension = Path(output.name.lower().removesuffix(".gz")).suffix[1:]
    if output_format is None and extension and extension not in _FORMATS_BY_EXTENSION:
        raise RsmError(f"--output {output} ends in none of .{', .'.join(OUTPUT_FORMATS)}. Rename it, or give --format.")
    return output_format or _FORMATS_BY_EXTENSION.get(extension, "csv")
