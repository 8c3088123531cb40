"""A corpus: decoded items as (t, y, x, c) volumes, with their timestamps and source sizes."""

import os
from collections.abc import Iterator, Mapping
from typing import ClassVar

import dask.array as da
import msgspec
import numpy as np

from dask_sbc.imaging.resampling import resize
from dask_sbc.media import arrays
from dask_sbc.media.source import Hints, Probe, Source, numbered_marks
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import METADATA, Folder
from dask_sbc.store.formatting import items_table
from dask_sbc.store.identity import WithItems
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.records import Item, Key, Positive
from dask_sbc.store.rows import Rows

_LOSS = "loss.txt"


class Volume(msgspec.Struct, frozen=True):
    """An item of a corpus. Its pixels are stored in the folder `items/<key>`."""

    item: Item
    key: Key


class CorpusManifest(WithItems):
    KIND: ClassVar[str] = "corpus"
    FORMAT_VERSION: ClassVar[int] = 3

    size: Positive
    volumes: Rows[Volume] = msgspec.field(default_factory=Rows)

    @property
    def rows(self) -> Rows[Volume]:
        return self.volumes

    def rename(self, name: str, item: Item) -> None:
        self.volumes[item.name] = Volume(item, self.volumes.pop(name).key)

    def remove(self, name: str) -> None:
        del self.volumes[name]


class Corpus(Mapping[str, da.Array]):
    """A mapping from item name to its pixels, (t, y, x, 3), read lazily. `failed` gives the cause of each failure."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._folder = Folder.at(location)
        self._manifest = read_manifest(self._folder, CorpusManifest)
        self.url, self.failed = self._folder.url, dict(self._manifest.failed)

    def __getitem__(self, name: str) -> da.Array:
        pixels = _pixels(self._volume(name))
        return pixels.lazy() if isinstance(pixels, StoredArray) else da.from_array(pixels)

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest.volumes)

    def __len__(self) -> int:
        return len(self._manifest.volumes)

    def __repr__(self) -> str:
        return f"<Corpus of {len(self)} items at {self.url}>"

    def _repr_html_(self) -> str:
        return items_table(repr(self)[1:-1], [self._manifest.volumes[name].item for name in self], self.failed)

    def timestamps(self, name: str) -> np.ndarray | None:
        """The start of each frame in seconds, or None if the source had no clock."""
        times = probe_volume(self._volume(name)).times
        return None if times is None else times[:-1]

    def source_size(self, name: str) -> tuple[int, int]:
        """The item's (height, width) before it was scaled."""
        return self._manifest.volumes[name].item.size

    def _volume(self, name: str) -> Folder:
        return volume_folder(self._folder, self._manifest.volumes[name].key)


def volume_folder(corpus: Folder, key: str) -> Folder:
    return corpus / "items" / key


def corpus_sources(folder: Folder, hints: Hints) -> list[Source]:
    """A source for each item of a corpus."""
    volumes = read_manifest(folder, CorpusManifest).volumes
    return [Source(name, "volume", volume_folder(folder, v.key).url, v.key, hints) for name, v in volumes.items()]


def write_probe(volume: Folder, probe: Probe, **picture: np.ndarray) -> None:
    """Store the original file's size, timestamps and damage report, which `probe_volume` reads back.

    A picture's `pixels` go into the same file. As a zarr array they would take three more.
    """
    facts = np.array([*probe.size, probe.is_clip, probe.frames, probe.lacks_range])
    times = np.zeros(0) if probe.times is None else probe.times
    volume.write_tables("source.npz", {"facts": facts, "times": times, **picture})
    if probe.loss:
        volume.write(_LOSS, probe.loss.encode())


def _pixels(volume: Folder) -> StoredArray | np.ndarray:
    if volume.exists(f"pixels/{METADATA}"):
        return StoredArray.open(volume / "pixels")
    return volume.read_tables("source.npz", "pixels")[0]


def probe_volume(volume: Folder) -> Probe:
    facts, times = volume.read_tables("source.npz", "facts", "times")
    height, width, is_clip, frames, *lacks_range = facts.tolist()  # earlier formats end with the frames
    stored_side = min(_pixels(volume).shape[1:3])
    loss = volume.read(_LOSS).decode(errors="replace") if is_clip and volume.exists(_LOSS) else ""
    probe = Probe((height, width), bool(is_clip), times if len(times) else None, numbered_marks(frames))
    return probe._replace(reduced_side=stored_side, loss=loss, lacks_range=any(lacks_range))


def read_volume(source: Source, marks: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
    pixels = _pixels(Folder(source.url))
    return (resize(frame, size) for frame in arrays.read_slices(pixels, "tyxc", marks[:, 0], source.url))
