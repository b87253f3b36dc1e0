"""Locates or installs the programs that native servers need."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from local_servers.errors import ServerError

_MIN_JAVA_VERSION = 17
# Homebrew keeps its Java off the PATH.
_HOMEBREW_JAVA_DIRECTORIES = ["/opt/homebrew/opt/openjdk/bin", "/usr/local/opt/openjdk/bin"]


@dataclass(frozen=True)
class Program:
    description: str
    find_path: Callable[[], str | None]
    apt_package: str
    brew_formula: str

    def ensure_installed(self) -> str:
        """Return the program's path, after installing it if it is missing."""
        path = self.find_path()
        if path is None and (install_command := self._build_install_command()):
            print(f"Installing {self.description}.", file=sys.stderr)
            subprocess.run(install_command, stdin=subprocess.DEVNULL, check=False)
            path = self.find_path()
        if path is None:
            raise ServerError(
                f"{self.description} is missing and could not be installed. Put it on the PATH "
                f"(Debian: 'sudo apt-get install {self.apt_package}'; macOS: 'brew install {self.brew_formula}'), "
                "or start a Docker engine."
            )
        return path

    def _build_install_command(self) -> list[str] | None:
        if shutil.which("apt-get"):
            command = [str(Path(__file__).with_name("apt-install.sh")), self.apt_package]
            if os.geteuid() == 0:
                return command
            if _has_passwordless_sudo():
                return ["sudo", "-n", *command]
        if shutil.which("brew"):
            return ["brew", "install", self.brew_formula]
        return None


def _has_passwordless_sudo() -> bool:
    return bool(shutil.which("sudo")) and subprocess.run(["sudo", "-n", "true"], capture_output=True).returncode == 0


def _get_java_version(java: str) -> int:
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    major = re.search(r'version "(\d+)', banner)
    return int(major[1]) if major else 0


def _find_java() -> str | None:
    java_home = os.environ.get("JAVA_HOME")
    directories = [f"{java_home}/bin"] if java_home else []
    for directory in [*directories, *os.get_exec_path(), *_HOMEBREW_JAVA_DIRECTORIES]:
        java = shutil.which("java", path=directory)
        if java and _get_java_version(java) >= _MIN_JAVA_VERSION:
            return java
    return None


JAVA = Program(f"Java {_MIN_JAVA_VERSION} or later", _find_java, "default-jre-headless", "openjdk")
MAVEN = Program("Maven", lambda: shutil.which("mvn"), "maven", "maven")
REDIS_SERVER = Program("redis-server", lambda: shutil.which("redis-server"), "redis-server", "redis")
PROMETHEUS = Program("Prometheus", lambda: shutil.which("prometheus"), "prometheus", "prometheus")
PROMTOOL = Program("promtool", lambda: shutil.which("promtool"), "prometheus", "prometheus")
