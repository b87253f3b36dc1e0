"""Installs a wheel, a git URL and the image, each in a clean environment. `make test-install` runs these."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from generated import ROOT
from polling import wait_until
from processes import WorkerProcess, to_json_lines
from service.streams import generate_events

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

CLEAN_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "RSM_", "NUMBA_"))
}
IS_ROOT = os.geteuid() == 0


def run_command(*command, **options):
    result = subprocess.run(command, **{"env": CLEAN_ENVIRONMENT} | options, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_serves(worker):
    worker.wait_until_ready()
    assert worker.request("/v1/graphs/default/events", to_json_lines(generate_events())).status == 202
    wait_until(lambda: worker.get_metric("rsm_refits_total", "default"), "a model")
    assert [worker.request(path).status for path in ("/", "/explorer/main.js")] == [200, 200]
    worker.stop()
    assert "Traceback" not in worker.log


def assert_installs_and_runs(requirement, directory, *pip_flags):
    bin_directory = directory / "environment/bin"
    run_command(sys.executable, "-m", "venv", bin_directory.parent)
    run_command(bin_directory / "pip", "install", "--only-binary", ":all:", *pip_flags, requirement, cwd=directory)
    assert "%" in run_command(bin_directory / "rsm", "demo", cwd=directory)
    with WorkerProcess(directory, command=[bin_directory / "rsm"], env={"PYTHONPATH": ""}) as worker:
        assert_serves(worker)
    return bin_directory


def test_wheel_installs_and_runs(tmp_path):
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    tracked = run_command("git", "ls-files", cwd=ROOT / "service").splitlines()
    assert "rsm_stream/py.typed" in set(tracked) <= set(zipfile.ZipFile(wheel).namelist())

    bin_directory = assert_installs_and_runs(wheel, tmp_path, "--constraint", ROOT / "constraints.txt")
    assert wheel.name.split("-")[1] in run_command(bin_directory / "rsm", "--version")
    script = "import networkx, rsm_stream; print(len(rsm_stream.classify(networkx.karate_club_graph(), label='club')))"
    assert run_command(bin_directory / "python", "-c", script, cwd=tmp_path) == "34\n"


def test_git_url_installs_with_all_extras(tmp_path):
    """Installs HEAD, not the working tree."""
    commit = run_command("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    requirement = f"rsm-stream[all] @ git+{ROOT.as_uri()}@{commit}"
    bin_directory = assert_installs_and_runs(requirement, tmp_path, "--constraint", ROOT / "constraints.txt")
    run_command(bin_directory / "python", "-c", "import pandas, rsm_stream.evaluation.plots", cwd=tmp_path)


class Image:
    """Executes the Dockerfile's steps under `root`, with this machine's Python in place of the base image's."""

    def __init__(self, root):
        self.source, self.install_directory, self.data = root / "src", root / "opt/rsm", root / "data"
        self.user = {"user": 65532, "group": 65532, "extra_groups": []} if IS_ROOT else {}
        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(Path(sys.executable).resolve())  # as root, it must be outside root's home
        self.environment = CLEAN_ENVIRONMENT | {"PATH": f"{self.install_directory}/bin:{root}/bin:/usr/bin:/bin"}
        text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
        for path in (self.source, self.install_directory, self.data):
            text = text.replace(f"/{path.relative_to(root)}", str(path))
        self.steps = [line.split(" ", 1) for line in text.splitlines() if line and not line.startswith("#")]

    def build(self):
        self.source.mkdir()
        for instruction, arguments in self.steps:
            if instruction == "COPY" and "--from" not in arguments:
                self._copy_files(*arguments.split())
            elif instruction == "RUN" and (IS_ROOT or "install -d -o" not in arguments):
                run_command("sh", "-c", arguments, cwd=self.source, env=self.environment)
        shutil.rmtree(self.source)
        self.data.mkdir(exist_ok=True)
        run_command("chmod", "-R", "a-w", self.install_directory)

    def start(self, directory, **environment):
        (entrypoint,) = (json.loads(arguments) for instruction, arguments in self.steps if instruction == "ENTRYPOINT")
        environment |= {"PATH": self.environment["PATH"], "PYTHONPATH": "", "HOME": "/dev/null", "TMPDIR": "/dev/null"}
        environment |= {"XDG_CACHE_HOME": "", "RSM_DATA_DIR": str(self.data)}
        return WorkerProcess(directory, command=entrypoint, env=environment, **self.user)

    def is_healthy(self, worker):
        (check,) = (arguments for instruction, arguments in self.steps if instruction == "HEALTHCHECK")
        command = json.loads(check.partition("CMD")[2].replace(":8000", f":{worker.port}"))
        return subprocess.run(command, env=self.environment, capture_output=True).returncode == 0

    def _copy_files(self, *paths):
        *names, target = paths
        for name in names:
            assert f"!{name}\n" in (ROOT / ".dockerignore").read_text()
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, self.source / target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / name, self.source / target)


def test_image_runs_unprivileged_and_read_only():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o755)
        image = Image(root)
        image.build()
        with image.start(root) as worker:
            assert image.is_healthy(worker.wait_until_ready())
            assert_serves(worker)
            assert "compiling kernels" not in worker.log
            assert not image.is_healthy(worker)
        with image.start(root, NUMBA_CPU_NAME="generic") as generic_cpu_worker:
            assert_serves(generic_cpu_worker)
            assert "compiling kernels" in generic_cpu_worker.log
