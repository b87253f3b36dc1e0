"""HTTP access control and limits, and the embedded service, which receives its events over HTTP."""

import asyncio
import threading
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest
from aiohttp import test_utils, web

from polling import wait_until
from processes import WorkerProcess, to_json_lines
from rsm_stream import limits
from rsm_stream.backends.sqlite import SqliteBackend
from rsm_stream.http.api import ServiceApi
from rsm_stream.http.server import create_auth_middleware
from rsm_stream.streaming.metrics import GraphMetrics
from service.streams import generate_events

EVENTS_PATH, NODES_PATH = "/v1/graphs/default/events", "/v1/graphs/default/nodes"
EVENT = '{"op": "node", "id": "a"}'
TOKEN = "a-token-of-some-length"


@pytest.fixture(scope="module")
def embedded_worker(tmp_path_factory):
    with WorkerProcess(tmp_path_factory.mktemp("embedded")) as worker:
        yield worker.wait_until_ready()


def test_posted_events_are_classified_and_invalid_lines_listed(embedded_worker):
    events = [*generate_events(), {"op": "edge", "src": "new", "dst": "n1"}]
    response = embedded_worker.request(EVENTS_PATH, "nonsense\n" + to_json_lines(events))
    assert (response.status, response.json()["accepted"], response.json()["rejections"][0]["line"]) == (202, 301, 1)
    wait_until(lambda: embedded_worker.request(f"{NODES_PATH}/new").json().get("basis") == "predicted", "a prediction")
    assert embedded_worker.request(EVENTS_PATH, "nonsense").status == 400


def test_oversized_request_gets_413_with_or_without_content_length(embedded_worker):
    assert embedded_worker.request(EVENTS_PATH, b"", {"Content-Length": limits.MAX_REQUEST_BYTES + 1}).status == 413
    assert embedded_worker.request(EVENTS_PATH, iter([b" " * limits.MAX_REQUEST_BYTES, b" "])).status == 413
    assert embedded_worker.request(EVENTS_PATH, b" " * limits.MAX_REQUEST_BYTES).status == 202


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "127.0.0.1.other.example"},
    ],
    ids=str,
)
def test_cross_origin_requests_get_403(embedded_worker, headers):
    assert embedded_worker.request(EVENTS_PATH, EVENT, headers).status == 403
    assert [embedded_worker.request(path, headers=headers).status for path in ("/", f"{NODES_PATH}/a")] == [403, 403]


def test_same_origin_post_is_accepted(embedded_worker):
    for host in (f"127.0.0.1:{embedded_worker.port}", f"localhost:{embedded_worker.port}"):
        assert embedded_worker.request(EVENTS_PATH, EVENT, {"Host": host, "Origin": f"http://{host}"}).status == 202


