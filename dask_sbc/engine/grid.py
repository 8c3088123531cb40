"""An item on the working grid of cells, and the frames that a run of its time steps needs."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import cell_grid
from dask_sbc.composition.features.image import STRIP_PIXELS
from dask_sbc.composition.features.network import Network
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.still import describe_windows
from dask_sbc.detection.observation import TIME_LAPSE_FPS, Observation, Observer, SamplingSchedule, snapshot_of
from dask_sbc.detection.rest import Rest
from dask_sbc.engine.ignoring import check_ignore_mask, paint_over
from dask_sbc.engine.sources import Fail, FrameSelection, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.imaging.resampling import rotate
from dask_sbc.media.source import MAX_FRAMES, MAX_PIXELS
from dask_sbc.media.timeline import Timeline, cross_fade, fade_positions, frame_rate, long_pauses, source_seconds
from dask_sbc.store.packs import STEP
from dask_sbc.store.records import Settings

logger = logging.getLogger(__name__)
_DECODED_BYTES_PER_PIXEL, _VIDEO_BYTES_PER_PIXEL, _IMAGE_BYTES_PER_PIXEL, _BYTES_PER_CELL = 16, 80, 30, 80
_CHANNEL_BYTES_PER_PIXEL, _STRIP_BYTES_PER_PIXEL, _NETWORK_BYTES = 600, 70, 200 * 2**20
_SLOW = 0.9
_MAX_CELLS = 2**16 - 1  # index entries are uint16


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
    """The time steps and snapshots to observe in a chunk, and the `numbers` of its working frames, which may skip."""

    schedule: SamplingSchedule
    steps: range
    snapshots: range
    numbers: np.ndarray
    hours: np.ndarray | None


class ObservedChunk(NamedTuple):
    """A chunk's cells, its observation, and which cells are still."""

    cells: np.ndarray
    observation: Observation
    still: np.ndarray | None


class Chunk(NamedTuple):
    """`steps` time steps of an item from `start` on. Its frames begin `lead` frames earlier.

    A source that is much slower than the work is cross-faded, since repeated frames would look like jerks.
    `fades` then holds each working frame's position among the selection's frames. Under the settings of a pretrained
    channel, `network` gives what describes them.
    """

    selection: FrameSelection
    settings: Settings
    mirrored: bool
    start: int
    steps: int
    lead: int
    fades: np.ndarray | None = None
    plan: ObservationPlan | None = None
    turn: int = 0
    network: Callable[[], Network] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.steps, *cell_grid(self.selection.size, self.settings.descriptor.stride)

    def frames(self) -> Iterator[np.ndarray]:
        return self.selection.read() if self.fades is None else cross_fade(self.selection.read(), self.fades)

    def features(self, frames: Iterable[np.ndarray] | None = None) -> Iterator[np.ndarray]:
        """The features of each time step, from the chunk's own frames or from the given ones."""
        frames = self.frames() if frames is None else frames
        return self.settings.descriptor.describe(map(self._prepared, frames), self.lead, self.steps)

    def _prepared(self, frame: np.ndarray) -> np.ndarray:
        frame = self._painted(frame)
        if self.turn:  # in a query, the ignored area does not turn with the part
            frame = self._painted(rotate(frame, self.turn))
        frame = frame[:, ::-1] if self.mirrored else frame
        return frame if self.network is None else self.network().describe(frame, self.settings.descriptor.stride)

    def _painted(self, frame: np.ndarray) -> np.ndarray:
        return frame if self.settings.ignore is None else paint_over(frame, self.settings.ignore)

    def pretrained(self, network: Callable[[], Network]) -> "Chunk":
        """The same picture as the pretrained channel sees it."""
        settings = self.settings.pretrained
        selection = self.selection._replace(size=settings.working_size(self.selection.size))
        return self._replace(selection=selection, settings=settings, network=network)

    def cells(self, encoder: Encoder, frames: Iterable[np.ndarray] | None = None) -> np.ndarray:
        """Descriptors (t, y, x, dimensions). One step is encoded at a time, so chunking changes no rounding."""
        return np.stack([encoder.encode(features) for features in self.features(frames)])

    def cells_to_compose(self, encoder: Encoder) -> tuple[np.ndarray, np.ndarray | None]:
        """The cells of a chunk that is whole windows. Of video, also which of them are still."""
        if not self.settings.temporal:
            return self.cells(encoder), None
        frames, edges = map(self._prepared, self.frames()), window_edges(self.steps, self.settings.block[0])
        return describe_windows(self.settings.descriptor, encoder, frames, self.lead, edges)

    def observe(self, encoder: Encoder | None = None) -> ObservedChunk:
        """The observation, and with an encoder the `cells_to_compose`, from one reading of the frames."""
        assert self.plan is not None
        schedule, steps, snapshots, numbers, hours = self.plan
        observer = Observer(schedule, self.selection.size, steps, snapshots)
        passing = observer.passing(zip(numbers.tolist(), map(self._painted, self.frames()), strict=True))
        rest, cells, still = Rest(observer.observation), np.zeros(0), None

        def holder(window: range, later: Iterator[np.ndarray]) -> int | None:
            window = range(self.start + window.start, self.start + window.stop)
            last = schedule.spanning(schedule.period_at(window[-1]))[-1] * schedule.snapshot_steps
            deque(islice(later, max(1, 2 * (last - window.stop) + 1)), maxlen=0)  # so that its snapshots are taken
            return rest.holder_of_all(window)

        if encoder is not None:
            earlier = _earlier_windows(self.start, schedule, self.settings.block[0])
            own = _with_halo(earlier.start, self.start + self.steps, self.settings, schedule.frames)
            edges = [*(edge - self.start for edge in earlier), *window_edges(self.steps, self.settings.block[0])]
            frames = (frame for number, frame in passing if number in own)
            cells, still = describe_windows(self.settings.descriptor, encoder, frames, self.lead, edges, holder)
        deque(passing, maxlen=0)
        return ObservedChunk(cells, observer.observation._replace(hours=hours), still)


