"""Publishes and stores batch results, in an order that recovery can repair after a crash at any step."""

from msgspec.structs import replace

from rsm_stream.backends.base import EventLog, StateStore
from rsm_stream.engine.engine import Engine
from rsm_stream.errors import OwnershipLostError
from rsm_stream.ingest.records import RecordBatch, compute_record_digest
from rsm_stream.storage.checkpoint import (
    CHECKPOINT_FIELD,
    FENCING_TOKEN_FIELD,
    Checkpoint,
    InputPosition,
    encode_checkpoint,
)
from rsm_stream.streaming.processor import BatchResult
from rsm_stream.streaming.runtime import Runtime


class CheckpointCommitter:
    """Writes one task's sequence of checkpoints.

    Args:
        event_log: The graph's topics.
        store: The graph's tables.
        runtime: Provides the time.
        fencing_token: Every write requires that the store still holds this token.
        stored_checkpoint: The encoded checkpoint that the first write replaces, or None for a new graph.
    """

    def __init__(
        self,
        event_log: EventLog,
        store: StateStore,
        runtime: Runtime,
        fencing_token: bytes,
        stored_checkpoint: bytes | None,
    ) -> None:
        self._event_log, self._store, self._runtime = event_log, store, runtime
        self._fencing_token, self._stored_checkpoint = fencing_token, stored_checkpoint
        self.checkpoint = Checkpoint()
        self._end_offsets: list[int] = []  # per partition of the predictions topic, after this task's last record
        self._unreconciled_keys: set[bytes] = set()  # keys whose last published record may differ from the table

    async def write_initial_checkpoint(self, checkpoint: Checkpoint, end_offsets: list[int]) -> None:
        """Start from `checkpoint`. The write verifies the fencing token, now that other producers are fenced."""
        self._end_offsets = list(end_offsets)
        await self._write_checkpoint(checkpoint, BatchResult(RecordBatch()))

    def restore_counters(self, engine: Engine) -> None:
        """Restore the sequence number and live accuracy of a newly loaded `engine` from the checkpoint."""
        engine.emitter.next_seq = self.checkpoint.seq_base + sum(self._end_offsets)
        engine.live_accuracy.counts = self.checkpoint.accuracy

    def set_unreconciled_keys(self, keys: set[bytes]) -> None:
        """Freeze `synced_output_offsets` until all `keys` are published, so that the next recovery finds the rest."""
        self._unreconciled_keys = keys

    async def commit_checkpoint(self, result: BatchResult) -> None:
        """Publish the output of `result`, then store its writes with the checkpoint, then acknowledge its input."""
        if result.output.keys or result.output.rejects:
            await self._publish_output(result)
        result.stage_timer.end_stage("publish")
        await self._write_checkpoint(self._build_checkpoint(result), result)
        await self._event_log.acknowledge_offsets(self.checkpoint.offsets)

    async def require_exclusive_producer(self) -> None:
        """Detect a recreated topic, or another producer whose fencing token the store lost. Call between commits."""
        end_offsets = await self._event_log.fetch_output_end_offsets()
        # A transaction's closing marker takes one more offset.
        if len(end_offsets) != len(self._end_offsets) or any(
            not 0 <= end - expected <= 1 for end, expected in zip(end_offsets, self._end_offsets, strict=True)
        ):
            raise OwnershipLostError(
                f"the predictions topic has end offsets {end_offsets}, expected {self._end_offsets}: "
                "another producer wrote to it, or it was recreated"
            )

    async def _publish_output(self, result: BatchResult) -> None:
        end_offsets = await self._event_log.publish_batch(result.output)
        if end_offsets and sum(end - self._end_offsets[partition] for partition, end in end_offsets.items()) < len(
            result.output.keys
        ):
            # The new topic may already extend past `synced_output_offsets`, so recovery could not detect this.
            invalidated = replace(
                self.checkpoint, synced_output_offsets=(), next_seq=result.checkpoint.next_seq, at_rest=False
            )
            await self._write_checkpoint(invalidated, BatchResult(RecordBatch()))
            raise OwnershipLostError("the predictions topic was recreated or truncated")
        for partition, end in end_offsets.items():
            self._end_offsets[partition] = end
        if self._unreconciled_keys:
            self._unreconciled_keys.difference_update(result.output.keys)
            self._unreconciled_keys = self._unreconciled_keys or set()  # an emptied set keeps its memory

    async def _write_checkpoint(self, checkpoint: Checkpoint, result: BatchResult) -> None:
        stored_checkpoint = encode_checkpoint(checkpoint)
        expected = {FENCING_TOKEN_FIELD: self._fencing_token, CHECKPOINT_FIELD: self._stored_checkpoint}
        await self._store.write_changes({**result.writes, "meta": {CHECKPOINT_FIELD: stored_checkpoint}}, expected)
        self.checkpoint, self._stored_checkpoint = checkpoint, stored_checkpoint

    def _build_checkpoint(self, result: BatchResult) -> Checkpoint:
        previous = self.checkpoint
        synced = previous.synced_output_offsets, previous.synced_at_ms
        if not self._unreconciled_keys:
            synced = tuple(self._end_offsets), self._runtime.get_time_ms()
        return replace(
            result.checkpoint,
            revision=previous.revision + any(result.writes.values()),
            inputs=self._advance_positions(result.batch),
            synced_output_offsets=synced[0],
            synced_at_ms=synced[1],
            seq_base=previous.seq_base,
            at_rest=result.at_rest,
        )

    def _advance_positions(self, batch: RecordBatch) -> tuple[InputPosition, ...]:
        positions = self.checkpoint.positions
        last_indices = (
            dict(zip(batch.partitions, range(len(batch.partitions)), strict=True)) if len(positions) > 1 else {}
        )
        if batch.values:
            last_indices[batch.partitions[-1]] = len(batch.values) - 1
        for partition, offset in batch.next_offsets.items():
            digest = positions[partition].last_record_digest
            if (index := last_indices.get(partition)) is not None:
                digest = batch.offsets[index], compute_record_digest(batch.values[index], batch.timestamps_ms[index])
            positions[partition] = InputPosition(*partition, offset, digest)
        return tuple(positions.values())
