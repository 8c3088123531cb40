"""`rank`: for each query, the reference items that best compose it."""

import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Unpack

from dask_sbc.cluster.runner import ItemPlan, Job, Subtask, run_job
from dask_sbc.cluster.tasks import each
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.shard import Segment
from dask_sbc.engine.composer import runs_of_windows
from dask_sbc.engine.grid import Chunk, grids_of
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.archive.catalogue import QueryChunk, catalogue_of, own_numbers, state_record
from dask_sbc.flows.archive.output import BOX_COLUMNS, ArchiveResult, Columns, make_table, scratch_folder
from dask_sbc.flows.inputs import Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.references import whole_or_fit
from dask_sbc.media.timeline import source_seconds
from dask_sbc.retrieval.similarity import ChunkComparisons, Comparison, ItemPose, ges_bounds, merge_chunks
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.extents import cells_to_pixels
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.reference import FittedReference, Reference

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: Columns = {
    "query": str,
    "rank": int,
    "reference": str,
    **dict.fromkeys(("similarity", "ges_lower", "ges_upper"), float),
    "mirrored": bool,
    **dict.fromkeys(("reference_class", "query_class"), str),
    **dict.fromkeys(("reference_start", "reference_end"), float),
    **BOX_COLUMNS,
}
_SHORTLIST_MARGIN, _FINALIST_MARGIN = 24, 8
_ITEMS_PER_TASK = 32
_CHUNK_CELLS = 1_000_000  # not a setting, because here a chunk's length changes the result
_Bounds = dict[ItemPose, tuple[float, float]]  # of GES, for one chunk


class _RankedQuery(NamedTuple):
    """A query, its chunks, and its best matches in order."""

    item: Item
    chunks: list[Chunk]
    matches: list[Comparison]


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
        How many matches to return for each query.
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
        One row for each match: query, rank, reference, similarity (bits per cell), ges_lower and ges_upper (bits),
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
    return rank_items(sources, reference, None, top, shortlist, mirror, skip_self, **reading).table


def rank_items(
    sources: Sources,
    reference: Reference | Sources,
    file: Folder | None,
    top: int,
    shortlist: int | None,
    mirror: bool,
    skip_self: bool,
    **options: Unpack[ReadingOptions],
) -> ArchiveResult:
    """Run `rank` for a command that will write its table to `file`."""
    reading, length = Reading(**options), top + _SHORTLIST_MARGIN if shortlist is None else shortlist
    finalists = top + _FINALIST_MARGIN if shortlist is None else length
    if not 1 <= top <= length:
        raise SbcError(f"--top must be at least 1 and at most --shortlist, not {top}")
    with scratch_folder(file, COLUMNS) as scratch:
        inputs = find_inputs(sources, reading, scratch)
        fitted = whole_or_fit(reference, reading, mirror, scratch / "reference")
        state, items = fitted.state, fitted.contents.items
        settings = {"top": top, "shortlist": length, "skip_self": skip_self} | state_record(state)
        with run_job("rank", inputs, file, settings=settings, sees=[state.folder.url]) as job:
            ranked = list(_rank_queries(job, fitted, top, length, finalists, skip_self))
            # Chunks are described again, since keeping them until the best items are known takes unbounded memory.
            plans = [
                ItemPlan(query.item.source, query, _subtasks(query.chunks, len(query.matches), query.matches))
                for query in ranked
                if query.matches
            ]
            bounded = job.map("Bounding", each("bound", _bound, state), plans)
            rows = [row for query, bounds in bounded for row in _rows(query, bounds, items, fitted.contents.settings)]
            queries = {query.item.name: query.item for query in ranked if query.item.name not in job.failed}
            job.metrics.items_done = len(queries)  # without those that failed only in the second stage
    return ArchiveResult(make_table(sorted(rows), COLUMNS, job.failed), queries, {item.name: item for item in items})


