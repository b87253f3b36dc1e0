"""Runs trials one at a time in a child process.

A thread would share the GIL with the batch loop, and could not be killed on a timeout. The explorer's imports are
lazy because the child must limit its thread count before NumPy loads, and the parent never needs the evaluation code.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from importlib import import_module
from threading import Thread

import msgspec

from rsm_stream.errors import RsmError, UnavailableError
from rsm_stream.settings import GraphSettings
lazy from rsm_stream.explorer.graph_copy import GraphCopy, copy_graph
lazy from rsm_stream.explorer.queries import PendingRequestLimit, QueryRateLimiter
lazy from rsm_stream.explorer.trial_runner import TrialRunner
lazy from rsm_stream.explorer.trial_schema import InvalidTrialError, TrialRequest

log = logging.getLogger(__name__)

_MAX_PENDING_TRIAL_COUNT = 16
_TRIAL_TIMEOUT_S = 120
_DISCONNECT_POLL_INTERVAL_S = 5  # a shorter trial runs to completion, which costs less than a new process
_IDLE_TIMEOUT_S = 600
_NICE_INCREMENT = 10

_runner: TrialRunner  # set only in the child process; it caches the latest graph copy


class TrialExecutor:
    """Owns the child process, which starts with the first trial and is killed after `_IDLE_TIMEOUT_S`.

    Args:
        production: The service's settings, which each trial overrides.
    """

    def __init__(self, production: GraphSettings) -> None:
        self._production = production
        self._lock = asyncio.Lock()
        self._pending_limit = PendingRequestLimit(_MAX_PENDING_TRIAL_COUNT, "trials")
        self._pool: ProcessPoolExecutor | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._cached_copy_key: tuple[QueryRateLimiter, str] | None = None  # identifies the graph and the child's copy
        self._cached_node_ids: set[str] = set()

    async def run(
        self, rate_limiter: QueryRateLimiter, request: TrialRequest, is_client_connected: Callable[[], bool]
    ) -> bytes:
        """Run one trial, and return its `TrialResult` as JSON.

        Args:
            rate_limiter: Gives access to the live graph, if the cached copy does not match `request`.
            request: The model, settings and nodes of the trial.
            is_client_connected: Polled during the trial, which is cancelled once it returns False.

        Raises:
            InvalidTrialError: If `request` is invalid, or the trial times out.
            UnavailableError: If the queue is full, the client disconnects or the child process fails.
        """
        request.override_settings(self._production)  # validate before queueing
        with self._pending_limit:
            async with self._lock:
                if not is_client_connected():
                    raise UnavailableError("the client has disconnected")
                if self._idle_timer is not None:
                    self._idle_timer.cancel()
                try:
                    return await self._wait_for_result(await self._submit(rate_limiter, request), is_client_connected)
                finally:
                    self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_TIMEOUT_S, self.close)

    def close(self) -> None:
        """Kill the child process. The next trial starts a new one."""
        if self._pool is not None:
            self._pool.kill_workers()
        self._pool = self._cached_copy_key = None

    async def _submit(self, rate_limiter: QueryRateLimiter, request: TrialRequest) -> asyncio.Future[bytes]:
        copy = None
        if self._cached_copy_key != (rate_limiter, request.copy) or not self._cached_node_ids.issuperset(request.ids):
            copy = await copy_graph(rate_limiter, request.ids)
            self._cached_copy_key, self._cached_node_ids = (rate_limiter, copy.copy_id), {*copy.graph.ids, *request.ids}
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialise_child)
        try:
            return asyncio.wrap_future(self._pool.submit(_run_trial, copy, self._production, request))
        except BrokenProcessPool:  # the child died while it was idle; a new pool cannot be broken yet
            self.close()
            return await self._submit(rate_limiter, request)

    async def _wait_for_result(self, future: asyncio.Future[bytes], is_client_connected: Callable[[], bool]) -> bytes:
        try:
            for _ in range(_TRIAL_TIMEOUT_S // _DISCONNECT_POLL_INTERVAL_S):
                await asyncio.wait([future], timeout=_DISCONNECT_POLL_INTERVAL_S)
                if future.done():
                    break
                if not is_client_connected():
                    raise UnavailableError("the client has disconnected")
            else:
                raise InvalidTrialError(f"the trial timed out after {_TRIAL_TIMEOUT_S} s; use `rsm evaluate` instead")
        finally:
            if future.cancel():  # it is still running
                self.close()
        try:
            return future.result()
        except RsmError as error:
            raise InvalidTrialError(str(error)) from None
        except Exception:
            log.exception("the trial process failed")
            self.close()
            raise UnavailableError("the trial process failed, and the service log has the cause; try again") from None


def _initialise_child() -> None:
    os.setpgid(0, 0)  # Ctrl-C then signals only the parent
    os.nice(_NICE_INCREMENT)
    os.dup2(2, 1)  # `rsm explore` reserves stdout for events
    for name in [name for name in os.environ if name.startswith("RSM_")]:  # they can contain credentials
        del os.environ[name]
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    Thread(target=_exit_with_parent, daemon=True).start()
    import_module("rsm_stream.explorer.trial_runner")
    gc.freeze()  # excludes the imported modules from later collections


def _exit_with_parent() -> None:
    """A pool's child would otherwise outlive a parent that receives SIGKILL."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _run_trial(copy: GraphCopy | None, production: GraphSettings, request: TrialRequest) -> bytes:
    global _runner
    if copy is not None:
        _runner = TrialRunner(copy, production)
    return msgspec.json.encode(_runner.run(request))
