"""An item as the search for copies reads it: small grey frames on a steady clock, or the cells of a reference."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.video import BRIGHTNESS_PLANE
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.flows.reference.worker_cache import model_of
from dask_sbc.imaging.filters import LUMA
from dask_sbc.media.source import MAX_FRAMES
from dask_sbc.media.timeline import Timeline, frame_rate
from dask_sbc.retrieval.copies.thumbnails import Box, Frames, as_bytes, shrunk
from dask_sbc.store.folder import Folder
from dask_sbc.store.layout import Placed
from dask_sbc.store.records import Settings, scaled_size
from dask_sbc.store.shards import read_cells
from dask_sbc.store.thumbnails import Clock

_SIDE, _PICTURE_SIDE, _LEAST_SIDE = 48, 128, 16  # of a thumbnail; the frames that it is compared with have twice that
_LONGEST = 8  # sides of a thumbnail, however narrow the picture is
_FASTEST = 31
_PERIOD, _BLUR = 0.08, 0.45
_CHUNK_SECONDS, _CHUNK_FRAMES, _OVERLAP = 20, 200, 0.15
_STEPS_AT_ONCE = 64
_CELL_BLUR, _STEP_BLUR = 0.71, 0.87  # in cells and in frames


class Excerpt(NamedTuple):
    """Frames of an item from number `first` on, at a steady `rate`."""

    selection: FrameSelection
    first: int
    rate: float

    @property
    def frames(self) -> int:
        return int(self.selection.repeats.sum())

    @property
    def seconds(self) -> tuple[float, float]:
        return self.first / self.rate, (self.first + self.frames) / self.rate

    def read(self) -> Frames:
        luma = np.array(LUMA, np.float32)
        grey = [
            as_bytes(frame @ (luma * np.float32(255 / np.iinfo(frame.dtype).max))) for frame in self.selection.read()
        ]
        return Frames(np.stack(grey), (self.first + np.arange(len(grey) + 1)) / self.rate)

    def thumbnails(self, clock: Clock, steps: range) -> np.ndarray:
        frames, times = self.read(), clock.start + np.array(steps) * clock.period
        batches = np.array_split(times, -(-len(times) // _STEPS_AT_ONCE))
        return np.concatenate([as_bytes(shrunk(frames.at(batch, clock.blur), Box(), clock.size)) for batch in batches])


class Footage:
    """A probed source, which runs at `fps` if it has no clock. A clip of one frame counts as a picture."""

    def __init__(self, probed: ProbedSource, fps: float) -> None:
        self.probed, self.item = probed, probed.item(fps)
        rate = frame_rate(times := probed.times(fps))
        self._timeline = Timeline(times, rate / math.ceil(rate / _FASTEST), 0, self.item.pauses)
        self.frames = 1 if self.item.frames == 1 else self._timeline.working_frames
        if self.frames > MAX_FRAMES:
            raise SbcError(f"{probed.source.url}: its footage lasts past the limit of {MAX_FRAMES:,} frames")
        side, size = _PICTURE_SIDE if self.item.frames == 1 else _SIDE, probed.probe.size
        side = max(1, min(side, _LONGEST * side * min(size) // max(size)))
        self._sharp = scaled_size(size, min(2 * side, probed.probe.side))
        side = min(side, max(probed.probe.side // 2, min(probed.probe.side, _LEAST_SIDE)))
        period = max(_PERIOD, 1 / self._timeline.fps)
        steps = math.floor((self.frames - 0.5) / self._timeline.fps / period) + 1
        self.clock = Clock(steps, scaled_size(size, side), 0.0, period, _BLUR * period)

    def chunks(self) -> Iterator[Excerpt]:
        """All of it, in stretches that overlap, so that no copy's first or last moments are all that one sees of it."""
        length = max(_CHUNK_SECONDS * self._timeline.fps, _CHUNK_FRAMES)
        edges = np.linspace(0, self.frames, math.ceil(self.frames / length) + 1).round().astype(int).tolist()
        for start, stop in pairwise(edges):
            yield self._excerpt(start - round(_OVERLAP * length), stop)

    def around(self, steps: range) -> Excerpt:
        """The frames that these thumbnails are made of."""
        per_step = self.clock.period * self._timeline.fps
        return self._excerpt(math.floor((steps.start - 2) * per_step), math.ceil((steps.stop + 2) * per_step))

    def _excerpt(self, start: int, stop: int) -> Excerpt:
        numbers = np.arange(max(start, 0), min(stop, self.frames))
        selection = FrameSelection.of(self.probed, self._timeline.shown_at(numbers), self._sharp)
        return Excerpt(selection, int(numbers[0]), self._timeline.fps)


class StoredCells(NamedTuple):
    """An item of a fitted reference whose file has gone. Its cells hold its brightness, if coarsely."""

    reference: Folder
    model: str
    settings: Settings
    size: tuple[int, int]
    segments: list[Placed]

    @property
    def clock(self) -> Clock:
        last, fps = self.segments[-1].segment, self.settings.fps
        size = scaled_size(self.size, min(_SIDE, *last.shape[1:]))
        return Clock(last.stop, size, 0.5 / fps, self.settings.step_seconds, _STEP_BLUR / fps)

    def around(self, steps: range) -> "StoredCells":
        held = [one for one in self.segments if one.segment.start < steps.stop and steps.start < one.segment.stop]
        return self._replace(segments=held)

    def thumbnails(self, clock: Clock, steps: range) -> np.ndarray:
        encoder, parts = model_of(self.reference, self.model).encoder, []
        for placed in self.segments:
            first, stop = max(steps.start, placed.segment.start), min(steps.stop, placed.segment.stop)
            grey = 128 + 255 * encoder.decode(read_cells(self.reference, placed, first, stop), BRIGHTNESS_PLANE)
            # The last cells reach past the picture's edge.
            height, width = np.multiply(grey.shape[1:], self.settings.descriptor.stride) / self.settings.working_size(
                self.size
            )
            parts.append(as_bytes(shrunk(grey, Box(0, height, 0, width), clock.size, _CELL_BLUR)))
        return np.concatenate(parts)
