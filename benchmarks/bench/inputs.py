"""Generated event streams, cached in .bench/ between runs."""

import os
from itertools import batched
from pathlib import Path

import msgspec

from rsm_stream.generator.options import PlantedGraphOptions
from rsm_stream.generator.planted import PlantedGraph

ROOT = Path(__file__).resolve().parents[2]
SEED = int(os.environ.get("SEED", "0"))
CACHE_DIRECTORY = ROOT / ".bench"
SHAPES = {
    "arxiv": PlantedGraphOptions(nodes=169_000, degree=13.7, classes=40, features=32, homophily=0.65, seed=SEED),
    "million": PlantedGraphOptions(nodes=1_000_000, degree=20, classes=8, features=32, homophily=0.65, seed=SEED),
}


def ensure_stream_file(shape: str) -> Path:
    if not (path := CACHE_DIRECTORY / f"{shape}-{SEED}.jsonl").exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        with (partial_path := path.with_suffix(".partial")).open("wb") as file:
            batches = batched(PlantedGraph(SHAPES[shape]).iter_events(), 10**5, strict=False)
            file.writelines(map(msgspec.json.Encoder().encode_lines, batches))
        partial_path.rename(path)
    return path


def read_stream_lines(shape: str) -> list[bytes]:
    return ensure_stream_file(shape).read_bytes().splitlines()
