"""Filling a masks store from jobs whose yield is not known beforehand.

Each job leaves its masks in parts of its own, which a later run finds again. Then one task for each chunk of the
array gathers that chunk from the parts.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from dask_sbc.cluster.jobs import Crash, run_jobs, submit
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


class Portion(Protocol):
    """Some of a source's masks. If any portion of a source fails, the whole source is left out."""

    @property
    def name(self) -> str:
        """The source's name."""

    @property
    def key(self) -> str:
        """Names what it yields."""

    def masks(self) -> Iterator[tuple[np.ndarray, Origin]]: ...


Job = Sequence[Portion]


class _Stretch(msgspec.Struct, frozen=True):
    """Consecutive masks of one source in one part."""

    source: str
    shape: tuple[int, ...]
    part: str
    start: int
    count: int


class _Harvest(msgspec.Struct):
    stretches: list[_Stretch] = []
    failed: dict[str, str] = {}


class Order(NamedTuple):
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


def collect(order: Order, folder: Folder, overwrite: bool) -> Masks:
    """A store that already holds these masks is left alone, and one that is replaced lasts until all are read."""
    with writing(folder, MasksManifest()) as writer:
        held = writer.manifest.collection
        if held is not None and held.key != order.key and not overwrite:
            raise SbcError(f"{folder}: holds masks of other sources or settings; pass --overwrite, or another output")
        if held is None or held.key != order.key or writer.manifest.failed:
            with running(order.command, output=folder, settings=order.settings, sees=[folder.url, *order.sees]) as run:
                failed: dict[str, str] = {}
                stretches = _harvest_all(run, list(order.jobs(run, failed)), folder / _PARTS, failed)
                for cause in failed.values():
                    run.fail(cause)
                if not stretches:
                    raise SbcError(next(iter(failed.values()), order.if_empty))
                _assemble(run, writer, Collection(order.key, *_extent(stretches)), stretches)
                run.figures.items_done = len({stretch.source for stretch in stretches})
            writer.manifest.failed = failed
            writer.commit()
        else:
            record_idle_run(order.command, folder, order.settings, len(set(order.sees)))
        folder.remove(_PARTS)
    return Masks(folder.url)


def _harvest_all(run: Run, jobs: list[Job], parts: Folder, failed: dict[str, str]) -> list[_Stretch]:
    run.begin("Reading masks", sum(map(len, jobs)))
    found: dict[tuple[int, int], list[_Stretch]] = {}
    for (number, offset, job), harvest in run_jobs(
        run.client,
        ((number, 0, job) for number, job in enumerate(jobs)),
        lambda placed: submit(run.client, "masks", _harvest, placed[2], parts),
        lambda placed: [(placed[0], i, [portion]) for i, portion in enumerate(placed[2])],
    ):
        if isinstance(harvest, Crash):
            harvest = _Harvest([], {job[0].name: f"{job[0].name}: {harvest}"})
        found[number, offset] = harvest.stretches
        failed.update(harvest.failed)
        run.advance(len(job))
    return [stretch for place in sorted(found) for stretch in found[place] if stretch.source not in failed]


def _harvest(job: Job, parts: Folder) -> _Harvest:
    key = key_of([portion.key for portion in job])
    if parts.exists(f"{key}.json"):
        with blaming(parts / f"{key}.json", "be read, it is damaged", msgspec.DecodeError):
            return msgspec.json.decode(parts.read(f"{key}.json"), type=_Harvest)
    harvest = _Harvest()
    for number, batch in enumerate(_batches(_masks_of(job, harvest.failed))):
        masks, origins = zip(*batch, strict=True)
        part = f"{key}-{number}.npz"
        parts.write_tables(part, {"words": pack(np.stack(masks)), **origin_tables(origins)})
        edges = [i for i in range(len(batch) + 1) if i in (0, len(batch)) or origins[i].source != origins[i - 1].source]
        harvest.stretches += [
            _Stretch(origins[start].source, masks[0].shape, part, start, stop - start)
            for start, stop in pairwise(edges)
        ]
    if not harvest.failed:
        parts.write(f"{key}.json", msgspec.json.encode(harvest))
    return harvest


def _masks_of(job: Job, failed: dict[str, str]) -> Iterator[tuple[np.ndarray, Origin]]:
    for portion in job:
        try:
            yield from portion.masks()
        except SbcError as error:
            failed[portion.name] = str(error)


def _batches(masks: Iterable[tuple[np.ndarray, Origin]]) -> Iterator[list[tuple[np.ndarray, Origin]]]:
    batch: list[tuple[np.ndarray, Origin]] = []
    for mask, origin in masks:
        if batch and (mask.shape != batch[0][0].shape or len(batch) >= min(_PART_MASKS, _PART_PIXELS / mask.size)):
            yield batch
            batch = []
        batch.append((mask, origin))
    if batch:
        yield batch


def _extent(stretches: list[_Stretch]) -> tuple[int, tuple[int, ...]]:
    first = stretches[0]
    if other := next((stretch for stretch in stretches if stretch.shape != first.shape), None):
        raise SbcError(
            f"{other.source}: is {shape_text(other.shape)}, and {first.source} is {shape_text(first.shape)}; "
            "bring them to one size with --shape"
        )
    return sum(stretch.count for stretch in stretches), first.shape


def _assemble(run: Run, writer: Writer[MasksManifest], collection: Collection, stretches: list[_Stretch]) -> None:
    folder, array = writer.folder, mask_array(writer.folder, collection)
    writer.manifest.collection = None
    writer.commit()
    folder.remove("masks")
    folder.remove("origins")
    run.begin("Writing masks", collection.count)
    for (_, rows), error in run_jobs(
        run.client,
        _chunks(stretches, array.rows_per_chunk),
        lambda chunk: submit(run.client, "gather-masks", _write_chunk, folder, array, *chunk),
    ):
        if error is not None:
            raise SbcError(f"{folder}: cannot be written: {error}")
        run.advance(sum(len(taken) for _, taken in rows))
    array.write_metadata()
    writer.manifest.collection = collection


def _chunks(stretches: list[_Stretch], size: int) -> Iterator[tuple[int, list[tuple[str, range]]]]:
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
