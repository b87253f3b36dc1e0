import json
import os
import pty
import subprocess
import sys

import pytest

from polling import wait_until
from processes import WorkerProcess, run_rsm, to_json_lines

PROGRAM = """
import logging, sys
from rsm_stream.logs import configure_logging, current_graph
configure_logging(sys.argv[1])
current_graph.set("shop")
logging.getLogger("rsm_stream").warning("the class %s", "a\\nb\\x1b[2J", exc_info=ValueError("why"))
"""


def run_logging_program(log_format, stderr=subprocess.PIPE):
    return subprocess.run([sys.executable, "-c", PROGRAM, log_format], stderr=stderr, text=True, check=True).stderr


@pytest.mark.parametrize("log_format", ["json", "auto"])
def test_a_record_is_one_json_object_with_its_traceback(log_format):
    (record,) = map(json.loads, run_logging_program(log_format).splitlines())
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "level": "warning",
        "logger": "rsm_stream",
        "graph": "shop",
        "message": "the class a\nb\x1b[2J",
        "traceback": "ValueError: why",
    }


def test_text_format_escapes_control_characters():
    controller, terminal = pty.openpty()
    run_logging_program("auto", terminal)
    first_line = os.read(controller, 4096).decode().splitlines()[0]
    os.close(controller)
    os.close(terminal)
    assert first_line.endswith(r" WARNING graph shop: the class a\nb\x1b[2J")


def test_a_worker_logs_json_that_names_the_graph_even_from_its_threads(tmp_path):
    with WorkerProcess(tmp_path, "--graph", "shop", "--graph", "forum", "--log-format", "auto") as worker:
        worker.wait_until_ready().request(
            "/v1/graphs/shop/events", to_json_lines([{"op": "node", "id": "a", "colour": 1}])
        )
        wait_until(lambda: worker.get_metric("rsm_events_total", "shop"), "the event")
        worker.stop()
        records = list(map(json.loads, worker.log.splitlines()))
    assert {record.get("graph") for record in records if "running" in record["message"]} == {"shop", "forum"}
    assert {record.get("graph") for record in records if "colour" in record["message"]} - {None} == {"shop"}


def test_the_reason_for_exiting_is_json_too():
    result = run_rsm("serve", "--log-format", "json", "--kafka", "no-port", "--redis", "redis://127.0.0.1:1")
    (record,) = map(json.loads, result.stderr.splitlines())
    assert (result.returncode, record["level"]) == (1, "critical")
    assert "--kafka takes HOST:PORT" in record["message"]
