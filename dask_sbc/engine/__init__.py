"""The method from frames to results, in one process. The Dask tasks call this code."""
