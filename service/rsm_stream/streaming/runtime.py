"""The process resources of a worker: threads, the wall clock and the allocator. A simulation replaces `Runtime`."""

import asyncio
import ctypes
import os
import platform
import secrets
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_allocator() -> None:
    """Make glibc return freed blocks to the system, process-wide. With another C library this does nothing.

    By default each thread's arena keeps its peak usage of blocks up to 32 MB: a fifth of a large graph's memory.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 16 << 20)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)  # threads mostly allocate under the interpreter's lock anyway


def trim_heap() -> None:
    """Return the free pages between small blocks to the system. It takes about 10 ms for 200 MB."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _lower_thread_priority() -> None:
    """Prefer events to a refit. At a still lower priority, a refit would starve on a busy machine, holding the GIL."""
    if sys.platform == "linux":  # elsewhere, nice applies to the whole process
        os.nice(5)


class Runtime:
    """Keeps computation off the event loop, where it would delay Kafka's heartbeats.

    A function runs in its caller's context, so that its log records name the graph.
    """

    def __init__(self) -> None:
        self._compute_executor = ThreadPoolExecutor(max(os.cpu_count() or 1, 4), "engine")
        self._fit_executor = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 2), "fit", _lower_thread_priority)

    def run_compute[Result](self, function: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(
            self._compute_executor, copy_context().run, function, *arguments
        )

    def run_fit[Result](self, function: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._fit_executor, copy_context().run, function, *arguments)

    def get_time_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def create_fencing_token(self) -> bytes:
        return secrets.token_hex(16).encode()
