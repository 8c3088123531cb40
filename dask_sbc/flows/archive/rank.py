"""`rank`: for each query, the reference items that best compose it."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Unpack

import numpy as np

from dask_sbc.cluster.runner import ItemPlan, Job, Subtask, run_job
from dask_sbc.cluster.tasks import each, graph_of
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.shard import Segment
from dask_sbc.engine.composer import runs_of_windows
from dask_sbc.engine.executor import Call
from dask_sbc.engine.grid import Chunk, grids_of
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.archive.catalogue import QueryChunk, catalogue_of, state_record
from dask_sbc.flows.archive.output import BOX_COLUMNS, ArchiveResult, Columns, make_table, scratch_folder
from dask_sbc.flows.inputs import Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.references import whole_or_fit
from dask_sbc.media.source import Source
from dask_sbc.media.timeline import source_seconds
from dask_sbc.retrieval.similarity import ChunkComparisons, Comparison, ItemPose, merge_chunks, similarity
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
_ITEMS_PER_TASK, _BOUNDS_PER_TASK = 16, 24
_CHUNK_CELLS = 1_000_000  # not a setting, because here a chunk's length changes the result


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
            plans = [ItemPlan(query.item.source, query, _bound_subtasks(query)) for query in ranked if query.matches]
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
    tasks, kept = math.ceil(min(length, len(items)) / _ITEMS_PER_TASK), finalists / min(length, len(items))
    skipped = defaultdict(list)
    for number, item in enumerate(items if skip_self else []):
        skipped[_identity(item.source)].append(number)

    def plans() -> Iterator[ItemPlan[_RankedQuery]]:
        probed = job.probe()
        if settings.temporal:  # against video, a picture is a clip of one frame
            probed = (source._replace(probe=source.probe._replace(is_clip=True)) for source in probed)
        for grid in grids_of(probed, settings, job.fail):
            item, edges = grid.probed.item(settings.fps), window_edges(grid.shape[0], settings.block[0])
            runs = runs_of_windows(edges, math.prod(grid.shape[1:]), _CHUNK_CELLS)
            chunks = [grid.chunk(run[0], run[-1]) for run in runs]
            subtasks = [Subtask(chunk, 1 / len(chunks)) for chunk in chunks]
            yield ItemPlan(item.source, _RankedQuery(item, chunks, []), subtasks, item.frames)

    def comparing(chunk: Chunk) -> Call:
        own = skipped[_identity(chunk.selection.source)]
        query = Call("shortlist", _shortlist, chunk, state, length, own)
        parts = [Call("compare", _compare, query, state, slice(i, None, tasks), kept) for i in range(tasks)]
        return Call("collect", _collect, parts)

    for query, chunks in job.map("Comparing", graph_of(comparing), plans()):
        matches = sorted(merge_chunks(chunks), key=lambda one: (-similarity(one.forward, one.backward), one.pose))
        job.done(query.item.source)
        yield query._replace(matches=matches[:top])


def _identity(source: Source) -> Hashable:
    """What `skip_self` recognises a source by: its URL, or for an array in memory its name and content."""
    return (source.name, source.revision) if source.kind == "memory" else source.url


def _describe(chunk: Chunk, state: ReferenceState) -> QueryChunk | SbcError:
    catalogue = catalogue_of(state)
    cells = attempt(chunk.cells, catalogue.model.encoder)
    return cells if isinstance(cells, SbcError) else catalogue.prepare_query(Segment(0, False, chunk.start, cells))


def _shortlist(
    chunk: Chunk, state: ReferenceState, length: int, skipped: list[int]
) -> tuple[QueryChunk, list[int]] | SbcError:
    query = _describe(chunk, state)
    return query if isinstance(query, SbcError) else (query, catalogue_of(state).shortlist(query, length, skipped))


def _compare(
    shortlisted: tuple[QueryChunk, list[int]] | SbcError, state: ReferenceState, part: slice, kept: float
) -> ChunkComparisons | SbcError:
    if isinstance(shortlisted, SbcError):
        return shortlisted
    query, items = shortlisted
    return catalogue_of(state).compare(query, items[part], kept)


def _collect(parts: Sequence[ChunkComparisons]) -> ChunkComparisons | SbcError:
    if isinstance(parts[0], SbcError):  # then every part is that error
        return parts[0]
    return parts[0]._replace(comparisons=[comparison for part in parts for comparison in part.comparisons])


def _bound_subtasks(query: _RankedQuery) -> list[Subtask]:
    poses = [match.pose for match in query.matches]
    tasks = math.ceil(len(poses) / _BOUNDS_PER_TASK)
    arguments = [(chunk, poses[i::tasks]) for chunk in query.chunks for i in range(tasks)]
    return [Subtask(argument, 1 / len(arguments)) for argument in arguments]


def _bound(
    argument: tuple[Chunk, list[ItemPose]], state: ReferenceState
) -> dict[ItemPose, tuple[float, float]] | SbcError:
    chunk, poses = argument
    if isinstance(query := _describe(chunk, state), SbcError):
        return query
    return dict(zip(poses, catalogue_of(state).ges_bounds(query, poses), strict=True))


def _rows(
    query: _RankedQuery, bounds: list[dict[ItemPose, tuple[float, float]]], items: Sequence[Item], settings: Settings
) -> Iterator[tuple[object, ...]]:
    classes = [posixpath.dirname(items[match.pose.item].name) for match in query.matches]
    for place, match in enumerate(query.matches):
        item, pose = items[match.pose.item], match.pose
        ges = map(math.fsum, zip(*(part[pose] for part in bounds if pose in part), strict=True))
        scores, location = (similarity(match.forward, match.backward), *ges), _location(match, item, settings)
        yield query.item.name, place + 1, item.name, *scores, pose.mirrored, classes[place], classes[0], *location


def _location(match: Comparison, item: Item, settings: Settings) -> tuple[float, ...]:
    """Where a match lies in its item: the start and end in seconds, then x0, y0, x1 and y1 in pixels."""
    (y0, y1), (x0, x1) = cells_to_pixels(match.box[None, 1:], np.array([item.size]), settings)[0].tolist()
    if match.pose.mirrored:
        x0, x1 = item.size[1] - x1, item.size[1] - x0
    if not settings.temporal:
        return math.nan, math.nan, x0, y0, x1, y1
    first, last = match.box[0] * settings.step_seconds
    start, end = source_seconds(first, item.pauses), source_seconds(last, item.pauses, is_end=True)
    return round(float(start), 6), round(min(float(end), item.seconds), 6), x0, y0, x1, y1
