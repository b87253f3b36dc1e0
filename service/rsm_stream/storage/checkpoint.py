"""The checkpoint: the input offsets that the stored graph reflects. docs/architecture.md describes the layout."""

import msgspec
from msgspec import Struct, field

from rsm_stream.backends.base import StateStore
from rsm_stream.engine.live_accuracy import Accuracy
from rsm_stream.errors import NonRetriableError, build_corrupt_state_error
from rsm_stream.ingest.records import Partition
from rsm_stream.settings import GraphSettings

FORMAT_VERSION = 2
# Fields of the meta table.
FENCING_TOKEN_FIELD, CHECKPOINT_FIELD = b"owner", b"checkpoint"


class InputPosition(Struct, frozen=True):
    topic: str = field(name="topic")
    partition: int = field(name="partition")
    offset: int = field(name="offset")  # of the next event
    # the offset and digest of the last message read
    last_record_digest: tuple[int, int] | None = field(default=None, name="witness")


class GraphSizes(Struct, frozen=True):
    node_count: int = field(default=0, name="nodes")
    edge_count: int = field(default=0, name="edges")
    label_count: int = field(default=0, name="labels")
    class_count: int = field(default=0, name="classes")


class Checkpoint(Struct, frozen=True, kw_only=True):
    version: int = field(default=FORMAT_VERSION, name="version")
    revision: int = field(default=0, name="number")  # incremented whenever the tables change
    inputs: tuple[InputPosition, ...] = field(default=(), name="inputs")
    # per partition: below this offset, the predictions topic agrees with the table
    synced_output_offsets: tuple[int, ...] = field(default=(), name="marks")
    synced_at_ms: int = field(default=0, name="marked_at_ms")
    seq_base: int = field(default=0, name="seq_base")  # seq starts from this plus the predictions topic's end offsets
    next_seq: int = field(default=0, name="next_seq")
    sizes: GraphSizes = field(default=GraphSizes(), name="sizes")
    model_id: int = field(default=0, name="model_id")
    # labelled classes that max_scores keeps out of the model
    excluded_classes: tuple[str, ...] = field(default=(), name="excluded_classes")
    # changes of labels, features and edges that the model has not seen
    unfitted_changes: tuple[int, int, int] = field(default=(0, 0, 0), name="unfitted")
    at_rest: bool = field(default=False, name="at_rest")
    # stored with the offsets, so that no label counts twice
    accuracy: Accuracy = field(default_factory=Accuracy, name="accuracy")
    settings: GraphSettings = field(default_factory=GraphSettings, name="settings")  # the task's, for 'rsm verify'

    @property
    def positions(self) -> dict[Partition, InputPosition]:
        return {Partition(position.topic, position.partition): position for position in self.inputs}

    @property
    def offsets(self) -> dict[Partition, int]:
        return {partition: position.offset for partition, position in self.positions.items()}


class _VersionHeader(Struct):
    version: int = field(name="version")


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    return msgspec.json.encode(checkpoint)


def decode_checkpoint(stored: bytes, graph: str) -> Checkpoint:
    try:
        if (version := msgspec.json.decode(stored, type=_VersionHeader).version) > FORMAT_VERSION:
            raise NonRetriableError(
                f"graph {graph} is stored in format {version}, and this release reads up to format {FORMAT_VERSION}. "
                "Upgrade rsm-stream."
            )
        return msgspec.json.decode(stored, type=Checkpoint)
    except msgspec.DecodeError as error:
        raise build_corrupt_state_error(graph, f"its checkpoint cannot be read ({error})") from None


async def read_checkpoint(store: StateStore, graph: str) -> Checkpoint | None:
    stored = await store.get_field("meta", CHECKPOINT_FIELD)
    return None if stored is None else decode_checkpoint(stored, graph)
