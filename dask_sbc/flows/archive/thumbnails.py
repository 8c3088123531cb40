"""Reading items for copy detection, and the cache of their thumbnails and keys, which is filled on the cluster."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dask_sbc.batching import up_to
from dask_sbc.cluster.runner import ItemPlan, Job, Subtask
from dask_sbc.cluster.tasks import each
from dask_sbc.composition.features.video import BRIGHTNESS_PLANE
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError, attempt, blaming, counted
from dask_sbc.flows.archive.catalogue import catalogue_of
from dask_sbc.imaging.filters import LUMA
from dask_sbc.media.source import MAX_FRAMES, Source
from dask_sbc.media.timeline import Timeline, cross_fade, frame_rate
from dask_sbc.retrieval.copies.keys import SourceKeys, source_keys
from dask_sbc.retrieval.copies.thumbnails import GreyFrames, ThumbnailGrid, UnitBox, as_bytes, to_thumbnails
from dask_sbc.retrieval.similarity import ItemPose
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item, scaled_size
from dask_sbc.store.reference import FittedReference

logger = logging.getLogger(__name__)
VERSION = 2
"""Part of every name in the cache. Raise it when thumbnails, keys or digests change, so that old ones are not read."""
PART_STEPS = 512
BACKGROUND = 0.5
"""The grey behind transparent pixels. On it, both black and white drawings show."""
_BATCH_FRAMES, _PICTURE_FRAMES = 256, 16  # in a task, and what a picture counts as
_SIDE, _PICTURE_SIDE, _MIN_SIDE = 48, 128, 16  # a thumbnail's shorter side; a query's frames have twice that
_MAX_ASPECT = 8  # a narrower picture gets a shorter side, so that its longer one is bounded
_MAX_FPS = 31
_PERIOD, _BLUR = 0.08, 0.45  # in seconds, and in periods
_SECTION_SECONDS, _SECTION_FRAMES, _SECTION_OVERLAP = 20, 200, 0.15
_STEPS_AT_ONCE = 64
_CELL_BLUR, _STEP_BLUR = 0.71, 0.435  # of stored cells, in cells and in time steps
_HALF_STEP_BLUR = math.sqrt(_STEP_BLUR**2 + 3 / 16)  # mixing two steps as 3 to 1 adds this variance


class ThumbnailEntry(NamedTuple):
    """An item whose thumbnails are cached under `key`, in parts of PART_STEPS with `counts` keys each."""

    item: Item
    key: str
    grid: ThumbnailGrid
    counts: tuple[int, ...] = ()

    @property
    def is_still(self) -> bool:
        return self.item.frames == 1


def part_file(cache: Folder, key: str, part: int) -> Folder:
    """The file that holds one part's thumbnails, as "pictures", and the fields of its `SourceKeys`."""
    return cache / f"thumbnails/{key[:2]}/{key}-{part}.npz"


def load_keys(file: Folder) -> SourceKeys:
    return SourceKeys(*file.read_tables("", *SourceKeys._fields))


def to_grey(rgb: np.ndarray) -> np.ndarray:
    """The luma of a frame of uint8 or uint16, as float32 from 0 to 255."""
    return np.asarray(rgb @ (np.array(LUMA, np.float32) * np.float32(255 / np.iinfo(rgb.dtype).max)))


