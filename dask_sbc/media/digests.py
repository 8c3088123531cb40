from dask_sbc.media.source import array_digest  # noqa  # FORWARD
from dask_sbc.media.source import content_digest  # noqa  # FORWARD
