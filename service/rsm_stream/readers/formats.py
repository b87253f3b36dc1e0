"""Opens input files and detects their format from the first bytes: a pipe has no name, and extensions mislead."""

import codecs
import gzip
import math
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, cast

from rsm_stream import limits
from rsm_stream.errors import RsmError

FileFormat = Literal["events", "JSON", "Parquet", "Matrix Market", "GraphML", "GEXF", "GML", "text"]

_GZIP_MAGIC = b"\x1f\x8b"
_BLOCK_BYTES = 1 << 20
_JSON_LINES = rb"\A\s*(?:\{.*\}|\[.*\])[ \r]*\n\s*(?:[{\[]|\Z)"  # the first line is a complete value
_SIGNATURES: dict[FileFormat, bytes] = {
    "Parquet": rb"\APAR1(?![ -~])",
    "Matrix Market": rb"(?i)\A.*%MatrixMarket",
    "GraphML": rb"(?s)\A(?=<).{0,4096}?<graphml\b",
    "GEXF": rb"(?s)\A(?=<).{0,4096}?<gexf\b",
    "GML": rb"\A(?:(?:#|Creator|Version|comment).*+\s++){0,100}(?:(?:Creator|Version|comment).*\s)?graph\s*\[",
    "events": rb'(?im)^\s?\{(?:.*,)?\s*" ?op ?"\s*:',
    # A table may start with a GUID in braces, so an object must have a key.
    "JSON": rb'\A(?:(?:#|//|```).*+\s++){0,100}(?:(?:\[\s*)?\{\s*"[^\n]*?"\s*:|\[\s*(?:\[|"|\d+\s*,))',
}
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save the sheet as 'CSV UTF-8', or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as 'CSV UTF-8'",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "UTF-16, not UTF-8 text. Save it as 'CSV UTF-8'"),
}


class InputFile(NamedTuple):
    """An uncompressed file that can be read more than once."""

    path: Path
    name: str
    format: FileFormat

    def read_text(self) -> str:
        try:
            return self.path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RsmError(f"{self.name} is not UTF-8 text, at byte {error.start:,}. Save it as UTF-8.") from None


def detect_format(prefix: bytes) -> FileFormat:
    prefix = prefix.removeprefix(codecs.BOM_UTF8).lstrip()
    return next((file_format for file_format, signature in _SIGNATURES.items() if re.search(signature, prefix)), "text")


def get_display_name(path: Path) -> str:
    return "stdin" if str(path) == "-" else str(path)


@contextmanager
def open_binary_stream(path: Path) -> Iterator[BinaryIO]:
    """Open the file or pipe at `path`, or stdin if it is -."""
    with ExitStack() as stack:
        try:
            stream = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        except OSError as error:
            raise RsmError(f"cannot read {path}: {error.strerror}") from None
        yield stream


@contextmanager
def open_input_file(path: Path, stream: BinaryIO | None = None) -> Iterator[InputFile]:
    """Open `path`, copying a pipe or a gzipped file to a temporary file. Pass `stream` if `path` is already open."""
    name = get_display_name(path)
    with ExitStack() as stack:
        stream = stream or stack.enter_context(open_binary_stream(path))
        if str(path) == "-" or not path.is_file():
            path = stack.enter_context(_copy_to_temporary_file(stream, name))
        if _read_prefix(path).startswith(_GZIP_MAGIC):
            max_bytes = max(limits.GZIP_EXEMPT_BYTES, limits.MAX_GZIP_RATIO * path.stat().st_size)
            decompressed = cast(BinaryIO, stack.enter_context(gzip.open(path)))
            path = stack.enter_context(_copy_to_temporary_file(decompressed, name, max_bytes))
        prefix = _read_prefix(path)
        for signature, description in _UNSUPPORTED_FORMATS.items():
            if prefix.startswith(signature):
                raise RsmError(f"{name} is {description}.")
        file = InputFile(path, name, detect_format(prefix))
        # An event file is streamed, and rejects only the long line. A JSON or XML document may be one line.
        if file.format in ("text", "Matrix Market") or (file.format == "JSON" and re.match(_JSON_LINES, prefix)):
            _check_line_lengths(file)
        yield file


def _check_line_lengths(file: InputFile) -> None:
    """Raise if a line exceeds `limits.MAX_LINE_BYTES`, before a parser loads it. CR also ends a line."""
    line_offset = block_offset = 0
    with file.path.open("rb") as stream:
        # A block ends at most one byte past the current line's limit.
        while block := stream.read(min(_BLOCK_BYTES, line_offset + limits.MAX_LINE_BYTES + 1 - block_offset)):
            if (break_index := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
                line_offset = block_offset + break_index + 1
            block_offset += len(block)
    if block_offset - line_offset > limits.MAX_LINE_BYTES:
        raise RsmError(f"{file.name}: the line at byte {line_offset:,} is longer than {limits.MAX_LINE_BYTES:,} bytes.")


def _read_prefix(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(4096) + stream.readline(limits.MAX_EVENT_BYTES)


@contextmanager
def _copy_to_temporary_file(source: BinaryIO, name: str, max_bytes: float = math.inf) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(prefix="rsm-") as copy:
        try:
            while block := source.read(_BLOCK_BYTES):
                copy.write(block)
                if copy.tell() > max_bytes:
                    raise RsmError(
                        f"{name} decompresses to more than {limits.MAX_GZIP_RATIO} times its size. "
                        "If that is expected, decompress it first."
                    )
            copy.flush()
        except (OSError, EOFError, zlib.error) as error:
            raise RsmError(f"cannot read {name}: {error}") from None
        yield Path(copy.name)
