"""The protocol of all readers, and the reader of JSON Lines events."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from rsm_stream.errors import RsmError
from rsm_stream.events import Event
from rsm_stream.ingest.decoder import DecodedBatch, EventDecoder, iter_line_batches
from rsm_stream.readers.formats import InputFile

ReadPurpose = Literal["graph", "topic", "timeline"]
"""The use of the events: to fill an empty graph, to update an existing one, or to replay in time order."""


_LINES_PER_BATCH = 10_000


class Note(NamedTuple):
    """A line that reports how the input was read, and its log level."""

    text: str
    level: int = logging.INFO

    @classmethod
    def create_warning(cls, text: str) -> Note:
        return cls(f"warning: {text}", logging.WARNING)

    def add_file_name(self, file_name: str) -> Note:
        return Note(f"{file_name}: {self.text}", self.level)


class FileBatch(NamedTuple):
    """Events, and a function that formats the file location of the event at an index."""

    events: list[Event]
    format_location: Callable[[int], str]


class BatchReader(Protocol):
    """Reads one file, whose layout was inferred when it was opened."""

    def get_notes(self) -> list[Note]: ...

    def iter_batches(self) -> Iterator[FileBatch]: ...


def decode_node_batch(file_name: str, nodes: list[dict[str, Any]]) -> FileBatch:
    """Validate `nodes` as node events. Raises RsmError, with `file_name`, at the first invalid one."""

    def format_location(index: int) -> str:
        return f"{file_name}, node {nodes[index]['id'][:40]!r}"

    decoded = EventDecoder().decode_objects(nodes)
    for index, reason in decoded.rejections:
        raise RsmError(f"{format_location(index)}: {reason}")
    return FileBatch(decoded.events, format_location)


class EventFileReader:
    """Reads JSON Lines events in bounded memory. Invalid lines are skipped and counted."""

    def __init__(self, file: InputFile) -> None:
        self._path, self._name = file.path, file.name
        self.rejected_count = 0
        self.first_rejection = ""

    def get_notes(self) -> list[Note]:
        return [Note(f"{self._name}: events, as JSON Lines")]

    def iter_batches(self) -> Iterator[FileBatch]:
        decoder = EventDecoder()
        with self._path.open("rb") as stream:
            for first_line, lines in iter_line_batches(stream, _LINES_PER_BATCH):
                decoded = decoder.decode_lines(lines)
                for index, reason in decoded.rejections[: not self.rejected_count]:
                    self.first_rejection = f"{self._name}, line {first_line + index:,}: {reason}"
                self.rejected_count += len(decoded.rejections)
                yield FileBatch(decoded.events, partial(self._format_location, first_line, decoded))

    def _format_location(self, first_line: int, decoded: DecodedBatch, index: int) -> str:
        return f"{self._name}, line {first_line + decoded.record_indices[index]:,}"
