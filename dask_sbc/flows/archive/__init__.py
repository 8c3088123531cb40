"""`rank` and `reuse`."""
