from dask_sbc.cli.terminal import interruptible  # noqa  # FORWARD
