"""What the processes of tests.support.processes would each take seconds to load."""

import importlib
import logging

import dask_sbc as sbc
from tests.support import street, synthetic

for module in "scoring.score", "ingest":
    importlib.import_module(f"dask_sbc.flows.{module}")
for module in "dask.__main__", "distributed.cli.dask_scheduler", "distributed.cli.dask_worker", "pandas", "s3fs":
    importlib.import_module(module)

# Loading the kernels takes as long as the imports. These references are too small, and would be warned of.
logging.disable()
_clip = street.filmed(street.street(0, 2))
sbc.compose(_clip[:8], [_clip])
sbc.Detector.fit([_clip], source_fps=street.FPS).predict(_clip)
sbc.Detector.fit([synthetic.image(seed, 32, 32) for seed in range(3)]).predict(synthetic.image(3, 32, 32))
logging.disable(logging.NOTSET)
