"""Filling a masks store from jobs whose number of masks is not known beforehand.

Each job writes its masks to part files, which an interrupted run reuses. Then one task for each chunk of the store's
array copies that chunk's masks from the part files.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from dask_sbc.cluster.jobs import Work, graph_of, map_items, submit
from dask_sbc.cluster.run import Run, record_idle_run, running
from dask_sbc.errors import SbcError, blaming
from dask_sbc.shapes.packed import pack, unpack
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.masks import (
    Collection,
    Masks,
    MasksManifest,
    Origin,
    mask_array,
    origin_tables,
    read_origins,
    shape_text,
)
from dask_sbc.store.writer import Writer, writing

MAX_GRID = 2**22
_PARTS = "parts"
_PART_PIXELS, _PART_MASKS = 2**24, 2**14


class Partition(Protocol):
    """Some of one source's masks. If any partition of a source fails, the whole source is left out."""

    @property
    def name(self) -> str:
        """The source's name."""

    @property
    def key(self) -> str:
        """A hash of everything that decides its masks."""

    def masks(self) -> Iterator[tuple[np.ndarray, Origin]]: ...


Job = Sequence[Partition]


class _MaskRows(msgspec.Struct, frozen=True):
    """`count` consecutive masks of one source, from row `start` of the part file `part`."""

    source: str
    shape: tuple[int, ...]
    part: str
    start: int
    count: int


class _JobResult(msgspec.Struct):
    """Where a job put its masks, and the error of each source that failed. It is stored under these field names."""

    stretches: list[_MaskRows] = []
    failed: dict[str, str] = {}


class Request(NamedTuple):
    """What `collect` is to put into a store.

    `key` is a hash of the sources and settings. `jobs` lists the work, and adds the errors of unusable sources to the
    dict that it is given. `if_empty` is the error if no mask is found. `settings` go into the run's record, and `sees`
    are the URLs that workers must be able to read.
    """

    command: str
    key: str
    jobs: Callable[[Run, dict[str, str]], Iterable[Job]]
    if_empty: str
    settings: dict[str, object]
    sees: Sequence[str]


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) not in (2, 3) or min(shape) < 1 or math.prod(shape) > MAX_GRID:
        raise SbcError(f"--shape must be HxW or TxHxW, of 1 to {MAX_GRID:,} pixels, not {shape_text(shape)}")
    return tuple(map(int, shape))


def collect(request: Request, folder: Folder, overwrite: bool) -> Masks:
    """Run the request's jobs and write their masks to the store, unless it already holds them.

    With `overwrite`, the old masks are kept until all the new ones have been read.
    """
    with writing(folder, MasksManifest()) as writer:
        held = writer.manifest.collection
        if held is not None and held.key != request.key and not overwrite:
            raise SbcError(f"{folder}: holds masks of other sources or settings; pass --overwrite, or another output")
        if held is None or overwrite or writer.manifest.failed:
            sees = [folder.url, *request.sees]
            with running(request.command, output=folder, settings=request.settings, sees=sees) as run:
                failed: dict[str, str] = {}
                row_ranges = _run_jobs(run, list(request.jobs(run, failed)), folder / _PARTS, failed)
                for cause in failed.values():
                    run.fail(cause)
                if not row_ranges:
                    raise SbcError(next(iter(failed.values()), request.if_empty))
                _assemble(run, writer, Collection(request.key, *_extent(row_ranges)), row_ranges)
                run.metrics.items_done = len({rows.source for rows in row_ranges})
            writer.manifest.failed = failed
            writer.commit()
        else:
            record_idle_run(request.command, folder, request.settings, len(set(request.sees)))
        folder.remove(_PARTS)
    return Masks(folder.url)


def _run_jobs(run: Run, jobs: list[Job], parts: Folder, failed: dict[str, str]) -> list[_MaskRows]:
    run.begin("Reading masks", sum(map(len, jobs)))
    places = {id(partition): place for place, partition in enumerate(chain.from_iterable(jobs))}
    found: dict[int, list[_MaskRows]] = {}
    for partition, result in map_items(
        run.client,
        Work(lambda client, job: submit(client, "masks", _results_by_partition, job, parts)),
        chain.from_iterable(jobs),
        batches=lambda _: map(list, jobs),
        blame=lambda partition: partition.name,
        on_error=lambda partition, crash: failed.update({partition.name: str(crash)}),
    ):
        found[places[id(partition)]] = result.stretches
        failed.update(result.failed)
        run.advance()
    return [rows for place in sorted(found) for rows in found[place] if rows.source not in failed]


