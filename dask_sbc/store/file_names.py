from dask_sbc.store.formatting import casefold_path as folded  # noqa  # FORWARD
from dask_sbc.store.formatting import name_without_suffix as bare_name  # noqa  # FORWARD
from dask_sbc.store.formatting import safe_path  # noqa  # FORWARD
