"""Prometheus with the project's configuration and alerts, scraping a local worker."""

import shlex
import shutil
from pathlib import Path

from local_servers.programs import PROMETHEUS
from local_servers.runners import Runner
from local_servers.server import Server

_CONFIGURATION = Path(__file__).resolve().parents[1] / "prometheus"


class LocalPrometheus(Server):
    name = "Prometheus"
    _image = ""  # a container could not reach the worker's loopback address
    _ready_line = "Server is ready to receive web requests"

    def __init__(self, runner: Runner, port: int, worker_address: str) -> None:
        super().__init__(runner, port)
        self._worker_address = worker_address

    def _prepare_launch_script(self) -> str:
        shutil.copy(_CONFIGURATION / "alerts.yml", self.directory)
        settings = (_CONFIGURATION / "prometheus.yml").read_text("utf-8")
        (self.directory / "prometheus.yml").write_text(settings.replace("worker:8000", self._worker_address), "utf-8")
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self.address}"]
        return f"exec {shlex.join([PROMETHEUS.ensure_installed(), *flags])}"
