from dask_sbc.cluster.tasks import WorkerCrash as Crash  # noqa  # FORWARD
from dask_sbc.cluster.tasks import Work  # noqa  # FORWARD
from dask_sbc.cluster.tasks import each  # noqa  # FORWARD
from dask_sbc.cluster.tasks import graph_of  # noqa  # FORWARD
from dask_sbc.cluster.tasks import map_items  # noqa  # FORWARD
from dask_sbc.cluster.tasks import result_of  # noqa  # FORWARD
from dask_sbc.cluster.tasks import submit  # noqa  # FORWARD
