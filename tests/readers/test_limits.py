"""Truncated archives, long lines and extreme compression ratios are errors before any event is read."""

import gzip
import json
import select
import socket

import pytest

from processes import run_rsm, to_json_lines
from rsm_stream import limits
from rsm_stream.errors import RsmError

EDGES = [{"op": "edge", "src": f"n{index}", "dst": f"n{index + 1}"} for index in range(500)]
CONTENTS = {
    "events": to_json_lines(EDGES).encode(),
    "csv": b"src,dst\n" + "".join(f"{edge['src']},{edge['dst']}\n" for edge in EDGES).encode(),
    "json_lines": to_json_lines({"src": edge["src"], "dst": edge["dst"]} for edge in EDGES).encode(),
    "matrix_market": b"%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 2\n",
}


@pytest.mark.parametrize("file_format", CONTENTS)
def test_a_truncated_gzip_file_is_an_error(read, file_format):
    member = gzip.compress(CONTENTS[file_format])
    for data in (member[: len(member) // 2], member[:-1], member + member[:20], member + b"garbage"):
        with pytest.raises(RsmError, match="cannot read"):
            read(data)


def test_send_rejects_a_truncated_gzip_file_before_connecting(tmp_path):
    (path := tmp_path / "events.jsonl.gz").write_bytes(gzip.compress(CONTENTS["events"])[:-20])
    with socket.create_server(("127.0.0.1", 0)) as broker:
        result = run_rsm("send", path, "--kafka", f"127.0.0.1:{broker.getsockname()[1]}")
        assert select.select([broker], [], [], 0)[0] == []
    assert result.returncode == 1
    assert "ended before the end-of-stream marker" in result.stderr


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("file_format", ["csv", "json_lines", "matrix_market"])
def test_a_line_past_the_limit_is_an_error_with_its_offset(read, file_format, compress):
    prefix = CONTENTS[file_format]
    with pytest.raises(RsmError, match=f"line at byte {len(prefix):,} is longer than"):
        read(compress(prefix + b"x" * (limits.MAX_LINE_BYTES + 1) + b"\n"))


@pytest.mark.parametrize("line_break", [b"\n", b"\r\n", b"\r"])
def test_the_line_limit_is_exact_for_each_line_break(read, monkeypatch, line_break):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", len("n499,n500"))
    table = CONTENTS["csv"].replace(b"\n", line_break)
    assert read(table) == EDGES
    with pytest.raises(RsmError, match="longer than 9 bytes"):
        read(table, labels=b"id,label" + line_break + b"n499,abcde")


def test_a_json_document_may_be_one_long_line(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", limits.MAX_EVENT_BYTES)
    rows = [{"src": edge["src"], "dst": edge["dst"]} for edge in EDGES]
    assert read(json.dumps(rows, separators=("," + " " * 4000, ":")) + "\n") == EDGES


def test_a_long_line_of_an_event_file_rejects_only_that_line(read):
    assert read(CONTENTS["events"] + b"x" * (limits.MAX_LINE_BYTES + 1) + b"\n" + CONTENTS["events"]) == 2 * EDGES
    assert read.files.event_reader.rejected_count == 1


def test_only_an_extreme_compression_ratio_is_an_error(read, monkeypatch):
    monkeypatch.setattr(limits, "GZIP_EXEMPT_BYTES", 1000)
    assert read(gzip.compress(CONTENTS["csv"])) == EDGES
    with pytest.raises(RsmError, match="more than 500 times its size"):
        read(gzip.compress(b"src,dst\n" + b"\n" * 5_000_000))


def test_a_quoted_table_past_the_column_limit_is_an_error(read):
    with pytest.raises(RsmError, match="100,001 fields"):
        read(b'src,dst\n"a",b\n' + b"," * limits.MAX_QUOTED_TABLE_COLUMN_COUNT)


def test_a_long_run_of_spaces_in_a_comment_or_row_is_read(read):
    """A backtracking pattern takes hours on these lines."""
    spaces = b" " * 1_000_000
    assert read(b"#" + spaces + b"comment\n" + CONTENTS["csv"]) == EDGES
    events = read(b"src dst\na b\nc" + spaces + b"d{\n")
    assert [(event["src"], event["dst"]) for event in events] == [("a", "b"), ("c", "d{")]
