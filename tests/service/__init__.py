"""Tests of `rsm` as a subprocess, on real Kafka and Redis."""
