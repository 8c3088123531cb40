"""Making the thumbnails and keys of an archive's items on the cluster, unless the cache has them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import msgspec

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run
from dask_sbc.engine.sources import Fail
from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.flows.copies.footage import Excerpt, Footage, StoredCells
from dask_sbc.flows.inputs.probing import probe_all
from dask_sbc.media.source import Source
from dask_sbc.retrieval.copies.fingerprints import source_keys
from dask_sbc.retrieval.copies.thumbnails import Thumbnails
from dask_sbc.store import thumbnails as stored
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import Placed
from dask_sbc.store.manifest import key_of
from dask_sbc.store.reference import Snapshot
from dask_sbc.store.thumbnails import METHOD, PART_STEPS, Entry

logger = logging.getLogger(__name__)
T = TypeVar("T")
_BATCH_FRAMES, _PICTURE_FRAMES = 256, 16


class _Part(NamedTuple):
    entry: Entry
    number: int
    material: Excerpt | StoredCells


def in_batches(frames: Callable[[T], int]) -> Callable[[Iterable[T]], Iterator[list[T]]]:
    """What groups pictures and short clips into jobs that are worth a task."""

    def batches(jobs: Iterable[T]) -> Iterator[list[T]]:
        batch, total = [], 0
        for job in jobs:
            batch.append(job)
            if (total := total + max(frames(job), _PICTURE_FRAMES)) >= _BATCH_FRAMES:
                yield batch
                batch, total = [], 0
        if batch:
            yield batch

    return batches


def footage_of(run: Run, sources: Iterable[Source], fps: float, fail: Fail) -> Iterator[Footage]:
    for probed in probe_all(run, sources, fail):
        if isinstance(footage := attempt(Footage, probed, fps), SbcError):
            fail(probed.source, footage)
        else:
            yield footage


def enter_sources(run: Run, sources: Sequence[Source], fps: float, cache: Folder, fail: Fail) -> list[Entry]:
    """The entries of the sources that can be read, in their order. One without a clock runs at `fps`."""
    known = stored.load_entries(cache)
    keys = {source.name: key_of(replace(source, name=""), fps) for source in sources}
    new = [source for source in sources if keys[source.name] not in known]

    def described() -> Iterator[tuple[Entry, Footage]]:
        for footage in footage_of(run, new, fps, fail):
            source = footage.probed.source
            yield (
                Entry(footage.item, key_of(METHOD, footage.item.digest, source.hints, footage.clock), footage.clock),
                footage,
            )

    run.begin("Making thumbnails", len(new))
    made = {keys[entry.item.name]: entry for entry in _make(run, described(), cache, fail)}
    if made:
        stored.save_entries(cache, known := known | made)
    held = ((source, known[keys[source.name]]) for source in sources if keys[source.name] in known)
    return [entry._replace(item=msgspec.structs.replace(entry.item, source=source)) for source, entry in held]


def enter_reference(run: Run, reference: Snapshot, cache: Folder) -> list[Entry]:
    """An entry for each video of a reference: from its file, or from its cells if the file has gone or changed."""
    contents, folder = reference.contents, reference.state.folder
    sources = [item.source for item in contents.items]
    read = {one.item.name: one for one in enter_sources(run, sources, contents.settings.fps, cache, lambda *_: None)}
    read = {
        item.name: read[item.name]
        for item in contents.items
        if item.name in read and read[item.name].item.digest == item.digest
    }
    lost: dict[int, list[Placed]] = {}
    for placed in contents.placed():
        if placed.segment.is_plain and contents.items[placed.segment.item].name not in read:
            lost.setdefault(placed.segment.item, []).append(placed)

    def described() -> Iterator[tuple[Entry, StoredCells]]:
        for number, segments in lost.items():
            item = contents.items[number]
            cells = StoredCells(folder, contents.model, contents.settings, item.size, segments)
            yield Entry(item, key_of(METHOD, item.digest, item.source.hints, contents.settings), cells.clock), cells

    def fail(_: Source, error: SbcError) -> None:
        raise error

    if lost:
        logger.warning(
            "%s: has %s whose file has gone or changed, such as %s; copies are sought in the stored cells, "
            "which can miss small figures",
            *(folder, counted(len(lost), "item"), contents.items[min(lost)].source.url),
        )
        run.begin("Making thumbnails", len(lost))
        read |= {entry.item.name: entry for entry in _make(run, described(), cache, fail)}
    return [read[item.name] for item in contents.items]


def _make(
    run: Run, described: Iterable[tuple[Entry, Footage | StoredCells]], cache: Folder, fail: Fail
) -> Iterator[Entry]:
    """Make each entry's parts, and yield the entry with its counts once it has them all."""
    counts: dict[str, dict[int, int]] = {}

    def parts() -> Iterator[_Part]:
        for entry, whole in described:
            for number in range(_parts_of(entry)):
                yield _Part(entry, number, whole.around(_steps_of(entry, number)))

    for (entry, number, _), count in map_items(
        run.client,
        each("thumbnails", _make_part, cache),
        parts(),
        batches=in_batches(lambda part: 2 * len(_steps_of(part.entry, part.number))),
        blame=lambda part: part.entry.item.source.url,
        on_error=lambda part, error: fail(part.entry.item.source, error),
    ):
        counts.setdefault(entry.item.name, {})[number] = count
        run.advance(1 / _parts_of(entry))
        if len(counts[entry.item.name]) == _parts_of(entry):
            yield entry._replace(counts=tuple(count for _, count in sorted(counts.pop(entry.item.name).items())))


def _parts_of(entry: Entry) -> int:
    return -(-entry.clock.steps // PART_STEPS)


def _steps_of(entry: Entry, part: int) -> range:
    return range(entry.clock.steps)[part * PART_STEPS : (part + 1) * PART_STEPS]


def _make_part(part: _Part, cache: Folder) -> int | SbcError:
    """Store a part's thumbnails and keys, and give the number of keys."""
    entry, number, material = part
    if stored.has_part(cache, entry.key, number):
        return len(stored.load_keys(cache, entry.key, number).steps)
    steps = _steps_of(entry, number)
    if isinstance(pictures := attempt(material.thumbnails, entry.clock, steps), SbcError):
        return pictures
    keys = source_keys(Thumbnails(pictures, *entry.clock[2:]), is_still=entry.item.frames == 1)
    stored.save_part(cache, entry.key, number, pictures, keys._replace(steps=keys.steps + steps.start))
    return len(keys.steps)
