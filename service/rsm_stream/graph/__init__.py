"""The graph state: nodes, features, labels, edges and the sliding window. It depends on no model."""
