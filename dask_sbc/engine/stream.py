"""Finding events in an endless stream of frames, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.detection.channels import causes_named
from dask_sbc.detection.events import EventTrack, EventTracker, numbered_steps
from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.engine.composer import Composer
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.sources import FrameSelection, ProbedSource, probe_array
from dask_sbc.errors import SbcError
from dask_sbc.media.source import Hints, Probe, Source, numbered_marks
from dask_sbc.store.extents import RECORD_FIELDS, event_of
from dask_sbc.store.records import Settings

_SOURCE = Source("stream", "memory", "stream", "")
_SPARE_FRAMES = 3
"""Source frames kept beyond what a window reads, since the choice of a frame depends on its neighbours' times."""


@dataclass
class LiveEvent:
    """An event of a stream, with the columns of a prediction's `events` as attributes.

    While its `status` is "open" the stream keeps it up to date. It then becomes "ended". It becomes "merged" if
    it turns out to be part of another event, which then covers it.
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
    kind: str
    fault: str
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
        probed = probe_array(frame, name, self._hints, warn=self.size is None)
        size = probed.probe.size
        if probed.probe.is_clip:
            raise SbcError(f"{name}: has the shape {np.shape(frame)}, and a frame is (y, x) or (y, x, channels)")
        if size != (first := self.size or size):
            raise SbcError(f"{name}: is {size[1]}x{size[0]}, and the frames before it were {first[1]}x{first[0]}")
        self._settings.check_range(probed.source, probed.probe, name)
        self.size = size
        (pixels,) = FrameSelection.of(probed, np.array([0]), self._settings.working_size(size)).read()
        self._frames.append(pixels.copy())  # a camera may fill the same array again

    def covers(self, working_frames: int) -> bool:
        """Whether enough source frames have come that later ones cannot change so many working frames."""
        return self._first + len(self._frames) >= (working_frames + 1) / self._settings.fps * self._fps + _SPARE_FRAMES

    def drop_before(self, working_frame: int) -> None:
        dropped = max(0, int(working_frame / self._settings.fps * self._fps) - _SPARE_FRAMES - self._first)
        del self._frames[:dropped]
        self._first += dropped

    def grid(self) -> CellGrid:
        """The stream as an item that ends with its latest frame."""
        assert self.size is not None
        times = np.arange(self._first, self._first + len(self._frames) + 1) / self._fps
        probe = Probe(self.size, True, times, numbered_marks(len(self._frames)))
        return CellGrid(ProbedSource(_SOURCE, probe, "", self._frames, self._first, pauses=()), self._settings)


def _reach(start: int, settings: Settings) -> tuple[int, int]:
    """The first and the end working frame that the window at time step `start` may depend on."""
    depth, per_step, halo = settings.block[0], settings.descriptor.frames_per_step, settings.descriptor.halo
    first = start * per_step - halo
    # A short remainder would join this window, so that must be ruled out too.
    end = max((start + depth) * per_step + halo, (start + depth + depth // 4) * per_step)
    if settings.is_observed:
        shortest, endless = (SamplingSchedule(settings.fps, n, (), per_step) for n in (per_step * start + 1, 2**62))
        first = shortest.stretch_start(start) * per_step - halo
        first = min(first, shortest.frames_for(*shortest.needs(start, start + 1))[0] - shortest.snapshot_frames)
        end = max(end, endless.frames_for(*endless.needs(start, start + depth))[-1] + 2)
    return int(first), int(end)


def _windows(frames: Iterable[Any], buffer: _Buffer, settings: Settings) -> Iterator[tuple[CellGrid, list[int]]]:
    """Yield the edges of each window once its frames have come. They equal those of the whole item."""
    start, depth = 0, settings.block[0]
    _, end = _reach(start, settings)
    for frame in frames:
        buffer.add(frame)
        while buffer.covers(end):
            yield buffer.grid(), [start, start + depth]
            start += depth
            first, end = _reach(start, settings)
            buffer.drop_before(first)
    if buffer.size is not None:
        grid = buffer.grid()
        yield grid, window_edges(grid.shape[0] - start, depth, start)


def stream_events(
    frames: Iterable[Any], fps: float, hints: Hints, composer: Composer, threshold: float
) -> Iterator[LiveEvent]:
    """Yield each event when it is established, and keep it up to date until it ends."""
    settings = composer.settings
    causes = causes_named(settings.causes, settings.temporal)
    tracker = EventTracker(threshold, causes, settings.step_seconds, 0)
    lag = int(max(max(cause.lag) for cause in causes) / settings.step_seconds)
    announced: dict[EventTrack, LiveEvent] = {}
    steps: dict[int, np.void] = {}  # the STEP rows that tracks refer to

    def update(ended: list[EventTrack], size: tuple[int, int]) -> list[LiveEvent]:
        """Bring the events up to date, and return those that are new."""
        _follow_merges(announced)
        new = []
        for track in ended + tracker.live:
            if tracker.is_established(track) and track.merged_into is None:
                found = tracker.event(track)
                event = event_of(found, np.array([steps[step] for step in found.moments]), size, settings)
                values = {name: value for name, value in event._asdict().items() if name not in RECORD_FIELDS}
                if track not in announced:
                    new.append(announced.setdefault(track, LiveEvent(**values)))
                vars(announced[track]).update(values, status="ended" if track in ended else "open")
        for track in set(announced) - set(tracker.live) - set(tracker.recent):
            del announced[track]
        return sorted(new, key=lambda event: (event.start_frame, event.y0, event.x0))

    size = 0, 0
    for grid, edges in _windows(frames, _Buffer(settings, fps, hints), settings):
        tracker.item_steps, size, first = grid.shape[0], grid.probed.probe.size, max(0, edges[0] - lag)
        steps = {step: steps[step] for track in tracker.live for step in tracker.event(track).moments}
        steps.update(enumerate(grid.steps(first, min(grid.shape[0], edges[-1] + lag)), first))
        ended = []
        for window in composer.compose_windows(grid, edges):
            for step in numbered_steps(window.irregularity, window.causes, window.start):
                ended += tracker.add(*step)
        yield from update(ended, size)
    yield from update(tracker.finish(), size)


def _follow_merges(announced: dict[EventTrack, LiveEvent]) -> None:
    """Where tracks have merged, the event that was announced first goes on for all of them."""
    targets: dict[EventTrack, LiveEvent] = {}
    for track, event in announced.items():
        target = track
        while target.merged_into is not None:
            target = target.merged_into
        is_settled = target is not track and "ended" in (event.status, getattr(announced.get(target), "status", None))
        if is_settled or targets.setdefault(target, event) is not event:
            event.status = "merged"
    announced.clear()
    announced.update(targets)