def test_token_is_required_except_for_probes_and_static_files(tmp_path):
    with WorkerProcess(tmp_path, env={"RSM_HTTP_TOKEN": TOKEN}) as worker:
        worker.wait_until_ready()
        assert [worker.request(path).status for path in ("/healthz", "/readyz", "/", "/explorer/main.js")] == [200] * 4
        for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": "Bearer é"}):
            paths = (
                "/metrics",
                "/v1/graphs",
                "/openapi.json",
                f"{NODES_PATH}/a",
                "/explorer/../v1/graphs",
                "/explorer/absent.js",
            )
            assert [worker.request(path, headers=headers).status for path in paths] == [401] * 6
            assert worker.request(EVENTS_PATH, EVENT, headers).status == 401
        for scheme in ("Bearer", "bearer"):
            assert worker.request(EVENTS_PATH, EVENT, {"Authorization": f"{scheme} {TOKEN}"}).status == 202
        # The HTTP parser's error message would quote the invalid header.
        assert worker.request("/", headers={"Authorization": f"Bearer {TOKEN}\x01"}).status == 400
        metrics = worker.request("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text
        assert 'graph="default"' in metrics
        assert TOKEN not in worker.log + metrics


@pytest.mark.parametrize(
    ("bind_host", "token", "offered_token", "metrics_status"),
    [
        ("127.0.0.1", None, None, 200),
        ("127.0.0.1", TOKEN, None, 401),
        ("0.0.0.0", None, None, 403),
        ("0.0.0.0", TOKEN, None, 401),
        ("0.0.0.0", TOKEN, "wrong", 401),
        ("0.0.0.0", TOKEN, TOKEN, 200),
    ],
)
def test_an_unauthorized_caller_gets_only_the_probe_status(bind_host, token, offered_token, metrics_status):
    problems = {"graph shop": "cannot reach Redis at redis.internal:6379"}
    worker = SimpleNamespace(get_readiness_errors=lambda: problems, metrics={"shop": GraphMetrics()})

    async def check_responses():
        application = web.Application(middlewares=[create_auth_middleware(bind_host, token)])
        application.add_routes(route.to_route_def() for route in ServiceApi(worker, None).get_routes())
        headers = {"Authorization": f"Bearer {offered_token}"} if offered_token else {}
        async with test_utils.TestClient(test_utils.TestServer(application), headers=headers) as client:
            health, readiness, metrics = [await client.get(path) for path in ("/healthz", "/readyz", "/metrics")]
            is_authorized = metrics_status == 200
            assert (health.status, await health.json()) == (200, {"alive": True})
            assert readiness.status == 503
            assert await readiness.json() == {"ready": False, "problems": problems if is_authorized else {}}
            assert (metrics.status, "shop" in await metrics.text()) == (metrics_status, is_authorized)

    asyncio.run(check_responses())


@pytest.mark.parametrize(("token", "expected"), [(None, [200, 200, 403, 403, 403]), (TOKEN, [200] * 5)])
def test_non_loopback_bind_without_token_serves_only_probes(token, expected):
    async def handle_request(_request):
        return web.Response()

    async def fetch_statuses():
        application = web.Application(middlewares=[create_auth_middleware(bind_host="0.0.0.0", token=token)])
        application.router.add_get("/{path:.*}", handle_request)
        async with test_utils.TestClient(test_utils.TestServer(application, host="127.0.0.1")) as client:
            paths, headers = ("/healthz", "/readyz", "/metrics", "/", NODES_PATH), {"Authorization": f"Bearer {TOKEN}"}
            return [(await client.get(path, headers=headers)).status for path in paths]

    assert asyncio.run(fetch_statuses()) == expected


def post_until_killed(worker, prefix, acknowledged):
    with suppress(AssertionError):  # raised by `request` once the worker has exited
        for batch_index in count():
            ids = [f"{prefix}-{batch_index}-{index}" for index in range(5)]
            if (
                worker.request(EVENTS_PATH, to_json_lines({"op": "node", "id": node_id} for node_id in ids)).status
                == 202
            ):
                acknowledged += ids


def test_embedded_service_retains_acknowledged_events_across_crashes(tmp_path):
    acknowledged = []
    for round_number in range(1, 3):
        with WorkerProcess(tmp_path) as worker:
            thread = threading.Thread(
                target=post_until_killed, args=(worker.wait_until_ready(), round_number, acknowledged)
            )
            thread.start()
            wait_until(lambda: len(acknowledged) > 300 * round_number, "acknowledgements")  # noqa: B023
        thread.join()
    with WorkerProcess(tmp_path) as worker:
        worker.wait_until_at_rest("default", 0)
        assert [node_id for node_id in acknowledged if worker.request(f"{NODES_PATH}/{node_id}").status != 200] == []

        with WorkerProcess(tmp_path) as second_worker:
            assert second_worker.wait_for_exit() == 1
            assert ["Stop the other service" in line for line in second_worker.log.splitlines()] == [True]
        worker.stop()


def test_embedded_table_scan_returns_all_fields_including_the_empty_name(tmp_path):
    fields = dict.fromkeys([b"", b"\0", *(b"%d" % batch_index for batch_index in range(25_000))], b"value")

    async def write_and_scan():
        backend = SqliteBackend(tmp_path, ["shop"])
        await backend.get_state_store("shop").write_changes({"edge_types": fields}, {})
        chunks = [chunk async for chunk in backend.get_state_store("shop").scan_table("edge_types")]
        await backend.close()
        return {name: value for chunk in chunks for name, value in chunk.items()}

    assert asyncio.run(write_and_scan()) == fields
