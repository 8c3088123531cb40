from dask_sbc.flows.evaluate import evaluate  # noqa  # FORWARD
