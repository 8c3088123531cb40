from dask_sbc.flows.inputs import Inputs  # noqa  # FORWARD
from dask_sbc.flows.inputs import Reading  # noqa  # FORWARD
from dask_sbc.flows.inputs import ReadingOptions  # noqa  # FORWARD
from dask_sbc.flows.inputs import STAGED  # noqa  # FORWARD
from dask_sbc.flows.inputs import Sources  # noqa  # FORWARD
from dask_sbc.flows.inputs import find_inputs  # noqa  # FORWARD
from dask_sbc.flows.inputs import flatten_sources  # noqa  # FORWARD
from dask_sbc.flows.inputs import foreign_arrays  # noqa  # FORWARD
