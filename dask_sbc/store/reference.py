"""A reference: the model, and shards of descriptors with their indexes."""

import os
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from dask_sbc.composition.index import KeyIndex
from dask_sbc.composition.keys import KeyModel
from dask_sbc.composition.model import Encoder, Model
from dask_sbc.composition.null_model import NullModel
from dask_sbc.composition.routing import route_keys
from dask_sbc.composition.shard import SEGMENT, Shard
from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest, write_manifest
from dask_sbc.store.records import Item, Positive, Settings

_DONE = "done"


class Stretch(NamedTuple):
    """A segment: cells of the given shape from time step `start` of item number `item`."""

    item: int
    mirrored: bool
    start: int
    shape: tuple[Positive, Positive, Positive]


class ShardRecord(msgspec.Struct, frozen=True):
    key: str
    segments: list[Stretch]


class Contents(msgspec.Struct, frozen=True):
    """One state of a reference. It is stored under its own key as well, so that a reader never sees it change."""

    KIND: ClassVar[str] = "reference state"
    FORMAT_VERSION: ClassVar[int] = 1

    settings: Settings
    model: str
    items: list[Item]
    shards: list[ShardRecord]

    @property
    def key(self) -> str:
        return key_of(self.settings, self.model, [shard.key for shard in self.shards])

    def volume_shapes(self) -> np.ndarray:
        """The (t, y, x) cells of every item, and of every mirrored item."""
        shapes = {
            (segment.item, segment.mirrored): (segment.start + segment.shape[0], *segment.shape[1:])
            for shard in self.shards
            for segment in shard.segments
        }
        return np.array(list(shapes.values()))


class ReferenceManifest(msgspec.Struct):
    KIND: ClassVar[str] = "reference"
    FORMAT_VERSION: ClassVar[int] = 1

    state: str | None = None
    failed: dict[str, str] = {}


class State(NamedTuple):
    """All that a task needs to find one state of a reference."""

    folder: Folder
    key: str

    def read(self) -> Contents:
        return read_manifest(self.folder, Contents, f"states/{self.key}.json")

    def write(self, contents: Contents) -> None:
        write_manifest(self.folder, contents, f"states/{self.key}.json")


class Reference:
    """A fitted reference, in the state that it had when it was opened.

    `items` lists the names that it holds, and `failed` gives the cause for each source that was left out.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        folder = Folder.at(location)
        self._manifest = read_manifest(folder, ReferenceManifest)
        if self._manifest.state is None:
            raise SbcError(f"{folder}: its fit did not finish; run the fit again")
        self._state = State(folder, self._manifest.state)
        self._contents = self._state.read()
        self.url, self.state = folder.url, self._manifest.state
        self.items = [item.name for item in self._contents.items]
        self.failed = dict(self._manifest.failed)

    def __repr__(self) -> str:
        return f"<Reference of {len(self.items)} items at {self.url}>"


def has_model(reference: Folder, key: str) -> bool:
    return (reference / "models" / key).exists(_DONE)


def save_model(reference: Folder, key: str, model: Model) -> None:
    folder = reference / "models" / key
    parts = {**model.encoder._asdict(), **model.null._asdict(), **model.keys._asdict()}
    save_arrays(folder, **parts, width_weights=model.width_weights, typical_bits=model.typical_bits)
    folder.write(_DONE, b"")


def load_model(reference: Folder, key: str) -> Model:
    folder = reference / "models" / key
    return Model(
        Encoder(*load_arrays(folder, *Encoder._fields)),
        NullModel(*load_arrays(folder, *NullModel._fields)),
        KeyModel(*load_arrays(folder, *KeyModel._fields)),
        *load_arrays(folder, "width_weights", "typical_bits"),
    )


def has_shard(reference: Folder, key: str) -> bool:
    return (reference / "shards" / key).exists(_DONE)


def save_shard(reference: Folder, key: str, shard: Shard) -> None:
    folder = reference / "shards" / key
    segments = structured_to_unstructured(shard.segments)
    parts = {"segments": segments, "cells": shard.cells, "kinds": shard.kinds, **shard.tree._asdict()}
    save_arrays(folder, **parts, routes=route_keys(shard))
    folder.write(_DONE, b"")


def load_shard(reference: Folder, key: str) -> Shard:
    folder = reference / "shards" / key
    segments, cells, kinds = load_arrays(folder, "segments", "cells", "kinds")
    return Shard(segments.view(SEGMENT).ravel(), cells, kinds, KeyIndex(*load_arrays(folder, *KeyIndex._fields)))


def load_routes(reference: Folder, key: str) -> np.ndarray:
    return load_arrays(reference / "shards" / key, "routes")[0]
