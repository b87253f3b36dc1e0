"""Runs `rsm` commands and workers as subprocesses."""

import http.client
import json
import os
import signal
import subprocess
import sys
from typing import NamedTuple

from local_servers import find_free_port
from polling import TIMEOUT_S, wait_until

RSM_COMMAND = [sys.executable, "-m", "rsm_stream"]


def _build_environment(extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RSM_")}
    return inherited | {"RSM_LOG_FORMAT": "text"} | (extra or {})


def to_json_lines(events):
    return "".join(json.dumps(event) + "\n" for event in events)


def run_rsm(*arguments, stdin="", env=None):
    command = [*RSM_COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, env=_build_environment(env), capture_output=True, text=True, timeout=2 * TIMEOUT_S
    )


class HttpResponse(NamedTuple):
    status: int
    text: str

    def json(self):
        return json.loads(self.text)


class WorkerProcess:
    """An `rsm serve` process. As a context manager, it is killed on exit."""

    def __init__(self, directory, *arguments, env=None, command=RSM_COMMAND, **options):
        self.port = find_free_port()
        token = (env or {}).get("RSM_HTTP_TOKEN")
        self._auth_headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._log_file = directory / f"worker-{self.port}.log"
        command = [*command, "serve", "--http", f"127.0.0.1:{self.port}", *map(str, arguments)]
        with self._log_file.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=directory, env=_build_environment(env), **options
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(f"--- worker on port {self.port}\n{self.log}")  # pytest shows this for a test that fails

    @property
    def log(self):
        return self._log_file.read_text()

    def request(self, path, body=None, headers=None):
        """Send a GET, or a POST if `body` is given. The status is 0 if the connection fails."""
        assert self.process.poll() is None, f"the worker exited with {self.process.returncode}:\n{self.log}"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        try:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return HttpResponse(response.status, response.read().decode())
        except ConnectionError:
            return HttpResponse(0, "")
        finally:
            connection.close()

    def get_metric(self, name, graph=None):
        prefix = f"{name} " if graph is None else f'{name}{{graph="{graph}"}} '
        lines = self.request("/metrics", headers=self._auth_headers).text.splitlines()
        return next((float(line.removeprefix(prefix)) for line in lines if line.startswith(prefix)), None)

    def is_owner_of(self, graph):
        return self.get_metric("rsm_owned", graph) == 1

    def wait_until_ready(self):
        wait_until(lambda: self.request("/readyz").status == 200, "/readyz")
        return self

    def wait_until_unready(self, reason):
        def reports_reason():
            response = self.request("/readyz", headers=self._auth_headers)
            return response.status == 503 and reason in response.text

        wait_until(reports_reason, f"/readyz to report {reason!r}")

    def wait_until_at_rest(self, graph, event_count, **options):
        """Wait until this process has applied at least `event_count` events to `graph` and the graph is at rest."""

        def is_at_rest():
            applied_count = self.get_metric("rsm_events_total", graph) or 0
            return applied_count >= event_count and self.get_metric("rsm_at_rest", graph)

        wait_until(is_at_rest, f"{graph} to be at rest after {event_count} events", **options)

    def wait_for_exit(self):
        return self.process.wait(TIMEOUT_S)

    def stop(self):
        """Send SIGTERM and expect a clean exit within Kubernetes' default grace period of 30 s."""
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
