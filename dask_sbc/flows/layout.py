"""An item on the working grid of cells, and the frames that a run of its time steps needs."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from dask_sbc.composition.descriptors import CELL, cell_grid
from dask_sbc.composition.library import descriptor_for
from dask_sbc.composition.model import Encoder
from dask_sbc.errors import SbcError
from dask_sbc.flows.footage import Excerpt, Footage
from dask_sbc.media.source import MAX_FRAMES, MAX_PIXELS
from dask_sbc.media.timeline import Timeline
from dask_sbc.store.records import Settings
from dask_sbc.store.windows import STEP

T = TypeVar("T")
_MAX_SIDE = CELL * (2**16 - 1)  # index entries are uint16


class Passage(NamedTuple):
    """`steps` time steps of an item from `start` on. Its excerpt begins `lead` frames earlier."""

    excerpt: Excerpt
    temporal: bool
    mirrored: bool
    start: int
    steps: int
    lead: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.steps, *cell_grid(self.excerpt.size)

    def features(self) -> Iterator[np.ndarray]:
        frames = (frame[:, ::-1] if self.mirrored else frame for frame in self.excerpt.read())
        return descriptor_for(self.temporal).describe(frames, self.lead, self.steps)

    def cells(self, encoder: Encoder) -> np.ndarray:
        """Descriptors (t, y, x, dimensions). One step is encoded at a time, so no passage changes a rounding."""
        cells = np.empty((*self.shape, encoder.matrix.shape[1]), np.uint8)
        for step, features in enumerate(self.features()):
            cells[step] = encoder.encode(features)
        return cells


class Layout:
    def __init__(self, footage: Footage, settings: Settings) -> None:
        source, probe = footage.source, footage.probe
        label = source.name if source.kind == "memory" else source.url
        if settings.temporal and not probe.is_clip:
            raise SbcError(f"{label}: is an image, and the reference is video; read a folder as one clip with --frames")
        if not settings.temporal and probe.frames > 1:
            raise SbcError(f"{label}: is a clip of {probe.frames} frames, and the reference is images")
        self.footage, self.settings, self.descriptor = footage, settings, descriptor_for(settings.temporal)
        self.size = settings.working_size(probe.size)
        times = footage.times(settings.fps) if settings.temporal else np.array([0, 1 / settings.fps])
        self.timeline = Timeline(times, settings.fps)
        if max(self.size) > _MAX_SIDE or self.size[0] * self.size[1] > MAX_PIXELS:
            raise SbcError(f"{label}: would be {self.size[1]}x{self.size[0]} at the working scale, which is too large")
        if self.timeline.working_frames > MAX_FRAMES:
            raise SbcError(f"{label}: its timestamps span {times[-1]:,.0f} s, past the limit of {MAX_FRAMES:,} frames")
        self.grid = -(-self.timeline.working_frames // self.descriptor.frames_per_step), *cell_grid(self.size)

    def passage(self, start: int, stop: int, mirrored: bool = False) -> Passage:
        """The one place where the halo is worked out."""
        per_step, halo = self.descriptor.frames_per_step, self.descriptor.halo
        first, end = max(0, start * per_step - halo), min(self.timeline.working_frames, stop * per_step + halo)
        excerpt = Excerpt.of(self.footage, self.timeline.shown_at(np.arange(first, end)), self.size)
        return Passage(excerpt, self.settings.temporal, mirrored, start, stop - start, start * per_step - first)

    def steps(self, start: int, stop: int) -> np.ndarray:
        """The STEP table of these time steps, without peaks."""
        first, last = self.timeline.covered(np.arange(start, stop + 1) * self.descriptor.frames_per_step)
        steps = np.zeros(stop - start, STEP)
        steps["start_frame"], steps["end_frame"] = first, last
        steps["start_seconds"], steps["end_seconds"] = self.timeline.times[first], self.timeline.times[last + 1]
        return steps


def batched_by_weight(things: Iterable[T], weight: Callable[[T], float], limit: float) -> Iterator[list[T]]:
    """Consecutive runs of things that weigh at most `limit`, or of one thing."""
    batch: list[T] = []
    load = 0.0
    for thing in things:
        if batch and load + weight(thing) > limit:
            yield batch
            batch, load = [], 0.0
        batch.append(thing)
        load += weight(thing)
    if batch:
        yield batch