def _results_by_partition(job: Job, parts: Folder) -> list[_JobResult]:
    """One result for each partition. A job's masks are stored together, so the first result covers them all."""
    return [_run_job(job, parts), *(_JobResult() for _ in job[1:])]


def _run_job(job: Job, parts: Folder) -> _JobResult:
    key = key_of([partition.key for partition in job])
    if parts.exists(f"{key}.json"):
        with blaming(parts / f"{key}.json", "be read, it is damaged", msgspec.DecodeError):
            return msgspec.json.decode(parts.read(f"{key}.json"), type=_JobResult)
    result = _JobResult()
    for number, batch in enumerate(_batches(_masks_of(job, result.failed))):
        masks, origins = zip(*batch, strict=True)
        part = f"{key}-{number}.npz"
        parts.write_tables(part, {"words": pack(np.stack(masks)), **origin_tables(origins)})
        edges = [i for i in range(len(batch) + 1) if i in (0, len(batch)) or origins[i].source != origins[i - 1].source]
        result.stretches += [
            _MaskRows(origins[start].source, masks[0].shape, part, start, stop - start)
            for start, stop in pairwise(edges)
        ]
    if not result.failed:
        parts.write(f"{key}.json", msgspec.json.encode(result))
    return result


def _masks_of(job: Job, failed: dict[str, str]) -> Iterator[tuple[np.ndarray, Origin]]:
    for partition in job:
        try:
            yield from partition.masks()
        except SbcError as error:
            failed[partition.name] = str(error)


def _batches(masks: Iterable[tuple[np.ndarray, Origin]]) -> Iterator[list[tuple[np.ndarray, Origin]]]:
    batch: list[tuple[np.ndarray, Origin]] = []
    for mask, origin in masks:
        if batch and (mask.shape != batch[0][0].shape or len(batch) >= min(_PART_MASKS, _PART_PIXELS / mask.size)):
            yield batch
            batch = []
        batch.append((mask, origin))
    if batch:
        yield batch


def _extent(row_ranges: list[_MaskRows]) -> tuple[int, tuple[int, ...]]:
    """The number of masks and their shape, which must be the same for all."""
    first = row_ranges[0]
    if other := next((rows for rows in row_ranges if rows.shape != first.shape), None):
        raise SbcError(
            f"{other.source}: is {shape_text(other.shape)}, and {first.source} is {shape_text(first.shape)}; "
            "bring them to one size with --shape"
        )
    return sum(rows.count for rows in row_ranges), first.shape


def _assemble(run: Run, writer: Writer[MasksManifest], collection: Collection, row_ranges: list[_MaskRows]) -> None:
    folder, array = writer.folder, mask_array(writer.folder, collection)
    writer.manifest.collection = None
    writer.commit()
    folder.remove("masks")
    folder.remove("origins")
    run.begin("Writing masks", collection.count)
    for (_, rows), _ in map_items(
        run.client,
        graph_of(lambda chunk: submit(run.client, "gather-masks", _write_chunk, folder, array, *chunk)),
        _chunks(row_ranges, array.rows_per_chunk),
        blame=lambda _: f"{folder}: cannot be written",
    ):
        run.advance(sum(len(taken) for _, taken in rows))
    array.write_metadata()
    writer.manifest.collection = collection


def _chunks(row_ranges: list[_MaskRows], size: int) -> Iterator[tuple[int, list[tuple[str, range]]]]:
    """For each chunk of `size` masks, the number of its first mask and the rows that it takes from each part file."""
    edges = [0, *accumulate(rows.count for rows in row_ranges)]
    for start in range(0, edges[-1], size):
        rows = []
        for i in range(bisect_right(edges, start) - 1, min(len(row_ranges), bisect_right(edges, start + size - 1))):
            whole = range(row_ranges[i].start, row_ranges[i].start + row_ranges[i].count)
            rows.append((row_ranges[i].part, whole[max(0, start - edges[i]) : start + size - edges[i]]))
        yield start, rows


def _write_chunk(folder: Folder, array: StoredArray, start: int, rows: list[tuple[str, range]]) -> None:
    by_part: dict[str, list[int]] = {}
    for part, taken in rows:
        by_part.setdefault(part, []).extend(taken)
    words, origins = [], []
    for part, numbers in by_part.items():
        words.append((folder / _PARTS).read_tables(part, "words")[0][:, numbers])
        origins += read_origins(folder / _PARTS, part, numbers)
    array.write_rows(start, unpack(np.hstack(words), math.prod(array.shape[1:])).reshape(-1, *array.shape[1:]))
    folder.write_tables(f"origins/{start}.npz", origin_tables(origins))
