"""Polling with a timeout, for tests and benchmarks that observe other processes."""

import time

TIMEOUT_S = 120


def wait_until(condition, description, timeout_s=TIMEOUT_S, interval_s=0.05):
    """Call `condition` every `interval_s` and return its first true value, or raise TimeoutError after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {description}")
        time.sleep(interval_s)
    return value
