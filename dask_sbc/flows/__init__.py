"""The Dask graphs, which are the public functions."""