class SourceSection(NamedTuple):
    """Consecutive frames of a source from number `first` on, at a constant `fps`."""

    selection: FrameSelection
    first: int
    fps: float

    @property
    def frames(self) -> int:
        return int(self.selection.repeats.sum())

    @property
    def seconds(self) -> tuple[float, float]:
        return self.first / self.fps, (self.first + self.frames) / self.fps

    def read(self) -> GreyFrames:
        grey = [as_bytes(to_grey(rgb)) for rgb in self.selection.read(BACKGROUND)]
        return GreyFrames(np.stack(grey), (self.first + np.arange(len(grey) + 1)) / self.fps)

    def thumbnails(self, grid: ThumbnailGrid, steps: range) -> np.ndarray:
        frames, times = self.read(), grid.start + np.array(steps) * grid.period
        batches = (frames.at(batch, grid.blur) for batch in np.array_split(times, -(-len(times) // _STEPS_AT_ONCE)))
        return np.concatenate([as_bytes(to_thumbnails(batch, UnitBox(), grid.size)) for batch in batches])


class ResampledSource:
    """A source as small frames at a constant rate, and its `entry`. One without timestamps runs at `fps`."""

    def __init__(self, probed: ProbedSource, fps: float) -> None:
        self.probed, item, rate = probed, probed.item(fps), frame_rate(times := probed.times(fps))
        self._timeline = Timeline(times, rate / math.ceil(rate / _MAX_FPS), 0, item.pauses)
        self._frames = 1 if item.frames == 1 else self._timeline.working_frames
        if self._frames > MAX_FRAMES:
            raise SbcError(f"{probed.source.url}: its footage lasts past the limit of {MAX_FRAMES:,} frames")
        side, size = _PICTURE_SIDE if item.frames == 1 else _SIDE, item.size
        side = max(1, min(side, _MAX_ASPECT * side * min(size) // max(size)))
        self._frame_size = scaled_size(size, min(2 * side, probed.probe.side))
        side = min(side, max(probed.probe.side // 2, min(probed.probe.side, _MIN_SIDE)))
        period = max(_PERIOD, 1 / self._timeline.fps)
        steps = math.floor((self._frames - 0.5) / self._timeline.fps / period) + 1
        grid = ThumbnailGrid(steps, scaled_size(size, side), 0.0, period, _BLUR * period)
        self.entry = ThumbnailEntry(item, key_of(VERSION, item.digest, item.source.hints, grid), grid)

    def sections(self) -> list[SourceSection]:
        """The sections in which a query is searched. They overlap, so that a copy that is cut by one is still found."""
        length = max(_SECTION_SECONDS * self._timeline.fps, _SECTION_FRAMES)
        edges = np.linspace(0, self._frames, math.ceil(self._frames / length) + 1).round().astype(int).tolist()
        return [self._section(start - round(_SECTION_OVERLAP * length), stop) for start, stop in pairwise(edges)]

    def thumbnail_reader(self, steps: range) -> Callable[[], np.ndarray]:
        """A function that makes these thumbnails on a worker."""
        per_step = self.entry.grid.period * self._timeline.fps
        section = self._section(math.floor((steps.start - 2) * per_step), math.ceil((steps.stop + 2) * per_step))
        return partial(section.thumbnails, self.entry.grid, steps)

    def _section(self, start: int, stop: int) -> SourceSection:
        numbers = np.arange(max(start, 0), min(stop, self._frames))
        selection = FrameSelection.of(self.probed, self._timeline.shown_at(numbers), self._frame_size)
        return SourceSection(selection, int(numbers[0]), self._timeline.fps)


class _StoredItem:
    """A reference item whose file has gone. Its stored cells hold a coarse copy of its brightness.

    A copy's evidence is summed over thumbnails, so a time step that lasts twice their usual period gives two. They are
    interpolated linearly, which also damps the fast motion that such steps alias.
    """

    def __init__(self, state: ReferenceState, number: int, item: Item) -> None:
        catalogue = catalogue_of(state)
        self._state, self._segments, settings = state, catalogue.by_pose[ItemPose(number, False)], catalogue.settings
        last, step = catalogue.segments[self._segments[-1]], settings.step_seconds
        self._per_step, blur = (2, _HALF_STEP_BLUR) if step > 1.5 * _PERIOD else (1, _STEP_BLUR)
        size, period = scaled_size(item.size, min(_SIDE, *last.shape[1:])), step / self._per_step
        start = 0.5 / settings.fps - (step - period) / 2
        grid = ThumbnailGrid(last.stop * self._per_step, size, start, period, blur * step)
        self.entry = ThumbnailEntry(item, key_of(VERSION, item.digest, item.source.hints, settings, grid), grid)
        height, width = np.multiply(last.shape[1:], settings.descriptor.stride) / settings.working_size(item.size)
        self._box = UnitBox(0, height, 0, width)  # the last cells overhang the edge

    def thumbnail_reader(self, steps: range) -> Callable[[], np.ndarray]:
        return partial(self._thumbnails, steps)

    def _thumbnails(self, steps: range) -> np.ndarray:
        last = self.entry.grid.steps // self._per_step - 1
        times = np.clip((np.array(steps) + 0.5) / self._per_step - 0.5, 0, last)  # in stored time steps
        stored = range(int(times[0]), math.ceil(times[-1]) + 1)
        return as_bytes(np.stack(list(cross_fade(iter(self._brightness(stored)), times - stored.start))))

    def _brightness(self, steps: range) -> np.ndarray:
        """The grey levels of these stored time steps, at the size of thumbnails."""
        catalogue, parts = catalogue_of(self._state), []
        for number in self._segments:
            if catalogue.segments[number].start < steps.stop and steps.start < catalogue.segments[number].stop:
                grey = 128 + 255 * catalogue.model.encoder.decode(catalogue.read(number, steps).cells, BRIGHTNESS_PLANE)
                parts.append(to_thumbnails(grey, self._box, self.entry.grid.size, _CELL_BLUR))
        return np.concatenate(parts)


class _ThumbnailTask(NamedTuple):
    entry: ThumbnailEntry
    steps: range
    read: Callable[[], np.ndarray]
    file: Folder


def batched_by_frames(frames: Callable[[Any], int]) -> Callable[[Iterable[Any]], Iterator[list[Any]]]:
    """The `batches` of `Job.map` that put short clips and pictures together. `frames` counts those of one task."""
    return up_to(_BATCH_FRAMES, lambda task: max(frames(task), _PICTURE_FRAMES))


def resample(job: Job, sources: Iterable[Source], fps: float) -> Iterator[ResampledSource]:
    """Probe sources lazily. Those that cannot be used fail."""
    for probed in job.probe(sources):
        if isinstance(resampled := attempt(ResampledSource, probed, fps), SbcError):
            job.fail(probed.source, resampled)
        else:
            yield resampled


def source_thumbnails(job: Job, fps: float, cache: Folder) -> list[ThumbnailEntry]:
    """Cache the thumbnails of a job's sources, and return the entries of those that can be read, in their order."""
    listing = cache / f"entries-{VERSION}.json"  # the complete items, by a hash of their URL, revision and options
    with blaming(listing, "be read, it is damaged; delete it", msgspec.DecodeError):
        known = msgspec.json.decode(listing.read("") if listing.exists() else "{}", type=dict[str, ThumbnailEntry])
    keys = {source.name: key_of(replace(source, name=""), fps) for source in job.sources}
    new = [source for source in job.sources if keys[source.name] not in known]
    if made := _fill_cache(job, resample(job, new, fps), len(new), cache):
        known |= {keys[name]: entry for name, entry in made.items()}
        listing.write("", msgspec.json.encode(known))
    found = ((source, known[keys[source.name]]) for source in job.sources if keys[source.name] in known)
    return [entry._replace(item=msgspec.structs.replace(entry.item, source=source)) for source, entry in found]


def reference_thumbnails(job: Job, reference: FittedReference, cache: Folder) -> list[ThumbnailEntry]:
    """An entry for each video of a reference: from its file, or from its cells if the file has gone or changed."""
    state, items, settings = reference.state, reference.contents.items, reference.contents.settings
    read = source_thumbnails(job.subjob([item.source for item in items]), settings.fps, cache)
    digests = {item.name: item.digest for item in items}
    entries = {entry.item.name: entry for entry in read if digests[entry.item.name] in entry.item.digests}
    if lost := [number for number, item in enumerate(items) if item.name not in entries]:
        url = items[lost[0]].source.url
        if not reference.contents.is_whole:
            raise SbcError(
                f"{url}: has gone or changed, and {state.folder} keeps only part of its footage; "
                "fit it with --max-size none"
            )
        logger.warning(
            "%s: has %s whose file has gone or changed, such as %s; copies are sought in the stored cells, "
            "which can miss small figures",
            *(state.folder, counted(len(lost), "item"), url),
        )
        stored = (_StoredItem(state, number, items[number]) for number in lost)
        entries |= _fill_cache(job := job.subjob([]), stored, len(lost), cache)
        for cause in job.failed.values():
            raise SbcError(cause)
    return [entries[item.name] for item in items]


def _fill_cache(
    job: Job, items: Iterable[ResampledSource | _StoredItem], total: int, cache: Folder
) -> dict[str, ThumbnailEntry]:
    """Make the parts of each item's entry, once for identical files. Returns the complete entries by name."""
    entries, firsts = [], dict[str, ThumbnailEntry]()

    def plans() -> Iterator[ItemPlan[str]]:
        for item in items:
            entries.append(entry := item.entry)
            if firsts.setdefault(entry.key, entry) is entry:
                yield ItemPlan(entry.item.source, entry.key, _subtasks(item, cache))
            else:
                job.run.advance()

    work, batches = each("thumbnails", _make_part), batched_by_frames(lambda task: 2 * len(task.steps))
    counts = dict(job.map("Making thumbnails", work, plans(), total=total, batches=batches, restore=_count_keys))
    for entry in entries:
        if entry.key not in counts:
            job.fail(entry.item.source, SbcError(job.failed[firsts[entry.key].item.name]))
    return {one.item.name: one._replace(counts=tuple(counts[one.key])) for one in entries if one.key in counts}


def _subtasks(item: ResampledSource | _StoredItem, cache: Folder) -> Iterator[Subtask]:
    entry, length = item.entry, item.entry.grid.steps
    for part, start in enumerate(range(0, length, PART_STEPS)):
        steps, file = range(start, min(start + PART_STEPS, length)), part_file(cache, entry.key, part)
        yield Subtask(_ThumbnailTask(entry, steps, item.thumbnail_reader(steps), file), len(steps) / length, file)


def _count_keys(subtask: Subtask) -> int:
    return len(load_keys(subtask.argument.file).steps)


def _make_part(task: _ThumbnailTask) -> int | SbcError:
    """Store the thumbnails and keys of one part, and return the number of keys."""
    if isinstance(pictures := attempt(task.read), SbcError):
        return pictures
    keys = source_keys(pictures, task.entry.grid.period, task.entry.is_still)
    task.file.write_tables("", {**keys._asdict(), "steps": keys.steps + task.steps.start, "pictures": pictures})
    return len(keys.steps)
