from dask_sbc.cluster.runner import changed_while_read  # noqa  # FORWARD
