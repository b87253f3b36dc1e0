"""Thread control: chunked processing of rows on a thread pool, and a temporary limit of one BLAS thread.

NumPy and SciPy each have a pool of threads that spin between products, which makes a fit up to three times as slow.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module

from threadpoolctl import ThreadpoolController

from rsm_stream.numeric.arrays import Floats, Longs

_MAX_CHUNK_ROW_COUNT = 4_096
_CHUNK_COUNT_MULTIPLE = 4  # so that 1, 2 or 4 threads get equal shares
# With fewer rows, contention for the interpreter lock costs more than threads save.
_MIN_PARALLEL_ROW_COUNT, MIN_PARALLEL_FEATURE_ROW_COUNT = 2_048, 16_384


class _SharedThreadLimit:
    """Reference-counts the process-wide limit: the last thread to exit restores the original."""

    def __init__(self) -> None:
        self._lock, self._reference_count, self._limit = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._limit.enter_context(_get_blas_controller().limit(limits=1))
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._limit.close()


@cache
def _get_blas_controller() -> ThreadpoolController:
    import_module("scipy.linalg")  # threadpoolctl detects only loaded libraries
    return ThreadpoolController().select(user_api="blas")


limit_blas_threads = _SharedThreadLimit()


def run_in_chunks(
    process: Callable[[slice], None],
    row_count: int,
    threads: int,
    min_parallel_row_count: int = _MIN_PARALLEL_ROW_COUNT,
) -> None:
    """Call `process` on slices that cover `row_count` rows. The slices, and so the results, do not depend on `threads`.

    Args:
        process: Handles one slice of rows. Must be thread-safe.
        row_count: Number of rows.
        threads: Maximum number of threads, or 0 for one per core.
        min_parallel_row_count: Below this, one call on the calling thread handles all rows.
    """
    if row_count < min_parallel_row_count:
        process(slice(0, row_count))
        return
    chunk_count = _CHUNK_COUNT_MULTIPLE * -(-row_count // (_CHUNK_COUNT_MULTIPLE * _MAX_CHUNK_ROW_COUNT))
    chunks = iter([slice(row_count * i // chunk_count, row_count * (i + 1) // chunk_count) for i in range(chunk_count)])
    threads = min(threads or os.cpu_count() or 1, chunk_count)

    def drain_chunks() -> None:
        try:
            for chunk in chunks:
                process(chunk)
        finally:
            list(chunks)  # after a failure or Ctrl-C, the other threads stop too

    # Multithreaded BLAS would compete with the pool for cores, and round differently.
    with limit_blas_threads(), ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(drain_chunks) for _ in range(threads - 1)]
        drain_chunks()
        for future in futures:
            future.result()


def fill_in_chunks(table: Floats, nodes: Longs, process: Callable[[Longs], Floats], threads: int) -> Floats:
    """Set the rows of `table` to `process(nodes)`, computed in chunks on `threads` threads, and return it."""

    def fill_chunk(rows: slice) -> None:
        table[rows] = process(nodes[rows])

    run_in_chunks(fill_chunk, len(nodes), threads)
    return table
