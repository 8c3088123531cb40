from dask_sbc.store.results_manifest import with_times  # noqa  # FORWARD
