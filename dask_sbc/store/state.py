"""Reading and writing the contents of a reference, in the reference itself or as a copy in results."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from dask_sbc.errors import SbcError
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest, write_manifest
from dask_sbc.store.records import Settings


class State(NamedTuple):
    """All that a task needs to find one state of a reference."""

    folder: Folder
    key: str

    @property
    def _file(self) -> str:
        return f"states/{self.key}.json"

    def read(self) -> Contents:
        contents = read_manifest(self.folder, Contents, self._file)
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
