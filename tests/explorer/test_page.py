"""The page, in headless Chromium."""

import json
import re
import signal
import subprocess
import tomllib
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from explorer import graphs
from explorer.chromium import CHROMIUM_PATH, get_rendered_nodes, launch_browser
from polling import TIMEOUT_S, wait_until
from processes import RSM_COMMAND, WorkerProcess

pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="no chromium on PATH")
expect.set_options(timeout=1000 * TIMEOUT_S)

TOKEN = "a-token-of-some-length"
ACCURACY = "#trial-summary dd >> nth=0"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@pytest.fixture
def open_page(browser, server):
    """Opens pages, and asserts that they raise no error, violate no CSP rule and make no cross-origin request."""
    contexts, violations = [], []

    def create_page(base=f"http://127.0.0.1:{server.port}/", device=None, **view):
        contexts.append(browser.new_context(**(device or {"viewport": {"width": 1100, "height": 640}})))
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * TIMEOUT_S)
        page.on("pageerror", violations.append)
        page.on("console", lambda message: "Content Security" in message.text and violations.append(message.text))
        page.on("request", lambda request: base.partition("#")[0] in request.url or violations.append(request.url))
        page.goto(f"{base}#{urlencode(view)}" if view else base)
        return page

    yield create_page
    for context in contexts:
        violations += re.findall(r"NaN|undefined|\[object", context.pages[0].locator("body").text_content())
        context.close()
    assert violations == []


def search_for(page, text):
    page.get_by_label("Find a node by id").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#node h2")).to_have_text(text)


def wait_for_trial(page, action):
    with page.expect_response("**/trials") as response:
        action()
    trial = response.value.json()
    expect(page.locator("#model")).to_have_attribute("aria-busy", "false")
    expect(page.locator(ACCURACY)).to_have_text(f"{trial['overall']['accuracy']:.1%}")
    return trial


def test_colour_and_size_controls_apply_and_persist_in_the_url(open_page, server):
    page = open_page(graph="small")
    nodes = get_rendered_nodes(page)
    view_nodes = {node["id"]: node for node in server.request("/v1/graphs/small/drawing", "{}").json()["nodes"]}

    def is_increasing_in(values, measure):
        ordered = [values[name] for name in sorted(measure, key=measure.get) if name != "device"]
        return ordered == sorted(ordered) and ordered[0] < ordered[-1]

    assert len({(view_nodes[name]["label"], node["color"]) for name, node in nodes.items()}) == 4
    assert len({node["color"] for node in nodes.values()}) == 4
    expect(page.locator("#legend .name")).to_have_text(sorted(graphs.CLASSES))
    expect(page.locator("#legend")).to_contain_text("Only links others")
    assert is_increasing_in(
        {name: node["size"] for name, node in nodes.items()}, {n: view_nodes[n]["degree"] for n in view_nodes}
    )

    page.get_by_label("Colour-blind palette").check()
    assert {node["color"] for node in get_rendered_nodes(page).values()} == {"#0072b2", "#e69f00", "#009e73", "#ffffff"}
    page.select_option("#colour", "entropy")
    darkness = {name: -int(node["color"][1:3], 16) for name, node in get_rendered_nodes(page).items()}
    assert is_increasing_in(darkness, {name: node["entropy"] or 0 for name, node in view_nodes.items()})
    expect(page.locator("#legend")).to_contain_text("Unsure")

    statistics = server.request("/v1/graphs/small/statistics", json.dumps({"ids": list(view_nodes)})).json()["places"]
    for size in ("core", "triangles"):
        page.select_option("#size", size)
        measure = {name: node_statistics[size] for name, node_statistics in statistics.items()}
        expect(page.locator("#view-summary")).to_contain_text(
            f"{size} among drawn nodes, up to {max(measure.values())}."
        )
        assert is_increasing_in({name: node["size"] for name, node in get_rendered_nodes(page).items()}, measure)

    page.locator("#canvas").press("+")
    page.wait_for_url(lambda url: "0.6667" in url)
    second_page = open_page(page.url)
    expect(second_page.locator("#view-summary")).to_have_text(page.locator("#view-summary").inner_text())
    assert get_rendered_nodes(second_page) == {
        name: pytest.approx(node, abs=0.1) for name, node in get_rendered_nodes(page).items()
    }


