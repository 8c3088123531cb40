"""The copy search of `reuse` and `duplicates` on the cluster: index an archive's keys, then search with each query."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.cluster.run import Run
from dask_sbc.cluster.runner import ItemPlan, Job, Subtask, read_checkpoint, write_checkpoint
from dask_sbc.cluster.tasks import each, map_items
from dask_sbc.composition.index import KeyIndex
from dask_sbc.config import setting
from dask_sbc.engine.cache import remembered
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.archive import thumbnails
from dask_sbc.flows.archive.catalogue import own_numbers
from dask_sbc.flows.archive.thumbnails import PART_STEPS, SourceSection, ThumbnailEntry, load_keys, part_file
from dask_sbc.flows.worker_cache import cached
from dask_sbc.media.source import Source
from dask_sbc.media.timeline import source_seconds
from dask_sbc.retrieval.copies.keys import KEY_BYTES
from dask_sbc.retrieval.copies.search import CopyCriteria, CopyIndex, SectionCopies, find_copies
from dask_sbc.retrieval.copies.shards import ROW, ShardedKeys, index_rows, rows_by_shard, shard_centres
from dask_sbc.retrieval.copies.spans import CopiedSpan, Interval, join_spans, suppress_redundant
from dask_sbc.retrieval.copies.thumbnails import ThumbnailGrid, Thumbnails
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item

_CONTENTS, _CENTRES = "contents.json", "centres.npz"
_NOT_A_CLIP = "is an image, and reuse finds spans of video; look for it with rank"
_END_SECONDS = 0.3  # the precision of a span's ends
_SAMPLED_PARTS, _SAMPLED_KEYS = 16, 256  # for each shard
_Parts = list[tuple[int, Folder]]  # the number of a source, and the file of one of its parts


class _IndexContents(NamedTuple):
    """The cache key and the grid of each source's thumbnails, and the number of shards."""

    is_still: bool
    sources: list[tuple[str, ThumbnailGrid]]
    shards: int


class _SearchTask(NamedTuple):
    section: SourceSection
    skipped: Sequence[int]
    checkpoint: Folder


def search_copies(
    job: Job,
    queries: Sequence[Source],
    entries: Sequence[ThumbnailEntry],
    criteria: CopyCriteria,
    cache: Folder,
    scratch: Folder,
    *,
    fps: float,
    skip_self: bool,
) -> Iterator[tuple[Item, list[CopiedSpan]]]:
    """Index the entries, which are all pictures or all videos, and yield each query with its copied spans.

    A span's `source` is an index into `entries`. Queries without timestamps run at `fps`.
    """
    folder = _build_index(job.run, entries, cache, scratch)
    skipped = own_numbers(entry.item for entry in entries if skip_self)

    def plans() -> Iterator[ItemPlan[tuple[Item, list[Interval]]]]:
        for query in thumbnails.resample(job, queries, fps):
            item, source = query.entry.item, query.probed.source
            if not (query.probed.probe.is_clip or entries[0].is_still):
                label = source.name if source.kind == "memory" else source.url
                job.fail(source, SbcError(f"{label}: {_NOT_A_CLIP}"))
                continue
            sections, subtasks, own = query.sections(), [], skipped(item)
            for section in sections:
                key = key_of(item.digest, source.hints, section.seconds, own, criteria)
                file = folder / f"findings/{key[:2]}/{key}.json"
                subtasks.append(Subtask(_SearchTask(section, own, file), 1 / len(sections), file))
            yield ItemPlan(source, (item, [section.seconds for section in sections]), subtasks, item.frames)

    for (item, intervals), found in job.map(
        "Searching",
        each("find-copies", _search, folder, cache, criteria),
        plans(),
        total=len(queries),
        batches=thumbnails.batched_by_frames(lambda task: task.section.frames),
        restore=partial(read_checkpoint, SectionCopies),
    ):
        spans = [span for section in found for span in section.spans]
        if item.frames > 1:
            still = [interval for interval, section in zip(intervals, found, strict=True) if not section.has_motion]
            spans = suppress_redundant(
                span.with_rounded_speed().clipped(item.footage_seconds, entries[span.source].item.footage_seconds)
                for span in join_spans(spans, still)
            )
        job.done(item.source)
        yield item, spans


def _search(task: _SearchTask, folder: Folder, cache: Folder, criteria: CopyCriteria) -> SectionCopies | SbcError:
    if isinstance(frames := attempt(task.section.read), SbcError):
        return frames
    return write_checkpoint(task.checkpoint, find_copies(frames, _open_index(folder, cache), criteria, task.skipped))


