"""The thumbnails and keys by which copies are found. They are a cache: all of it can be made again from the sources."""

from typing import NamedTuple

import msgspec
import numpy as np

from dask_sbc.composition.index import KeyIndex
from dask_sbc.errors import blaming
from dask_sbc.retrieval.copies.fingerprints import SourceKeys
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

METHOD = 1
"""A part of every name. Raise it when thumbnails or keys change, so that no cache of the old ones is read."""
PART_STEPS = 512
_ENTRIES, _DONE = f"entries-{METHOD}.json", "done"


class Clock(NamedTuple):
    """So many thumbnails of one `size`, `period` seconds apart from `start` on and blurred over `blur` seconds."""

    steps: int
    size: tuple[int, int]
    start: float
    period: float
    blur: float


class Entry(NamedTuple):
    """An item whose thumbnails lie under `key`, in parts of PART_STEPS. `counts` has each part's number of keys."""

    item: Item
    key: str
    clock: Clock
    counts: tuple[int, ...] = ()


def has_part(cache: Folder, key: str, part: int) -> bool:
    return cache.exists(_name(key, part))


def save_part(cache: Folder, key: str, part: int, pictures: np.ndarray, keys: SourceKeys) -> None:
    cache.write_tables(_name(key, part), {"pictures": pictures, **keys._asdict()})


def load_pictures(cache: Folder, key: str, part: int) -> np.ndarray:
    return cache.read_tables(_name(key, part), "pictures")[0]


def load_keys(cache: Folder, key: str, part: int) -> SourceKeys:
    return SourceKeys(*cache.read_tables(_name(key, part), *SourceKeys._fields))


def _name(key: str, part: int) -> str:
    return f"thumbnails/{key[:2]}/{key}-{part}.npz"


def load_entries(cache: Folder) -> dict[str, Entry]:
    """What earlier runs have finished, by a key of each source's URL and revision."""
    with blaming(cache.child(_ENTRIES), "be read, it is damaged; delete it", msgspec.DecodeError):
        return msgspec.json.decode(cache.read(_ENTRIES), type=dict[str, Entry]) if cache.exists(_ENTRIES) else {}


def save_entries(cache: Folder, entries: dict[str, Entry]) -> None:
    cache.write(_ENTRIES, msgspec.json.encode(entries))


def has_index(folder: Folder) -> bool:
    return folder.exists(_DONE)


def save_index(folder: Folder, index: KeyIndex) -> None:
    save_arrays(folder, {}, **index._asdict())
    folder.write(_DONE, b"")


def load_index(folder: Folder) -> KeyIndex:
    return KeyIndex(*load_arrays(folder, *KeyIndex._fields))
