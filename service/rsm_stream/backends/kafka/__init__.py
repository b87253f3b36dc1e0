"""The Kafka event log."""
