"""The released name of the scheduler's preload: `dask scheduler --preload dask_sbc.cluster.dashboard`."""

from dask_sbc.monitoring.dashboard import dask_setup, dask_teardown

__all__ = ["dask_setup", "dask_teardown"]