def _rank_queries(
    job: Job, reference: FittedReference, top: int, length: int, finalists: int, skip_self: bool
) -> Iterator[_RankedQuery]:
    """Compose each chunk quickly with a shortlist of `length` items, and thoroughly with the best `finalists`."""
    state, items, settings = reference.state, reference.contents.items, reference.contents.settings
    length, skipped = min(length, len(items)), own_numbers(items if skip_self else [])

    def plans() -> Iterator[ItemPlan[_RankedQuery]]:
        probed = job.probe()
        if settings.temporal:  # against video, a picture is a clip of one frame
            probed = (source._replace(probe=source.probe._replace(is_clip=True)) for source in probed)
        for grid in grids_of(probed, settings, job.fail):
            item, edges = grid.probed.item(settings.fps), window_edges(grid.shape[0], settings.block[0])
            runs = runs_of_windows(edges, math.prod(grid.shape[1:]), _CHUNK_CELLS)
            chunks = [grid.chunk(run[0], run[-1]) for run in runs]
            subtasks = _subtasks(chunks, length, skipped(item))
            yield ItemPlan(item.source, _RankedQuery(item, chunks, []), subtasks, item.frames)

    for query, chunks in job.map("Comparing", each("compare", _compare, state, length, finalists / length), plans()):
        matches = sorted(merge_chunks(chunks), key=lambda one: (-one.similarity, one.pose))
        job.done(query.item.source)
        yield query._replace(matches=matches[:top])


def _subtasks(chunks: Sequence[Chunk], count: int, argument: object) -> list[Subtask]:
    """A subtask (chunk, slice of the items, `argument`) for each chunk and each part of a list of `count` items."""
    parts = math.ceil(count / _ITEMS_PER_TASK)
    tasks = [(chunk, slice(first, None, parts), argument) for chunk in chunks for first in range(parts)]
    return [Subtask(task, 1 / len(tasks)) for task in tasks]


def _describe(chunk: Chunk, state: ReferenceState) -> QueryChunk | SbcError:
    catalogue = catalogue_of(state)
    cells = attempt(chunk.cells, catalogue.model.encoder)
    return cells if isinstance(cells, SbcError) else catalogue.prepare_query(Segment(0, False, chunk.start, cells))


def _compare(
    task: tuple[Chunk, slice, list[int]], state: ReferenceState, length: int, kept: float
) -> ChunkComparisons | SbcError:
    (chunk, part, skipped), catalogue = task, catalogue_of(state)
    if isinstance(query := _describe(chunk, state), SbcError):
        return query
    return catalogue.compare(query, catalogue.shortlist(query, length, skipped)[part], kept)


def _bound(task: tuple[Chunk, slice, list[Comparison]], state: ReferenceState) -> _Bounds | SbcError:
    (chunk, part, matches), catalogue = task, catalogue_of(state)
    if isinstance(query := _describe(chunk, state), SbcError):
        return query
    poses = [match.pose for match in matches[part]]
    indexes = (catalogue.index_of_pose(pose, query) for pose in poses)
    bounds = ges_bounds(query.segment, indexes, catalogue.model.null, catalogue.settings.block)
    return dict(zip(poses, bounds, strict=True))


def _rows(
    query: _RankedQuery, bounds: list[_Bounds], items: Sequence[Item], settings: Settings
) -> Iterator[tuple[object, ...]]:
    classes = [posixpath.dirname(items[match.pose.item].name) for match in query.matches]
    for place, match in enumerate(query.matches):
        item, pose = items[match.pose.item], match.pose
        ges = map(math.fsum, zip(*(part[pose] for part in bounds if pose in part), strict=True))
        scores, location = (match.similarity, *ges), _location(match, item, settings)
        yield query.item.name, place + 1, item.name, *scores, pose.mirrored, classes[place], classes[0], *location


def _location(match: Comparison, item: Item, settings: Settings) -> tuple[float, ...]:
    """Where a match lies in its item: the start and end in seconds, then x0, y0, x1 and y1 in pixels."""
    (y0, y1), (x0, x1) = cells_to_pixels(match.box[None, 1:], item.size, settings, match.pose.mirrored)[0].tolist()
    if not settings.temporal:
        return math.nan, math.nan, x0, y0, x1, y1
    first, last = match.box[0] * settings.step_seconds
    start, end = source_seconds(first, item.pauses), source_seconds(last, item.pauses, is_end=True)
    return round(float(start), 6), round(min(float(end), item.seconds), 6), x0, y0, x1, y1
