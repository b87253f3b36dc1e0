"""Array helpers, numeric routines and kernel compilation."""
