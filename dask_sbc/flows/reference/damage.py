"""Finding the damaged parts of a reference, so that `fit --overwrite` builds them again and reuses the others."""

from collections.abc import Callable

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run
from dask_sbc.errors import SbcError, attempt
from dask_sbc.store.folder import Folder
from dask_sbc.store.hierarchy import children
from dask_sbc.store.observations import read_observation_through
from dask_sbc.store.shards import load_model, load_routes, load_samples, load_shard

_READERS: dict[str, list[Callable[[Folder, str], object]]] = {
    "models": [load_model],
    "shards": [load_shard, load_routes, load_samples],
    "observations": [read_observation_through],
}


def unmark_damaged(run: Run, reference: Folder) -> None:
    """Read every stored part, and take the marks that say "done" off those that fail.

    No data is removed, so the reference is none the worse if a read has failed only in passing.
    """
    parts = [(kind, key) for kind in _READERS for key in children(reference / kind) if not key.startswith(".")]
    if not parts:
        return
    run.begin("Checking what is stored", len(parts))

    def unmark(part: tuple[str, str], _: SbcError) -> None:
        folder = reference / "/".join(part)
        for name in folder.names():
            if name.endswith("done"):
                folder.remove(name)
        run.advance()

    for _ in map_items(run.client, each("check", _damage, reference), parts, on_error=unmark):
        run.advance()


def _damage(part: tuple[str, str], reference: Folder) -> SbcError | None:
    kind, key = part
    outcomes = (attempt(read, reference, key) for read in _READERS[kind])
    return next((outcome for outcome in outcomes if isinstance(outcome, SbcError)), None)
