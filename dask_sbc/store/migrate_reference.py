"""Reading references of earlier format versions."""

from typing import Any

import msgspec

from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import ObservationRecord, ShardRecord
from dask_sbc.store.records import Item, Key, Settings


class _Lists(msgspec.Struct):
    """A state of version 1 or 2, which lists everything in its one file."""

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


def upgrade(kind: str, version: int, content: Any, folder: Folder) -> Any:
    return msgspec.convert(content, _Lists).contents() if kind == Contents.KIND else content
