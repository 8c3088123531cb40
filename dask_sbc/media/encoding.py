from dask_sbc.media.drawing import clip_bytes  # noqa  # FORWARD
from dask_sbc.media.drawing import picture_bytes  # noqa  # FORWARD
