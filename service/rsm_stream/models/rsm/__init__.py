"""The default model: fitting, incremental scoring and explanations."""
