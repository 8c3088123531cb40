from dask_sbc.store.contents import PlacedSegment as Placed  # noqa  # FORWARD
