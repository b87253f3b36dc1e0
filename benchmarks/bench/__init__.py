"""The measurements of docs/performance.md. Each is a `measure_` function that prints its results."""
