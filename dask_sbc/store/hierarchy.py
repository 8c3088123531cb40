from dask_sbc.store.arrays import children  # noqa  # FORWARD
from dask_sbc.store.arrays import write_groups  # noqa  # FORWARD
from dask_sbc.store.manifest import prepare_commit as add_groups_to_format_1  # noqa  # FORWARD
