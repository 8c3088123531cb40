from dask_sbc.flows.frames import FrameReader as Reel  # noqa  # FORWARD
from dask_sbc.flows.frames import _probed  # noqa  # FORWARD
