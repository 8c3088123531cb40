from dask_sbc.store.shapes import Masks  # noqa  # FORWARD
from dask_sbc.store.shapes import MasksManifest  # noqa  # FORWARD
from dask_sbc.store.shapes import masks_facts  # noqa  # FORWARD
