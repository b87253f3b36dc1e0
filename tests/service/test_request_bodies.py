"""A request body is applied completely or not at all, within its size limits."""

import gzip
import random
import socket
import zlib
from compression import zstd
from functools import partial

import pytest

from polling import wait_until
from processes import WorkerProcess, to_json_lines
from rsm_stream import limits

GRAPH_PATH = "/v1/graphs/default"
EVENTS_PATH = f"{GRAPH_PATH}/events"
CODECS = [
    pytest.param("gzip", gzip.compress, id="gzip"),
    pytest.param("X-Gzip", gzip.compress, id="x-gzip"),
    pytest.param("deflate", zlib.compress, id="deflate"),
    pytest.param("deflate", partial(zlib.compress, wbits=-15), id="raw-deflate"),
    pytest.param("zstd", zstd.compress, id="zstd"),
]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with WorkerProcess(tmp_path_factory.mktemp("bodies")) as worker:
        yield worker.wait_until_ready()
        assert "Traceback" not in worker.log


def encode_nodes(first_id):
    rng = random.Random(0)  # incompressible ids, so that the body spans several chunks
    node_ids = [first_id, *(rng.randbytes(16).hex() for _ in range(999))]
    return to_json_lines({"op": "node", "id": node_id} for node_id in node_ids).encode()


def assert_not_applied(worker, node_id):
    """Events apply in order, so `node_id` would be stored before a later event's node."""
    later_id = f"after-{node_id}"
    assert worker.request(EVENTS_PATH, to_json_lines([{"op": "node", "id": later_id}])).status == 202
    wait_until(lambda: worker.request(f"{GRAPH_PATH}/nodes/{later_id}").status == 200, "the later event")
    assert worker.request(f"{GRAPH_PATH}/nodes/{node_id}").status == 404


@pytest.mark.parametrize(("encoding", "compress"), CODECS)
def test_every_member_of_a_compressed_body_is_accepted(worker, encoding, compress):
    events = encode_nodes("valid")
    for body in (compress(events), compress(events[:10_001]) + compress(b"") + compress(events[10_001:])):
        response = worker.request(EVENTS_PATH, body, {"Content-Encoding": encoding})
        assert (response.status, response.json()) == (202, {"accepted": 1000, "rejected": 0, "rejections": []})


@pytest.mark.parametrize(("encoding", "compress"), CODECS)
def test_a_truncated_or_corrupt_body_gets_400_and_is_not_applied(worker, encoding, compress, request):
    node_id = f"invalid-{request.node.callspec.id}"
    member = compress(encode_nodes(node_id))
    truncated = member[: len(member) // 2]
    for body in (
        b"",
        member[:1],
        truncated,
        member[:-1],
        member + truncated,
        member + b"garbage",
        b"\xff" * 4 + member[4:],
    ):
        response = worker.request(EVENTS_PATH, body, {"Content-Encoding": encoding})
        assert response.status == 400
        assert f"not valid {encoding.lower()} data" in response.json()["error"]
    assert_not_applied(worker, node_id)


def test_a_gzip_checksum_mismatch_gets_400(worker):
    body = gzip.compress(encode_nodes("original"), compresslevel=0).replace(b"original", b"modified")
    assert worker.request(EVENTS_PATH, body, {"Content-Encoding": "gzip"}).status == 400
    assert_not_applied(worker, "modified")


@pytest.mark.parametrize("route", ["drawing", "statistics", "trials", "settings-file"])
def test_json_routes_reject_a_body_without_its_gzip_trailer(worker, route):
    response = worker.request(f"{GRAPH_PATH}/{route}", gzip.compress(b"{}")[:-8], {"Content-Encoding": "gzip"})
    assert response.status == 400
    assert "truncated" in response.json()["error"]


@pytest.mark.parametrize(
    ("node_id", "framing"),
    [("sized", "Content-Length: 999999\r\n\r\n"), ("chunked", "Transfer-Encoding: chunked\r\n\r\nfffff\r\n")],
)
def test_an_interrupted_upload_is_not_applied(worker, node_id, framing):
    with socket.create_connection(("127.0.0.1", worker.port), timeout=30) as connection:
        connection.sendall(
            f"POST {EVENTS_PATH} HTTP/1.1\r\nHost: localhost\r\n{framing}".encode() + encode_nodes(node_id)
        )
        connection.shutdown(socket.SHUT_WR)
        assert b" 202 " not in connection.recv(100)
    assert_not_applied(worker, node_id)


@pytest.mark.parametrize("encoding", ["br", "gzip, gzip"])
def test_an_unsupported_encoding_gets_415(worker, encoding):
    assert worker.request(EVENTS_PATH, encode_nodes("unsupported"), {"Content-Encoding": encoding}).status == 415


@pytest.mark.parametrize(("encoding", "compress"), CODECS)
def test_the_byte_limit_applies_to_the_sum_of_decompressed_members(worker, encoding, compress):
    max_body, headers = compress(b" " * limits.MAX_REQUEST_BYTES), {"Content-Encoding": encoding}
    assert [worker.request(EVENTS_PATH, body, headers).status for body in (max_body, max_body + compress(b" "))] == [
        202,
        413,
    ]


def test_the_line_limit_counts_blank_lines(worker):
    max_body = b"\n" * limits.MAX_REQUEST_LINE_COUNT
    assert [worker.request(EVENTS_PATH, body).status for body in (max_body, max_body + b"x")] == [202, 413]
