"""The commands that need no server, run as subprocesses."""

import json
import os
import re
import subprocess
import sys

import pytest

from processes import to_json_lines
from rsm_stream import cli
from streams import make_edge, make_label, make_node_deletion

HEAVY_MODULES = {
    "numpy",
    "numba",
    "scipy",
    "sklearn",
    "matplotlib",
    "duckdb",
    "asyncio",
    "aiohttp",
    "aiokafka",
    "redis",
}
EVENTS = [
    make_label("bad", "fraud"),
    make_label("good", "ok"),
    make_edge("a", "bad"),
    make_edge("b", "good"),
    make_edge("c", "a"),
]


@pytest.fixture
def run_rsm(tmp_path):
    def run(*arguments, stdin="", **variables):
        command, environment = [sys.executable, "-m", "rsm_stream", *arguments], os.environ | variables
        return subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=tmp_path, env=environment)

    return run


def parse_stdout(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def get_labels(result):
    return {prediction["id"]: prediction["label"] for prediction in parse_stdout(result)}


def test_replay_prints_predictions_and_tombstones(run_rsm):
    result = run_rsm("replay", "-", stdin=to_json_lines([*EVENTS, make_node_deletion("c")]))
    predictions = {prediction["id"]: prediction for prediction in parse_stdout(result)}
    assert result.returncode == 0
    assert predictions["c"] == {"id": "c", "deleted": True}
    assert list(predictions["a"]) == [
        "id",
        "label",
        "confidence",
        "probabilities",
        "basis",
        "seq",
        "model_id",
        "scored_at",
    ]
    assert (predictions["a"]["label"], predictions["a"]["confidence"]) == (
        "fraud",
        predictions["a"]["probabilities"]["fraud"],
    )
    assert "6 events applied, 0 rejected" in result.stderr


def test_replay_reports_bad_lines_applies_the_rest_and_exits_1(run_rsm, tmp_path):
    text = (
        "\ufeff" + to_json_lines(EVENTS[:2]) + "\n" + "x" * 3_000_000 + "\n{oops\n" + to_json_lines(EVENTS[2:]).rstrip()
    )
    (tmp_path / "events.jsonl").write_text(text, "utf-8", newline="\r\n")
    result = run_rsm("replay", "--final", "events.jsonl")
    assert result.returncode == 1
    assert get_labels(result) == {"bad": "fraud", "good": "ok", "a": "fraud", "b": "ok", "c": "fraud"}
    assert re.findall(r"line (\d+): rejected: (\w+ \w+)", result.stderr) == [
        ("4", "the event"),
        ("5", "malformed JSON"),
    ]


def test_generate_and_replay_are_deterministic(run_rsm):
    stream = run_rsm("generate", "--nodes", "1500", "--seed", "3").stdout
    assert (
        stream
        == run_rsm("generate", "--nodes", "1500", "--seed", "3").stdout
        != run_rsm("generate", "--nodes", "1500").stdout
    )
    first, second = (run_rsm("replay", "-", stdin=stream, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert len({json.loads(line)["model_id"] for line in first.splitlines()}) > 2
    assert re.sub(r'"scored_at":\d+', "", first) == re.sub(r'"scored_at":\d+', "", second)


def test_precedence_is_flag_then_variable_then_file(run_rsm, tmp_path):
    def count_rejections(*flags, **variables):
        classes = to_json_lines(make_label(number, number) for number in range(6))
        return run_rsm("replay", "--final", "-", *flags, stdin=classes, **variables).stderr.count("rejected:")

    (tmp_path / "rsm.toml").write_text('max_classes = 2\nmax_scores = 1e6\nfeedback = false\ngraph = "shop"\n')
    assert [
        count_rejections(),
        count_rejections(RSM_MAX_CLASSES="3"),
        count_rejections("--max-classes", "4", RSM_MAX_CLASSES="3"),
    ] == [4, 3, 2]


def test_a_variable_may_have_spaces_after_its_commas(run_rsm):
    nodes = to_json_lines(
        {"op": "node", "id": node_type, "type": node_type} for node_type in ("account", "card", "device")
    )
    result = run_rsm("replay", "--final", "-", stdin=nodes, RSM_PREDICT_TYPES="account, card,")
    assert get_labels(result).keys() == {"account", "card"}


@pytest.mark.parametrize(
    ("arguments", "toml", "message"),
    [
        (["replay", "absent.jsonl"], "", "absent.jsonl"),
        (["replay", "-"], "max_clases = 3", "Did you mean max_classes?"),
        (["replay", "-"], "max_classes = ", "cannot read rsm.toml"),
        (["replay", "-"], "max_classes = 2.5", "not a valid integer"),
        (["replay", "-"], "thresholds = 0.5", "NAME=NUMBER"),
        (["replay", "-"], "min_confidence = 2024-01-01", "not a valid float"),
        (["replay", "-"], "feedback = 3", "not a valid boolean"),
        (["replay", "-", "--max-classes", "1"], "", "--max-classes"),
        (["replay", "-", "--model", "wvrn"], "", "'wvrn' is not one of 'rsm'"),
        (["replay", "-"], 'model = "absent"', "'absent' is not one of 'rsm'"),
        (["serve", "--graph", "../up"], "", "letters, digits"),
        (["serve", "--kafka", "127.0.0.1:1"], "", "both --kafka and --redis"),
        (["serve", "--http", "8000"], "", "HOST:PORT"),
        (["send", "-"], "", "--kafka"),
        (["generate", "--known", "2"], "", "--known"),
    ],
)
def test_invalid_input_prints_a_message_without_traceback(run_rsm, tmp_path, arguments, toml, message):
    (tmp_path / "rsm.toml").write_text(toml)
    result = run_rsm(*arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_demo_classifies_a_stream_and_removes_its_temporary_files(run_rsm, tmp_path):
    result = run_rsm("demo", TMPDIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Accuracy ([\d.]+)%, at [\d,]+ events/s", result.stdout)[1]) > 90
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [None, *cli.rsm.commands])
def test_help_imports_no_heavy_module(run_rsm, command):
    result = run_rsm(*filter(None, [command, "--help"]), PYTHONPROFILEIMPORTTIME="1")
    modules = set(re.findall(r"(?m)^import time:.*\| +([\w.]+)$", result.stderr))
    assert (result.returncode, "click" in modules) == (0, True)
    assert not modules & HEAVY_MODULES