def test_node_panel_lists_and_highlights_the_evidence(open_page, server):
    page = open_page(graph="small")
    before = get_rendered_nodes(page)
    page.mouse.click(before["n1"]["x"], before["n1"]["y"])
    explanation = server.request("/v1/graphs/small/nodes/n1/explanation?limit=5").json()
    label = explanation["label"]
    expect(page.locator(".prediction")).to_have_text(f"{label}predicted, {explanation['probabilities'][label]:.1%}")
    evidence = [node["id"] for node in explanation["neighbours"] + explanation["similar"]]
    expect(page.locator("#node .bar button")).to_have_text(evidence)
    after = get_rendered_nodes(page)
    assert {name for name, node in after.items() if node["forceLabel"]} == {"n1", *evidence}
    assert all(after[name]["color"] == before[name]["color"] for name in evidence)
    assert sum(after[name]["color"] != before[name]["color"] for name in after) > 100

    search_for(page, graphs.MISLABELLED_ID)
    expect(page.locator(".warning")).to_contain_text("The model would say fraud")
    search_for(page, "device")
    expect(page.locator("#node")).to_contain_text("only link others")


def test_a_node_from_the_queue_is_labelled_and_retracted_by_real_events(open_page, server):
    page = open_page(graph="mutable", tab="queue")
    expected = server.request("/v1/graphs/mutable/worth-labelling?limit=15").json()
    expect(page.locator(".queue button > .name")).to_have_text([suggestion["id"] for suggestion in expected])
    first = next(suggestion for suggestion in expected if re.fullmatch(r"n\d+", suggestion["id"]))
    page.locator(".queue").get_by_text(first["id"], exact=True).click()
    page.get_by_label("Label", exact=True).fill(first["label"].upper() + " ")
    page.get_by_role("button", name="Set label").click()
    expect(page.locator(".prediction")).to_have_text(first["label"] + "given")
    wait_until(lambda: server.request(f"/v1/graphs/mutable/nodes/{first['id']}").json()["basis"] == "given", "a label")
    expect(page.locator("#live-accuracy")).to_have_text("100.0%")

    page.get_by_role("button", name="Retract").click()
    expect(page.locator(".prediction")).to_contain_text("predicted")
    assert server.get_metric("rsm_labelled_nodes", "mutable") == graphs.ACCOUNT_COUNT // 2


def test_each_choice_refits_a_copy_and_the_export_is_served(open_page, server, tmp_path):
    before = server.request("/v1/graphs/small").json()
    page = open_page(graph="small")
    get_rendered_nodes(page)
    trial = wait_for_trial(page, page.get_by_role("tab", name="Model").click)
    expect(page.locator(".confusion td")).to_have_text([str(n) for row in trial["overall"]["confusion"] for n in row])
    expect(page.locator(".calibration circle")).to_have_count(len(trial["overall"]["calibration"]))

    def set_control(name, value):
        control = page.locator(f"#model [name={name}]")
        if isinstance(value, str):
            return wait_for_trial(page, lambda: control.select_option(label=value))
        return wait_for_trial(page, lambda: (control.fill(str(value)), control.blur()))

    assert set_control("known", 0.8)["overall"]["known"] == 48
    assert set_control("target", "region")["classes"] == ["north", "south", "west"]
    expect(page.locator("#legend .name")).to_have_text(["north", "south", "west"])
    set_control("target", "the label")
    with_region = set_control("model", "lr")["overall"]["accuracy"]
    page.get_by_text("Features: 4 of 4").click()
    assert wait_for_trial(page, page.get_by_role("checkbox", name="region").click)["overall"]["accuracy"] < with_region
    expect(page.locator("#charts")).to_contain_text("lr is a baseline")

    assert set_control("model", "rsm-plain")["settings"]["alpha"] is not None
    chosen = {"similarity": "polynomial", "polynomial_degree": 3, "similarity_offset": 0.5, "sigma": 2, "alpha": 0.3}
    chosen |= {"beta": 0.2, "feature_norm": "l1", "node_norm": "l2"}
    for name, value in chosen.items():
        set_control(name, value)
    chosen["semi_supervised"] = False
    assert set_control("semi_supervised", "off")["settings"].items() >= chosen.items()

    with page.expect_download() as download:
        page.get_by_role("button", name="Export rsm.toml").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert tomllib.loads((tmp_path / "rsm.toml").read_text()).items() >= chosen.items()
    with WorkerProcess(tmp_path) as restarted_worker:
        running = restarted_worker.wait_until_ready().request("/v1/graphs/default/settings").json()
    assert running.items() >= (chosen | {"model": "rsm-plain", "predict_types": ["account"]}).items()
    assert server.request("/v1/graphs/small").json() == before


