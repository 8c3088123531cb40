"""`rank`: for each query, the reference items that best compose it."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Unpack

import numpy as np
from distributed import Future

from dask_sbc.cluster.jobs import submit
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.engine.composer import runs_of_windows
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.errors import SbcError
from dask_sbc.flows.archive import pairs
from dask_sbc.flows.archive.catalogue import Pose
from dask_sbc.flows.archive.pairs import Comparison
from dask_sbc.flows.archive.queries import Matches, Search, SearchRequest, searching
from dask_sbc.flows.inputs.finding import Reading, ReadingOptions, Sources
from dask_sbc.media.source import Source
from dask_sbc.media.timeline import source_seconds
from dask_sbc.retrieval.similarity import similarity
from dask_sbc.store.extents import cells_to_pixels
from dask_sbc.store.records import Item, Settings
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
    "reference_start": float,
    "reference_end": float,
    "x0": int,
    "y0": int,
    "x1": int,
    "y1": int,
}
_SHORTLIST_MARGIN, _FINALIST_MARGIN = 24, 8
_PAIRS_PER_TASK, _BOUNDS_PER_TASK = 16, 24


class _Lengths(NamedTuple):
    """How many items are composed quickly with a query, how many of those thoroughly, and how many are given."""

    shortlist: int
    finalists: int
    top: int


def rank(
    sources: Sources,
    reference: Reference | Sources,
    *,
    top: int = 5,
    shortlist: int | None = None,
    mirror: bool = False,
    skip_self: bool = False,
    **reading: Unpack[ReadingOptions],
) -> "pd.DataFrame":
    """Find the reference items that are most like each query.

    Parameters
    ----------
    sources : path, array, Corpus, or a list or mapping of them
        The queries: files, folders, globs, arrays or a corpus. A mapping gives them names. Against videos, a query may
        be a picture, and its match is then a frame.
    reference : Reference, path or sources
        A fitted reference or its path. Anything else is fitted first, into a temporary store.
    top : int
        How many items to give for each query.
    shortlist : int, optional
        How many items to compose each query with. By default 24 more than `top`, of which a quick composition
        drops the 16 poorest.
    mirror : bool
        As in `fit`, if the reference has to be fitted.
    skip_self : bool
        Leave out the reference item that was read from the query's own file. A copy of that file still counts.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    pandas.DataFrame
        One row for each match: query, rank, reference, similarity (bits a cell), ges_lower and ges_upper (bits),
        mirrored, reference_class (that item's folder), query_class (that of the query's best match), and where in the
        item the match lies: reference_start and reference_end (seconds; NaN for images), x0, y0, x1 and y1 (pixels).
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
    request = SearchRequest(sources, reference, mirror, Reading(**reading))
    return rank_items(request, top, shortlist, skip_self).table


def rank_items(request: SearchRequest, top: int, shortlist: int | None, skip_self: bool = False) -> Matches:
    length = top + _SHORTLIST_MARGIN if shortlist is None else shortlist
    if not 1 <= top <= length:
        raise SbcError(f"--top must be at least 1 and at most --shortlist, not {top}")
    with searching("rank", request, {"top": top, "shortlist": length, "skip_self": skip_self}) as search:
        chunks: dict[str, list[Chunk]] = {}
        finalists = top + _FINALIST_MARGIN if shortlist is None else length
        best = _most_similar(search, chunks, _Lengths(length, finalists, top), skip_self)
        bounds = _bounds(search, chunks, best)
        rows, contents = [], search.reference.contents
        for query in sorted(best.keys() - search.failed.keys()):
            classes = [posixpath.dirname(contents.items[match.pose.item].name) for match in best[query]]
            for place, match in enumerate(best[query]):
                item = contents.items[match.pose.item]
                _, lowers, uppers = zip(*bounds[query, match.pose], strict=True)
                values = _similarity(match), math.fsum(lowers), math.fsum(uppers), match.pose.mirrored
                where = _in_source(match, item, contents.settings)
                rows.append([query, place + 1, item.name, *values, classes[place], classes[0], *where])
        return search.finish(rows, COLUMNS)


def _similarity(match: Comparison) -> float:
    return similarity(match.forward, match.backward)


