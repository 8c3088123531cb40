from dask_sbc.store.shapes import MixtureOptions  # noqa  # FORWARD
from dask_sbc.store.shapes import ShapeModel  # noqa  # FORWARD
from dask_sbc.store.shapes import ShapeModelManifest  # noqa  # FORWARD
from dask_sbc.store.shapes import model_facts  # noqa  # FORWARD
