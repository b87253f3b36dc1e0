"""Synthetic graph streams, from the attributed graph model (AGM) of Pfeiffer et al., WWW 2014.

A `GraphSpec` is fitted to a real graph (`fitting`) or built from a few parameters (`planted`). `graph_sampler` samples
a graph from it, and `stream` converts that graph to events.
"""
