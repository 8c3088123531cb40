"""The working clock: frame j of the work is the source's frame nearest to j / fps seconds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_SNAP = 4e-3  # containers round timestamps to milliseconds


@dataclass(frozen=True)
class Timeline:
    """A source's frames, which start at `times` (and end at the last of them), seen at `fps`.

    The first of them has the number `first`, which is above 0 where a stream has dropped its past.
    """

    times: np.ndarray
    fps: float
    first: int = 0

    @property
    def working_frames(self) -> int:
        return max(1, round(self.times[-1] * self.fps))

    def shown_at(self, working: np.ndarray) -> np.ndarray:
        """The source frame for each working frame."""
        # The nudge settles exact ties, which rounded timestamps would otherwise decide either way.
        seconds = working / self.fps - 1e-3 * min(1, 30 / self.fps)
        later = np.clip(np.searchsorted(self.times, seconds), 0, len(self.times) - 2)
        earlier = np.maximum(later - 1, 0)
        # Across a long gap the earlier frame is held until the later one is due.
        reach = np.minimum(self.times[later] - self.times[earlier], self.times[later + 1] - self.times[later]) / 2
        return self.first + np.where(self.times[later] - seconds > reach, earlier, later)

    def covered(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last source frame of each run of working frames between consecutive `edges`."""
        starts = np.where(edges < self.working_frames, self.shown_at(edges), self.first + len(self.times) - 1)
        return starts[:-1], np.maximum(starts[1:] - 1, self.shown_at(np.minimum(edges[1:], self.working_frames) - 1))


def frame_rate(times: np.ndarray) -> float:
    """Frames a second, leaving out pauses. A rate close to a standard one is taken to be that one."""
    steps = np.diff(times)
    steps = steps[:-1] if len(steps) > 1 else steps
    rate = float(1 / steps[steps < 3 * np.median(steps)].mean())
    standard = min((round(rate), round(rate * 1.001) / 1.001), key=lambda other: abs(other - rate))

    return float(standard) if abs(standard - rate) < _SNAP * rate else rate


def fade_positions(timeline: Timeline, working: np.ndarray) -> np.ndarray:
    """Where each working frame lies among the source's frames, in 256ths so that sums with it are exact."""
    starts = timeline.times[:-1]
    return timeline.first + np.rint(np.interp(working / timeline.fps, starts, np.arange(len(starts))) * 256) / 256


def cross_fade(frames: Iterator[np.ndarray], positions: np.ndarray) -> Iterator[np.ndarray]:
    """A blend of the two frames around each of the ascending positions."""
    before = after = next(frames)
    reached = 0
    for position in positions.tolist():
        while reached < position:
            before, after, reached = after, next(frames), reached + 1
        weight = np.float32(reached - position)
        yield np.rint(weight * before + (1 - weight) * after).astype(after.dtype) if weight else after
