"""Tests of the explorer: its components, its HTTP routes and its page."""
