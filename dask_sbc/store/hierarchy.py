from dask_sbc.store.arrays import children  # noqa  # FORWARD
from dask_sbc.store.arrays import write_groups  # noqa  # FORWARD
