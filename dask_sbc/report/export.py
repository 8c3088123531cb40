from dask_sbc.flows.export import export  # noqa  # FORWARD
