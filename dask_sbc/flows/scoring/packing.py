"""Writing composed items into packs, the sharded arrays of a results store."""

import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from distributed import Client, Future

from dask_sbc.cluster.tasks import WorkerCrash, result_of, submit
from dask_sbc.engine.composer import ComposedWindow
from dask_sbc.engine.executor import Call
from dask_sbc.errors import SbcError
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.extents import EventSearch
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.packs import SHARD_CELLS, Pack, PackSlot, write_shard
from dask_sbc.store.parts import PARTS, PartFiles, ResultPart
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.rules import Rules

_EVENT_MARGIN_SECONDS = 1.0
_MAX_PICTURES, _MAX_CELLS, _MAX_WAIT_SECONDS = 1024, SHARD_CELLS // 4, 15.0
Intervals = tuple[tuple[int, int], ...]


class RunResult(NamedTuple):
    """What the client learns of a run of windows that ends at the time step `stop`.

    `totals` are those of its `ResultPart`, and `max_regions` is the most in any window. A picture also sends its
    `part`, and a video that is a single run is `packed` already.
    """

    stop: int
    totals: np.ndarray
    max_regions: int
    part: ResultPart | None = None
    packed: PackSlot | None = None

    @classmethod
    def of(cls, part: ResultPart) -> "RunResult":
        return cls(int(part.edges[-1]), part.totals, int(part.counts.max()))


class ResultSpec(NamedTuple):
    """Where and how an item's result is stored. `key` names the result, and `state` the reference's state.

    With `kept_above`, maps and regions are stored only around the events at that threshold.
    """

    results: Folder
    key: str
    state: ReferenceState
    item: Item
    start_time: datetime | None
    grid: tuple[int, int, int]
    settings: Settings
    kept_above: float | None
    rules: Rules

    @property
    def parts(self) -> Folder:
        return self.results / PARTS / self.key

    @property
    def keeping(self) -> tuple[object, ...]:
        """All that decides which maps are stored."""
        if self.kept_above and self.rules.rules:
            return self.kept_above, self.rules, self.start_time
        return (self.kept_above,)

    def files(self, bounds: Sequence[int]) -> PartFiles:
        return PartFiles(self.item, self.settings, self.parts, self.grid, self.settings.causes, bounds)

    def in_memory(self, part: ResultPart) -> PartFiles:
        """The files of an item that is all in one part."""
        return replace(self.files([0, self.grid[0]]), cached={0: part})

    def video_pack(self, files: PartFiles, max_regions: int) -> Pack:
        return Pack.of_video(key_of([(self.key, self.item.digest)], *self.keeping), files, max_regions)


def store_run(spec: ResultSpec, steps: np.ndarray, windows: Iterable[ComposedWindow]) -> RunResult:
    """Store the windows that a worker has just composed, whose STEP table is `steps`."""
    part = ResultPart.of(windows, steps)
    result = RunResult.of(part)
    if spec.grid[0] == 1:
        return result._replace(part=part)
    if len(steps) < spec.grid[0]:
        part.write(spec.parts)
        return result
    files = spec.in_memory(part)
    kept, pack = _kept_intervals(spec, files), spec.video_pack(files, result.max_regions)
    slots = [_pack_shard(kept, spec, files, pack, shard) for shard in pack.shards()]
    return result._replace(packed=slots[0])


class ComposedItem(NamedTuple):
    """An item with the results of all its runs, in order."""

    spec: ResultSpec
    runs: list[RunResult]


