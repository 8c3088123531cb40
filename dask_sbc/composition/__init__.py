"""Similarity by composition on arrays of cells. Nothing here knows of Dask or of files."""
