from dask_sbc.composition.features.network import BLOCKS  # noqa  # FORWARD
from dask_sbc.composition.features.network import PATCH  # noqa  # FORWARD
from dask_sbc.composition.features.network import dinov2_graph  # noqa  # FORWARD
