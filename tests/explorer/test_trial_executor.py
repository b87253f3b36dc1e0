"""The lifecycle and isolation of the trial process."""

import asyncio
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

from explorer import graphs
from polling import wait_until
from processes import WorkerProcess
from rsm_stream import Classifier
from rsm_stream.errors import UnavailableError
from rsm_stream.explorer import trial_executor
from rsm_stream.explorer.trial_schema import InvalidTrialError, TrialRequest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class TrialHarness:
    """An executor on a small graph. It also stands in for the graph's rate limiter."""

    def __init__(self, loop_runner):
        classifier = Classifier()
        classifier.apply(graphs.generate_small_graph())
        self.engine, self.loop_runner = classifier.engine, loop_runner
        self.executor = trial_executor.TrialExecutor(self.engine.state.settings)

    async def run_query(self, query):
        return query(self.engine)

    def run_trial(self, is_client_connected=lambda: True, **fields):
        request = TrialRequest(model="wvrn", **fields)
        return json.loads(self.loop_runner.run(self.executor.run(self, request, is_client_connected)))


@pytest.fixture
def harness():
    with asyncio.Runner() as loop_runner:
        harness = TrialHarness(loop_runner)
        yield harness
        harness.executor.close()
    wait_until(lambda: not multiprocessing.active_children(), "the trial process to exit")


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return False


def test_child_is_isolated_caches_its_copy_and_is_replaced_after_it_dies(harness, monkeypatch):
    monkeypatch.setenv("RSM_HTTP_TOKEN", "a-token-of-some-length")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    copy_id = harness.run_trial()["copy"]
    (child,), pool = multiprocessing.active_children(), harness.executor._pool
    assert [pool.submit(os.getenv, name).result() for name in ("RSM_HTTP_TOKEN", "OPENBLAS_NUM_THREADS")] == [None, "1"]
    assert os.getpgid(child.pid) == child.pid
    assert os.getpriority(os.PRIO_PROCESS, child.pid) == min(os.nice(0) + 10, 19)
    with pytest.raises(InvalidTrialError, match="'age' is not a feature"):
        harness.run_trial(copy=copy_id, target="age")
    assert harness.run_trial(copy=copy_id)["copy"] == copy_id

    child.kill()
    wait_until(lambda: pool._broken, "the pool to detect the exit")
    assert harness.run_trial(copy=copy_id)["copy"] != copy_id


@pytest.mark.parametrize(
    ("connection_states", "error_type", "message"),
    [([True, True], InvalidTrialError, "timed out"), ([True, False], UnavailableError, "disconnected")],
)
def test_child_is_killed_on_timeout_or_disconnect(harness, monkeypatch, connection_states, error_type, message):
    harness.run_trial()
    (child,) = multiprocessing.active_children()
    os.kill(child.pid, signal.SIGSTOP)  # the next trial cannot complete
    monkeypatch.setattr(trial_executor, "_TRIAL_TIMEOUT_S", 1)
    monkeypatch.setattr(trial_executor, "_DISCONNECT_POLL_INTERVAL_S", 1)
    with pytest.raises(error_type, match=message):
        harness.run_trial(iter(connection_states).__next__)
    wait_until(lambda: not is_running(child.pid), "the trial process to exit")


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_children_ignore_the_working_directory_and_exit_with_the_service(tmp_path, stop_signal):
    with WorkerProcess(tmp_path) as worker:
        graphs.post_events_and_wait(worker.wait_until_ready(), "default", graphs.generate_small_graph())
        (tmp_path / "multiprocessing.py").write_text("raise SystemExit('imported from the working directory')")
        assert worker.request("/v1/graphs/default/trials", '{"model": "wvrn"}').status == 200
        pid = worker.process.pid
        child_pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        assert child_pids
        worker.process.send_signal(stop_signal)
        exit_code = worker.process.wait()
        wait_until(lambda: not any(map(is_running, child_pids)), "the child processes to exit")
        if stop_signal == signal.SIGTERM:
            assert (exit_code, "leaked" in worker.log, "Traceback" in worker.log) == (0, False, False)
