"""Finding what is broken for `fit`: sources that cannot be decoded, and stored parts that cannot be read."""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial

from dask_sbc.batching import up_to
from dask_sbc.cluster.run import Run
from dask_sbc.cluster.tasks import each, map_items
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.errors import SbcError, attempt
from dask_sbc.store.arrays import children
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference_arrays import DONE, ReferenceStore

_CHUNK_STEPS, _TASK_CELLS = 256, 100_000


def find_unreadable(run: Run, grids: Sequence[CellGrid]) -> dict[str, SbcError]:
    """Read every item to its end, and name those that fail. A fit then starts over once, however many are broken."""
    chunks = (
        grid.chunk(start, min(start + _CHUNK_STEPS, grid.shape[0]))
        for grid in grids
        for start in range(0, grid.shape[0], _CHUNK_STEPS)
    )
    run.begin("Looking for broken items", sum(math.prod(grid.shape) for grid in grids))
    faults: list[tuple[Chunk, SbcError]] = []
    for chunk, _ in map_items(
        run.client,
        each("describe", partial(attempt, _decode)),
        chunks,
        batches=up_to(_TASK_CELLS, lambda chunk: math.prod(chunk.shape)),
        blame=lambda chunk: chunk.selection.source.url,
        on_error=lambda chunk, error: faults.append((chunk, error)),
    ):
        run.advance(math.prod(chunk.shape))
    # In reverse, so that each item keeps its earliest error.
    return {chunk.selection.source.name: error for chunk, error in sorted(faults, key=lambda fault: -fault[0].start)}


def _decode(chunk: Chunk) -> None:
    deque(chunk.features(), maxlen=0)


def unmark_damaged(run: Run, reference: Folder) -> None:
    """Read every reusable part of a reference, and remove the "done" marks of those that fail, so they are rebuilt.

    No data is removed, so a transient read error does no harm.
    """
    kinds = "models", "shards", "channels"
    parts = [(kind, key) for kind in kinds for key in children(reference / kind) if not key.startswith(".")]
    check = each("check", partial(attempt, _read_part), ReferenceStore(reference))

    def unmark(part: tuple[str, str], _: SbcError) -> None:
        reference.remove("/".join([*part, DONE]))

    if parts:
        list(run.map("Checking what is stored", check, parts, on_error=unmark))


def _read_part(part: tuple[str, str], store: ReferenceStore) -> None:
    kind, key = part
    if kind == "models":
        store.load_model(key)
    elif kind == "shards":
        store.load_shard(key)
        store.load(kind, key, "routes", "samples")
    else:
        store.load_channels(key)
