from dask_sbc.process_state import REUSED_BYTES  # noqa  # FORWARD
from dask_sbc.process_state import return_freed_memory  # noqa  # FORWARD
