from dask_sbc.cluster.tasks import VersionedTask as Task  # noqa  # FORWARD
