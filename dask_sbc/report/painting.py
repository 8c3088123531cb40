from dask_sbc.media.drawing import HeatScale as Scale  # noqa  # FORWARD
from dask_sbc.media.drawing import heat_overlay  # noqa  # FORWARD
