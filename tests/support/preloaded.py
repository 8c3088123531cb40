"""What the processes of tests.support.processes would each take seconds to load."""

import importlib

import numpy as np

from dask_sbc.composition.reference_index import block_areas
from dask_sbc.composition.search import Block
from dask_sbc.composition.shape_codes import OutlineCode
from tests.support import synthetic

for module in "scoring.score", "inputs.ingest":
    importlib.import_module(f"dask_sbc.flows.{module}")
for module in "dask.__main__", "distributed.cli.dask_scheduler", "distributed.cli.dask_worker", "pandas", "s3fs":
    importlib.import_module(module)

_cells, _code = synthetic.descriptors(np.random.default_rng(0), 4, 8, 8), OutlineCode(True)
_index, (_area,) = synthetic.index([_cells], temporal=True), block_areas(_cells.shape, _cells.shape)
_index.gather([_index.search(Block(_cells, 0, _area, None), _code)], 0, _code)
list(_index.descriptor.describe(iter(synthetic.clip(0)), 0, 8))
