"""The index of an archive's keys: building its shards on the cluster, and opening it in a task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run
from dask_sbc.config import setting
from dask_sbc.flows.reference.worker_cache import cached, remembered
from dask_sbc.retrieval.copies.candidates import MAX_SOURCES, KeyShard, index_keys
from dask_sbc.retrieval.copies.fingerprints import KEY_BYTES
from dask_sbc.retrieval.copies.search import Archive
from dask_sbc.retrieval.copies.thumbnails import Thumbnails
from dask_sbc.store import thumbnails as stored
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.thumbnails import PART_STEPS, Clock, Entry

_CONTENTS = "contents.json"


class Index(NamedTuple):
    """All that a task needs to open an archive: the `folder` of its shards, and the `cache` of its thumbnails."""

    folder: Folder
    cache: Folder


class _Contents(NamedTuple):
    """The key and clock of each source's thumbnails, and the first source of each shard."""

    is_still: bool
    sources: list[tuple[str, Clock]]
    firsts: list[int]


class _Part(NamedTuple):
    source: int
    key: str
    number: int


def build_index(run: Run, entries: Sequence[Entry], work: Folder, cache: Folder) -> Index:
    """Index entries that are all pictures or all clips. Sources are numbered in their order."""
    shards = list(_plan(entries))
    sources = [(entry.key, entry.clock) for entry in entries]
    contents = _Contents(entries[0].item.frames == 1, sources, [shard[0].source for shard in shards])
    index = Index(work / "indexes" / key_of(contents, [len(shard) for shard in shards]), cache)
    index.folder.write(_CONTENTS, msgspec.json.encode(contents))
    run.begin("Indexing", len(shards))
    for _ in map_items(run.client, each("index-keys", _build_shard, index), enumerate(shards)):
        run.advance()
    return index


def _plan(entries: Sequence[Entry]) -> Iterator[list[_Part]]:
    """The parts of each shard."""
    shard, room = list[_Part](), (capacity := setting("shard-bytes") // KEY_BYTES)
    for source, entry in enumerate(entries):
        for number, count in enumerate(entry.counts):
            if shard and (count > room or source - shard[0].source >= MAX_SOURCES):
                yield shard
                shard, room = [], capacity
            if count:
                shard.append(_Part(source, entry.key, number))
                room -= count
    if shard:
        yield shard


def _build_shard(numbered: tuple[int, list[_Part]], index: Index) -> None:
    number, parts = numbered
    if not stored.has_index(folder := index.folder / str(number)):
        keys = ((source - parts[0].source, stored.load_keys(index.cache, key, part)) for source, key, part in parts)
        stored.save_index(folder, index_keys(keys))


@remembered
def open_archive(index: Index) -> Archive:
    contents = msgspec.json.decode(index.folder.read(_CONTENTS), type=_Contents)

    def shard(number: int) -> KeyShard:
        folder = index.folder / str(number)
        tree = cached(folder, lambda: stored.load_index(folder), lambda tree: sum(part.nbytes for part in tree))
        return KeyShard(contents.firsts[number], tree)

    def thumbnails(source: int) -> Thumbnails:
        key, clock = contents.sources[source]
        return Thumbnails(_StoredPictures(index.cache, key, (clock.steps, *clock.size)), *clock[2:])

    clocks = np.array([(clock.start, clock.period) for _, clock in contents.sources])
    return Archive(contents.is_still, clocks, lambda: map(shard, range(len(contents.firsts))), thumbnails)


@dataclass(frozen=True)
class _StoredPictures:
    """A source's thumbnails, of which only the parts that are asked for are loaded."""

    cache: Folder
    key: str
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, steps: slice, /) -> np.ndarray:
        start, stop, _ = steps.indices(len(self))
        parts = range(start // PART_STEPS, -(-stop // PART_STEPS))
        return np.concatenate([self._part(n)[max(start - n * PART_STEPS, 0) : stop - n * PART_STEPS] for n in parts])

    def _part(self, number: int) -> np.ndarray:
        return cached((self.cache, self.key, number), lambda: stored.load_pictures(self.cache, self.key, number))
