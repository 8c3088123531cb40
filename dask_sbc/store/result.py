from dask_sbc.store.results import Result  # noqa  # FORWARD
from dask_sbc.store.results_manifest import ResultRow as Scored  # noqa  # FORWARD
from dask_sbc.store.results_manifest import RowStatus as Standing  # noqa  # FORWARD
