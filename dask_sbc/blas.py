from dask_sbc.process_state import one_blas_thread  # noqa  # FORWARD
