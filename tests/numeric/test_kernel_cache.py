"""Kernels load and compile on a read-only file system, and edits to their constants invalidate the cache."""

import os
import subprocess
import sys

import pytest

from rsm_stream.numeric import jit

# Root ignores permissions, so an audit hook simulates the read-only file system.
PROGRAM = """
import errno, os, sys

def reject_writes(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(errno.EROFS, "Read-only file system")

from rsm_stream.numeric.jit import kernel
if "read-only" in sys.argv:
    sys.addaudithook(reject_writes)

@kernel
def double(number):
    return 2 * number

print(double(21), "loaded" if double.stats.cache_hits else "compiled")
"""


@pytest.fixture
def run_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run_subprocess(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | variables
        command = [sys.executable, tmp_path / "program.py", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    return run_subprocess


def test_read_only_install_loads_cached_kernels_and_compiles_the_rest(run_program):
    assert run_program("read-only") == "42 compiled"
    assert run_program() == "42 compiled"
    assert run_program("read-only") == "42 loaded"
    assert run_program("read-only", NUMBA_CPU_NAME="generic") == "42 compiled"  # as on another processor


@pytest.mark.parametrize(
    ("relative_path", "header", "invalidates"),
    [
        ("models/rsm/model.py", "", True),
        ("graph/features.py", "", True),
        ("numeric/arrays.py", "", True),
        ("engine/emitter.py", "from rsm_stream.numeric.jit import kernel\n", True),
        ("cli/main.py", "", False),
    ],
)
def test_cache_key_covers_files_with_kernel_constants(tmp_path, relative_path, header, invalidates):
    (path := tmp_path / relative_path).parent.mkdir(parents=True)
    digests = []
    for value in (1, 2):
        path.write_text(f"{header}CONSTANT = {value}\n")
        digests.append(jit._hash_kernel_sources(tmp_path))
    assert (digests[0] != digests[1]) == invalidates
