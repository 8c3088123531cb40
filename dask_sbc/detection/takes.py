from dask_sbc.detection.observation import take_around  # noqa  # FORWARD
