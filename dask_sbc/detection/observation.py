"""What is measured of video for the channels beside composition: optical flow, and small snapshots.

None of it depends on a reference. A *site* is 2 x 2 observed pixels.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.frame_buffer import FrameBuffer
from dask_sbc.imaging.filters import LUMA, blur, interleaved_rows
from dask_sbc.imaging.flow import persistent_velocities, pool_velocities, velocities
from dask_sbc.imaging.registration import CameraTracker, RigidTransform, log_highpass, warp
from dask_sbc.imaging.resampling import block_mean, resize_nearest
from dask_sbc.jit import inner, kernel

_HALVED_ABOVE = 160
"""Frames whose shorter side is longer than this are observed at half their size."""
FAINT, ABOVE_NOISE, SITE_SIGMA = 0.05, 4.0, 0.8
"""A change of a site's log brightness or colour counts beyond FAINT, plus so many times the picture's usual one."""
_CAPTION_BAND, _CAPTION_CONTRAST = 0.12, 0.1
UNITS = 16
"""Velocities are kept in this fraction of a pixel."""
UNKNOWN = np.int16(-32768)


class Observation(NamedTuple):
    """Measurements of part of an item, at the observed size. Each array may be a stored one that can be sliced.

    From time step `first_step` on, `velocities` (t, (y, x), sites y, sites x) is how far things move in `gap`
    frames, in UNITS, at the steps that are measured. From the number `first_snapshot` on,
    `snapshots` (n, 3, y, x) are small RGB pictures, and `hours` has the hour of the day of each, if it is known.
    `cache` keeps those that have been `smoothed`, and `holders` what `Rest` has decided.
    """

    schedule: SamplingSchedule
    first_step: int
    velocities: Any
    first_snapshot: int
    snapshots: Any
    cache: dict[int, np.ndarray]
    holders: dict[range, int | None]
    hours: np.ndarray | None = None

    def snapshot(self, number: int) -> np.ndarray:
        return np.asarray(self.snapshots[number - self.first_snapshot])

    def smoothed(self, number: int) -> np.ndarray:
        if number not in self.cache:
            self.cache[number] = _smoothed(self.snapshot(number))
        return self.cache[number]

    def part(self, steps: range, snapshots: range) -> "Observation":
        rows = slice(steps.start - self.first_step, steps.stop - self.first_step)
        own = slice(snapshots.start - self.first_snapshot, snapshots.stop - self.first_snapshot)
        velocities, hours = self.velocities[rows], None if self.hours is None else self.hours[own]
        return Observation(self.schedule, steps.start, velocities, snapshots.start, self.snapshots[own], {}, {}, hours)

    def lasting_velocities(self, start: int, stop: int) -> np.ndarray:
        """(t, (y, x), sites y, sites x) of what keeps moving, in shorter sides of the picture a second, or else 0."""
        schedule, followed = self.schedule, self.schedule.tracked_steps(start, stop)
        held = self.velocities[followed.start - self.first_step : followed.stop - self.first_step][:: followed.step]
        if (held == UNKNOWN).all():
            return np.broadcast_to(np.float32(0), (stop - start, *held.shape[1:]))
        rows = (np.arange(start, stop) - followed.start) // followed.step
        spacing = followed.step * schedule.step_frames / schedule.gap
        lasting = persistent_velocities(_pooled(held), range(rows[0], rows[-1] + 1), schedule.track_reach, spacing)
        lasting *= np.float32(schedule.fps / schedule.gap / (2 * min(held.shape[2:])))
        return lasting if followed.step == 1 else np.asarray(lasting[rows - rows[0]])


def _pooled(held: np.ndarray) -> np.ndarray:
    """Stored velocities, pooled for tracking. In a quiet scene most rows have none."""
    pooled = np.zeros((len(held), 3, *held.shape[2:]), np.float32)
    for row, moves in enumerate(held):
        if (known := moves[:1] != UNKNOWN).any():
            pooled[row] = pool_velocities(moves * (known * np.float32(1 / UNITS)), known)
    return pooled


def _smoothed(snapshot: np.ndarray) -> np.ndarray:
    """The `log_planes` of a snapshot's sites, with little noise."""
    return blur(log_planes(block_mean(snapshot), colour=True), SITE_SIGMA)


