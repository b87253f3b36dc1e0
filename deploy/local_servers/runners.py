"""Runs a server's launch script as a native process or in a Docker container."""

import fcntl
import hashlib
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from signal import Signals
from typing import Protocol

lazy from testcontainers.core.container import DockerContainer  # `make services` lacks development dependencies

from local_servers.errors import ServerError
from local_servers.ports import LOOPBACK

_MOUNT_PATH = "/data"


class Runner(Protocol):
    """Runs one shell script at a time, with `directory` as its working directory."""

    directory: Path
    is_containerised: bool

    def launch(self, script: str, image: str, port: int) -> None:
        """Start `script` in the background. A container runs it in `image` and publishes `port`."""

    def is_running(self) -> bool: ...

    def send_signal(self, signal: Signals) -> None: ...


class ProcessRunner:
    """A `Runner` for a native process, which a later command can locate through a pid file in `directory`.

    The process inherits a lock on that file. The lock is released on exit, so a stale pid
    (after a crash or a reboot) is never mistaken for the server.
    """

    is_containerised = False

    def __init__(self, directory: Path, *, detached: bool = False) -> None:
        self.directory = directory
        self._detached = detached
        self._pid_file = directory / "server.pid"
        self._child: subprocess.Popen[bytes] | None = None

    def launch(self, script: str, image: str, port: int) -> None:
        with self._pid_file.open("w") as pid_file:
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", script],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                pass_fds=[pid_file.fileno()],
                start_new_session=self._detached,
            )
            pid_file.write(str(self._child.pid))

    def is_running(self) -> bool:
        if self._child is not None:
            return self._child.poll() is None
        try:
            with self._pid_file.open() as pid_file:
                fcntl.flock(pid_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def send_signal(self, signal: Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(int(self._pid_file.read_text()), signal)


def should_use_docker() -> bool:
    """Return whether a Docker engine responds and LOCAL_SERVERS_NATIVE is not 1."""
    if os.environ.get("LOCAL_SERVERS_NATIVE") == "1":
        return False
    try:
        return subprocess.run(["docker", "ps", "--quiet"], capture_output=True, timeout=20).returncode == 0
    except FileNotFoundError, subprocess.TimeoutExpired:
        return False


class ContainerRunner:
    """A `Runner` that creates a new container for each launch. The data stays in the mounted directory."""

    is_containerised = True

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._name = f"rsm-stream-{directory.name}-{hashlib.sha256(bytes(directory)).hexdigest()[:8]}"
        # So that the files in the directory belong to the user, who must be able to delete them.
        self._user = f"{os.getuid()}:{os.getgid()}"

    def launch(self, script: str, image: str, port: int) -> None:
        if self._is_container_listed("--all"):
            _run_docker("rm", "--force", "--volumes", self._name)
        self._create_container(script, image, port)

    def is_running(self) -> bool:
        return self._is_container_listed()

    def send_signal(self, signal: Signals) -> None:
        _run_docker("kill", f"--signal={signal.name}", self._name)

    def _is_container_listed(self, *options: str) -> bool:
        return bool(_run_docker("ps", "--quiet", f"--filter=name={self._name}", *options))

    def _create_container(self, script: str, image: str, port: int) -> None:
        options = [
            f"--name={self._name}",
            f"--user={self._user}",
            f"--volume={self.directory}:{_MOUNT_PATH}",
            f"--workdir={_MOUNT_PATH}",
            f"--publish={LOOPBACK}:{port}:{port}",
            "--entrypoint=/bin/sh",
        ]
        _run_docker("run", "--detach", *options, image, "-c", script)


class TemporaryContainerRunner(ContainerRunner):
    """A container that testcontainers removes when this process exits, even if it is killed."""

    def _create_container(self, script: str, image: str, port: int) -> None:
        container = DockerContainer(
            image,
            name=self._name,
            user=self._user,
            volumes=[(str(self.directory), _MOUNT_PATH, "rw")],
            working_dir=_MOUNT_PATH,
            entrypoint=["/bin/sh"],
        )
        # `with_bind_ports` publishes on every interface; the Docker client below it takes an address too.
        container.ports[f"{port}/tcp"] = (LOOPBACK, port)  # type: ignore[assignment]
        container.with_command(["-c", script]).start()


def _run_docker(*arguments: str) -> str:
    result = subprocess.run(["docker", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise ServerError(
            f"'docker {arguments[0]}' failed: {result.stderr.strip()}\n"
            "Set LOCAL_SERVERS_NATIVE=1 to run the servers without Docker."
        )
    return result.stdout.strip()
