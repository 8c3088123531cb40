from dask_sbc.composition.index import squared_distance  # noqa  # FORWARD
