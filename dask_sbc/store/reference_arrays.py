"""The arrays of a reference, in a folder or in memory: models, shards, channels, excerpts and decoded footage."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from dask_sbc.composition.features.network import Network
from dask_sbc.composition.index import KeyIndex, KeyModel
from dask_sbc.composition.model import Encoder, Model, NullModel
from dask_sbc.composition.reference_index import route_keys
from dask_sbc.composition.shard import SEGMENT, Shard
from dask_sbc.detection.base import ChannelState
from dask_sbc.errors import blaming
from dask_sbc.store import migrate
from dask_sbc.store.arrays import StoredArray, load_arrays, save_arrays, write_groups
from dask_sbc.store.contents import Contents, PlacedSegment, ReferenceState
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import NetworkRecord

DECODED = "decoded"
DONE = "done"
"""The file that is written last in a group, and says that it is complete."""
_AXES = {
    "models": {"weights": "kind", "means": "kind dimension", "variances": "kind dimension"},
    "shards": {
        "cells": "cell dimension",
        "kinds": "cell",
        "keys": "entry key_dimension",
        "entries": "entry coordinate",
    },
    "accepted": {"features": "t y x feature", "shown": "t y x"},
    "networks": {"graph": "byte"},
}


class AcceptedExcerpt(NamedTuple):
    """An accepted event's `features` (t, y, x, n) in its box, and which of those cells are `shown`.

    `place` (y, x) masks the event in the whole picture, where its scores lay above `level`. `peaks` has the highest of
    them. Of a camera, `speeds` has its speeds there instead, unless it is of format 2. The other is 0.
    `stills` (n, 3, y, x) holds the median of its snapshots and then some of them, if it looked new or stayed.
    """

    features: np.ndarray
    shown: np.ndarray
    place: np.ndarray
    peaks: np.ndarray
    stills: np.ndarray
    level: float
    speeds: np.ndarray


@dataclass(frozen=True)
class ReferenceStore:
    """Reads and writes the groups KIND/KEY of a reference. A key is a hash of what decides the group's content."""

    folder: Folder
    PRELOADS: ClassVar[bool] = True
    """Whether an index of few shards loads them when it is opened, and so no longer needs the store."""

    def read_state(self, key: str) -> Contents:
        return ReferenceState(self.folder, key).read()

    def write_state(self, key: str, contents: Contents) -> None:
        ReferenceState(self.folder, key).write(contents)

    def has(self, group: str) -> bool:
        return self.folder.exists(f"{group}/{DONE}")

    def save_model(self, key: str, model: Model) -> None:
        parts = {**model.encoder._asdict(), **model.null._asdict(), **model.keys._asdict()}
        parts |= {"width_weights": model.width_weights, "typical_bits": model.typical_bits}
        self._save("models", key, parts, done=b"")

    def load_model(self, key: str) -> Model:
        encoder, null, keys = (self.load("models", key, *part._fields) for part in (Encoder, NullModel, KeyModel))
        match_model = self.load("models", key, "width_weights", "typical_bits")
        return Model(Encoder(*encoder), NullModel(*null), KeyModel(*keys), *match_model)

    def save_shard(self, key: str, shard: Shard, samples: np.ndarray) -> None:
        """`samples` are the keys that stand for each of its segments in a shortlist."""
        segments = structured_to_unstructured(shard.segments)
        cells = {"segments": segments, "cells": shard.cells, "kinds": shard.components}
        search = {**shard.tree._asdict(), "routes": route_keys(shard), "samples": samples}
        self._save("shards", key, cells | search, done=b"")

    def load_shard(self, key: str) -> Shard:
        segments, cells, components, *tree = self.load("shards", key, "segments", "cells", "kinds", *KeyIndex._fields)
        return Shard(segments.view(SEGMENT).ravel(), cells, components, KeyIndex(*tree))

    def read_cells(self, placed: PlacedSegment, start: int, stop: int) -> np.ndarray:
        """The descriptors (t, y, x, dimensions) of an item's time steps within one segment."""
        rows: np.ndarray = self._open("shards", placed.shard, "cells")[placed.rows(start, stop)]
        return rows.reshape(stop - start, *placed.segment.shape[1:], -1)

    def save_channels(self, key: str, states: Mapping[str, ChannelState]) -> None:
        """Each array is named CHANNEL.rows.NAME or CHANNEL.parameters.NAME, and the DONE file lists them."""
        arrays = {
            f"{channel}.{part}.{name}": values
            for channel, state in states.items()
            for part, named in state._asdict().items()
            for name, values in named.items()
        }
        self._save("channels", key, arrays, done=json.dumps(sorted(arrays)).encode())

    def channel_states(self, state: str) -> dict[str, ChannelState]:
        """What the channels of a state of the reference have learned."""
        return self.load_channels(self.read_state(state).channels or state)

    def load_channels(self, key: str) -> dict[str, ChannelState]:
        if not self.has(f"channels/{key}") and (old := migrate.channel_states(self.folder, key)):
            return migrate.upgrade_channels(old)
        names = self._channel_arrays(key)
        states: dict[str, ChannelState] = {}
        for full_name, values in zip(names, self.load("channels", key, *names), strict=True):
            channel, part, name = full_name.split(".", 2)
            getattr(states.setdefault(channel, ChannelState({}, {})), part)[name] = values
        return migrate.upgrade_channels(states)

    def save_network(self, record: NetworkRecord, network: Network) -> None:
        self._save("networks", record.key, {"graph": np.frombuffer(network.graph, np.uint8)})

    def load_network(self, record: NetworkRecord) -> Network:
        return Network(self.load("networks", record.key, "graph")[0].tobytes(), f"{self.folder}: {record.name}")

    def save_excerpt(self, key: str, excerpt: AcceptedExcerpt) -> None:
        self._save("accepted", key, {name: np.atleast_1d(value) for name, value in excerpt._asdict().items()})

    def load_excerpt(self, key: str) -> AcceptedExcerpt:
        features, shown, place, peaks, stills, level = self.load("accepted", key, *AcceptedExcerpt._fields[:-1])
        has_speeds = self.folder.exists(f"accepted/{key}/speeds")  # format 2 has none
        speeds = self.load("accepted", key, "speeds")[0] if has_speeds else 0 * peaks
        return AcceptedExcerpt(features, shown, place, peaks, stills, float(level[0]), speeds)

    def save_decoded(self, key: str, **arrays: np.ndarray) -> None:
        self._save(DECODED, key, arrays, done=b"")

    def read_decoded(self, key: str, name: str, rows: slice) -> np.ndarray:
        return np.asarray(self._open(DECODED, key, name)[rows])

    def remove_decoded(self) -> None:
        self.folder.remove(DECODED)

    def load(self, kind: str, key: str, *names: str) -> list[np.ndarray]:
        return load_arrays(self.folder / kind / key, *names)

    def _save(self, kind: str, key: str, arrays: Mapping[str, np.ndarray], done: bytes | None = None) -> None:
        """Write a group, and then its DONE file if it has one."""
        write_groups(group := self.folder / kind / key)
        save_arrays(group, _AXES.get(kind, {}), **arrays)
        if done is not None:
            group.write(DONE, done)

    def _open(self, kind: str, key: str, name: str) -> Any:
        return StoredArray.open(self.folder / kind / key / name)

    def _channel_arrays(self, key: str) -> list[str]:
        with blaming(group := self.folder / "channels" / key, "be read, it is damaged", ValueError):
            return list(json.loads(group.read(DONE)))


