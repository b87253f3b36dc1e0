"""The path from records to applied graph changes."""
