"""`rank`: for each query, the reference items that best compose it."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from distributed import Future

from dask_sbc.cluster.jobs import submit
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.engine.composer import runs_of_windows
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.errors import SbcError
from dask_sbc.flows.archive import pairs
from dask_sbc.flows.archive.pairs import Pose
from dask_sbc.flows.archive.queries import Matches, Search, SearchRequest, searching
from dask_sbc.flows.inputs.finding import Reading, ReadingOptions, Sources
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
    sources : path, array, Corpus, or a list or mapping of them
        The queries: files, folders, globs, arrays or a corpus. A mapping gives them names.
    reference : Reference, path or sources
        A fitted reference or its path. Anything else is fitted first, into a temporary store.
    top : int
        How many items to give for each query.
    shortlist : int, optional
        How many items to compose each query with. By default 24 more than `top`.
    mirror : bool
        As in `fit`, if the reference has to be fitted.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    pandas.DataFrame
        One row for each match: query, rank, reference, similarity (bits a cell), ges_lower and ges_upper (bits),
        mirrored, reference_class (that item's folder) and query_class (that of the query's best match).
        `attrs["failed"]` gives the cause for each query that could not be read.

    Examples
    --------
    >>> import numpy as np
    >>> import dask_sbc as sbc
    >>> a, b = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)
    >>> sbc.rank({"like b": np.roll(b, 8, axis=1)}, {"a": a, "b": b}, top=1)[["query", "rank", "reference"]]
        query  rank reference
    0  like b     1         b
    """
    return rank_items(SearchRequest(sources, reference, mirror, Reading(**reading)), top, shortlist).table


def rank_items(request: SearchRequest, top: int, shortlist: int | None) -> Matches:
    length = top + _SHORTLIST_MARGIN if shortlist is None else shortlist
    if not 1 <= top <= length:
        raise SbcError(f"--top must be at least 1 and at most --shortlist, not {top}")
    with searching("rank", request, {"top": top, "shortlist": length}) as search:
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
    # Here a chunk's length changes the result, so the limit is fixed and not a setting.
    runs = runs_of_windows(edges, set(), math.prod(grid.shape[1:]), limit=1_000_000)
    return [grid.chunk(run[0], run[-1]) for run in runs]


def _most_similar(
    search: Search, chunks: dict[str, list[Chunk]], length: int, top: int
) -> dict[str, dict[Pose, float]]:
    """For each query, the similarity of its `top` items, best first. Adds each query's chunks to `chunks`."""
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
    found: dict[str, dict[int, list[pairs.Comparison]]] = defaultdict(lambda: defaultdict(list))
    for chunk, (informative, comparisons) in search.over(all_chunks(), start):
        name = chunk.selection.source.name
        cells[name] += informative
        for comparison in comparisons:
            found[name][comparison.pose.item].append(comparison)
        search.advance(name, 1 / len(chunks[name]))
    best = {}
    for name, by_item in found.items():
        values = dict(_over_chunks(comparisons, cells[name]) for comparisons in by_item.values())
        best[name] = {
            pose: values[pose] for pose in sorted(values, key=lambda p: (-values[p], p))[:top] if values[pose] > 0
        }
    return best


def _over_chunks(comparisons: Sequence[pairs.Comparison], cells: int) -> tuple[Pose, float]:
    """One item's best pose and similarity to a whole query. A chunk that did not shortlist it saves no bits."""
    forward = Saving(math.fsum(one.forward.bits for one in comparisons), cells)
    value, pose = max((similarity(forward, one.backward), one.pose) for one in comparisons)
    return pose, value


def _bounds(
    search: Search, chunks: dict[str, list[Chunk]], best: dict[str, dict[Pose, float]]
) -> dict[tuple[str, Pose], list[pairs.Bounds]]:
    """The bounds of GES of every chunk, for each query and each of its best items.

    Chunks are described again, since keeping them all until the best items are known would take unbounded memory.
    """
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


def _collect(
    query: pairs.DescribedChunk | SbcError, shares: Sequence[Sequence[Any]]
) -> tuple[int, list[Any]] | SbcError:
    return (
        query
        if isinstance(query, SbcError)
        else (int(query.informative.sum()), [one for share in shares for one in share])
    )
