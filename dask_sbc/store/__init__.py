"""The zarr stores and their versions. docs/formats.md describes each."""
