from .errors import SbcError
from .flows.fit import fit
from .flows.ingest import ingest
from .flows.score import score
from .store.results import open_results

__version__: str
__all__ = ["SbcError", "fit", "ingest", "open_results", "score"]
