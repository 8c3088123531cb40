"""`rank`: for each query, the reference items that best compose it."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from distributed import Future

from dask_sbc.cluster.jobs import submit
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.errors import SbcError
from dask_sbc.flows.archive import pairs
from dask_sbc.flows.archive.pairs import Pose
from dask_sbc.flows.archive.queries import Call, Matches, Search, searching
from dask_sbc.flows.inputs.finding import Reading, ReadingOptions, Sources
from dask_sbc.flows.scoring.graph import runs_of_windows
from dask_sbc.retrieval.similarity import Saving, similarity
from dask_sbc.store.reference import Reference

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: dict[str, type] = {
    "query": str,
    "rank": int,
    "reference": str,
    "similarity": float,
    "ges_lower": float,
    "ges_upper": float,
    "mirrored": bool,
    "reference_class": str,
    "query_class": str,
}
_SHORTLIST_MARGIN = 24
_PAIRS_PER_TASK = 8


def rank(
    sources: Sources,
    reference: Reference | Sources,
    *,
    top: int = 5,
    shortlist: int | None = None,
    mirror: bool = False,
    **reading: Unpack[ReadingOptions],
) -> "pd.DataFrame":
    """Find the reference items that are most like each query.

    Parameters
    ----------
    sources
        Files, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    reference
        A fitted reference or its path. Any other source is fitted on the way.
    top
        How many items to give for each query.
    shortlist
        How many items to compose each query with. By default 24 more than `top`.
    mirror
        As in `fit`, for a reference that is fitted on the way.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    DataFrame
        query, rank, reference, similarity (bits a cell), ges_lower, ges_upper, mirrored, reference_class (that
        item's folder) and query_class (that of the query's best match). `attrs["failed"]` gives the cause for each
        query that could not be read.
    """
    return rank_items(Call(sources, reference, mirror, Reading(**reading)), top, shortlist).table


def rank_items(call: Call, top: int, shortlist: int | None) -> Matches:
    length = top + _SHORTLIST_MARGIN if shortlist is None else shortlist
    if not 1 <= top <= length:
        raise SbcError(f"--top must be at least 1 and at most --shortlist, not {top}")
    with searching("rank", call, {"top": top, "shortlist": length}) as search:
        chunks: dict[str, list[Chunk]] = {}
        best = _most_similar(search, chunks, length, top)
        bounds = _bounds(search, chunks, best)
        rows, names = [], [item.name for item in search.reference.contents.items]
        for query in sorted(best.keys() - search.failed.keys()):
            classes = [posixpath.dirname(names[pose.item]) for pose in best[query]]
            for place, (pose, value) in enumerate(best[query].items()):
                _, lowers, uppers = zip(*bounds[query, pose], strict=True)
                values = value, math.fsum(lowers), math.fsum(uppers)
                rows.append([query, place + 1, names[pose.item], *values, pose.mirrored, classes[place], classes[0]])
        return search.finish(rows, COLUMNS)


def _chunks(grid: CellGrid) -> list[Chunk]:
    edges = window_edges(grid.shape[0], grid.settings.block[0])
    # Unlike a span, a passage's length changes its result, so it is no setting.
    runs = runs_of_windows(edges, set(), math.prod(grid.shape[1:]), limit=1_000_000)
    return [grid.chunk(run[0], run[-1]) for run in runs]


def _most_similar(
    search: Search, chunks: dict[str, list[Chunk]], length: int, top: int
) -> dict[str, dict[Pose, float]]:
    """For each query, the similarity of its best items in order. Fills `passages` on the way."""
    client, state = search.run.client, search.reference.state
    tasks = math.ceil(min(length, len(search.reference.contents.items)) / _PAIRS_PER_TASK)

    def all_chunks() -> Iterator[Chunk]:
        for grid in search.grids():
            yield from chunks.setdefault(grid.probed.source.name, _chunks(grid))

    def start(chunk: Chunk) -> Future:
        query = submit(client, "describe", pairs.describe, chunk, state)
        items = submit(client, "shortlist", pairs.shortlist, query, state, length)
        shares = [
            submit(client, "compare", pairs.compare, query, items, slice(i, None, tasks), state) for i in range(tasks)
        ]
        return submit(client, "collect", _collect, query, shares)

    search.run.begin("Comparing", len(search.sources))
    cells: Counter[str] = Counter()
    found: dict[str, dict[int, list[pairs.Likeness]]] = defaultdict(lambda: defaultdict(list))
    for chunk, (informative, likenesses) in search.over(all_chunks(), start):
        name = chunk.selection.source.name
        cells[name] += informative
        for likeness in likenesses:
            found[name][likeness.pose.item].append(likeness)
        search.run.advance(1 / len(chunks[name]))
    best = {}
    for name, by_item in found.items():
        values = dict(_over_chunks(likenesses, cells[name]) for likenesses in by_item.values())
        best[name] = {
            pose: values[pose] for pose in sorted(values, key=lambda p: (-values[p], p))[:top] if values[pose] > 0
        }
    return best


def _over_chunks(likenesses: Sequence[pairs.Likeness], cells: int) -> tuple[Pose, float]:
    """A passage that did not shortlist the item counts as unexplained by it."""
    forward = Saving(math.fsum(one.forward.bits for one in likenesses), cells)
    value, pose = max((similarity(forward, one.backward), one.pose) for one in likenesses)
    return pose, value


def _bounds(
    search: Search, chunks: dict[str, list[Chunk]], best: dict[str, dict[Pose, float]]
) -> dict[tuple[str, Pose], list[pairs.Bounds]]:
    """Each passage is described again. Keeping them all until the best items are known would have no bound."""
    client, state = search.run.client, search.reference.state

    def start(chunk: Chunk) -> Future:
        query, items = (
            submit(client, "describe", pairs.describe, chunk, state),
            list(best[chunk.selection.source.name]),
        )
        batches = [items[i : i + _PAIRS_PER_TASK] for i in range(0, len(items), _PAIRS_PER_TASK)]
        shares = [submit(client, "bound", pairs.bound, query, batch, state) for batch in batches]
        return submit(client, "collect", _collect, query, shares)

    due = [chunk for name, items in best.items() if items and name not in search.failed for chunk in chunks[name]]
    search.run.begin("Bounding", len(due))
    bounds = defaultdict(list)
    for chunk, (_, found) in search.over(iter(due), start):
        for one in found:
            bounds[chunk.selection.source.name, one.pose].append(one)
        search.run.advance()
    return bounds


def _collect(query: pairs.Described | SbcError, shares: Sequence[Sequence[Any]]) -> tuple[int, list[Any]] | SbcError:
    return (
        query
        if isinstance(query, SbcError)
        else (int(query.informative.sum()), [one for share in shares for one in share])
    )
