"""Event logs and state stores: Kafka, Redis and SQLite."""
