"""Frames between the frames of a slow source."""

from collections.abc import Iterator

import numpy as np

from dask_sbc.media.timeline import Timeline


def fade_positions(timeline: Timeline, working: np.ndarray) -> np.ndarray:
    """Where each working frame lies among the source's frames, in 256ths so that sums with it are exact."""
    starts = timeline.times[:-1]
    return np.rint(np.interp(working / timeline.fps, starts, np.arange(len(starts))) * 256) / 256


def cross_fade(frames: Iterator[np.ndarray], positions: np.ndarray) -> Iterator[np.ndarray]:
    """A blend of the two frames around each of the ascending positions."""
    before = after = next(frames)
    reached = 0
    for position in positions.tolist():
        while reached < position:
            before, after, reached = after, next(frames), reached + 1
        weight = np.float32(reached - position)
        yield np.rint(weight * before + (1 - weight) * after).astype(after.dtype) if weight else after
