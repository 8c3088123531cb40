"""The commands that search an archive: `rank`, `cluster`, `reuse` and `duplicates`."""
