from dask_sbc.engine.sources import hints_of  # noqa  # FORWARD
