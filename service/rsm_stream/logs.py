"""Log formats of the commands: text lines, or JSON objects for a collector."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

# The name of the current asyncio task's graph, which is added to each log record.
current_graph: ContextVar[str | None] = ContextVar("graph", default=None)

# Messages contain user input, which must not inject lines or terminal control codes.
_CONTROL_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0))}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        prefix = f"graph {graph}: " if (graph := current_graph.get()) else ""
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{time} {record.levelname} {prefix}{record.message.rstrip().translate(_CONTROL_ESCAPES)}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "graph": current_graph.get(),
            "message": record.getMessage(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def report_fatal_error(error: Exception) -> None:
    """Report the `error` that ends the command, in the configured log format."""
    if any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.getLogger().handlers):
        logging.getLogger("rsm_stream").critical("%s", error)
    else:
        print(f"Error: {error}", file=sys.stderr)


def configure_logging(log_format: str = "text") -> None:
    """Log to stderr as `text` or `json`. `auto` is text on a terminal and JSON elsewhere."""
    logging.basicConfig()
    as_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_TextFormatter() if as_text else _JsonFormatter())
    logging.captureWarnings(not as_text)
    logging.getLogger("rsm_stream").setLevel(logging.INFO)
    # aiokafka logs each retry of an outage, which the service reports once itself.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