def changed_sites(change: np.ndarray) -> np.ndarray:
    """Where a difference between smoothed snapshots is more than noise."""
    common = np.sort(some := np.abs(change[0, ::2, ::2]).ravel())[len(some) // 2]
    return np.asarray((np.abs(change) > min(FAINT + ABOVE_NOISE * common, 3 * FAINT)).any(axis=0))


def without_caption(sites: np.ndarray, snapshot: np.ndarray) -> np.ndarray:
    """A mask of sites, less those in a caption of this snapshot."""
    band = len(sites) // 3
    if not (sites[:band].any() or sites[-band:].any()):  # no caption lies in the middle
        return sites
    return np.asarray(sites & ~caption_mask(log_highpass(log_planes(snapshot, colour=False)[0])))


def _is_calm(change: np.ndarray, snapshot: np.ndarray) -> bool:
    """Whether there are no `changed_sites`, but for those in a caption of this snapshot."""
    changed = changed_sites(change)
    return not (changed[len(changed) // 3 : -len(changed) // 3].any() or without_caption(changed, snapshot).any())


def changing_snapshots(snapshots: Iterator[np.ndarray]) -> list[bool]:
    """For each but the first, whether it differs from the last one that did, so that a slow drift counts too.

    An exact repeat also counts, since that is what a reader gives for a frame that it could not decode.
    """
    held, changes = _smoothed(before := next(snapshots)), []
    for snapshot in snapshots:
        changes.append(not _is_calm((now := _smoothed(snapshot)) - held, snapshot) or np.array_equal(snapshot, before))
        held, before = now if changes[-1] else held, snapshot
    return changes


def caption_mask(highpass: np.ndarray) -> np.ndarray:
    """The sites of what looks like a burned-in clock or name: a long, thin row of strokes at the top or the bottom."""
    strokes = block_mean(np.nan_to_num(np.abs(np.diff(highpass, axis=1, append=highpass[:, -1:]))))
    band, length = max(1, round(_CAPTION_BAND * len(strokes))), max(3, strokes.shape[1] // 8)
    rows = ndimage.uniform_filter1d(strokes, length, axis=1, mode="constant")
    beside = np.pad(rows, [(3, 3), (0, 0)])
    found = (rows > _CAPTION_CONTRAST) & (rows > 1.5 * np.maximum(beside[:-6], beside[6:]))
    found &= ndimage.uniform_filter1d((strokes > _CAPTION_CONTRAST / 2) * 1.0, length, axis=1, mode="constant") > 0.75
    found[band:-band] = False
    return np.asarray(ndimage.maximum_filter(found, (7, length + 5))) if found.any() else found


def observed_size(size: tuple[int, int]) -> tuple[int, int]:
    """The size in observed pixels of the whole cells that cover a working size."""
    per_cell = 2 if min(size) > _HALVED_ABOVE else 4
    return -(-size[0] // 4) * per_cell, -(-size[1] // 4) * per_cell


def sites_to_cells(sites: np.ndarray, cells: Sequence[int]) -> np.ndarray:
    """Maps (..., y, x) on a grid of `cells`. A small picture has four sites to a cell, which takes the highest."""
    if min(sites.shape[-2:]) > min(cells[-2:]):
        sites = np.max([sites[..., y::2, x::2] for y in (0, 1) for x in (0, 1)], axis=0)
    return resize_nearest(sites, cells[-2:])  # the channels stretch footage of another aspect


def log_planes(rgb: np.ndarray, colour: bool) -> np.ndarray:
    """Log brightness (1, y, x) of planes (3, y, x), and with `colour` two planes of log colour ratios after it.

    An offset in proportion to the mean keeps the noise of dark parts small, whatever the exposure.
    """
    planes = np.empty((3 if colour else 1, *rgb.shape[1:]), np.float32)
    _log_planes(np.ascontiguousarray(rgb, np.float32), planes)
    return planes


@kernel
def _log_planes(rgb: np.ndarray, planes: np.ndarray) -> None:
    """Write the brightness, and the ratios of red and blue to it if there is room."""
    red, green, blue, luma = rgb[0].ravel(), rgb[1].ravel(), rgb[2].ravel(), planes[0].ravel()
    for i in range(len(luma)):
        luma[i] = np.float32(LUMA[0]) * red[i] + np.float32(LUMA[1]) * green[i] + np.float32(LUMA[2]) * blue[i]
    sums = np.zeros(rgb.shape[2], np.float32)
    for y in range(0, rgb.shape[1], 2):
        for x in range(len(sums)):
            sums[x] += planes[0, y, x]
    offset = np.float32(sums[::2].astype(np.float64).mean() / ((rgb.shape[1] + 1) // 2) / 4 + 2)
    for i in range(len(luma)):
        luma[i] = _log(luma[i] + offset)
    for plane in range(1, len(planes)):
        source, into = red if plane == 1 else blue, planes[plane].ravel()
        for i in range(len(into)):
            into[i] = _log(source[i] + offset) - luma[i]


@inner
def _log(value: np.float32) -> np.float32:
    """The logarithm of a positive number, to the precision of float32. It is several times as fast as NumPy's."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # so that the mantissa lies between √½ and √2
    mantissa, one = np.int32(bits - (exponent << 23)).view(np.float32), np.float32(1)
    ratio = np.float32((mantissa - one) / (mantissa + one))
    square = ratio * ratio
    series = one + square * (np.float32(1 / 3) + square * (np.float32(1 / 5) + square * np.float32(1 / 7)))
    return np.float32(np.float32(exponent) * np.float32(np.log(2)) + (ratio + ratio) * series)


def _reduced(frame: np.ndarray) -> np.ndarray:
    small = np.empty((3, *observed_size(frame.shape[:2])), np.float32)
    factor = 2 if small.shape[1] < frame.shape[0] else 1
    _reduce(interleaved_rows(frame), factor, np.float32(255 / (256**frame.itemsize - 1) / factor**2), small)
    return small


def snapshot_of(frame: np.ndarray) -> np.ndarray:
    """A working frame (y, x, 3) as bytes (3, y, x) of the observed size."""
    return (_reduced(frame) + np.float32(0.5)).astype(np.uint8)


class FlowFrames(NamedTuple):
    """The `frames` that velocities are measured from, and the numbers (n, 3) of those of each measured time step.

    `gain` turns a move from one of the three to the next into one over the schedule's `gap`.
    """

    frames: FrameBuffer
    triples: np.ndarray
    gain: float = 1.0


class Observer:
    """Measures the time steps `steps` and the `snapshots` of an item, whose `frames` include their `frames_for`.

    Between two snapshots that differ in nothing but a caption, nothing is taken to move, and no frame is asked for.
    The same holds for a lone change between two such intervals, which is noise or the jolt of a key frame.
    Velocities are measured from the same frames, unless there are others for the `flow`.
    """

    def __init__(
        self,
        schedule: SamplingSchedule,
        frames: FrameBuffer,
        size: tuple[int, int],
        steps: range,
        snapshots: range,
        flow: FlowFrames | None = None,
    ) -> None:
        self._flow = flow or FlowFrames(frames, schedule.frames_of(steps))
        self._schedule, self._frames, self._size = schedule, frames, observed_size(size)
        velocities = np.full((len(steps), 2, self._size[0] // 2, self._size[1] // 2), UNKNOWN)
        pictures = np.zeros((len(snapshots), 3, *self._size), np.uint8)
        self.observation = Observation(schedule, steps.start, velocities, snapshots.start, pictures, {}, {})
        self._snapshots = snapshots
        self._due = deque(zip(schedule.measured(steps), self._flow.triples.tolist(), strict=True))
        self._upcoming = deque(schedule.snapshots_for(steps, snapshots).tolist())
        self._calm: set[int] = set()
        self._camera, self._latest = CameraTracker(), -1
        self._recent: list[tuple[np.ndarray, RigidTransform]] = []

    def advance(self, stop: int) -> None:
        """Measure the time steps before `stop`, and take the snapshots that tell whether they are at rest."""
        schedule, cache = self._schedule, self.observation.cache
        last = max(schedule.spanning(schedule.period_at(stop - 1))[-1], (stop - 1) // schedule.snapshot_steps + 2)
        while self._upcoming and self._upcoming[0] <= last:
            pixels = snapshot_of(self._frames[schedule.snapshot_frames * (number := self._upcoming.popleft())])
            cache[number] = _smoothed(pixels)
            if number in self._snapshots:
                self.observation.snapshots[number - self._snapshots.start] = pixels
            if number - 1 in cache and _is_calm(cache[number] - cache[number - 1], pixels):
                self._calm.add(number - 1)
        while self._due and self._due[0][0] < stop:
            step, three = self._due.popleft()
            number = step // schedule.snapshot_steps
            if self._flow.frames is not self._frames:  # the caller drops the others
                self._flow.frames.drop_before(three[0])
            if len(set(three)) == 3 and not (number in self._calm or {number - 1, number + 1} <= self._calm):
                self._measure(step, three)

    def _measure(self, step: int, three: list[int]) -> None:
        if not (follows := three[0] == self._latest):
            self._camera = CameraTracker()
        for number in three[follows:]:
            plane = log_highpass(log_planes(_reduced(self._flow.frames[number]), colour=False)[0])
            self._recent, self._latest = [*self._recent[-2:], (plane, self._camera.step(plane))], number
        (before, _), (now, arrival), (after, departure) = self._recent
        row = step - self.observation.first_step
        before, after = warp(before, arrival.inverse(), now), warp(after, departure, now)
        moves = velocities(before, now, after) * self._flow.gain
        self.observation.velocities[row] = np.where(np.isnan(moves), UNKNOWN, np.rint(moves * UNITS))


@kernel
def _reduce(rgb: np.ndarray, factor: int, gain: np.float32, small: np.ndarray) -> None:
    """Rows of interleaved RGB as planes of sums over `factor` x `factor` pixels. The edge repeats."""
    row = np.empty(3 * factor * small.shape[2], np.float32)
    for y in range(small.shape[1]):
        upper, lower = np.uint64(min(factor * y, len(rgb) - 1)), np.uint64(min(factor * y + factor - 1, len(rgb) - 1))
        for i in range(rgb.shape[1]):
            row[i] = np.float32(rgb[upper, i]) + np.float32(rgb[lower, i])
        for i in range(rgb.shape[1], len(row)):
            row[i] = row[i - 3]
        for colour in range(3):
            if factor == 1:
                for x in range(small.shape[2]):
                    small[colour, y, x] = np.float32(0.5) * gain * row[np.uint64(3 * x + colour)]
            else:
                for x in range(small.shape[2]):
                    small[colour, y, x] = gain * (row[np.uint64(6 * x + colour)] + row[np.uint64(6 * x + 3 + colour)])
