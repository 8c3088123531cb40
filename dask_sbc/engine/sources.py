"""Sources of every kind behind one way to probe them and one way to read them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.media import arrays, images, videos
from dask_sbc.media.digests import content_digest
from dask_sbc.media.source import Probe, Source
from dask_sbc.store.corpus import probe_volume, read_volume
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

_MODULES = {"image": images, "frames": images, "video": videos, "array": arrays, "memory": arrays}
Fail = Callable[[Source, SbcError], None]
"""Told of each source that has to be left out."""


class ProbedSource(NamedTuple):
    """A source that has been probed."""

    source: Source
    probe: Probe
    digest: str

    def times(self, fps: float) -> np.ndarray:
        """The frames' times, at `fps` if the source has no clock."""
        return np.arange(self.probe.frames + 1) / fps if self.probe.times is None else self.probe.times

    def item(self, fps: float) -> Item:
        return Item(self.source, self.digest, self.probe.size, self.probe.frames, float(self.times(fps)[-1]))


class FrameSelection(NamedTuple):
    """Frames of a source at one size. The frame of each mark comes `repeats` times."""

    source: Source
    marks: np.ndarray
    repeats: np.ndarray
    size: tuple[int, int]

    @classmethod
    def of(cls, probed: ProbedSource, frames: np.ndarray, size: tuple[int, int]) -> "FrameSelection":
        distinct, repeats = np.unique(frames, return_counts=True)
        parts = tuple(probed.source.parts[frame] for frame in distinct) if probed.source.parts else ()
        return cls(replace(probed.source, parts=parts), probed.probe.marks[distinct], repeats, size)

    def read(self) -> Iterator[np.ndarray]:
        reader = read_volume if self.source.kind == "volume" else _MODULES[self.source.kind].read
        for frame, repeats in zip(reader(self.source, self.marks, self.size), self.repeats, strict=True):
            for _ in range(repeats):
                yield frame


def probe(source: Source) -> ProbedSource:
    found = probe_volume(Folder(source.url)) if source.kind == "volume" else _MODULES[source.kind].probe(source)
    if found.times is None and found.is_clip and source.hints.fps:
        found = found._replace(times=np.arange(found.frames + 1) / source.hints.fps)
    return ProbedSource(source, found, content_digest(source))
