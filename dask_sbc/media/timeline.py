"""Repairing a source's timestamps, finding its pauses, and resampling it to the working frame rate.

Working frame j is the source frame nearest to j / fps *footage seconds*: the source's seconds without its pauses.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import maximum_filter1d, median_filter, uniform_filter1d

_ROUNDING = 4e-3  # containers round timestamps to milliseconds
_SHORTEST_PAUSE, _PAUSE_PERIODS = 0.5, 4
_LONG_PAUSE = 1.5
_LONGEST_PERIOD = 1.1
"""Longer frame periods count as pauses, since a frame that is held so long would look like a frozen camera."""


class Pause(NamedTuple):
    """A gap of `seconds` in the recording, after `at` footage seconds."""

    at: float
    seconds: float


def find_pauses(times: np.ndarray, fps: float) -> tuple[Pause, ...]:
    """Find the gaps in frame `times` that are far longer than the frame periods around them.

    Frames too far apart to track anything are pauses too, unless the working rate `fps` is about as slow. So the
    working frames, and with them the cost, follow the source's frames and not its clock.

    >>> find_pauses(np.array([0, 0.5, 1, 61, 61.5, 62]), 25)
    (Pause(at=1.5, seconds=59.5),)
    """
    steps = np.diff(times)
    if steps.max() <= _SHORTEST_PAUSE:
        return ()
    usual, longest = median_filter(steps, 9, mode="reflect"), max(_LONGEST_PERIOD, _PAUSE_PERIODS / fps)
    before = np.flatnonzero(steps > np.clip(_PAUSE_PERIODS * usual, _SHORTEST_PAUSE, longest))
    periods = np.minimum(usual, max(_SHORTEST_PAUSE, 1 / fps))
    lengths = (steps - periods)[before]
    return tuple(map(Pause, (times[before + 1] - np.cumsum(lengths)).round(9).tolist(), lengths.round(9).tolist()))


def long_pauses(pauses: Sequence[Pause], step_seconds: float, steps: int) -> tuple[int, ...]:
    """The first time step after each pause that is too long to track anything across. The item has `steps` steps."""
    cuts = {math.ceil((at - _ROUNDING) / step_seconds) for at, seconds in pauses if seconds > _LONG_PAUSE}
    return tuple(sorted(cut for cut in cuts if 0 < cut < steps))


def source_seconds(footage: ArrayLike, pauses: Sequence[Pause], is_end: bool = False) -> np.ndarray:
    """Convert footage seconds to the source's clock. A time at a pause maps to its end, or if `is_end` its start."""
    at, lengths = np.reshape(pauses, (-1, 2)).T
    passed = np.searchsorted(at, np.add(footage, -_ROUNDING if is_end else _ROUNDING))
    return np.asarray(footage + np.append(0, np.cumsum(lengths))[passed])


def footage_seconds(seconds: ArrayLike, pauses: Sequence[Pause]) -> np.ndarray:
    """Convert times on the source's clock to footage seconds."""
    at, lengths = np.reshape([(-np.inf, 0.0), *pauses, (np.inf, 0.0)], (-1, 2)).T
    paused = np.cumsum(lengths)
    passed = np.searchsorted((at + paused)[1:-1], seconds, side="right")
    return np.asarray(np.minimum(seconds - paused[passed], at[passed + 1]))


