"""`masks ingest` and `masks extract`."""
