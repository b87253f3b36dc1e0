"""Wall-clock timing of one call."""

import time
from collections.abc import Callable


def measure_duration_s(function: Callable[..., object], *arguments: object) -> float:
    start_s = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_s
