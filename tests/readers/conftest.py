import msgspec
import pytest

from rsm_stream.readers.graph_files import open_graph_files
from rsm_stream.readers.options import ReadOptions


@pytest.fixture
def read(tmp_path):
    """A function that writes its arguments (text or bytes) to files and returns their events. `nodes` may be a list."""
    directory = tmp_path / "year=2024 [it's a copy]"
    directory.mkdir()

    def write_file(name, text):
        (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return directory / name

    def read_events(edges, nodes=(), labels=None, purpose="graph", **options):
        tables = [nodes] if isinstance(nodes, str | bytes) else nodes
        paths = [write_file(f"nodes{number or ''}.csv", text) for number, text in enumerate(tables)]
        labels_path = None if labels is None else write_file("labels.csv", labels)
        with open_graph_files(
            write_file("edges.csv", edges), paths, labels_path, ReadOptions(**options), purpose
        ) as files:
            read_events.files, read_events.notes = files, "\n".join(note.text for note in files.get_notes())
            return [msgspec.to_builtins(event) for batch in files.iter_batches() for event in batch.events]

    return read_events
