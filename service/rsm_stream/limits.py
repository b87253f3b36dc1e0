"""The sizes past which input is refused. docs/events.md lists them for users."""

MAX_EVENT_BYTES = 1_000_000  # fits in a Kafka message under default settings
MAX_ID_LENGTH = 1024
MAX_NAME_LENGTH = 256
MAX_COLUMNS_PER_NODE = 50_000
MAX_EDGE_TYPE_COUNT = 1_000
MAX_EDGE_WEIGHT = 1e15
MAX_FEATURE_MAGNITUDE = 3e38  # features are kept as float32
MAX_TIMESTAMP_MAGNITUDE = 1e14
MAX_RETAINED_DELETION_COUNT = 1_000_000
MAX_REQUEST_BYTES = 16 << 20  # before and after decompression
MAX_REQUEST_LINE_COUNT = 1_000_000  # more than the JSON events that fit in MAX_REQUEST_BYTES
MAX_LINE_BYTES = 16 << 20  # in a table or a Matrix Market file
MAX_QUOTED_TABLE_COLUMN_COUNT = 100_000  # the CSV parser allocates a buffer for each
MAX_GZIP_RATIO = 500  # decompressed size over compressed size; the format's maximum is about 1,030
GZIP_EXEMPT_BYTES = 64 << 20  # a file may decompress to this size at any ratio
MAX_QUOTED_EVENT_BYTES = 4096  # of a rejected event, on the rejected topic