def test_a_dragged_box_gets_statistics_and_a_local_model(open_page, server):
    page = open_page(graph="small")
    nodes, area = get_rendered_nodes(page), page.locator("#canvas").bounding_box()
    right = round(sorted(node["x"] for node in nodes.values())[90])
    page.get_by_role("button", name="Select", exact=True).click()
    page.mouse.move(area["x"] + 1, area["y"] + 1)
    page.mouse.down()
    page.mouse.move(right, area["y"] + area["height"] - 1)
    with page.expect_response("**/trials") as response:
        page.mouse.up()
    selected_ids = [name for name, node in nodes.items() if node["x"] <= right]
    assert sorted(response.value.request.post_data_json["ids"]) == sorted(selected_ids)
    expected = server.request("/v1/graphs/small/statistics", json.dumps({"ids": selected_ids})).json()
    expect(page.locator("#selection .properties")).to_contain_text(f"Edges{expected['edges']}Components")
    accuracies = [f"{response.value.json()[scope]['accuracy']:.1%}" for scope in ("local", "overall")]
    expect(page.locator(".comparison tr >> nth=1 >> td")).to_have_text(accuracies)


def test_misclassified_nodes_are_drawn_large_and_can_be_selected(open_page):
    page = open_page(graph="small", tab="selection", choice=json.dumps({"model": "lr"}))
    get_rendered_nodes(page)
    with page.expect_response("**/trials") as response:
        page.select_option("#size", "wrong")
    predictions = response.value.json()["guesses"]
    misclassified = {
        name for name, prediction in predictions.items() if prediction["truth"] not in (None, prediction["label"])
    }
    expect(page.locator("#view-summary")).to_contain_text(f"the {len(misclassified)} that the trial misclassified")
    sizes = {name: node["size"] for name, node in get_rendered_nodes(page).items()}
    assert {name for name, size in sizes.items() if size == max(sizes.values())} == misclassified
    page.get_by_role("button", name="Select misclassified").click()
    expect(page.locator("#selection h2")).to_have_text(f"{len(misclassified)} nodes selected")
    assert set(page.locator("#selection .chips button").all_inner_texts()) == misclassified


def test_large_graph_is_sampled_and_a_hub_expands_incrementally(open_page):
    page = open_page(graph="large")
    expect(page.locator("#view-summary")).to_contain_text("800 of 11,301 nodes")
    search_for(page, "10999")
    search_for(page, "hub")
    page.get_by_role("button", name="Show only its ring").click()
    expect(page.locator("#view-summary")).to_contain_text("26 of 11,301 nodes and 25 edges")
    page.get_by_role("button", name="Expand").click()
    expect(page.locator("#node")).to_contain_text("300 edges, 50 drawn")
    hub = get_rendered_nodes(page)["hub"]
    page.mouse.dblclick(hub["x"], hub["y"])
    expect(page.locator("#node")).to_contain_text("300 edges, 75 drawn")
    page.get_by_role("tab", name="Model").click()
    expect(page.locator("#trial-summary")).to_contain_text("a sample of 6,000 nodes")


def test_empty_graph_shows_instructions_and_updates_on_events(open_page, server):
    page = open_page(graph="empty")
    expect(page.locator("#notice code")).to_contain_text(f"127.0.0.1:{server.port}/v1/graphs/empty/events")
    expect(page.locator("#rate")).to_have_text("0 /s")
    graphs.post_events_and_wait(server, "empty", [{"op": "edge", "src": "a", "dst": name} for name in "bcdefghijk"])
    expect(page.locator("#view-summary")).to_contain_text("All 11 nodes and 10 edges")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#latency")).to_have_text(re.compile(r"\d m?s"))
    expect(page.locator("#lag")).to_have_text("0")
    graphs.post_events_and_wait(server, "empty", [{"op": "delete_node", "id": "a"}])
    expect(page.locator("#view-summary")).to_contain_text("All 10 nodes and 0 edges")
    assert sorted(get_rendered_nodes(page)) == list("bcdefghijk")
    page.get_by_role("tab", name="Model").click()
    expect(page.locator("#trial-summary")).to_contain_text("a trial needs labels of two classes")


