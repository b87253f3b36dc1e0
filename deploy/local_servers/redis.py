"""A Redis server with append-only persistence and no eviction."""

import shlex
from collections.abc import Mapping

from local_servers.programs import REDIS_SERVER
from local_servers.runners import Runner
from local_servers.server import Server

type RedisSettings = Mapping[str, str | int | list[str]]

_DURABILITY_SETTINGS: RedisSettings = {
    "appendonly": "yes",
    "appendfsync": "everysec",
    "save": '""',  # The append-only file is enough, and a snapshot's fork disturbs timings.
    "maxmemory-policy": "noeviction",
}


class LocalRedis(Server):
    """A Redis at `url`.

    `settings` are lines of redis.conf and replace the defaults. A list repeats its directive, as `user` needs.
    """

    name = "Redis"
    _image = "redis:7.4-alpine"
    _ready_line = "Ready to accept connections"

    def __init__(self, runner: Runner, port: int, settings: RedisSettings | None = None) -> None:
        super().__init__(runner, port)
        self.settings = dict(settings or {})

    @property
    def url(self) -> str:
        return f"redis://{self.address}"

    def _prepare_launch_script(self) -> str:
        lines = [
            f"{directive} {value}\n"
            for directive, values in self._merge_settings().items()
            for value in (values if isinstance(values, list) else [values])
        ]
        (self.directory / "redis.conf").write_text("".join(lines))
        program = "redis-server" if self._runner.is_containerised else REDIS_SERVER.ensure_installed()
        return f"exec {shlex.quote(program)} redis.conf"

    def _merge_settings(self) -> RedisSettings:
        network: RedisSettings = {
            "bind": self._bind_host,
            "port": self.port,
            # Seen from a container, the host's clients are not on loopback.
            "protected-mode": "no" if self._runner.is_containerised else "yes",
        }
        return {**network, **_DURABILITY_SETTINGS, **self.settings}
