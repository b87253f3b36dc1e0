"""Errors whose messages are shown to users, and helpers that build those messages."""

from collections.abc import Sequence
from typing import Literal

# The values of the metric label `reason`. Messages quote users' text, so they cannot be label values.
RejectionCode = Literal["malformed", "too_large", "unknown_op", "invalid_field", "graph_limit", "decoder"]

_MAX_LISTED_NAME_COUNT = 12


class RsmError(Exception):
    """An error whose message names the cause and the remediation, so it needs no traceback."""


class InvalidEventError(RsmError):
    """An event that cannot be applied, and has changed no state. `code` is the category of the cause."""

    def __init__(self, message: str, code: RejectionCode = "invalid_field") -> None:
        super().__init__(message)
        self.code = code


class NonRetriableError(RsmError):
    """Continuing would lose or corrupt a graph's state, and a retry would fail again."""


class CorruptStateError(NonRetriableError):
    """A graph's stored state is undecodable or incomplete."""


class OwnershipLostError(RsmError):
    """This worker's in-memory state may be stale, because another worker may own the graph."""


class UnavailableError(RsmError):
    """A request to a server failed, and a retry may succeed."""


class RecordTooLargeError(NonRetriableError):
    """One record exceeds its topic's `max.message.bytes`."""


def build_corrupt_state_error(graph: str, cause: str) -> CorruptStateError:
    return CorruptStateError(
        f"the stored state of graph {graph} is corrupt: {cause}. Restore it from a backup, "
        f"or run 'rsm rebuild --graph {graph}' to rebuild it from its events."
    )


def format_names(names: Sequence[str]) -> str:
    """Quote the first `names` for a message, and count the rest."""
    omitted_count = len(names) - _MAX_LISTED_NAME_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAME_COUNT])) + suffix
