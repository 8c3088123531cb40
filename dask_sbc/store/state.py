from dask_sbc.store.contents import ReferenceState as State  # noqa  # FORWARD
from dask_sbc.store.contents import settings_by_state  # noqa  # FORWARD
