from dask_sbc.flows.inputs import check_names  # noqa  # FORWARD
from dask_sbc.flows.inputs import noting_in  # noqa  # FORWARD
from dask_sbc.flows.inputs import renamed_items as renamed  # noqa  # FORWARD
from dask_sbc.cluster.runner import probe_all  # noqa  # FORWARD
