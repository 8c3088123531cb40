import sys  # SHIM: use dask_sbc.store.rows, whose constants two tests patch through this name

from dask_sbc.store import rows

sys.modules[__name__] = rows
