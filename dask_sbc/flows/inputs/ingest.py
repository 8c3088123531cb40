from dask_sbc.flows.ingest import ingest  # noqa  # FORWARD
