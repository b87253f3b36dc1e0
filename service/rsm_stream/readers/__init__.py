"""Readers of tables, graph files and Python objects, and writers of predictions."""
