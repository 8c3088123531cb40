"""Finding and probing sources, and `ingest`."""
