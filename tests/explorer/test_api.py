"""The routes that query a live engine, and the OpenAPI document."""

import json
import socket
from urllib.parse import quote, urlencode

import jsonschema
import pytest
from openapi_spec_validator import validate

from explorer import graphs
from polling import wait_until
from rsm_stream.explorer import queries

SMALL_GRAPH, LARGE_GRAPH = "/v1/graphs/small", "/v1/graphs/large"
# A query or body for each route that needs one.
EXAMPLES = {
    "search": {"text": "n1"},
    "details": {"id": "n1"},
    "drawing": {"expand": {"n1": 3}},
    "statistics": {"ids": ["n1", "n2"]},
    "trial": {"model": "wvrn", "ids": [f"n{n}" for n in range(60)], "local": True},
    "settings_file": {"model": "rsm-plain", "settings": {"alpha": 0.5}},
    "events": {"op": "delete_node", "id": "absent"},
}


def post_json(server, path, body):
    return server.request(path, json.dumps(body))


def test_openapi_document_is_valid_and_matches_every_route(server):
    document = server.request("/openapi.json").json()
    validate(document)

    def validate_content(content, value):
        if "application/json" in content:
            schema = content["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.validate(json.loads(value), schema)

    assert len(document["paths"]) == 17
    for template, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        path, example = template.format(graph="mutable", id="n1"), EXAMPLES.get(operation["operationId"], {})
        if method == "post":
            validate_content(operation["requestBody"]["content"], json.dumps(example))
        response = (
            post_json(server, path, example) if method == "post" else server.request(f"{path}?{urlencode(example)}")
        )
        assert response.status < 300, (path, response.text)
        validate_content(operation["responses"][str(response.status)]["content"], response.text)
        if "{graph}" in template:
            absent_path = path.replace("mutable", "absent")
            response = (
                post_json(server, absent_path, example)
                if method == "post"
                else server.request(f"{absent_path}?{urlencode(example)}")
            )
            assert response.status == 404
            validate_content(operation["responses"]["default"]["content"], response.text)


@pytest.mark.parametrize("node_id", ["n1", graphs.MARKUP_ID, "a/b?c#d %2F é"])
def test_an_explanation_agrees_with_the_prediction(server, node_id):
    path = f"{SMALL_GRAPH}/nodes/{quote(node_id, safe='')}"
    prediction, explanation = server.request(path).json(), server.request(f"{path}/explanation?limit=1").json()
    assert (explanation["id"], explanation["label"]) == (node_id, prediction["label"])
    assert len(explanation["neighbours"]) == 1


def test_missing_explanation_returns_404_with_the_cause(server):
    for node_id, cause in ("absent", "no node"), ("device", "predict_types"):
        response = server.request(f"{SMALL_GRAPH}/nodes/{node_id}/explanation")
        assert (response.status, cause in response.json()["error"]) == (404, True)


def test_suggested_nodes_are_unlabelled(server):
    ids = [suggestion["id"] for suggestion in server.request(f"{SMALL_GRAPH}/worth-labelling?limit=7").json()]
    assert [server.request(f"{SMALL_GRAPH}/nodes/{quote(name, safe='')}").json()["basis"] for name in ids] == [
        "predicted"
    ] * 7


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/worth-labelling?limit=1001", None, 400, "limit"),
        ("/worth-labelling?n=3", None, 400, "unknown field `n`"),
        ("/search", None, 400, "text"),
        ("/drawing", "{", 400, "truncated"),
        ("/drawing", b'{"ids": ["\xff"]}', 400, "UTF-8"),
        ("/drawing", json.dumps({"ids": ["a"] * (queries.MAX_VIEW_NODE_COUNT + 1)}), 400, "ids"),
        ("/trials", '{"model": "absent"}', 400, "model is one of rsm, "),
        ("/trials", '{"model": "rsm", "known": 1}', 400, "known"),
        ("/trials", '{"model": "rsm", "settings": {"alpha": 2}}', 422, "alpha"),
        ("/trials", '{"model": "rsm", "settings": {"iterations": 1000}}', 422, "'iterations' is not tunable"),
        ("/trials", '{"model": "rsm", "target": "age"}', 422, "'age' is not a feature with"),
        ("/settings-file", '{"model": "wvrn"}', 422, "baseline"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_returns_the_cause(server, path, body, status, cause):
    response = server.request(SMALL_GRAPH + path, body)
    assert (response.status, cause in response.json()["error"]) == (status, True), response.text


def test_graph_view_has_the_published_labels_and_input_edges(server):
    view = post_json(server, f"{SMALL_GRAPH}/drawing", {}).json()
    nodes = {node["id"]: node for node in view["nodes"]}
    for name in ("n1", "n2", "n3"):
        published = server.request(f"{SMALL_GRAPH}/nodes/{name}").json()
        assert (nodes[name]["label"], nodes[name]["given"]) == (published["label"], published["basis"] == "given")
    assert (nodes["device"]["classified"], nodes["device"]["label"]) == (False, None)
    ids, pays = list(nodes), view["types"].index({"name": "pays", "directed": True})
    sent = {(edge["src"], edge["dst"]) for edge in graphs.generate_small_graph() if edge.get("type") == "pays"}
    assert {(ids[src], ids[dst]) for src, dst, edge_type in view["edges"] if edge_type == pays} == {
        (src, dst) for src, dst in sent if src != dst
    }


def test_expansion_evicts_nodes_from_a_full_view(server):
    view = post_json(server, f"{LARGE_GRAPH}/drawing", {"ids": [*map(str, range(5_000))], "expand": {"hub": 10}}).json()
    assert (len(view["nodes"]), view["full"]) == (queries.MAX_VIEW_NODE_COUNT, True)
    assert sum(node["id"].startswith("leaf") for node in view["nodes"]) == 10


def test_trials_are_read_only_and_reuse_a_copy_that_contains_their_nodes(server):
    before = server.request(LARGE_GRAPH).json(), server.request(f"{LARGE_GRAPH}/nodes/1").text
    first = post_json(server, f"{LARGE_GRAPH}/trials", {"model": "wvrn", "ids": ["1"]}).json()
    assert (first["whole"], first["nodes"], list(first["guesses"])) == (False, 6_000, ["1"])
    repeat_request = {"model": "wvrn", "known": 0.2, "copy": first["copy"]}
    assert post_json(server, f"{LARGE_GRAPH}/trials", repeat_request).json()["copy"] == first["copy"]
    extended = post_json(server, f"{LARGE_GRAPH}/trials", repeat_request | {"ids": [*map(str, range(5_000))]}).json()
    assert (extended["copy"] != first["copy"], len(extended["guesses"])) == (True, 5_000)
    assert post_json(server, f"{SMALL_GRAPH}/trials", repeat_request | {"copy": extended["copy"]}).json()["whole"]
    assert (server.request(LARGE_GRAPH).json(), server.request(f"{LARGE_GRAPH}/nodes/1").text) == before


def test_disconnected_clients_do_not_affect_the_next_trial(server):
    body = json.dumps({"model": "rsm-plain"})
    for _ in range(5):
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            headers = f"POST {SMALL_GRAPH}/trials HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall((headers + body).encode())
            wait_until(lambda: server.request("/healthz").status == 200, "the request to be read")
    assert post_json(server, f"{SMALL_GRAPH}/trials", {"model": "wvrn", "target": "coin"}).json()["classes"] == [
        "false",
        "true",
    ]
    assert "Traceback" not in server.log
