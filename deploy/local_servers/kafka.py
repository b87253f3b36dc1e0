"""A Kafka node in KRaft mode, both broker and controller. Maven resolves its jars into the user's cache."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from local_servers.errors import ServerError
from local_servers.ports import LOOPBACK
from local_servers.programs import JAVA, MAVEN
from local_servers.runners import Runner
from local_servers.server import Server

_POM = Path(__file__).with_name("pom.xml")
KAFKA_VERSION = ElementTree.parse(_POM).findtext("properties/kafka.version")


type KafkaSettings = Mapping[str, str | int]

_CLUSTER_ID = "rsm-stream-local-kafkA"  # Any 16 bytes in base64.
_LOG_SETTINGS = Path(__file__).with_name("log4j2.properties")
_JAVA_OPTIONS = ["-Xms256m", f"-Dlog4j2.configurationFile={_LOG_SETTINGS.name}"]
# The optimising compiler costs more than it saves in a broker that runs for only minutes.
_SHORT_LIVED_JAVA_OPTIONS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
_LISTENER_SETTINGS = ("listeners", "advertised.listeners", "listener.security.protocol.map")
_SINGLE_NODE_SETTINGS: KafkaSettings = {
    "node.id": 1,
    "process.roles": "broker,controller",
    "log.dirs": "data",
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
}
_FAST_START_SETTINGS: KafkaSettings = {
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 2,
    "share.coordinator.state.topic.num.partitions": 2,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
}


def ensure_jar_directory() -> Path:
    """Return the directory of the broker's jars, after downloading them if they are not cached."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rsm-stream"
    pom_digest = hashlib.sha256(_POM.read_bytes()).hexdigest()[:8]
    directory = cache / f"kafka-{KAFKA_VERSION}-{pom_digest}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # concurrent Maven runs would write the same files
        if not directory.exists():
            _download_jars(directory)
    return directory


def _download_jars(directory: Path) -> None:
    maven = [MAVEN.ensure_installed(), "--batch-mode", "--quiet", "--file", str(_POM), "dependency:copy-dependencies"]
    print(f"Fetching Kafka {KAFKA_VERSION} into {directory}.", file=sys.stderr)
    # The rename is atomic, so an interrupted download never appears complete.
    with tempfile.TemporaryDirectory(dir=directory.parent) as staging:
        jars = Path(staging) / "jars"
        result = subprocess.run([*maven, f"-DoutputDirectory={jars}"], capture_output=True, text=True)
        if result.returncode != 0:
            raise ServerError(
                "Maven could not fetch Kafka's jars. Check the network and Maven's proxy settings.\n"
                f"{result.stdout}{result.stderr}"
            )
        jars.rename(directory)


class LocalKafka(Server):
    """A broker with a plaintext listener at `address`.

    `settings` replace the defaults, except that `listeners`, `advertised.listeners` and
    `listener.security.protocol.map` are appended, because the node needs its default listeners.
    The node is a standalone cluster unless `settings` has `controller.quorum.voters`.
    """

    name = "Kafka"
    _image = f"apache/kafka:{KAFKA_VERSION}"
    _ready_line = "Kafka Server started"

    def __init__(
        self,
        runner: Runner,
        port: int,
        controller_port: int,
        settings: KafkaSettings | None = None,
        *,
        short_lived: bool = False,
        max_heap_mb: int = 1024,
    ) -> None:
        super().__init__(runner, port)
        self._controller_port = controller_port
        self._java_options = [
            *_JAVA_OPTIONS,
            f"-Xmx{max_heap_mb}m",
            *(_SHORT_LIVED_JAVA_OPTIONS if short_lived else []),
        ]
        self.settings = dict(settings or {})

    def _get_ports(self) -> list[int]:
        return [self.port, self._controller_port]

    def _prepare_launch_script(self) -> str:
        lines = [f"{key}={value}\n" for key, value in self._merge_settings().items()]
        (self.directory / "server.properties").write_text("".join(lines))
        shutil.copy(_LOG_SETTINGS, self.directory)
        java = self._build_java_command()
        quorum_flag = "" if "controller.quorum.voters" in self.settings else "--standalone"
        format_command = (
            "test -f data/meta.properties || "
            f"{java} kafka.tools.StorageTool format {quorum_flag} --cluster-id={_CLUSTER_ID} -c server.properties"
        )
        return f"{format_command} && exec {java} kafka.Kafka server.properties"

    def _build_java_command(self) -> str:
        java, jars = (
            ("java", Path("/opt/kafka/libs"))
            if self._runner.is_containerised
            else (JAVA.ensure_installed(), ensure_jar_directory())
        )
        return shlex.join([java, *self._java_options, "-cp", f"{jars}/*"])

    def _merge_settings(self) -> KafkaSettings:
        listeners = self._build_listener_settings()
        settings = {**_SINGLE_NODE_SETTINGS, **_FAST_START_SETTINGS, **listeners, **self.settings}
        for key in _LISTENER_SETTINGS:
            if key in self.settings:
                settings[key] = f"{listeners[key]},{self.settings[key]}"
        return settings

    def _build_listener_settings(self) -> KafkaSettings:
        controller = f"{LOOPBACK}:{self._controller_port}"
        return {
            "listeners": f"PLAINTEXT://{self._bind_host}:{self.port},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "PLAINTEXT",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.bootstrap.servers": controller,
        }
