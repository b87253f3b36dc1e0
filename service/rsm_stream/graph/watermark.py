"""The watermark of a sliding window: the event time that the stream has reached. docs/topics.md states the rules.

It is updated edge by edge and stored with every checkpoint, so it depends on neither batching nor restarts.
"""

import logging
import time
from typing import Any, NamedTuple, Self

import numpy as np

from rsm_stream.graph.adjacency import PUT_EDGE, SKIP
from rsm_stream.numeric.arrays import Flags, Longs, Records
from rsm_stream.numeric.jit import inline_kernel, kernel

log = logging.getLogger(__name__)

NO_TIMESTAMP = -(2**62)  # the time of an edge without a valid ts, and of a watermark that has not started
MAX_SKEW_MS = 60_000
SAMPLE_SIZE = 100
WARM_UP_SAMPLE_SIZE = 20
JUMP_FRACTION = 0.25  # of edge_ttl: the smallest advance by one edge that is a jump

# Stored by position.
WATERMARK_DTYPE = np.dtype(
    [
        ("watermark_ms", "<i8"),
        ("origin_ms", "<i8"),  # the first watermark
        ("untimed_since_ms", "<i8"),  # record timestamp of the first edge without ts since a ts advanced the watermark
        ("sampled_count", "<i8"),
        ("sample_ms", "<i8", SAMPLE_SIZE),  # ring buffer, next written at sampled_count % SAMPLE_SIZE
    ]
)
# Format 1 is a header that starts with the watermark and the origin, then entries. Its size never equals format 2's.
_FORMAT_1_HEADER_BYTES, _FORMAT_1_ENTRY_BYTES = 48, 40


class Watermark(NamedTuple):
    state: Records  # (1,) WATERMARK_DTYPE
    sorted_sample_ms: Longs  # (SAMPLE_SIZE,) the used slots of `sample_ms` in ascending order, then unused slots

    @classmethod
    def create_unset(cls) -> Self:
        return cls._from_state(np.array([(NO_TIMESTAMP, NO_TIMESTAMP, NO_TIMESTAMP, 0, 0)], WATERMARK_DTYPE))

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        if len(stored) == WATERMARK_DTYPE.itemsize:
            return cls._from_state(np.frombuffer(stored, WATERMARK_DTYPE).copy())
        if len(stored) % _FORMAT_1_ENTRY_BYTES != _FORMAT_1_HEADER_BYTES % _FORMAT_1_ENTRY_BYTES:
            raise ValueError(f"the watermark has {len(stored)} bytes, expected {WATERMARK_DTYPE.itemsize}")
        watermark_ms, origin_ms = np.frombuffer(stored, "<i8", 2).tolist()
        if watermark_ms > get_max_valid_timestamp_ms(0):
            log.warning(
                "the stored watermark %s is in the future, and is reset; 'rsm rebuild' restores the edges it expired",
                format_timestamp(watermark_ms),
            )
            return cls.create_unset()
        sampled_count = 0 if watermark_ms == NO_TIMESTAMP else WARM_UP_SAMPLE_SIZE
        fields = (watermark_ms, origin_ms, NO_TIMESTAMP, sampled_count, watermark_ms)
        return cls._from_state(np.array([fields], WATERMARK_DTYPE))

    @classmethod
    def _from_state(cls, state: Records) -> Self:
        sorted_sample_ms = state["sample_ms"][0].copy()
        sorted_sample_ms[: state["sampled_count"][0]].sort()
        return cls(state, sorted_sample_ms)

    def to_bytes(self) -> bytes:
        return self.state.tobytes()

    @property
    def time_ms(self) -> int:
        """The watermark, or NO_TIMESTAMP."""
        return int(self.state["watermark_ms"][0])

    @property
    def origin_ms(self) -> int:
        return int(self.state["origin_ms"][0])


def get_arrival_ms(record_ms: Any) -> Any:
    """The record timestamps `record_ms`, with the wall clock for those that are absent (0 or less) or in the future."""
    wall_clock_ms = time.time_ns() // 1_000_000
    return np.where((record_ms > 0) & (record_ms <= wall_clock_ms + MAX_SKEW_MS), record_ms, wall_clock_ms)


def get_max_valid_timestamp_ms(record_ms: Any) -> Any:
    """The latest valid `ts` in records with the timestamps `record_ms`."""
    return get_arrival_ms(record_ms) + MAX_SKEW_MS


