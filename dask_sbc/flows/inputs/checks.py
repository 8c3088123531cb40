from dask_sbc.cluster.runner import raise_if_all_failed as nothing_usable  # noqa  # FORWARD
