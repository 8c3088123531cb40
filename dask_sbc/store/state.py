"""Reading and writing the contents of a reference, in the reference itself or as a copy in results."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import msgspec

from dask_sbc.errors import SbcError
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import ObservationRecord, ShardRecord
from dask_sbc.store.manifest import read_either, write_manifest
from dask_sbc.store.records import Item, Key, Settings


class _Lists(msgspec.Struct):
    """A state of version 1 or 2, which lists everything in its one file."""

    KIND: ClassVar[str] = Contents.KIND
    FORMAT_VERSION: ClassVar[int] = 2

    settings: Settings
    model: Key
    items: list[Item]
    shards: list[ShardRecord]
    observations: list[ObservationRecord] = []
    pretrained: Key | None = None

    def __post_init__(self) -> None:
        owners = [segment.item for shard in self.shards for segment in shard.segments]
        if not self.items or owners != sorted(owners) or set(owners) != set(range(len(self.items))):
            raise ValueError("its shards do not hold its items")
        if len(self.observations) != len(self.items) * self.settings.is_observed:
            raise ValueError("it lacks the observations of its items")

    def contents(self) -> Contents:
        empty = Contents(self.settings, self.model, pretrained=self.pretrained)
        return empty.extended(self.items, self.shards, self.observations)


class State(NamedTuple):
    """All that a task needs to find one state of a reference."""

    folder: Folder
    key: str

    @property
    def _file(self) -> str:
        return f"states/{self.key}.json"

    def read(self) -> Contents:
        contents = read_either(self.folder, Contents, _Lists, self._file)
        if isinstance(contents, _Lists):
            return contents.contents()
        if not _adds_up(contents):
            raise SbcError(f"{self.folder}: is damaged: the shards of state {self.key} do not hold its items")
        return contents

    def write(self, contents: Contents) -> None:
        """The tables go first, so that a kill leaves no state that lacks them."""
        tables = {name: getattr(contents, name).saved_in(self.folder) for name in ("members", "numbers", "digests")}
        write_manifest(self.folder, msgspec.structs.replace(contents, **tables), self._file)


def _adds_up(contents: Contents) -> bool:
    """Whether the counts agree, and the last item is where the shards end."""
    count, shards = len(contents.members), contents.shards
    if not (count and shards and len(contents.numbers) == count == shards[-1].items[1] + 1):
        return False
    try:
        last = contents.member(count - 1)
    except KeyError:
        return False
    is_placed = last.start + sum(segment.cells for segment in last.segments) == shards[-1].stop
    return is_placed and (last.observation is not None) == contents.settings.is_observed


def settings_by_state(folder: Folder, keys: Iterable[str]) -> dict[str, Settings]:
    return {key: State(folder, key).read().settings for key in set(keys)}
