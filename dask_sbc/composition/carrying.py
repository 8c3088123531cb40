from dask_sbc.composition.still import STILL_PERIOD as PERIOD  # noqa  # FORWARD
from dask_sbc.composition.still import repeat_period as repeated  # noqa  # FORWARD
