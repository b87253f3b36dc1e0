"""An event loop whose clock jumps to the next timer, so that sleeping takes no time and runs are deterministic."""

import asyncio
import selectors


class _VirtualSelector(selectors.SelectSelector):
    now_s = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("deadlock: every task waits, and no timer is set")
        self.now_s += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual_selector = _VirtualSelector()
        super().__init__(self._virtual_selector)

    def time(self):
        return self._virtual_selector.now_s


def run_in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)


def get_time_s():
    return asyncio.get_running_loop().time()


def get_time_ms():
    return 1_700_000_000_000 + int(1000 * get_time_s())


async def wait_until(condition, timeout_s=120, poll_interval_s=0.05):
    deadline = get_time_s() + timeout_s
    while not condition():
        assert get_time_s() < deadline, f"still waiting after {timeout_s} virtual seconds"
        await asyncio.sleep(poll_interval_s)
