"""An item on the working grid of cells, and the frames that a run of its time steps needs."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import cell_grid
from dask_sbc.composition.features.image import STRIP_PIXELS
from dask_sbc.composition.features.network import Network
from dask_sbc.composition.features.video import CELL_REACH
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.still import STILL_PERIOD, WHOLE, Window, describe_windows
from dask_sbc.detection.observation import FlowFrames, Observation, Observer, sites_to_cells, snapshot_of
from dask_sbc.detection.rest import Rest
from dask_sbc.detection.schedule import PERIOD_STEPS, STRETCH_STEPS, TIME_LAPSE_FPS, TRACKED_FPS, SamplingSchedule
from dask_sbc.engine.ignoring import check_ignore_mask, paint_over
from dask_sbc.engine.sources import Fail, FrameSelection, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.frame_buffer import FrameBuffer
from dask_sbc.imaging.filters import dilate
from dask_sbc.imaging.resampling import rotate
from dask_sbc.media.source import MAX_FRAMES, MAX_PIXELS
from dask_sbc.media.timeline import Timeline, cross_fade, fade_positions, frame_rate, long_pauses, source_seconds
from dask_sbc.store.packs import STEP
from dask_sbc.store.records import Settings

logger = logging.getLogger(__name__)
_DECODED_BYTES_PER_PIXEL, _VIDEO_BYTES_PER_PIXEL, _IMAGE_BYTES_PER_PIXEL, _BYTES_PER_CELL = 16, 80, 30, 80
_CHANNEL_BYTES_PER_PIXEL, _STRIP_BYTES_PER_PIXEL, _NETWORK_BYTES = 400, 70, 200 * 2**20
_SLOW = 0.9
_MAX_CELLS = 2**16 - 1  # index entries are uint16
Encode = Callable[[np.ndarray], np.ndarray]
"""Turns a time step's features into its cells."""


class Unreadable(SbcError):
    """An item whose header could be read cannot be decoded."""


@contextmanager
def decoding() -> Iterator[None]:
    """Raise `Unreadable` for an error of a source, so that a fit can leave it out."""
    try:
        yield
    except SbcError as error:
        raise Unreadable(str(error)) from None


class ObservationPlan(NamedTuple):
    """The time steps and snapshots to observe in a chunk, and the hour of the day of each snapshot.

    If the working frames are not evenly spaced frames of the source, `flow` has a selection of those that are, with
    the `triples` and the `gain` of `FlowFrames`.
    """

    schedule: SamplingSchedule
    steps: range
    snapshots: range
    hours: np.ndarray | None
    flow: tuple[FrameSelection, np.ndarray, float] | None


