from dask_sbc.composition.still import describe_windows  # noqa  # FORWARD
