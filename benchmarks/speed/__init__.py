"""Throughput of rsm-stream relative to two baselines on the same graph: incremental GraphSAGE, and a relay."""
