"""From composed windows to packs, with only what is to be kept of them."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from distributed import Client, Future

from dask_sbc.cluster.jobs import submit
from dask_sbc.engine.composer import Composed
from dask_sbc.store.extents import tracks_above
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.packs import SHARD_CELLS, Pack, Packed, write_shard
from dask_sbc.store.parts import PARTS, Part, PartFiles, Written
from dask_sbc.store.records import Item, Settings

_AROUND_SECONDS = 1.0
_MOST_PICTURES, _MOST_CELLS, _LONGEST_WAIT = 1024, SHARD_CELLS // 4, 15.0
Runs = tuple[tuple[int, int], ...]


class Packing(NamedTuple):
    """An item with the result `key`. With `kept_above`, only its events at that threshold are to be kept."""

    results: Folder
    key: str
    item: Item
    grid: tuple[int, int, int]
    settings: Settings
    kept_above: float | None

    @property
    def parts(self) -> Folder:
        return self.results / PARTS / self.key

    def files(self, windows: Mapping[int, Written], *held: Part) -> PartFiles:
        names, depth = {start: one.part for start, one in windows.items()}, self.settings.block[0]
        return PartFiles(self.item.name, self.parts, self.grid, depth, names, {part.name: part for part in held})

    def pack(self, windows: Mapping[int, Written]) -> Pack:
        key, regions = key_of([self.key], self.kept_above), max(one.regions for one in windows.values())
        return Pack.of_video(key, self.files(windows), regions, self.settings.has_channels)


class Kept(NamedTuple):
    """What became of a run of windows. A picture comes back as its `part`, and a whole video is `packed` already."""

    windows: dict[int, Written]
    part: Part | None = None
    packed: Packed | None = None


@dataclass(frozen=True)
class KeepRun:
    """Runs on the worker that has composed the windows of which `steps` is the STEP table."""

    packing: Packing
    steps: np.ndarray

    def __call__(self, composed: Iterable[Composed]) -> Kept:
        packing, part = self.packing, Part.of(composed, self.steps)
        windows = part.windows()
        if packing.grid[0] == 1:
            return Kept(windows, part)
        if len(self.steps) < packing.grid[0]:
            part.write(packing.parts)
            return Kept(windows)
        files, pack = packing.files(windows, part), packing.pack(windows)
        kept = _to_keep(packing, files)
        return Kept(windows, packed=_first([_pack(kept, packing, files, pack, shard) for shard in pack.shards()]))


def submit_packing(client: Client, packing: Packing, windows: Mapping[int, Written]) -> Future:
    """A future of the place of a video all of whose `windows` are in parts. Each shard is a task."""
    files, pack = packing.files(windows), packing.pack(windows)
    kept = submit(client, "events", _to_keep, packing, files) if packing.kept_above else ()
    shards = []
    for shard in pack.shards():
        own = packing.files({start: windows[start] for start in files.edges[shard.start : shard.stop]})
        shards.append(submit(client, "pack", _pack, kept, packing, own, pack, shard))
    return submit(client, "pack", _first, shards)


def _first(places: Sequence[Packed]) -> Packed:
    return places[0]


def _pack(kept: Runs, packing: Packing, files: PartFiles, pack: Pack, shard: range) -> Packed:
    packed = Packed(pack, 0, packing.kept_above, kept)
    write_shard(packing.results, pack, shard, [(files, packed)])
    return packed


def _to_keep(packing: Packing, files: PartFiles) -> Runs:
    """The windows that hold an event or lie close to one, and that of the peak if it is flagged."""
    if packing.kept_above is None or float(files.steps["peak"].max()) <= packing.kept_above:
        return ()
    edges, around = np.array(files.edges), math.ceil(_AROUND_SECONDS / packing.settings.step_seconds)
    spans = [track.box[0] for track in tracks_above(packing.kept_above, files, packing.item, packing.settings)]
    is_kept = np.zeros(len(edges) - 1, np.bool_)
    for start, stop in spans or [files.steps["peak"].argmax() + np.arange(2)]:
        is_kept |= (edges[:-1] < stop + around) & (edges[1:] > start - around)
    changes = edges[np.diff(is_kept, prepend=False, append=False)].tolist()
    return tuple(zip(changes[::2], changes[1::2], strict=True))


class WaitingPictures:
    """Pictures that wait on the client, compressed, for enough others to fill a pack."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Packing, Part]] = {}
        self._plane, self._since = (0, 0), 0.0

    def has_room_for(self, packing: Packing) -> bool:
        """All take the room of the largest."""
        plane = np.maximum(self._plane, packing.grid[1:])
        return len(self._waiting) < _MOST_PICTURES and (len(self._waiting) + 1) * int(plane.prod()) <= _MOST_CELLS

    def have_waited_long(self) -> bool:
        return bool(self._waiting) and time.monotonic() - self._since > _LONGEST_WAIT

    def add(self, packing: Packing, part: Part) -> None:
        self._since = self._since if self._waiting else time.monotonic()
        self._plane = max(self._plane[0], packing.grid[1]), max(self._plane[1], packing.grid[2])
        self._waiting[packing.item.name] = packing, part

    def pack(self) -> dict[str, Packed]:
        """Write them, and return the place of each."""
        if not self._waiting:
            return {}
        packings, parts = zip(*(self._waiting[name] for name in sorted(self._waiting)), strict=True)
        files = [packing.files(part.windows(), part) for packing, part in zip(packings, parts, strict=True)]
        above, regions = packings[0].kept_above, max(int(part.counts[0]) for part in parts)
        key = key_of([packing.key for packing in packings], above)
        pack = Pack.of_pictures(key, files, regions, packings[0].settings.has_channels)
        flagged = (above is not None and float(part.steps["peak"][0]) > above for part in parts)
        places = [Packed(pack, first, above, ((0, 1),) * is_flagged) for first, is_flagged in enumerate(flagged)]
        write_shard(packings[0].results, pack, range(len(files)), list(zip(files, places, strict=True)))
        self._waiting, self._plane = {}, (0, 0)
        return {one.name: place for one, place in zip(files, places, strict=True)}
