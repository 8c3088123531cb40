from dask_sbc.media.arrays import UNUSED  # noqa  # FORWARD
from dask_sbc.media.arrays import find_axes  # noqa  # FORWARD
