"""Events from frames without end, in memory that does not grow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.detection.events import Tracker, Trail
from dask_sbc.engine.arrays import probe_array
from dask_sbc.engine.composer import Composer
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.media.source import Hints, Probe, Source, numbered
from dask_sbc.store.extents import event_of
from dask_sbc.store.records import Settings

_SOURCE = Source("stream", "memory", "stream", "")
_SPARE_FRAMES = 3
"""Source frames kept beyond what a window reads, since the choice of a frame depends on its neighbours' times."""


@dataclass
class LiveEvent:
    """An event of a stream, with the columns of a result's `events` as attributes.

    While its `status` is "open" the stream keeps it up to date. It then becomes "ended", or "merged" if it has
    turned out to be part of an earlier event, which then covers it.
    """

    peak_score: float
    start_frame: int
    end_frame: int
    start_seconds: float
    end_seconds: float
    x0: int
    y0: int
    x1: int
    y1: int
    peak_frame: int
    peak_seconds: float
    status: Literal["open", "ended", "merged"] = "open"


class _Buffer:
    """The frames of a stream that are still needed, at the working size."""

    def __init__(self, settings: Settings, fps: float, hints: Hints) -> None:
        self._settings, self._fps, self._hints = settings, fps, hints
        self._frames: list[np.ndarray] = []
        self._first = 0
        self.size: tuple[int, int] | None = None

    def add(self, frame: Any) -> None:
        name = f"frame {self._first + len(self._frames)}"
        probed = probe_array(frame, name, self._hints)
        size = probed.probe.size
        if probed.probe.is_clip:
            raise SbcError(f"{name}: has the shape {np.shape(frame)}, and a frame is (y, x) or (y, x, channels)")
        if size != (first := self.size or size):
            raise SbcError(f"{name}: is {size[1]}x{size[0]}, and the frames before it were {first[1]}x{first[0]}")
        self.size = size
        (pixels,) = FrameSelection.of(probed, np.array([0]), self._settings.working_size(size)).read()
        self._frames.append(pixels.copy())  # a camera may fill the same array again

    def covers(self, step: int, halo: int) -> bool:
        """Whether the frames reach `halo` working frames beyond this time step, whatever comes later."""
        needed = (step * self._settings.descriptor.frames_per_step + halo + 1) / self._settings.fps
        return self._first + len(self._frames) >= needed * self._fps + _SPARE_FRAMES

    def drop_before(self, step: int) -> None:
        needed = (step * self._settings.descriptor.frames_per_step - self._settings.halo) / self._settings.fps
        dropped = max(0, int(needed * self._fps) - _SPARE_FRAMES - self._first)
        del self._frames[:dropped]
        self._first += dropped

    def grid(self) -> CellGrid:
        """The stream as an item that ends with its latest frame."""
        assert self.size is not None
        times = np.arange(self._first, self._first + len(self._frames) + 1) / self._fps
        probe = Probe(self.size, True, times, numbered(len(self._frames)))
        return CellGrid(ProbedSource(_SOURCE, probe, "", self._frames, self._first), self._settings)


def _windows(frames: Iterable[Any], buffer: _Buffer, settings: Settings) -> Iterator[tuple[CellGrid, list[int]]]:
    """The edges of windows as soon as they are final, which are the windows of the whole item."""
    start, depth = 0, settings.block[0]
    for frame in frames:
        buffer.add(frame)
        # A short remainder would join this window, so that must be ruled out too.
        while buffer.covers(start + depth, settings.halo) and buffer.covers(start + depth + depth // 4, 0):
            yield buffer.grid(), [start, start + depth]
            start += depth
            buffer.drop_before(start)
    if buffer.size is not None:
        grid = buffer.grid()
        yield grid, [start + edge for edge in window_edges(grid.shape[0] - start, depth)]


def stream_events(
    frames: Iterable[Any], fps: float, hints: Hints, composer: Composer, threshold: float
) -> Iterator[LiveEvent]:
    """Yield each event when it is established, and keep it up to date until it ends."""
    settings = composer.settings
    tracker = Tracker(threshold, settings.step_seconds)
    announced: dict[Trail, LiveEvent] = {}
    steps: dict[int, np.void] = {}  # the STEP rows that trails refer to
    for grid, edges in _windows(frames, _Buffer(settings, fps, hints), settings):
        steps.update(enumerate(grid.steps(edges[0], edges[-1]), edges[0]))
        ended = [
            trail
            for window in composer.compose_windows(grid, edges)
            for step, irregularity in enumerate(window.irregularity, window.start)
            for trail in tracker.add(step, irregularity)
        ]
        _hand_on(announced)
        new = []
        for trail in ended + tracker.live:
            if tracker.is_established(trail, grid.shape[0]):
                track = trail.track()
                rows = np.array([steps[step] for step in track.moments])
                values = event_of(track, rows, grid.probed.probe.size, settings)._asdict()
                if trail not in announced:
                    new.append(announced.setdefault(trail, LiveEvent(**values)))
                vars(announced[trail]).update(values)
                if trail in ended:
                    announced.pop(trail).status = "ended"
        steps = {step: steps[step] for trail in tracker.live for step in trail.track().moments}
        yield from sorted(new, key=lambda event: (event.start_frame, event.y0, event.x0))
    for event in announced.values():
        event.status = "ended"


def _hand_on(announced: dict[Trail, LiveEvent]) -> None:
    """Where trails have merged, the event that was announced first goes on for all of them."""
    heirs: dict[Trail, LiveEvent] = {}
    for trail, event in announced.items():
        while trail.merged_into is not None:
            trail = trail.merged_into
        if heirs.setdefault(trail, event) is not event:
            event.status = "merged"
    announced.clear()
    announced.update(heirs)
