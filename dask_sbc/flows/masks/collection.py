"""Filling a masks store from sources whose number of masks is not known beforehand.

First each task writes its masks to part files, and a checkpoint that lists them. Then one task for each chunk of the
store's array copies that chunk's masks from the part files.
"""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from dask_sbc.batching import batched_by_weight, up_to
from dask_sbc.cluster.runner import ItemPlan, Job, Subtask, read_checkpoint, run_job, write_checkpoint
from dask_sbc.cluster.tasks import Work, each, map_items
from dask_sbc.engine.executor import Call
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.inputs import Inputs
from dask_sbc.media.source import Source
from dask_sbc.shapes.packed import pack, unpack
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.shapes import (
    MaskCollection,
    MaskOrigin,
    Masks,
    MasksManifest,
    finish_replacing,
    origin_tables,
    read_origins,
    replace_arrays,
    shape_text,
)
from dask_sbc.store.writer import writing

MaskStream = Iterator[tuple[np.ndarray, MaskOrigin]]
MAX_GRID = 2**22
_PARTS = "parts"
_PART_PIXELS, _PART_MASKS = 2**24, 2**14


class MaskReader(NamedTuple):
    """Reads some of a source's masks. `key` is a hash of all that decides them, and `load` its fraction of a task."""

    source: Source
    key: str
    read: Callable[[], MaskStream]
    load: float = 1


class MasksRequest(NamedTuple):
    """What a command puts into a store. `key` is a hash of its sources and `rules`, and `if_empty` an error message."""

    command: str
    key: str
    rules: object
    inputs: Inputs
    readers: Callable[[Job], Iterable[MaskReader]]
    if_empty: str


class _PartRows(NamedTuple):
    """Consecutive masks of one source, in the rows from `start` to `stop` of the part file `part`."""

    source: str
    shape: tuple[int, ...]
    part: str
    start: int
    stop: int


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) not in (2, 3) or min(shape) < 1 or math.prod(shape) > MAX_GRID:
        raise SbcError(f"--shape must be HxW or TxHxW, of 1 to {MAX_GRID:,} pixels, not {shape_text(shape)}")
    return tuple(map(int, shape))


def write_masks(request: MasksRequest, folder: Folder, overwrite: bool) -> Masks:
    """Fill the store, unless it is current. Old masks stay readable until the new ones are complete."""
    with writing(folder, MasksManifest()) as writer:
        manifest, inputs = writer.manifest, request.inputs
        if manifest.collection and manifest.collection.key != request.key and not overwrite:
            raise SbcError(f"{folder}: holds masks of other sources or settings; pass --overwrite, or another output")
        is_current = bool(manifest.collection) and not (overwrite or manifest.failed)
        settings, sees = {"rules": request.rules}, [folder.url, *(source.url for source in inputs.sources)]
        with run_job(
            request.command, inputs, writer, is_current=lambda _: is_current, settings=settings, sees=sees
        ) as job:
            if is_current:
                finish_replacing(writer)
            elif rows := _read_all(job, request.readers(job), folder / _PARTS):
                write = partial(_assemble, job, folder / _PARTS, rows, request.key)
                replace_arrays(writer, ["masks", "origins"], write, has_old=manifest.collection is not None)
            else:
                raise SbcError(next(iter(job.failed.values()), request.if_empty))
        folder.remove(_PARTS)
    return Masks(folder.url)


def _read_all(job: Job, readers: Iterable[MaskReader], parts: Folder) -> list[_PartRows]:
    """Write the part files, and list their rows in the readers' order. A source with a failed reader is left out."""
    by_source: dict[Source, list[MaskReader]] = {}
    for reader in readers:
        by_source.setdefault(reader.source, []).append(reader)
    plans = [ItemPlan(source, source, [Subtask(one, 1 / len(own)) for one in own]) for source, own in by_source.items()]
    work, found = Work(lambda batch: Call("masks", _write_parts, batch, parts)), {}
    for source, results in job.map("Reading masks", work, plans, batches=up_to(1, attrgetter("load"))):
        found[source] = list(chain(*results))
        job.done(source)
    return [rows for source in by_source for rows in found.get(source, ())]


def _write_parts(readers: list[MaskReader], parts: Folder) -> list[list[_PartRows] | SbcError]:
    """Write a batch's masks to shared part files, and return each reader's rows or error.

    The readers share a checkpoint, which lists the rows of those that succeeded. A later run skips these.
    """
    checkpoint = parts / f"{key_of([reader.key for reader in readers])}.json"
    stored = attempt(read_checkpoint, dict[str, list[_PartRows]], Subtask(readers, checkpoint=checkpoint))
    rows = {} if isinstance(stored, SbcError) else stored
    errors: dict[str, SbcError] = {}

    def stream() -> Iterator[tuple[str, np.ndarray, MaskOrigin]]:
        for reader in (reader for reader in readers if reader.key not in rows):
            rows[reader.key] = []
            try:
                yield from ((reader.key, *found) for found in reader.read())
            except SbcError as error:
                errors[reader.key] = SbcError(str(error))

    for shape, alike in groupby(stream(), lambda one: one[1].shape):
        for batch in batched_by_weight(alike, lambda one: max(one[1].size, _PART_PIXELS / _PART_MASKS), _PART_PIXELS):
            (keys, masks, origins), part = zip(*batch, strict=True), f"{uuid.uuid4().hex}.npz"
            parts.write_tables(part, {"words": pack(np.stack(masks)), **origin_tables(origins)})
            for key in set(keys):
                start = keys.index(key)
                rows[key].append(_PartRows(origins[start].source, shape, part, start, start + keys.count(key)))
    write_checkpoint(checkpoint, {key: own for key, own in rows.items() if key not in errors})
    return [errors.get(reader.key, rows[reader.key]) for reader in readers]


def _assemble(job: Job, parts: Folder, rows: list[_PartRows], key: str, folder: Folder) -> dict[str, object]:
    """Write the masks and origins in these rows of the part files to `folder`, and return the manifest's fields."""
    first = rows[0]
    if other := next((one for one in rows if one.shape != first.shape), None):
        raise SbcError(
            f"{other.source}: is {shape_text(other.shape)}, and {first.source} is {shape_text(first.shape)}; "
            "bring them to one size with --shape"
        )
    collection = MaskCollection(key, sum(one.stop - one.start for one in rows), first.shape)
    array = collection.array_in(folder)
    each_mask = ((one.part, row) for one in rows for row in range(one.start, one.stop))
    chunks = enumerate(batched_by_weight(each_mask, lambda _: 1, array.rows_per_chunk))
    job.run.begin("Writing masks", collection.count)
    work = each("gather-masks", _write_chunk, parts, array)
    for (_, masks), _ in map_items(job.run.client, work, chunks, blame=lambda _: f"{folder}: cannot be written"):
        job.run.advance(len(masks))
    array.write_metadata()
    return {"collection": collection, "failed": dict(job.failed)}


def _write_chunk(chunk: tuple[int, list[tuple[str, int]]], parts: Folder, array: StoredArray) -> None:
    """Write one chunk of the array and its origins, given its number and each mask's part file and row."""
    start, words, origins = chunk[0] * array.rows_per_chunk, [], []
    for part, masks in groupby(chunk[1], itemgetter(0)):
        rows = [row for _, row in masks]
        words.append(parts.read_tables(part, "words")[0][:, rows])
        origins += read_origins(parts, part, rows)
    array.write_rows(start, unpack(np.hstack(words), math.prod(array.shape[1:])).reshape(-1, *array.shape[1:]))
    array.folder.parent.write_tables(f"origins/{start}.npz", origin_tables(origins))
