"""The life cycle that Kafka, Redis and Prometheus servers share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals

from local_servers.errors import ServerError
from local_servers.ports import LOOPBACK, is_port_free
from local_servers.runners import Runner

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 60
_POLL_INTERVAL_S = 0.05


class Server(ABC):
    """A server that keeps its port, and its data in `directory`, across restarts."""

    name: str
    _image: str
    # Readiness is read from the log, because a probe would need the credentials that a test configures.
    _ready_line: str

    def __init__(self, runner: Runner, port: int) -> None:
        self.port = port
        self.directory = runner.directory
        self._runner = runner

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    @property
    def log_file(self) -> Path:
        return self.directory / "server.log"

    def is_running(self) -> bool:
        return self._runner.is_running()

    def start(self) -> None:
        """Start the server unless it is running, and wait until it accepts requests."""
        if not self.is_running():
            self._launch_process()
        if not _wait_until(lambda: self._is_ready() or not self.is_running(), _START_TIMEOUT_S):
            self.kill()
            raise self._build_error(f"was not ready after {_START_TIMEOUT_S} s")
        if not self.is_running():
            raise self._build_error("exited while starting")

    def stop(self) -> None:
        """Shut the server down cleanly, if it is running."""
        self._terminate_with(SIGTERM)

    def kill(self) -> None:
        """Send SIGKILL to simulate a crash, if the server is running."""
        self._terminate_with(SIGKILL)

    @contextmanager
    def suspend_process(self) -> Iterator[None]:
        """Suspend the server with SIGSTOP inside the context: connections stay open, but get no response."""
        self._runner.send_signal(SIGSTOP)
        try:
            yield
        finally:
            self._runner.send_signal(SIGCONT)

    @abstractmethod
    def _prepare_launch_script(self) -> str:
        """Write the configuration into `directory`, and return a shell script that execs the server."""

    def _get_ports(self) -> list[int]:
        return [self.port]

    @property
    def _bind_host(self) -> str:
        # A published port arrives on the container's outer interface; it is published on loopback alone.
        return "0.0.0.0" if self._runner.is_containerised else LOOPBACK

    def _launch_process(self) -> None:
        self._check_ports_free()
        self.directory.mkdir(parents=True, exist_ok=True)
        script = self._prepare_launch_script()
        # Rotate the log, so that the previous run's ready line does not match.
        if self.log_file.exists():
            self.log_file.replace(self.directory / "previous.log")
        self.log_file.touch()
        self._runner.launch(f"exec >>{self.log_file.name} 2>&1; {script}", self._image, self.port)

    def _check_ports_free(self) -> None:
        for port in self._get_ports():
            if not is_port_free(port):
                raise ServerError(
                    f"{self.name} needs {LOOPBACK}:{port}, but another program is using it. "
                    f"Stop that program ('lsof -i :{port}' names it) and try again."
                )

    def _is_ready(self) -> bool:
        return self._ready_line in self._read_log()

    def _terminate_with(self, signal: Signals) -> None:
        if self.is_running():
            self._runner.send_signal(signal)
        if not _wait_until(lambda: not self.is_running(), _STOP_TIMEOUT_S):
            raise self._build_error(f"was still running {_STOP_TIMEOUT_S} s after {signal.name}")

    def _read_log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def _build_error(self, description: str) -> ServerError:
        last_lines = "\n".join(self._read_log().splitlines()[-30:])
        return ServerError(f"{self.name} {description}. The end of {self.log_file}:\n{last_lines}")


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_INTERVAL_S)
    return True
