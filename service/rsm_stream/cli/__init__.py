"""The `rsm` command. Command modules use `lazy import` for heavy dependencies, which keeps `--help` fast."""

import os
import sys

import click

from rsm_stream.cli import classify, evaluate, generate, operate, replay, send, serve
from rsm_stream.errors import RsmError
from rsm_stream.logs import configure_logging

_COMMANDS = [classify.classify, evaluate.evaluate, generate.generate, replay.replay, send.send]
_COMMANDS += [serve.serve, serve.demo, serve.explore, operate.rebuild, operate.resume, operate.status, operate.verify]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="rsm-stream")
def rsm() -> None:
    """Label the nodes of a changing graph while it changes.

    A setting such as --data-dir can also be given as the variable RSM_DATA_DIR, or as data_dir in rsm.toml.
    """


def main() -> None:
    # The matrix products are small, and BLAS threads would busy-wait on the cores that the service needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # multiprocessing starts the trial process with `python -c`, which would import from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    configure_logging()
    try:
        rsm(prog_name="rsm")
    except RsmError as error:
        sys.exit(f"Error: {error}")