def _in_source(match: Comparison, item: Item, settings: Settings) -> tuple[float, ...]:
    """Where a match lies in its item: the start and end in seconds, then x0, y0, x1 and y1 in pixels."""
    (y0, y1), (x0, x1) = cells_to_pixels(match.box[None, 1:], np.array([item.size]), settings)[0].tolist()
    if match.pose.mirrored:
        x0, x1 = item.size[1] - x1, item.size[1] - x0
    if not settings.temporal:
        return math.nan, math.nan, x0, y0, x1, y1
    first, last = match.box[0] * settings.step_seconds
    start, end = source_seconds(first, item.pauses), source_seconds(last, item.pauses, is_end=True)
    return round(float(start), 6), round(min(float(end), item.seconds), 6), x0, y0, x1, y1


def _identity(source: Source) -> Hashable:
    """What a query shares with itself in the reference. An array in memory has no file, so its name stands in."""
    return (source.name, source.revision) if source.kind == "memory" else source.url


def _chunks(grid: CellGrid) -> list[Chunk]:
    edges = window_edges(grid.shape[0], grid.settings.block[0])
    # Here a chunk's length changes the result, so the limit is fixed and not a setting.
    runs = runs_of_windows(edges, set(), math.prod(grid.shape[1:]), limit=1_000_000)
    return [grid.chunk(run[0], run[-1]) for run in runs]


def _most_similar(
    search: Search, chunks: dict[str, list[Chunk]], lengths: _Lengths, skip_self: bool
) -> dict[str, list[Comparison]]:
    """For each query, its `top` items, best first. Adds each query's chunks to `chunks`."""
    client, state, held = search.run.client, search.reference.state, search.reference.contents.items
    length, finalists, top = lengths
    tasks, kept = math.ceil(min(length, len(held)) / _PAIRS_PER_TASK), finalists / min(length, len(held))
    skipped = defaultdict(list)
    for number, item in enumerate(held if skip_self else []):
        skipped[_identity(item.source)].append(number)

    def all_chunks() -> Iterator[Chunk]:
        for grid in search.grids(pictures=True):
            yield from chunks.setdefault(grid.probed.source.name, _chunks(grid))

    def start(chunk: Chunk) -> Future:
        query = submit(client, "describe", pairs.describe, chunk, state)
        own = skipped[_identity(chunk.selection.source)]
        items = submit(client, "shortlist", pairs.shortlist, query, state, length, own)
        shares = [
            submit(client, "compare", pairs.compare, query, items, slice(i, None, tasks), state, kept)
            for i in range(tasks)
        ]
        return submit(client, "collect", _collect, query, shares)

    search.run.begin("Comparing", len(search.sources))
    found: dict[str, list[pairs.Findings]] = defaultdict(list)
    for chunk, findings in search.over(all_chunks(), start):
        name = chunk.selection.source.name
        found[name].append(findings)
        search.advance(name, 1 / len(chunks[name]))
    return {
        name: sorted(pairs.over_chunks(findings), key=lambda match: (-_similarity(match), match.pose))[:top]
        for name, findings in found.items()
    }


def _bounds(
    search: Search, chunks: dict[str, list[Chunk]], best: dict[str, list[Comparison]]
) -> dict[tuple[str, Pose], list[pairs.Bounds]]:
    """The bounds of GES of every chunk, for each query and each of its best items.

    Chunks are described again, since keeping them all until the best items are known would take unbounded memory.
    """
    client, state = search.run.client, search.reference.state

    def start(chunk: Chunk) -> Future:
        query = submit(client, "describe", pairs.describe, chunk, state)
        poses = [match.pose for match in best[chunk.selection.source.name]]
        tasks = math.ceil(len(poses) / _BOUNDS_PER_TASK)
        shares = [submit(client, "bound", pairs.bound, query, poses[i::tasks], state) for i in range(tasks)]
        return submit(client, "collect", _collect_bounds, query, shares)

    due = [chunk for name, items in best.items() if items and name not in search.failed for chunk in chunks[name]]
    search.run.begin("Bounding", len(due))
    bounds = defaultdict(list)
    for chunk, found in search.over(iter(due), start):
        for one in found:
            bounds[chunk.selection.source.name, one.pose].append(one)
        search.run.advance()
    return bounds


def _collect(query: pairs.Query | SbcError, shares: Sequence[list[Comparison]]) -> pairs.Findings | SbcError:
    return query if isinstance(query, SbcError) else query.findings([one for share in shares for one in share])


def _collect_bounds(
    query: pairs.Query | SbcError, shares: Sequence[list[pairs.Bounds]]
) -> list[pairs.Bounds] | SbcError:
    return query if isinstance(query, SbcError) else [one for share in shares for one in share]
