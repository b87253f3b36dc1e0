"""The models: one directory each, behind the protocols in `base`, and listed in `registry`."""
