from dask_sbc.store.packs import ItemFiles  # noqa  # FORWARD
from dask_sbc.store.packs import MAPS  # noqa  # FORWARD
from dask_sbc.store.packs import STEP  # noqa  # FORWARD
