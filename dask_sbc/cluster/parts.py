from dask_sbc.cluster.run import ProgressReporter as PartReporter  # noqa  # FORWARD
