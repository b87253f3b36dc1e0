"""Starts Chromium, and reads what the page has drawn on its canvas."""

import shutil

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--enable-unsafe-swiftshader",  # WebGL without a graphics card
]
_RENDERED_NODES_SCRIPT = """async () => {
    const { sigma } = (await import("./explorer/main.js")).view;
    do await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
    while (sigma.getCamera().isAnimated());
    const origin = sigma.getContainer().getBoundingClientRect();
    return sigma.getGraph().mapNodes((key, position) => {
        const { x, y } = sigma.graphToViewport(position);
        return [key.slice(1), { ...sigma.getNodeDisplayData(key), x: x + origin.x, y: y + origin.y }];
    });
}"""


def launch_browser(playwright):
    return playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=_FLAGS)


def get_rendered_nodes(page):
    """Return each node's display attributes and window coordinates, once the layout has converged."""
    page.locator("#canvas[aria-busy=false]").wait_for()
    return dict(page.evaluate(_RENDERED_NODES_SCRIPT))
