"""Holdout and progressive evaluation, and their reports."""