class Chunk(NamedTuple):
    """`steps` time steps of an item from `start` on. `numbers` are its working frames, which begin earlier.

    A source that is much slower than the work is cross-faded, since repeated frames would look like jerks.
    `fades` then holds each working frame's position among the selection's frames. Under the settings of a pretrained
    channel, `network` gives what describes them.
    """

    selection: FrameSelection
    settings: Settings
    start: int
    steps: int
    numbers: np.ndarray
    fades: np.ndarray | None = None
    plan: ObservationPlan | None = None
    mirrored: bool = False
    turn: int = 0
    network: Callable[[], Network] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.steps, *cell_grid(self.selection.size, self.settings.descriptor.stride)

    def frames(self, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """The working frames, or those at some positions in `numbers`."""
        rows = np.arange(len(self.numbers)) if rows is None else rows
        if self.fades is None:
            return self.selection.part(rows).read()
        first, last = int(self.fades[rows[0]]), math.ceil(self.fades[rows[-1]])
        return cross_fade(self.selection.part(np.arange(first, last + 1)).read(), self.fades[rows] - first)

    def features(self, frames: Iterable[np.ndarray] | None = None) -> Iterator[np.ndarray]:
        """The features of each time step, from the chunk's own frames or from the given ones."""
        frames, descriptor = self.frames() if frames is None else frames, self.settings.descriptor
        lead = self.start * descriptor.frames_per_step - int(self.numbers[0])
        return descriptor.describe(map(self._prepared, frames), lead, self.steps)

    def _prepared(self, frame: np.ndarray) -> np.ndarray:
        frame = paint_over(frame, self.settings.ignore)
        if self.turn:  # in a query, the ignored area does not turn with the part
            frame = paint_over(rotate(frame, self.turn), self.settings.ignore)
        frame = frame[:, ::-1] if self.mirrored else frame
        return frame if self.network is None else self.network().describe(frame, self.settings.descriptor.stride)

    def pretrained(self, network: Callable[[], Network]) -> "Chunk":
        """The same picture as the pretrained channel sees it."""
        settings = self.settings.pretrained
        selection = self.selection._replace(size=settings.working_size(self.selection.size))
        return self._replace(selection=selection, settings=settings, network=network)

    def cells(self, encoder: Encoder, frames: Iterable[np.ndarray] | None = None) -> np.ndarray:
        """Descriptors (t, y, x, dimensions). One step is encoded at a time, so chunking changes no rounding."""
        return np.stack([encoder.encode(features) for features in self.features(frames)])

    @property
    def edges(self) -> list[int]:
        """The first time step of each of its windows, and its end."""
        return window_edges(self.steps, self.settings.block[0], self.start)

    def observe(self, encode: Encode | None = None, carry: bool = True) -> tuple[list[Window], Observation]:
        """With `encode` the windows, and the observation, from one reading of the frames.

        Without `carry`, still cells are described like the others.
        """
        assert self.plan is not None
        (schedule, steps, snapshots, hours, even_frames), descriptor = self.plan, self.settings.descriptor
        key_frames = self.selection.key_frames[slice(None) if self.fades is None else self.fades.astype(np.intp)]
        # Whether a window's frames are wanted is known only once all its snapshots, and the next few, have been read.
        patience = PERIOD_STEPS * schedule.step_frames + 4 * schedule.snapshot_frames
        frames = FrameBuffer(self._prepared_frames, self.numbers, self._read_at_rest(schedule), key_frames, patience)
        flow = even_frames and self._flow_frames(*even_frames)
        observer, windows = Observer(schedule, frames, self.selection.size, steps, snapshots, flow), []

        def observed(window: range) -> Observation:
            frames.drop_before(window.start * schedule.step_frames - max(descriptor.halo, 2 * schedule.gap))
            observer.advance(window.stop)
            return observer.observation

        def described(steps: range, box: tuple[slice, ...]) -> np.ndarray:
            assert encode is not None
            first, halo = steps.start * schedule.step_frames, descriptor.halo
            own = frames.between(first - halo, steps.stop * schedule.step_frames + halo)
            return np.stack(list(map(encode, descriptor.describe(own, min(halo, first), len(steps), box))))

        if encode and carry:
            windows = carried_windows(described, observed, schedule, self.start, self.shape, self.settings.block[0])
        else:
            for window in starmap(range, pairwise(self.edges)):
                observed(window)
                windows += [Window(described(window, WHOLE), window.start)] if encode else []
        observer.advance(schedule.steps)
        return windows, observer.observation._replace(hours=hours)

    def _flow_frames(self, selection: FrameSelection, triples: np.ndarray, gain: float) -> FlowFrames:
        frames = FrameBuffer(lambda rows: map(self._prepared, selection.part(rows).read()), np.unique(triples))
        return FlowFrames(frames, triples, gain)

    def _prepared_frames(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(self._prepared, self.frames(rows))

    def _read_at_rest(self, schedule: SamplingSchedule) -> np.ndarray:
        """A mask of the frames of snapshots, and of those that each stretch's cells are described from."""
        halo, per_step = self.settings.descriptor.halo, schedule.step_frames
        begins_stretch = (self.numbers + halo) % (per_step * STRETCH_STEPS) < per_step * STILL_PERIOD + 2 * halo
        return np.asarray(begins_stretch | (self.numbers % schedule.snapshot_frames == 0))


def carried_windows(
    described: Callable[[range, tuple[slice, ...]], np.ndarray],
    observed: Callable[[range], Observation],
    schedule: SamplingSchedule,
    start: int,
    shape: Sequence[int],
    depth: int,
) -> list[Window]:
    """`describe_windows` for cells of this shape from `start` on, where the snapshots tell what changes.

    `observed` is called with each window in turn, and gives an observation that includes it.
    """

    def changing(period: range, window: range) -> np.ndarray:
        return dilate(sites_to_cells(Rest(observed(window)).changing(period, window), shape), CELL_REACH)

    edges = [*_earlier_windows(start, schedule, depth), *window_edges(shape[0], depth, start)]
    return describe_windows(described, edges, start, changing, schedule.stretch_start)


def _snapshots(selections: Sequence[FrameSelection], ignore: bytes | None) -> list[np.ndarray]:
    return [snapshot_of(paint_over(frame, ignore)) for selection in selections for frame in selection.read()]


def _earlier_windows(start: int, schedule: SamplingSchedule, depth: int) -> range:
    """The first time steps of the windows before this one in its stretch, whose cells it may repeat."""
    return range(start - (start - schedule.stretch_start(start)) // depth * depth, start, depth)


class CellGrid:
    """An item under a reference's settings: its working `size` in pixels, and its `shape` (t, y, x) in cells."""

    def __init__(self, probed: ProbedSource, settings: Settings, network: Callable[[], Network] | None = None) -> None:
        source, probe = probed.source, probed.probe
        label = source.name if source.kind == "memory" else source.url
        if settings.temporal and not probe.is_clip:
            raise SbcError(f"{label}: is an image, and the reference is video; read a folder as one clip with --frames")
        if not settings.temporal and probe.frames > 1:
            raise SbcError(f"{label}: is a clip of {probe.frames} frames, and the reference is images")
        self.probed, self.settings, self.descriptor = probed, settings, settings.descriptor
        self.size, self._network = settings.working_size(probe.size), network
        still = Timeline(np.array([0, 1 / settings.fps]), settings.fps)
        self.timeline = probed.timeline(settings.fps) if settings.temporal else still
        if max(self.size) > _MAX_CELLS * self.descriptor.stride or self.size[0] * self.size[1] > MAX_PIXELS:
            raise SbcError(f"{label}: would be {self.size[1]}x{self.size[0]} at the working scale, which is too large")
        if round((seconds := np.ptp(self.timeline.footage)) * settings.fps) > MAX_FRAMES:
            raise SbcError(f"{label}: its footage lasts {seconds:,.0f} s, past the limit of {MAX_FRAMES:,} frames")
        check_ignore_mask(settings, probe.size, label)
        settings.check_range(source, probe, label)
        is_time_lapse = settings.has_channels and settings.fps <= 2 * TIME_LAPSE_FPS
        self._rate = frame_rate(self.timeline.times) if probe.frames > 1 and not is_time_lapse else settings.fps
        self._is_slow = self._rate < _SLOW * settings.fps
        steps = -(-self.timeline.working_frames // self.descriptor.frames_per_step)
        self.cuts = long_pauses(self.timeline.pauses, settings.step_seconds, steps)
        self.shape = steps, *cell_grid(self.size, self.descriptor.stride)

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides the item's cells, beside the model."""
        source = self.probed.source
        return source.name, source.revision, source.hints, self.probed.digest

    def chunk(self, start: int, stop: int, mirrored: bool = False, turn: int = 0) -> Chunk:
        """The time steps from `start` to `stop`, with the halo of frames that their features depend on."""
        return self._chunk(start, stop, self.schedule)._replace(mirrored=mirrored, turn=turn, network=self._network)

    def chunk_to_score(self, start: int, stop: int) -> Chunk:
        """The same, with all the frames that the reference's channels depend on."""
        observed = self.schedule.needs(start, stop) if self.settings.is_observed else ()
        return self._chunk(start, stop, self.schedule, observed)

    def chunk_to_fit(self, start: int, stop: int) -> Chunk:
        """The same, as a stretch of its own, which spares it the earlier frames."""
        return self._chunk(start, stop, schedule := replace(self.schedule, origin=start), schedule.needs(start, stop))

    def chunk_to_store(self, start: int, stop: int) -> Chunk:
        """The same, to observe only these time steps and the snapshots that are taken in them."""
        return self._chunk(start, stop, self.schedule, (range(start, stop), self.schedule.snapshots_in(start, stop)))

    def snapshot_reader(self, numbers: Sequence[int]) -> Callable[[], list[np.ndarray]]:
        """What reads the snapshots with these ascending numbers, on any worker."""
        frames = self.timeline.shown_at(self.schedule.snapshot_frames * np.array(numbers))
        return partial(_snapshots, FrameSelection.apart(self.probed, frames, self.size), self.settings.ignore)

    def hours(self, snapshots: range) -> np.ndarray | None:
        """The hour of the day of each snapshot, if the item has a clock time."""
        if (start := self.probed.probe.start_time) is None:
            return None
        footage = np.array(snapshots) * self.schedule.snapshot_steps * self.settings.step_seconds
        return np.asarray((start.timestamp() + source_seconds(footage, self.timeline.pauses)) // 3600 % 24, np.uint8)

    @cached_property
    def schedule(self) -> SamplingSchedule:
        return SamplingSchedule(self.settings.fps, self.timeline.working_frames, self.cuts, self.settings.step_frames)

    def _chunk(self, start: int, stop: int, schedule: SamplingSchedule, observed: Sequence[range] = ()) -> Chunk:
        """`observed` has the time steps and the snapshots to observe, if any."""
        first = _earlier_windows(start, schedule, self.settings.block[0]).start if observed else start
        per_step, halo, plan = self.descriptor.frames_per_step, self.descriptor.halo, None
        numbers = np.arange(max(0, first * per_step - halo), min(self.timeline.working_frames, stop * per_step + halo))
        if observed:
            steps, snapshots = observed
            numbers = np.union1d(numbers, schedule.frames_for(steps, snapshots))
            plan = ObservationPlan(schedule, steps, snapshots, self.hours(snapshots), self._even_frames(steps))
        frames, fades = self.timeline.shown_at(numbers), None
        if self._is_slow:
            positions = fade_positions(self.timeline, numbers)
            frames = np.arange(int(positions[0]), math.ceil(positions[-1]) + 1)
            fades = positions - frames[0]
        selection = FrameSelection.of(self.probed, frames, self.size)
        return Chunk(selection, self.settings, start, stop - start, numbers, fades, plan)

    def _even_frames(self, steps: range) -> tuple[FrameSelection, np.ndarray, float] | None:
        """The `flow` of a source of another rate. Between faded or unevenly spaced frames, no track would hold."""
        apart = self._rate * self.schedule.gap / self.settings.fps  # in the source's frames
        whole = max(1, int(apart + 1 - _SLOW))  # rounded down, since frames farther apart lose fast things
        first, count = self.timeline.first, self.probed.probe.frames
        is_even = not self._is_slow and _SLOW * apart <= whole
        if is_even or self._rate < TRACKED_FPS or count <= 2 * whole or not self.schedule.measured(steps):
            return None
        middles = self.timeline.shown_at(self.schedule.frames_of(steps)[:, 1])
        triples = middles.clip(first + whole, first + count - 1 - whole)[:, None] + whole * np.arange(-1, 2)
        return FrameSelection.of(self.probed, np.unique(triples), self.size), triples, round(apart / whole, 6)

    def task_bytes(self) -> int:
        """About the memory that the largest task on this item needs, beside the worker's cache."""
        depth = self.settings.block[0]
        cells = min(self.shape[0], depth + depth // 4) * self.shape[1] * self.shape[2]
        per_pixel = _VIDEO_BYTES_PER_PIXEL if self.settings.temporal else _IMAGE_BYTES_PER_PIXEL
        describing = math.prod(self.probed.probe.size) * _DECODED_BYTES_PER_PIXEL + math.prod(self.size) * per_pixel
        describing += min(math.prod(self.size), STRIP_PIXELS) * _STRIP_BYTES_PER_PIXEL * (not self.settings.temporal)
        describing += _NETWORK_BYTES * bool(self.settings.network)
        held_frames = depth * self.settings.step_frames
        describing += math.prod(self.size) * (_CHANNEL_BYTES_PER_PIXEL + 3 * held_frames) * self.settings.is_observed
        return max(describing, cells * _BYTES_PER_CELL) + 2 * cells * self.descriptor.dimensions

    def steps(self, start: int, stop: int) -> np.ndarray:
        """The STEP table of these time steps, without peaks."""
        first, last = self.timeline.covered(np.arange(start, stop + 1) * self.descriptor.frames_per_step)
        steps = np.zeros(stop - start, STEP)
        steps["start_frame"], steps["end_frame"] = first, last
        steps["start_seconds"], steps["end_seconds"] = self.timeline.seconds(first, last)
        return steps


def grids_of(probed: Iterable[ProbedSource], settings: Settings, fail: Fail) -> Iterator[CellGrid]:
    """The items that suit a reference of these settings, as they are asked for."""
    warned = False
    for one in probed:
        if not warned and (warned := one.probe.side < min(settings.side, *one.probe.size)):
            logger.warning(
                "%s: its corpus holds it at --size %d, and the reference works at %d, so it will look blurred; "
                "ingest it at that size",
                *(one.source.name, one.probe.side, settings.side),
            )
        try:
            grid = CellGrid(one, settings)
        except SbcError as error:
            fail(one.source, error)
            continue
        if settings.is_observed and 2 * len(grid.timeline.pauses) >= one.probe.frames:
            logger.warning(
                "%s: its frames lie too far apart to see anything move or stay at the reference's %g frames/s; "
                "fit a reference to footage of its own rate",
                *(one.source.name, settings.fps),
            )
        yield grid