class Packer:
    """Packs composed items while others are being composed, and calls `on_packed` with the place or error of each.

    A video is packed on the cluster. Pictures wait on the client, compressed, until they fill a pack or a few seconds
    have passed.
    """

    def __init__(self, client: Client, on_packed: Callable[[ComposedItem, PackSlot | SbcError], None]) -> None:
        self._client, self._on_packed = client, on_packed
        self._videos: dict[Future, ComposedItem] = {}
        self._pictures: list[tuple[ComposedItem, ResultPart]] = []
        self._largest_grid, self._deadline = np.ones(3, int), math.inf

    def add(self, item: ComposedItem) -> None:
        first = item.runs[0]
        if first.packed is not None:
            self._on_packed(item, first.packed)
        elif first.part is None:
            self._videos[submit(self._client, _packing(item))] = item
        else:
            # Each picture in a pack is padded to the size of the largest.
            count = len(self._pictures) + 1
            if count > _MAX_PICTURES or count * np.maximum(self._largest_grid, item.spec.grid).prod() > _MAX_CELLS:
                self._pack_pictures()
            self._pictures.append((item, first.part))
            self._largest_grid = np.maximum(self._largest_grid, item.spec.grid)
            self._deadline = min(self._deadline, time.monotonic() + _MAX_WAIT_SECONDS)

    def poll(self, wait: bool = False) -> None:
        """Report the videos that are packed, or with `wait` all of them, and pack the pictures that are overdue."""
        for future in [future for future in self._videos if wait or future.done()]:
            try:
                packed = result_of(future)
            except WorkerCrash as crash:
                packed = crash
            self._on_packed(self._videos.pop(future), packed)
        if time.monotonic() > self._deadline:
            self._pack_pictures()

    def close(self) -> None:
        """Pack the pictures that wait, and give up the videos, whose parts the next run resumes from."""
        for future in self._videos:
            future.release()
        self._pack_pictures()

    def _pack_pictures(self) -> None:
        if not self._pictures:
            return
        items, parts = zip(*sorted(self._pictures, key=lambda picture: picture[0].spec.item.name), strict=True)
        files = [item.spec.in_memory(part) for item, part in zip(items, parts, strict=True)]
        common, max_regions = items[0].spec, max(item.runs[0].max_regions for item in items)
        key = key_of([(item.spec.key, item.spec.item.digest) for item in items], *common.keeping)
        pack = Pack.of_pictures(key, files, max_regions)
        places = [
            PackSlot(pack, number, common.kept_above, ((0, 1),) if _is_flagged(common, one) else ())
            for number, one in enumerate(files)
        ]
        write_shard(common.results, pack, range(len(files)), list(zip(files, places, strict=True)))
        self._pictures, self._largest_grid, self._deadline = [], np.ones(3, int), math.inf
        for item, place in zip(items, places, strict=True):
            self._on_packed(item, place)


def _packing(item: ComposedItem) -> Call:
    """Pack a video from its parts, with one task for each shard. The result is its `PackSlot`."""
    spec, bounds = item.spec, [0, *(run.stop for run in item.runs)]
    files = spec.files(bounds)
    pack = spec.video_pack(files, max(run.max_regions for run in item.runs))
    kept = Call("events", _kept_intervals, spec, files) if spec.kept_above else ()
    shards = []
    for shard in pack.shards():
        first, last = bisect_right(bounds, files.edges[shard.start]) - 1, bisect_left(bounds, files.edges[shard.stop])
        shards.append(Call("pack", _pack_shard, kept, spec, spec.files(bounds[first : last + 1]), pack, shard))
    return Call("pack", itemgetter(0), shards)


def _pack_shard(kept: Intervals, spec: ResultSpec, files: PartFiles, pack: Pack, shard: range) -> PackSlot:
    packed = PackSlot(pack, 0, spec.kept_above, kept)
    write_shard(spec.results, pack, shard, [(files, packed)])
    return packed


def _is_flagged(spec: ResultSpec, files: PartFiles) -> bool:
    lowest = min([spec.kept_above or math.inf, *(rule.threshold or math.inf for rule in spec.rules.rules)])
    return spec.kept_above is not None and float(files.steps["peak"].max()) > lowest


def _kept_intervals(spec: ResultSpec, files: PartFiles) -> Intervals:
    """The whole windows near an event, or near the peak of a flagged video without events, for --keep events."""
    if spec.kept_above is None or not (spec.rules.rules or _is_flagged(spec, files)):
        return ()
    edges, margin = np.array(files.edges), math.ceil(_EVENT_MARGIN_SECONDS / spec.settings.step_seconds)
    search = EventSearch(files, spec.kept_above, spec.rules, spec.start_time)
    spans, peak = [track.box[0] for _, track in search.found()], files.steps["peak"].argmax() + np.arange(2)
    is_kept = np.zeros(len(edges) - 1, np.bool_)
    for start, stop in spans or [peak] * (not spec.rules.rules):
        is_kept |= (edges[:-1] < stop + margin) & (edges[1:] > start - margin)
    changes = edges[np.diff(is_kept, prepend=False, append=False)].tolist()
    return tuple(zip(changes[::2], changes[1::2], strict=True))