@dataclass(frozen=True, eq=False)
class MemoryStore(ReferenceStore):
    """A reference that is held in this process, and is never written."""

    folder: Folder = field(default=Folder("the reference"))
    held: dict[str, Any] = field(default_factory=dict, repr=False)
    __eq__, __hash__ = object.__eq__, object.__hash__

    def read_state(self, key: str) -> Contents:
        contents: Contents = self.held[f"states/{key}"]
        return contents

    def write_state(self, key: str, contents: Contents) -> None:
        self.held[f"states/{key}"] = contents

    def has(self, group: str) -> bool:
        return group in self.held

    def remove_decoded(self) -> None:
        for group in [group for group in self.held if group.startswith(DECODED)]:
            del self.held[group]

    def load(self, kind: str, key: str, *names: str) -> list[np.ndarray]:
        return [self._open(kind, key, name) for name in names]

    def _save(self, kind: str, key: str, arrays: Mapping[str, np.ndarray], done: bytes | None = None) -> None:
        self.held[f"{kind}/{key}"] = {name: np.ascontiguousarray(values) for name, values in arrays.items()}

    def _open(self, kind: str, key: str, name: str) -> Any:
        return self.held[f"{kind}/{key}"][name]

    def _channel_arrays(self, key: str) -> list[str]:
        return sorted(self.held[f"channels/{key}"])
