from .errors import SbcError
from .flows.estimator import WeightedBernoulliMixture
from .flows.fit import fit
from .flows.ingest import ingest
from .flows.rank import rank
from .flows.reuse import reuse
from .flows.score import score
from .report.results import write_report
from .store.results import open_results

__version__: str
__all__ = [
    "SbcError",
    "WeightedBernoulliMixture",
    "fit",
    "ingest",
    "open_results",
    "rank",
    "reuse",
    "score",
    "write_report",
]
