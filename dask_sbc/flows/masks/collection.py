"""Filling a masks store from jobs whose yield is not known beforehand.

Each job leaves its masks in parts of its own, which a later run finds again. Then one task for each chunk of the
array gathers that chunk from the parts.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from dask_sbc.cluster.jobs import Work, graph_of, map_items, submit
from dask_sbc.errors import SbcError, blaming
from dask_sbc.monitoring.run import Run, record_idle_run, running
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
    """Some of a source's masks. If any portion of a source fails, the whole source is left out."""

    @property
    def name(self) -> str:
        """The source's name."""

    @property
    def key(self) -> str:
        """Names what it yields."""

    def masks(self) -> Iterator[tuple[np.ndarray, Origin]]: ...


Job = Sequence[Partition]


class _MaskRows(msgspec.Struct, frozen=True):
    """Consecutive masks of one source in one part."""

    source: str
    shape: tuple[int, ...]
    part: str
    start: int
    count: int


class _JobResult(msgspec.Struct):
    stretches: list[_MaskRows] = []
    failed: dict[str, str] = {}


class Request(NamedTuple):
    """What to collect. `jobs` may note failed sources in the dict it gets; `if_empty` is said if nothing is found.

    `settings` go into the run's record, and `sees` are the sources' URLs.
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


def collect(order: Request, folder: Folder, overwrite: bool) -> Masks:
    """A store that already holds these masks is left alone, and one that is replaced lasts until all are read."""
    with writing(folder, MasksManifest()) as writer:
        held = writer.manifest.collection
        if held is not None and held.key != order.key and not overwrite:
            raise SbcError(f"{folder}: holds masks of other sources or settings; pass --overwrite, or another output")
        if held is None or held.key != order.key or writer.manifest.failed:
            with running(order.command, output=folder, settings=order.settings, sees=[folder.url, *order.sees]) as run:
                failed: dict[str, str] = {}
                stretches = _run_jobs(run, list(order.jobs(run, failed)), folder / _PARTS, failed)
                for cause in failed.values():
                    run.fail(cause)
                if not stretches:
                    raise SbcError(next(iter(failed.values()), order.if_empty))
                _assemble(run, writer, Collection(order.key, *_extent(stretches)), stretches)
                run.metrics.items_done = len({stretch.source for stretch in stretches})
            writer.manifest.failed = failed
            writer.commit()
        else:
            record_idle_run(order.command, folder, order.settings, len(set(order.sees)))
        folder.remove(_PARTS)
    return Masks(folder.url)


def _run_jobs(run: Run, jobs: list[Job], parts: Folder, failed: dict[str, str]) -> list[_MaskRows]:
    run.begin("Reading masks", sum(map(len, jobs)))
    places = {id(partition): place for place, partition in enumerate(chain.from_iterable(jobs))}
    found: dict[int, list[_MaskRows]] = {}
    for partition, result in map_items(
        run.client,
        Work(lambda client, job: submit(client, "masks", _outcomes, job, parts)),
        chain.from_iterable(jobs),
        batches=lambda _: map(list, jobs),
        blame=lambda partition: partition.name,
        on_error=lambda partition, crash: failed.update({partition.name: str(crash)}),
    ):
        found[places[id(partition)]] = result.stretches
        failed.update(result.failed)
        run.advance()
    return [stretch for place in sorted(found) for stretch in found[place] if stretch.source not in failed]


def _outcomes(job: Job, parts: Folder) -> list[_JobResult]:
    """A job's masks are stored together, so its first partition reports for all."""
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


def _extent(stretches: list[_MaskRows]) -> tuple[int, tuple[int, ...]]:
    first = stretches[0]
    if other := next((stretch for stretch in stretches if stretch.shape != first.shape), None):
        raise SbcError(
            f"{other.source}: is {shape_text(other.shape)}, and {first.source} is {shape_text(first.shape)}; "
            "bring them to one size with --shape"
        )
    return sum(stretch.count for stretch in stretches), first.shape


def _assemble(run: Run, writer: Writer[MasksManifest], collection: Collection, stretches: list[_MaskRows]) -> None:
    folder, array = writer.folder, mask_array(writer.folder, collection)
    writer.manifest.collection = None
    writer.commit()
    folder.remove("masks")
    folder.remove("origins")
    run.begin("Writing masks", collection.count)
    for (_, rows), _ in map_items(
        run.client,
        graph_of(lambda chunk: submit(run.client, "gather-masks", _write_chunk, folder, array, *chunk)),
        _chunks(stretches, array.rows_per_chunk),
        blame=lambda _: f"{folder}: cannot be written",
    ):
        run.advance(sum(len(taken) for _, taken in rows))
    array.write_metadata()
    writer.manifest.collection = collection


def _chunks(stretches: list[_MaskRows], size: int) -> Iterator[tuple[int, list[tuple[str, range]]]]:
    """Each chunk's first mask, and the rows that it takes from each part."""
    edges = [0, *accumulate(stretch.count for stretch in stretches)]
    for start in range(0, edges[-1], size):
        rows = []
        for i in range(bisect_right(edges, start) - 1, min(len(stretches), bisect_right(edges, start + size - 1))):
            whole = range(stretches[i].start, stretches[i].start + stretches[i].count)
            rows.append((stretches[i].part, whole[max(0, start - edges[i]) : start + size - edges[i]]))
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
