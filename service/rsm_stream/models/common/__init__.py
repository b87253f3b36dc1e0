"""Components that several models share."""
