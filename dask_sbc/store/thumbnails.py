"""The cache of thumbnails and keys for copy detection. All of it can be made again from the sources."""

from typing import NamedTuple

import msgspec
import numpy as np

from dask_sbc.errors import blaming
from dask_sbc.retrieval.copies.keys import SourceKeys
from dask_sbc.retrieval.copies.thumbnails import ThumbnailGrid
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

VERSION = 1
"""Enters every name in the cache. Raise it when thumbnails or keys change, so that old ones are not read."""
PART_STEPS = 512
_ENTRIES = f"entries-{VERSION}.json"


class ThumbnailEntry(NamedTuple):
    """An item whose thumbnails are stored under `key`, in parts of PART_STEPS with `counts` keys each."""

    item: Item
    key: str
    grid: ThumbnailGrid
    counts: tuple[int, ...] = ()

    @property
    def is_still(self) -> bool:
        return self.item.frames == 1


class ThumbnailCache(NamedTuple):
    """A folder with a file for each part of each item, and a list of the items that are complete."""

    folder: Folder

    def part_file(self, key: str, part: int) -> Folder:
        return self.folder / f"thumbnails/{key[:2]}/{key}-{part}.npz"

    def load_entries(self) -> dict[str, ThumbnailEntry]:
        """The complete items, by a hash of each source's URL, revision and reading options."""
        if not (file := self.folder / _ENTRIES).exists():
            return {}
        with blaming(file, "be read, it is damaged; delete it", msgspec.DecodeError):
            return msgspec.json.decode(file.read(""), type=dict[str, ThumbnailEntry])

    def save_entries(self, entries: dict[str, ThumbnailEntry]) -> None:
        self.folder.write(_ENTRIES, msgspec.json.encode(entries))


def save_part(file: Folder, pictures: np.ndarray, keys: SourceKeys) -> None:
    file.write_tables("", {"pictures": pictures, **keys._asdict()})


def load_pictures(file: Folder) -> np.ndarray:
    return file.read_tables("", "pictures")[0]


def load_keys(file: Folder) -> SourceKeys:
    return SourceKeys(*file.read_tables("", *SourceKeys._fields))
