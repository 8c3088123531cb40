from .engine.compose import compose
from .engine.detector import Detector
from .errors import SbcError
from .flows.accept import accept
from .flows.archive.clustering import cluster_items
from .flows.archive.duplicates import duplicates
from .flows.archive.rank import rank
from .flows.archive.reuse import reuse
from .flows.evaluate import evaluate
from .flows.export import export
from .flows.fit import fit
from .flows.forgetting import forget
from .flows.ingest import ingest
from .flows.mixture.estimator import WeightedBernoulliMixture
from .flows.notify import send_test_message
from .flows.scoring.score import score
from .flows.watch import watch
from .report.counts import count
from .report.results import write_report
from .store.results import open_results

__version__: str
__all__ = [
    "Detector",
    "SbcError",
    "WeightedBernoulliMixture",
    "accept",
    "cluster_items",
    "compose",
    "count",
    "duplicates",
    "evaluate",
    "export",
    "fit",
    "forget",
    "ingest",
    "open_results",
    "rank",
    "reuse",
    "score",
    "send_test_message",
    "watch",
    "write_report",
]
