from dask_sbc.store.formatting import items_table  # noqa  # FORWARD
