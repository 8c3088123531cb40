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


def _working_frames(
    frames: Iterable[Any], hints: Hints, settings: Settings
) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """Yield each frame at the working size, with the size that it came in."""
    first = None
    for number, frame in enumerate(frames):
        name = f"frame {number}"
        probed = probe_array(frame, name, hints)
        size, first = probed.probe.size, first or probed.probe.size
        if probed.probe.is_clip:
            raise SbcError(f"{name}: has the shape {np.shape(frame)}, and a frame is (y, x) or (y, x, channels)")
        if size != first:
            raise SbcError(f"{name}: is {size[1]}x{size[0]}, and the frames before it were {first[1]}x{first[0]}")
        (pixels,) = FrameSelection.of(probed, np.array([0]), settings.working_size(size)).read()
        yield pixels.copy(), size  # a camera may fill the same array again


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


def _windows(
    frames: Iterable[Any], fps: float, hints: Hints, settings: Settings
) -> Iterator[tuple[CellGrid, list[int]]]:
    """Yield the edges of each window once its frames have come. They equal those of the whole item."""
    held: list[np.ndarray] = []  # the source frames that are still needed, after so many `dropped` ones
    dropped, start, depth = 0, 0, settings.block[0]

    def so_far(size: tuple[int, int]) -> CellGrid:
        """The stream as an item that ends with its latest frame."""
        probe = Probe(size, True, np.arange(dropped, dropped + len(held) + 1) / fps, numbered_marks(len(held)))
        return CellGrid(ProbedSource(_SOURCE, probe, "", held, dropped, pauses=()), settings)

    size, (_, end) = None, _reach(start, settings)
    for pixels, size in _working_frames(frames, hints, settings):
        held.append(pixels)
        while dropped + len(held) >= (end + 1) / settings.fps * fps + _SPARE_FRAMES:  # later ones cannot change it
            yield so_far(size), [start, start + depth]
            start += depth
            first, end = _reach(start, settings)
            unneeded = max(0, int(first / settings.fps * fps) - _SPARE_FRAMES - dropped)
            del held[:unneeded]
            dropped += unneeded
    if size is not None:
        grid = so_far(size)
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
    for grid, edges in _windows(frames, fps, hints, settings):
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