def _snapshots(chunks: Sequence[Chunk]) -> list[np.ndarray]:
    return [snapshot_of(chunk._painted(frame)) for chunk in chunks for frame in chunk.frames()]


def _earlier_windows(start: int, schedule: SamplingSchedule, depth: int) -> range:
    """The first time steps of the windows before this one in its stretch, whose cells it may repeat."""
    return range(start - (start - schedule.stretch_start(start)) // depth * depth, start, depth)


def _with_halo(start: int, stop: int, settings: Settings, frames: int) -> range:
    """The working frames that the features of these time steps depend on, in an item of so many."""
    per_step, halo = settings.descriptor.frames_per_step, settings.descriptor.halo
    return range(max(0, start * per_step - halo), min(frames, stop * per_step + halo))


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
        is_time_lapse = settings.has_channels and settings.fps <= 2 * TIME_LAPSE_FPS
        self._is_slow = (
            probe.frames > 1 and not is_time_lapse and frame_rate(self.timeline.times) < _SLOW * settings.fps
        )
        steps = -(-self.timeline.working_frames // self.descriptor.frames_per_step)
        self.cuts = long_pauses(self.timeline.pauses, settings.step_seconds, steps)
        self.shape = steps, *cell_grid(self.size, self.descriptor.stride)

    def chunk(self, start: int, stop: int, mirrored: bool = False, turn: int = 0) -> Chunk:
        """The time steps from `start` to `stop`, with the halo of frames that their features depend on."""
        return self._chunk(start, stop, mirrored, None)._replace(turn=turn, network=self._network)

    def chunk_to_score(self, start: int, stop: int) -> Chunk:
        """The same, with all the frames that the reference's channels depend on."""
        return self._chunk(start, stop, False, self.schedule.needs(start, stop) if self.settings.is_observed else None)

    def snapshot_reader(self, numbers: Sequence[int]) -> Callable[[], list[np.ndarray]]:
        """What reads the snapshots with these ascending numbers, on any worker."""
        frames = self.timeline.shown_at(2 * self.schedule.snapshot_steps * np.array(numbers))
        selections = FrameSelection.apart(self.probed, frames, self.size)
        return partial(_snapshots, [Chunk(selection, self.settings, False, 0, 0, 0) for selection in selections])

    def _hours(self, snapshots: range) -> np.ndarray | None:
        if (start := self.probed.probe.start_time) is None:
            return None
        footage = np.array(snapshots) * self.schedule.snapshot_steps * self.settings.step_seconds
        return np.asarray((start.timestamp() + source_seconds(footage, self.timeline.pauses)) // 3600 % 24, np.uint8)

    @property
    def schedule(self) -> SamplingSchedule:
        return SamplingSchedule(self.settings.fps, self.timeline.working_frames, self.cuts)

    def _chunk(self, start: int, stop: int, mirrored: bool, observed: tuple[range, range] | None) -> Chunk:
        first = start if observed is None else _earlier_windows(start, self.schedule, self.settings.block[0]).start
        own = _with_halo(first, stop, self.settings, self.timeline.working_frames)
        numbers, plan = np.arange(own.start, own.stop), None
        if observed is not None:
            numbers = np.union1d(numbers, self.schedule.frames_for(*observed))
            plan = ObservationPlan(self.schedule, *observed, numbers, self._hours(observed[1]))
        frames, fades = self.timeline.shown_at(numbers), None
        if self._is_slow:
            positions = fade_positions(self.timeline, numbers)
            frames = np.arange(int(positions[0]), math.ceil(positions[-1]) + 1)
            fades = positions - frames[0]
        selection = FrameSelection.of(self.probed, frames, self.size)
        lead = start * self.descriptor.frames_per_step - own.start
        return Chunk(selection, self.settings, mirrored, start, stop - start, lead, fades, plan)

    def task_bytes(self) -> int:
        """About the memory that the largest task on this item needs, beside the worker's cache."""
        depth = self.settings.block[0]
        cells = min(self.shape[0], depth + depth // 4) * self.shape[1] * self.shape[2]
        per_pixel = _VIDEO_BYTES_PER_PIXEL if self.settings.temporal else _IMAGE_BYTES_PER_PIXEL
        describing = math.prod(self.probed.probe.size) * _DECODED_BYTES_PER_PIXEL + math.prod(self.size) * per_pixel
        describing += min(math.prod(self.size), STRIP_PIXELS) * _STRIP_BYTES_PER_PIXEL * (not self.settings.temporal)
        describing += _NETWORK_BYTES * bool(self.settings.network)
        describing += math.prod(self.size) * _CHANNEL_BYTES_PER_PIXEL * self.settings.is_observed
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
