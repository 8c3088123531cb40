from dask_sbc.store.counts import CountingModelManifest  # noqa  # FORWARD
from dask_sbc.store.counts import counting_model_facts  # noqa  # FORWARD
