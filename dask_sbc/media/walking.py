from dask_sbc.media.listing import ASSETS_MARKER  # noqa  # FORWARD
from dask_sbc.media.listing import EXPORT_RECORD  # noqa  # FORWARD
from dask_sbc.media.listing import STORE_ATTRIBUTE  # noqa  # FORWARD
from dask_sbc.media.listing import FolderWalker as Walker  # noqa  # FORWARD
