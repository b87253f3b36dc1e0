"""The tutorial's commands, run verbatim on temporary servers."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from local_servers import find_free_port

ROOT = Path(__file__).resolve().parents[2]


def test_tutorial_commands_produce_the_expected_alerts(kafka, redis_server, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    script = "".join(block for block in blocks if not block.startswith("make"))
    addresses = {"127.0.0.1:9092": kafka.address, "redis://127.0.0.1:6379": redis_server.url}
    for documented_address, test_address in (addresses | {"127.0.0.1:8000": f"127.0.0.1:{find_free_port()}"}).items():
        script = script.replace(documented_address, test_address)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RSM_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"

    with (tmp_path / "output").open("w+") as log:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=tmp_path, env=environment, stdout=log, start_new_session=True
        )
        try:
            assert shell.wait(400) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "output").read_text()
    print(output)

    suspect_count, correct_count = map(int, re.search(r"(\d+) suspects, (\d+) of them", output).groups())
    assert correct_count >= max(30, 0.9 * suspect_count)
    truth = (tmp_path / "tutorial/truth.txt").read_text().split()
    alerts = {line.split()[1] for line in (tmp_path / "tutorial/alerts.txt").read_text().splitlines()}
    assert "04711" in alerts
    assert len(alerts.intersection(truth)) >= max(30, 0.75 * len(alerts))
    explanation, _ = json.JSONDecoder().raw_decode(output, output.index('{"id"'))
    assert (explanation["id"], explanation["label"]) == ("04711", "fraud")
    assert explanation["neighbours"][0]["id"] in truth or explanation["neighbours"][0]["id"].startswith("device:d900")
    assert re.search(r"fraud +100.0% of 1 ", output)
