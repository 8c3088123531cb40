"""A reference: the model, and shards of descriptors with their indexes."""

import logging
import math
import os
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from dask_sbc.composition.calibration import HeldOut, threshold_for, unit_scores, units_needed
from dask_sbc.composition.index import KeyIndex
from dask_sbc.composition.keys import KeyModel
from dask_sbc.composition.model import Encoder, Model
from dask_sbc.composition.null_model import NullModel
from dask_sbc.composition.routing import route_keys
from dask_sbc.composition.shard import SEGMENT, Shard
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.media.source import MAX_FRAMES
from dask_sbc.store.arrays import StoredArray, load_arrays, save_arrays
from dask_sbc.store.display import items_table
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest, write_manifest
from dask_sbc.store.records import Count, Frames, Item, Key, Positive, Settings

logger = logging.getLogger(__name__)
_DONE = "done"


class Stretch(NamedTuple):
    """A segment: cells of the given shape from time step `start` of item number `item`."""

    item: Count
    mirrored: bool
    start: Count
    shape: tuple[Frames, Positive, Positive]


class ShardRecord(msgspec.Struct, frozen=True):
    key: Key
    segments: Annotated[list[Stretch], msgspec.Meta(min_length=1)]


class Placed(NamedTuple):
    """A segment, with its shard's key and its first row there."""

    stretch: Stretch
    shard: str
    offset: int


class Contents(msgspec.Struct, frozen=True):
    """One state of a reference. It is stored under its own key as well, so that a reader never sees it change."""

    KIND: ClassVar[str] = "reference state"
    FORMAT_VERSION: ClassVar[int] = 1

    settings: Settings
    model: Key
    items: list[Item]
    shards: list[ShardRecord]

    @property
    def key(self) -> str:
        return key_of(self.settings, self.model, [shard.key for shard in self.shards])

    def placed(self) -> Iterator[Placed]:
        for shard in self.shards:
            offsets = accumulate((math.prod(stretch.shape) for stretch in shard.segments), initial=0)
            yield from (Placed(s, shard.key, offset) for s, offset in zip(shard.segments, offsets, strict=False))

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

    state: Key | None = None
    failed: dict[str, str] = {}
    caps: tuple[int, float] = (0, 0.0)
    held_out: list[HeldOut] = []
    false_alarm_rate: Annotated[float, msgspec.Meta(ge=1e-12, lt=1)] | None = None

    def __post_init__(self) -> None:
        if not all(0 < window.steps <= MAX_FRAMES and math.isfinite(window.peak) for window in self.held_out):
            raise ValueError("a held-out window has no length or no score")


class State(NamedTuple):
    """All that a task needs to find one state of a reference."""

    folder: Folder
    key: str

    def read(self) -> Contents:
        contents = read_manifest(self.folder, Contents, f"states/{self.key}.json")
        held = {segment.item for shard in contents.shards for segment in shard.segments}
        if not held or held != set(range(len(contents.items))):
            raise SbcError(f"{self.folder}: is damaged: the shards of state {self.key} do not hold its items")
        return contents

    def write(self, contents: Contents) -> None:
        write_manifest(self.folder, contents, f"states/{self.key}.json")


class Reference:
    """A fitted reference, in the state that it had when it was opened.

    `items` lists the names that it holds, and `failed` gives the cause for each source that was left out.
    `threshold` is the score above which items are flagged, or None if nothing could be held out.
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
        self.false_alarm_rate: float = setting("false-alarm-rate", self._manifest.false_alarm_rate)
        settings = self._contents.settings
        self._unit = "minutes" if settings.temporal else "images"
        steps_per_unit = 60 / settings.step_seconds if settings.temporal else 1
        self._scores, self._units = unit_scores(self._manifest.held_out, steps_per_unit)
        self.threshold = threshold_for(self._scores, self._units, self.false_alarm_rate)

    def _threshold_at(self, rate: float | None) -> float | None:
        """The threshold for a rate, with a warning if the reference is too small to vouch for it."""
        rate = self.false_alarm_rate if rate is None else rate
        if not self._scores:
            logger.warning("%s: nothing could be held out, so there is no threshold and nothing is flagged", self.url)
        elif self._units < units_needed(rate):
            logger.warning(
                f"%s: a false-alarm rate of {rate:g} needs {units_needed(rate)} held-out {self._unit} and there are "
                f"{self._units}, so the threshold is set above every held-out score and the true rate may be higher",
                self.url,
            )
        return threshold_for(self._scores, self._units, rate)

    def __repr__(self) -> str:
        return f"<Reference of {len(self.items)} items at {self.url}>"

    def _repr_html_(self) -> str:
        threshold = "no threshold" if self.threshold is None else f"threshold {self.threshold:.2f} bits"
        return items_table(f"{repr(self)[1:-1]}, {threshold}", self._contents.items, self.failed)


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


def save_shard(reference: Folder, key: str, shard: Shard, samples: np.ndarray) -> None:
    folder = reference / "shards" / key
    segments = structured_to_unstructured(shard.segments)
    parts = {"segments": segments, "cells": shard.cells, "kinds": shard.kinds, **shard.tree._asdict()}
    save_arrays(folder, **parts, routes=route_keys(shard), samples=samples)
    folder.write(_DONE, b"")


def load_shard(reference: Folder, key: str) -> Shard:
    folder = reference / "shards" / key
    segments, cells, kinds = load_arrays(folder, "segments", "cells", "kinds")
    return Shard(segments.view(SEGMENT).ravel(), cells, kinds, KeyIndex(*load_arrays(folder, *KeyIndex._fields)))


def read_cells(reference: Folder, placed: Placed, start: int, stop: int) -> np.ndarray:
    """The descriptors (t, y, x, dimensions) of an item's time steps within one segment."""
    _, height, width = placed.stretch.shape
    first, end = (placed.offset + (step - placed.stretch.start) * height * width for step in (start, stop))
    rows = StoredArray.open(reference / "shards" / placed.shard / "cells")[first:end]
    return rows.reshape(stop - start, height, width, -1)


def load_samples(reference: Folder, key: str) -> np.ndarray:
    return load_arrays(reference / "shards" / key, "samples")[0]


def load_routes(reference: Folder, key: str) -> np.ndarray:
    return load_arrays(reference / "shards" / key, "routes")[0]