def _build_index(run: Run, entries: Sequence[ThumbnailEntry], cache: Folder, scratch: Folder) -> Folder:
    """Build the shards that an earlier run has not left, and return their folder.

    Keys are read in batches of sources. Each batch is written sorted by shard, and a shard then reads its run of each.
    """
    parts = [(n, part, count) for n, one in enumerate(entries) for part, count in enumerate(one.counts) if count]
    batches = [
        [(source, part_file(cache, entries[source].key, part)) for source, part, _ in batch]
        for batch in batched_by_weight(parts, lambda one: one[2], setting("shard-bytes") // KEY_BYTES)
    ]
    contents = _IndexContents(entries[0].is_still, [(entry.key, entry.grid) for entry in entries], len(batches))
    folder = scratch / "indexes" / key_of(contents, list(map(len, batches)))
    folder.write(_CONTENTS, msgspec.json.encode(contents))
    if due := [number for number in range(len(batches)) if not folder.exists(f"{number}.npz")]:
        run.begin("Indexing", len(batches) + len(due))
        files = [file for batch in batches for _, file in batch]
        sample = files[:: max(1, len(files) // len(batches) // _SAMPLED_PARTS)]
        list(map_items(run.client, each("index-keys", _choose_centres, folder, len(batches)), [sample]))
        starts = np.zeros((len(batches), len(batches) + 1), np.int64)
        for (number, _), own in map_items(run.client, each("index-keys", _sort_batch, folder), enumerate(batches)):
            starts[number] = own
            run.advance()
        runs = ((number, starts[:, number : number + 2].tolist()) for number in due)
        for _ in map_items(run.client, each("index-keys", _build_shard, folder), runs):
            run.advance()
        folder.remove("batches")
    return folder


def _choose_centres(files: Sequence[Folder], folder: Folder, shards: int) -> None:
    count = -(-_SAMPLED_KEYS * shards // len(files))
    sample = [np.random.default_rng(0).choice(load_keys(file).keys, count) for file in files]
    folder.write_tables(_CENTRES, {"centres": shard_centres(np.concatenate(sample), shards)})


def _sort_batch(batch: tuple[int, _Parts], folder: Folder) -> np.ndarray:
    number, parts = batch
    (centres,) = folder.read_tables(_CENTRES, "centres")
    rows, starts = rows_by_shard(((source, load_keys(file)) for source, file in parts), centres)
    folder.write(f"batches/{number}", rows.tobytes())
    return starts * ROW.itemsize


def _build_shard(shard: tuple[int, list[list[int]]], folder: Folder) -> None:
    number, runs = shard
    data = b"".join(folder.read(f"batches/{batch}", *run) for batch, run in enumerate(runs) if run[0] < run[1])
    folder.write_tables(f"{number}.npz", index_rows(np.frombuffer(data, ROW))._asdict())


@remembered
def _open_index(folder: Folder, cache: Folder) -> CopyIndex:
    """Shards and thumbnails are loaded into the worker's bounded cache as the search asks for them."""
    contents = msgspec.json.decode(folder.read(_CONTENTS), type=_IndexContents)

    def load_shard(number: int) -> KeyIndex:
        load = partial(folder.read_tables, f"{number}.npz", *KeyIndex._fields)
        return KeyIndex(*cached((folder, number), load, lambda arrays: sum(one.nbytes for one in arrays)))

    def load_part(key: str, part: int) -> np.ndarray:
        return cached(file := part_file(cache, key, part), lambda: file.read_tables("", "pictures")[0])

    def read(key: str, start: int, stop: int) -> np.ndarray:
        firsts = range(start - start % PART_STEPS, stop, PART_STEPS)
        return np.concatenate([load_part(key, at // PART_STEPS)[max(start - at, 0) : stop - at] for at in firsts])

    sources = [Thumbnails(grid, partial(read, key)) for key, grid in contents.sources]
    centres = folder.read_tables(_CENTRES, "centres")[0] if contents.shards else np.zeros((0, KEY_BYTES), np.float32)
    timings = np.array([(grid.start, grid.period) for _, grid in contents.sources])
    return CopyIndex(contents.is_still, sources, timings, ShardedKeys(len(sources), centres, load_shard))


def span_columns(span: CopiedSpan, query: Item, source: Item) -> tuple[list[float], list[int]]:
    """A span's start and end in each item's own time, then its speed; and x0, y0, x1, y1 in the source's pixels."""
    times = *_item_times(query, span.start, span.end), *_item_times(source, span.source_start, span.source_end)
    # The edges are precise to about a hundredth, so those near the picture's are snapped to them.
    top, bottom, left, right = (round(edge) if abs(edge - round(edge)) < 0.02 else edge for edge in span.box)
    box = [round(edge * side) for edge, side in zip((left, top, right, bottom), source.size[::-1] * 2, strict=True)]
    return [*times, round(span.speed, 3)], box


def _item_times(item: Item, start: float, end: float) -> list[float]:
    """Map an interval of footage to the item's own time, which includes pauses. A pause near either end is left out."""
    for pause in item.pauses:
        if start < pause.at < end and min(pause.at - start, end - pause.at) < _END_SECONDS:
            start, end = (pause.at, end) if pause.at - start < end - pause.at else (start, pause.at)
    seconds = source_seconds(start, item.pauses), source_seconds(end, item.pauses, is_end=True)
    return [round(float(time), 3) + 0.0 for time in seconds]
