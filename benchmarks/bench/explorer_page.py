"""Explorer latency in headless Chromium, whose software rendering shares CPU cores with the service."""

import signal
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

from bench.servers import produce_lines
from explorer.chromium import launch_browser
from processes import WorkerProcess, to_json_lines
from public_graphs import DATA_DIRECTORY, load_public_graph

_WINDOW_S = 3
_VIEWPORT: Any = {"width": 1440, "height": 860}
# For each model, the controls to change and each control's sequence of values. Consecutive values differ.
_CHANGES = {
    "rsm": {"similarity": ['"linear"', '"cauchy"', '"sigmoid"', '"polynomial"', '"rbf"']},
    "rsm-plain": {
        "alpha": ["0.1", "0.3", "0.6", "0.8", "0.9"],
        "similarity": ['"linear"', '"cauchy"', '"sigmoid"', '"polynomial"', '"rbf"'],
        "feature_norm": ['"l1"', '"l2"', '"none"', '"l1"', '"min-max"'],
        "semi_supervised": ["false", "true", "false", "true"],
    },
}
# Returns milliseconds from the change to the redrawn frame, to the response, and spent fitting.
_CHANGE_SCRIPT = """async ([name, value]) => {
    const { view } = await import("./explorer/main.js");
    const { state, subscribe } = await import("./explorer/store.js");
    const control = document.querySelector(`#model [name=${name}]`);
    const startMs = performance.now();
    control.value = value;
    control.dispatchEvent(new Event("change"));
    await new Promise((resolve) => subscribe(["fitting"], () => state.fitting || resolve()));
    const responseMs = performance.now();
    await new Promise((resolve) => view.sigma.once("afterRender", resolve));
    return [performance.now() - startMs, responseMs - startMs, 1000 * state.trial.overall.seconds];
}"""
_FIRST_FRAME_SCRIPT = """async () => {
    const { sigma } = (await import("./explorer/main.js")).view;
    do await new Promise((resolve) => sigma.scheduleRender().once("afterRender", resolve));
    while (!sigma.getGraph().order);
    const request = performance.getEntriesByType("resource").find(({ name }) => name.endsWith("/drawing"));
    return [performance.now(), request.duration];
}"""


def measure_redraw() -> None:
    """Measure the time from a change in the model panel to the redrawn page, on Cora."""
    if DATA_DIRECTORY is None:
        print("Skipped: GRAPH_DATA_DIR is not set")
        return
    events = load_public_graph("cora").to_events(label_prefix="")
    with (
        tempfile.TemporaryDirectory() as directory,
        WorkerProcess(Path(directory)) as worker,
        _run_browser() as browser,
    ):
        worker.wait_until_ready().request("/v1/graphs/default/events", to_json_lines(events))
        worker.wait_until_at_rest("default", len(events))
        page = _open_page(browser, worker, "#tab=model")
        page.locator("#canvas[aria-busy=false]").wait_for()
        page.locator(".confusion").wait_for()
        print("| Model | Labels known | Change | Median ms | Slowest | Until the response | Of which fitting |")
        print("|---|--:|---|--:|--:|--:|--:|")
        for model, changes in _CHANGES.items():
            for labelled_fraction in (0.1, 0.5):
                page.evaluate(_CHANGE_SCRIPT, ["known", str(labelled_fraction)])
                page.evaluate(_CHANGE_SCRIPT, ["model", model])
                for name, values in changes.items():
                    times_ms = np.array([page.evaluate(_CHANGE_SCRIPT, [name, value]) for value in values])
                    total_ms, response_ms, fit_ms = np.median(times_ms, axis=0)
                    cells = " | ".join(f"{value:.0f}" for value in (total_ms, times_ms.max(), response_ms, fit_ms))
                    print(f"| {model} | {labelled_fraction:.0%} | {name} | {cells} |")


def measure_explorer_overhead(deployment: Any, worker: Any, graph: Any, backlog: Iterable[bytes]) -> None:
    """Measure page load time at rest and under a backlog, and the worker's throughput while the page is open."""

    def wait_for_checkpoint() -> tuple[float, float]:
        previous_count = worker.get_metric("rsm_events_total", graph.name)
        while (events := worker.get_metric("rsm_events_total", graph.name)) == previous_count:
            assert worker.get_metric("rsm_consumer_lag_events", graph.name), (
                "the backlog was drained before the measurement ended"
            )
            time.sleep(0.05)
        return events, time.perf_counter()

    def measure_rate() -> float:
        start_count, start_s = wait_for_checkpoint()
        time.sleep(_WINDOW_S)
        end_count, end_s = wait_for_checkpoint()
        return (end_count - start_count) / (end_s - start_s)

    with _run_browser() as browser:
        _open_page(browser, worker).context.close()  # excludes the browser's WebGL initialisation
        print(f"At rest, the page opens {_measure_page_load(page := _open_page(browser, worker))}")
        page.context.close()
        worker.process.send_signal(signal.SIGSTOP)
        produce_lines(deployment, graph, backlog)
        worker.process.send_signal(signal.SIGCONT)
        time.sleep(1)
        closed_rates, open_rates = [measure_rate()], []
        for _ in range(2):
            print(f"Under a backlog, it opens {_measure_page_load(page := _open_page(browser, worker))}")
            open_rates.append(measure_rate())
            page.context.close()
            closed_rates.append(measure_rate())
    ratio = np.mean(open_rates) / np.mean(closed_rates)
    print(f"Events/s closed: {np.round(closed_rates)}; open: {np.round(open_rates)}; {ratio:.0%}")


def _measure_page_load(page: Page) -> str:
    total_ms, request_ms = page.evaluate(_FIRST_FRAME_SCRIPT)
    return f"in {total_ms / 1000:.2f} s, of which the first drawing's request took {request_ms / 1000:.2f} s"


@contextmanager
def _run_browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


def _open_page(browser: Browser, worker: Any, view: str = "") -> Page:
    """Open the explorer in a new context, with an empty cache."""
    page = browser.new_context(viewport=_VIEWPORT).new_page()
    page.set_default_timeout(300_000)
    page.goto(f"http://127.0.0.1:{worker.port}/{view}")
    return page