@dataclass(frozen=True)
class Timeline:
    """Maps working frames at `fps` to source frames, which start at `times` and end at the last of those.

    `first` is the number of the first source frame. It is above 0 when a stream has dropped its older frames.
    """

    times: np.ndarray
    fps: float
    first: int = 0
    pauses: tuple[Pause, ...] = ()

    @cached_property
    def footage(self) -> np.ndarray:
        """`times` in footage seconds."""
        return footage_seconds(self.times, self.pauses) if self.pauses else self.times

    @cached_property
    def before_pauses(self) -> np.ndarray:
        """The last source frame before each pause."""
        return self.first + np.searchsorted(self.footage, [pause.at - 1e-6 for pause in self.pauses]) - 1

    @property
    def working_frames(self) -> int:
        return max(1, round(self.footage[-1] * self.fps))

    def shown_at(self, working: np.ndarray) -> np.ndarray:
        """The source frame for each working frame."""
        # The nudge settles exact ties, which rounded timestamps would otherwise decide either way.
        seconds, times = working / self.fps - 1e-3 * min(1, 30 / self.fps), self.footage
        later = np.clip(np.searchsorted(times, seconds), 0, len(times) - 2)
        earlier = np.maximum(later - 1, 0)
        # Across a gap the earlier frame is held until the later one is due.
        reach = np.minimum(times[later] - times[earlier], times[later + 1] - times[later]) / 2
        return self.first + np.where(times[later] - seconds > reach, earlier, later)

    def covered(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last source frame of each run of working frames between consecutive `edges`."""
        starts = np.where(edges < self.working_frames, self.shown_at(edges), self.first + len(self.times) - 1)
        return starts[:-1], np.maximum(starts[1:] - 1, self.shown_at(np.minimum(edges[1:], self.working_frames) - 1))

    def seconds(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """When the source frames `first` start, and when the frames `last` end, on the source's clock."""
        ends = self.footage[last + 1 - self.first]
        return self.times[first - self.first], source_seconds(ends, self.pauses, is_end=True)


def frame_rate(times: np.ndarray) -> float:
    """The mean frames a second, leaving out pauses. A rate close to a whole or an NTSC rate is rounded to it."""
    steps = np.diff(times)
    steps = steps[:-1] if len(steps) > 1 else steps
    rate = float(1 / steps[steps < 3 * np.median(steps)].mean())
    standard = min((round(rate), round(rate * 1.001) / 1.001), key=lambda other: abs(other - rate))
    return float(standard) if abs(standard - rate) < _ROUNDING * rate else rate


def fade_positions(timeline: Timeline, working: np.ndarray) -> np.ndarray:
    """Each working frame's fractional source frame number, rounded to 1/256 so that sums with it are exact."""
    starts = timeline.footage[:-1]
    positions = timeline.first + np.rint(np.interp(working / timeline.fps, starts, np.arange(len(starts))) * 256) / 256
    # A fade across a pause would look like motion.
    return np.where(np.isin(np.floor(positions), timeline.before_pauses), np.rint(positions), positions)


def cross_fade(frames: Iterator[np.ndarray], positions: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a linear blend of the two frames around each of the ascending `positions`."""
    before = after = next(frames)
    reached = 0
    for position in positions.tolist():
        while reached < position:
            before, after, reached = after, next(frames), reached + 1
        weight = np.float32(reached - position)
        yield np.rint(weight * before + (1 - weight) * after).astype(after.dtype) if weight else after


_NEIGHBOURS = 16  # frames on either side of a backward step that tell an outlier from a reset of the clock
_LONGEST_DELAY = 2.0  # seconds by which a frame may be stamped late; a longer gap is a pause
_SHORT_STEP_SHARE, _BURST_STEP = 0.6, 1 / 80
_PERIOD_SPAN = 32
_PERIOD_MARGIN = 0.997  # an overestimated frame period would accumulate as drift, and an underestimated one does not


def frame_times(stamps: np.ndarray, period: float) -> np.ndarray:
    """Turn raw timestamps into strictly rising times: each frame's start in seconds from the first, then the end.

    `stamps` are in display order, and may be NaN. Where they are missing or are reset, as between joined recordings,
    time goes on by the typical step, or by `period` if there is none. Gaps keep their length.

    >>> frame_times(np.array([7.0, 7.5, 8.0, 0.0, 0.5, 60.0]), 0.04).tolist()
    [0.0, 0.5, 1.0, 1.5, 2.0, 61.5, 62.0]
    """
    steps = np.diff(_fix_reordering(stamps))
    ordinary = np.flatnonzero((steps >= 0) & (steps <= _LONGEST_DELAY))
    for run in np.split(ordinary, np.flatnonzero(np.diff(ordinary) > 1) + 1):
        if len(run) > 1:
            steps[run] = _dejitter(steps[run])
    usual = _typical_step(steps, period)
    return np.append(0, np.cumsum(np.append(np.where(steps > 1e-8, steps, usual), usual))).round(9)


def _typical_step(steps: np.ndarray, period: float) -> float:
    forward = np.sort(steps[steps > 1e-8])
    if 2 * len(forward) <= len(steps):  # if most stamps repeat, the long steps are pauses and not frame periods
        forward = forward[forward <= _LONGEST_DELAY]
    # The mean of the two in the middle will do unless one is a pause.
    return float(min(np.median(forward), 2 * forward[(len(forward) - 1) // 2])) if len(forward) else period


def _fix_reordering(stamps: np.ndarray) -> np.ndarray:
    """Repair backward steps that are not resets of the clock: outlying stamps, and frames out of order."""
    stamps, usual = stamps.astype(np.float64), _typical_step(np.diff(stamps), 0.0)
    for back in np.flatnonzero(np.diff(stamps) < 0).tolist():
        near = stamps[max(0, back - _NEIGHBOURS) : back + 2 + _NEIGHBOURS]
        falls = stamps[back + 1] < stamps[back]
        if falls and near[-1] - near[0] >= (len(near) - 1 - min(4, len(near) / 4)) * usual:
            inside = np.flatnonzero((near >= near[0]) & (near <= near[-1]))
            has_pause = near[-1] - near[0] > len(near) * usual + _LONGEST_DELAY  # which may hide a true step back
            if len(near) - len(inside) <= (0 if has_pause else 2):
                near[:] = np.sort(np.interp(np.arange(len(near)), inside, near[inside]))
    return stamps


def _dejitter(steps: np.ndarray) -> np.ndarray:
    """Even out the steps between frames that were stamped on arrival, or by a coarse clock.

    A frame is never stamped before it was filmed. So where steps are shorter than the frame period, the earlier
    frames are moved back in time. Long steps, as where frames were dropped, are kept.
    """
    in_burst = np.minimum(_BURST_STEP, uniform_filter1d(steps, 4 * _PERIOD_SPAN, mode="reflect") / 2)
    is_short = steps < np.maximum(_SHORT_STEP_SHARE * median_filter(steps, 9, mode="mirror"), in_burst)
    times, anchors = np.append(0, np.cumsum(steps)), np.flatnonzero(~is_short)
    if not is_short.any() or len(anchors) < 2:
        return steps
    # The last frame of each burst has waited least, so the period is measured between those.
    span = max(1, min(_PERIOD_SPAN, len(anchors) // 3))
    periods = (times[anchors[span:]] - times[anchors[:-span]]) / (anchors[span:] - anchors[:-span])
    middles = (anchors[span:] + anchors[:-span]) / 2
    period = np.interp(np.arange(len(steps)), middles, median_filter(periods, 4 * span + 1, mode="reflect"))
    is_near = maximum_filter1d(is_short, 2 * _PERIOD_SPAN + 1)
    steady = np.append(0, np.cumsum(np.where(is_near, _PERIOD_MARGIN * period, steps / 2)))
    delays = times - steady
    if is_short[-1]:  # the last burst may be unfinished
        delays[-1] = min(delays[-1], delays[anchors[-1]])
    evened = steady + np.minimum.accumulate(delays[::-1])[::-1]
    return np.diff(evened) if (times - evened).max() <= 2 * _LONGEST_DELAY else steps
