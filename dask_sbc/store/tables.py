from dask_sbc.store.formatting import check_own_table  # noqa  # FORWARD
from dask_sbc.store.formatting import csv_bytes  # noqa  # FORWARD
from dask_sbc.store.formatting import escape_formula as as_text  # noqa  # FORWARD
from dask_sbc.store.formatting import write_csv  # noqa  # FORWARD