def test_markup_and_special_characters_render_as_text(open_page):
    page = open_page(
        graph="small", node="n2", selection=json.dumps(graphs.SPECIAL_CHARACTER_IDS), camera="[1,", size="<img>"
    )
    expect(page.locator(".prediction .name")).to_have_text(graphs.MARKUP_CLASS)
    expect(page.locator("#node .properties")).to_contain_text("<b>tag</b>2, <i>")
    assert get_rendered_nodes(page).keys() >= set(graphs.SPECIAL_CHARACTER_IDS)
    for node_id in graphs.SPECIAL_CHARACTER_IDS:
        search_for(page, node_id)
        expect(page.locator("#node .bar button").first).to_have_text("n2")
    for tab, text in ("To label", graphs.MARKUP_CLASS), ("Model", graphs.MARKUP_CLASS), ("Selection", graphs.MARKUP_ID):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel")).to_contain_text(text)
    assert (page.locator("main img, main i, main u").count(), page.evaluate("window.ran")) == (0, None)


def test_missing_webgl_shows_a_notice_and_panels_still_work(open_page):
    page = open_page(graph="small", node="n1")
    page.add_init_script("HTMLCanvasElement.prototype.getContext = () => null")
    # sigma.js itself then throws as it loads.
    page.add_init_script("addEventListener('error', (e) => e.filename.endsWith('sigma.min.js') && e.preventDefault())")
    page.reload()
    expect(page.locator("#notice")).to_contain_text("Turn on WebGL")
    expect(page.locator(".prediction")).to_contain_text("predicted")


def test_the_page_cannot_be_framed_or_run_other_scripts(open_page):
    page = open_page(graph="small")
    headers = page.reload().headers
    assert headers["x-frame-options"] == "DENY"
    assert re.findall(r"'(.*?)'", headers["content-security-policy"]) == ["none", *["self"] * 5, *["none"] * 3]


def test_mobile_layout_has_no_horizontal_overflow_and_supports_taps(open_page):
    page = open_page(graph="small", device={"viewport": {"width": 360, "height": 740}, "has_touch": True})
    nodes = get_rendered_nodes(page)
    largest = max(nodes, key=lambda name: nodes[name]["size"])
    page.touchscreen.tap(nodes[largest]["x"], nodes[largest]["y"])
    expect(page.locator(".prediction")).to_be_visible()
    page.get_by_role("tab", name="Model").tap()
    expect(page.locator(".confusion")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_page_prompts_for_the_token_and_reports_loading_and_offline_states(open_page, tmp_path):
    with WorkerProcess(tmp_path, env={"RSM_HTTP_TOKEN": TOKEN}) as worker:
        page = open_page(f"http://127.0.0.1:{worker.wait_until_ready().port}/")
        page.get_by_label("Token").fill("not-the-token")
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_contain_text("That token was refused")
        blocked_routes = []
        page.route("**/drawing", lambda route: blocked_routes.append(route))
        page.get_by_label("Token").fill(TOKEN)
        with page.expect_request("**/drawing"):
            page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_contain_text("Loading the graph")
        page.unroute("**/drawing")
        page.reload()
        expect(page.locator("#notice")).to_contain_text("This graph is empty")
        assert TOKEN not in page.url + page.content()
        # The layout worker raises an error if the service stops while it still loads its scripts.
        is_loaded = "Boolean(self.d3?.forceSimulation)"
        while not (page.workers and page.workers[-1].evaluate(is_loaded)):
            page.wait_for_timeout(50)
    expect(page.locator("#notice")).to_contain_text("Check that the service is running")
    expect(page.locator("#connection-status")).to_have_text("Offline")


def test_explore_serves_a_table_and_prints_the_labels_that_are_set(open_page, tmp_path):
    (tmp_path / "my payments.csv").write_text("src,dst\na,b\nb,c\nx,y\ny,z\n")
    (tmp_path / "known.csv").write_text("id,label\na,fraud\nz,ok\n")
    command = [*RSM_COMMAND, "explore", "my payments.csv", "--labels", "known.csv", "--http", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            page = open_page(url, node="b")
            expect(page.locator(".prediction")).to_contain_text("fraudpredicted")
            page.once("dialog", lambda dialog: dialog.accept())
            page.get_by_label("Label", exact=True).fill("mule")
            page.keyboard.press("Enter")
            expect(page.locator(".prediction")).to_have_text("mulegiven")
        finally:
            process.send_signal(signal.SIGINT)
        assert json.loads(process.communicate()[0]) == {"op": "label", "id": "b", "label": "mule"}
    assert (process.returncode, len(list(tmp_path.iterdir()))) == (0, 2)
