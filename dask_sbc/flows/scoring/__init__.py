"""`score`."""
