"""Runs the standalone benchmark scripts with their default sizes."""

import subprocess
import sys

from bench.inputs import ROOT


def _run_script(script: str, *arguments: object) -> None:
    subprocess.run([sys.executable, ROOT / "benchmarks" / script, *map(str, arguments)], check=True)


def measure_plain() -> None:
    _run_script("plain.py")


def measure_generator() -> None:
    _run_script("generator.py", "speed")


def measure_sources() -> None:
    _run_script("sources.py")


def measure_many_graphs() -> None:
    _run_script("many_graphs.py")
