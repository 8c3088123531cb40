"""The working clock: frame j of the work is the source's frame nearest to j / fps seconds of footage.

A pause is not footage. *Footage seconds* leave the pauses out, and are otherwise the source's own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import median_filter

_SNAP = 4e-3  # containers round timestamps to milliseconds
_SHORTEST_PAUSE, _PAUSE_PERIODS = 0.5, 4
_LONGEST_FRAME, _LONG_PAUSE = 5.0, 1.5


class Pause(NamedTuple):
    """Nothing was recorded for so many `seconds`, after `at` seconds of footage."""

    at: float
    seconds: float


def find_pauses(times: np.ndarray, fps: float) -> tuple[Pause, ...]:
    """The gaps that are far longer than the frames around them last. Across a shorter one, a frame is held.

    However slow a source is, a frame lasts no longer than some seconds or one frame at the working rate `fps`.

    >>> find_pauses(np.array([0, 0.5, 1, 61, 61.5, 62]), 25)
    (Pause(at=1.5, seconds=59.5),)
    """
    steps = np.diff(times)
    if steps.max() <= _SHORTEST_PAUSE:
        return ()
    periods = np.minimum(median_filter(steps, 9, mode="reflect"), max(_LONGEST_FRAME, 1 / fps))
    before = np.flatnonzero(steps > np.maximum(_SHORTEST_PAUSE, _PAUSE_PERIODS * periods))
    lengths = (steps - periods)[before]
    return tuple(map(Pause, (times[before + 1] - np.cumsum(lengths)).round(9).tolist(), lengths.round(9).tolist()))


def long_pauses(pauses: Sequence[Pause], step_seconds: float, steps: int) -> tuple[int, ...]:
    """Of so many time steps, the first after each pause that is too long for anything to be followed across it."""
    cuts = {math.ceil((at - _SNAP) / step_seconds) for at, seconds in pauses if seconds > _LONG_PAUSE}
    return tuple(sorted(cut for cut in cuts if 0 < cut < steps))


def source_seconds(footage: ArrayLike, pauses: Sequence[Pause], is_end: bool = False) -> np.ndarray:
    """Footage seconds on the source's clock. What ends just at a pause ends before it; what starts there, after it."""
    at, lengths = np.reshape(pauses, (-1, 2)).T
    passed = np.searchsorted(at, np.add(footage, -_SNAP if is_end else _SNAP))
    return np.asarray(footage + np.append(0, np.cumsum(lengths))[passed])


def footage_seconds(seconds: ArrayLike, pauses: Sequence[Pause]) -> np.ndarray:
    """How much footage lies before these times of the source's clock."""
    at, lengths = np.reshape([(-np.inf, 0.0), *pauses, (np.inf, 0.0)], (-1, 2)).T
    paused = np.cumsum(lengths)
    passed = np.searchsorted((at + paused)[1:-1], seconds, side="right")
    return np.asarray(np.minimum(seconds - paused[passed], at[passed + 1]))


@dataclass(frozen=True)
class Timeline:
    """A source's frames, which start at `times` (and end at the last of them), seen at `fps` without its `pauses`.

    The first of them has the number `first`, which is above 0 where a stream has dropped its past.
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
    """Frames a second, leaving out pauses. A rate close to a standard one is taken to be that one."""
    steps = np.diff(times)
    steps = steps[:-1] if len(steps) > 1 else steps
    rate = float(1 / steps[steps < 3 * np.median(steps)].mean())
    standard = min((round(rate), round(rate * 1.001) / 1.001), key=lambda other: abs(other - rate))

    return float(standard) if abs(standard - rate) < _SNAP * rate else rate


def fade_positions(timeline: Timeline, working: np.ndarray) -> np.ndarray:
    """Where each working frame lies among the source's frames, in 256ths so that sums with it are exact."""
    starts = timeline.footage[:-1]
    positions = timeline.first + np.rint(np.interp(working / timeline.fps, starts, np.arange(len(starts))) * 256) / 256
    # A pause is a cut. Faded, it would look like motion.
    return np.where(np.isin(np.floor(positions), timeline.before_pauses), np.rint(positions), positions)


def cross_fade(frames: Iterator[np.ndarray], positions: np.ndarray) -> Iterator[np.ndarray]:
    """A blend of the two frames around each of the ascending positions."""
    before = after = next(frames)
    reached = 0
    for position in positions.tolist():
        while reached < position:
            before, after, reached = after, next(frames), reached + 1
        weight = np.float32(reached - position)
        yield np.rint(weight * before + (1 - weight) * after).astype(after.dtype) if weight else after
