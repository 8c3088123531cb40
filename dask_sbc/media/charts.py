from dask_sbc.media.drawing import montage as arranged  # noqa  # FORWARD
from dask_sbc.media.drawing import chart  # noqa  # FORWARD
from dask_sbc.media.drawing import grey_panel  # noqa  # FORWARD
