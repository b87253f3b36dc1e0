"""Events in, predictions out, with no I/O."""
