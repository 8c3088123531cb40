from dask_sbc.media.courtyard import frames  # noqa  # FORWARD
