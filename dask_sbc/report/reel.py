from dask_sbc.flows.frames import _probed  # noqa  # FORWARD
