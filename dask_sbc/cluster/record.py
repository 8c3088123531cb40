from dask_sbc.cluster.metrics import remove_records  # noqa  # FORWARD