def format_timestamp(time_ms: int) -> str:
    return "unset" if time_ms == NO_TIMESTAMP else f"{np.datetime64(time_ms, 'ms')}Z"


@inline_kernel
def _add_to_sample(watermark: Watermark, time_ms: int) -> None:
    """Add `time_ms`, evicting the oldest entry of a full sample."""
    state, ascending = watermark.state[0], watermark.sorted_sample_ms
    index, slot = state.sampled_count, state.sampled_count % SAMPLE_SIZE
    if index >= SAMPLE_SIZE:
        index = np.searchsorted(ascending, state.sample_ms[slot])
        while index + 1 < SAMPLE_SIZE and ascending[index + 1] < time_ms:
            ascending[index] = ascending[index + 1]
            index += 1
    while index and ascending[index - 1] > time_ms:
        ascending[index] = ascending[index - 1]
        index -= 1
    ascending[index] = state.sample_ms[slot] = time_ms
    state.sampled_count += 1


@inline_kernel
def _compute_watermark(ascending: Longs, watermark_ms: int, ttl_ms: int) -> int:
    """Return the latest timestamp that the sample's median reaches without a large gap, if past `watermark_ms`."""
    is_warming_up = len(ascending) < WARM_UP_SAMPLE_SIZE
    median_index = (len(ascending) - 1) // 2
    latest_ms = ascending[median_index]
    # The gap scales with the timestamps' spread, so an outlier does not advance a dense stream's watermark.
    spread_ms = 2 * (latest_ms - ascending[len(ascending) // 10])
    max_gap_ms = ttl_ms if is_warming_up else min(max(spread_ms, ttl_ms // 100), ttl_ms // 2)
    for time_ms in ascending[median_index:]:
        if time_ms - latest_ms > max_gap_ms:
            break
        latest_ms = time_ms
    if is_warming_up and watermark_ms == NO_TIMESTAMP:
        # The first timestamps may all be outliers, and none of a cluster expires until it spans ttl_ms.
        index = median_index
        while index and ascending[index] - ascending[index - 1] <= max_gap_ms:
            index -= 1
        if latest_ms - ascending[index] < ttl_ms:
            return NO_TIMESTAMP
    return max(latest_ms, watermark_ms)


@kernel
def advance_watermark(
    watermark: Watermark, edits: Records, arrival_ms: Longs, has_record: Flags, start: int, ttl_ms: int
) -> tuple[int, int]:
    """Advance through `edits[start:]`, assigning a time to edges without one and turning expired edges into SKIP.

    Stops after an edge that starts the watermark or makes it jump. Returns the index of the next edit, and the
    watermark before that jump, which is the current watermark if there was none.
    """
    state = watermark.state[0]
    for index in range(start, len(edits)):
        edit, previous_ms = edits[index], state.watermark_ms
        if edit.op != PUT_EDGE:
            continue
        if edit.time_ms == NO_TIMESTAMP and not has_record[index]:
            edit.time_ms = previous_ms
            continue
        if edit.time_ms == NO_TIMESTAMP:
            edit.time_ms = arrival_ms[index]
            if state.untimed_since_ms == NO_TIMESTAMP:
                state.untimed_since_ms = edit.time_ms
            if edit.time_ms - state.untimed_since_ms >= ttl_ms:
                state.watermark_ms = max(previous_ms, edit.time_ms)
        elif edit.time_ms > previous_ms - ttl_ms:
            _add_to_sample(watermark, min(edit.time_ms, arrival_ms[index]))
            ascending = watermark.sorted_sample_ms[: min(state.sampled_count, SAMPLE_SIZE)]
            state.watermark_ms = _compute_watermark(ascending, previous_ms, ttl_ms)
            if previous_ms == NO_TIMESTAMP or state.watermark_ms > previous_ms:
                state.untimed_since_ms = NO_TIMESTAMP
        if edit.time_ms <= state.watermark_ms - ttl_ms:
            edit.op = SKIP
        if previous_ms == NO_TIMESTAMP:
            state.origin_ms = state.watermark_ms
        if state.watermark_ms - previous_ms >= JUMP_FRACTION * ttl_ms:
            return index + 1, previous_ms
    return len(edits), state.watermark_ms
