"""Undoing what editing does to copied footage: bars around the picture, and frames shown twice."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from dask_sbc.media.timeline import cross_fade

_DARK = 72  # black that has been brightened is still a bar
_FLAT = 6
_BAR_SHARE = 0.7  # a logo or subtitles may lie on a bar
_MIN_BAR = 0.015
_MAX_REPEATS = 4


class Box(NamedTuple):
    """A part of a frame, in pixels."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def aspect(self) -> float:
        return (self.right - self.left) / (self.bottom - self.top)

    def holds(self, other: "Box", slack: int) -> bool:
        """Whether this box contains `other`, to within `slack` pixels."""
        return (
            max(self.top - other.top, other.bottom - self.bottom, self.left - other.left, other.right - self.right)
            <= slack
        )


def picture_box(frame: np.ndarray) -> Box:
    """The box of a uint8 frame that lies inside its dark, flat letterbox bars."""
    grey = frame[..., 1].astype(np.int16)
    level = np.median(grey[[0, 0, -1, -1], [0, -1, 0, -1]])
    is_bar = (np.abs(grey - level) <= _FLAT) & (level < _DARK)
    edges = []
    for axis in (1, 0):
        picture, size = np.flatnonzero(is_bar.mean(axis=axis) < _BAR_SHARE), grey.shape[1 - axis]
        first, end = (picture[0], picture[-1] + 1) if len(picture) > size // 8 else (0, size)
        edges += [int(first) if first > _MIN_BAR * size else 0, int(end) if size - end > _MIN_BAR * size else size]
    return Box(*edges)


def centred_box(size: Sequence[int], aspect: float) -> Box:
    """Where a picture of this aspect lies when it is fitted into a frame."""
    height, width = min(size[0], round(size[1] / aspect)), min(size[1], round(size[0] * aspect))
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    return Box(top, top + height, left, left + width)


def framings(
    frames: Sequence[np.ndarray], sizes: Iterable[tuple[int, int]], least: int
) -> list[tuple[Box, tuple[int, int]]]:
    """Candidate (box, size) pairs: where in these frames a reference picture of each of the `sizes` may lie.

    The whole frame is always a candidate. A box between bars is one if the bars show in about `least` frames or more.
    """
    height, width = frames[0].shape[:2]
    whole, slack = Box(0, height, 0, width), max(2, height // 80)
    seen = Counter(picture_box(frame) for frame in frames[::4])
    boxes = [box for box, count in seen.most_common(4) if 4 * count >= least and box != whole]
    found = []
    for size in sizes:
        aspect, fitted = size[1] / size[0], centred_box((height, width), size[1] / size[0])
        # A picture's own dark edges look like more bar, so it need only lie within the fitted box.
        is_fitted = not fitted.holds(whole, slack) and any(fitted.holds(box, slack) for box in boxes)
        elsewhere = [box for box in boxes if abs(np.log(box.aspect / aspect)) < 0.05 and not box.holds(fitted, slack)]
        found += [(box, size) for box in [whole, *[fitted] * is_fitted, *elsewhere[:1]]]
    return found


def even_out(frames: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Replace repeated frames by blends of their neighbours, as resampling the slower original would have done."""
    small = np.stack([frame[::2, ::2, 1] for frame in frames]).astype(np.int16)
    moved = (np.abs(np.diff(small, axis=0)) > 16).sum(axis=(1, 2))
    if not len(moved):
        return list(frames)
    earlier, later = (maximum_filter1d(moved, _MAX_REPEATS + 1, origin=origin) for origin in (2, -2))
    is_new = np.append(True, moved >= 0.1 * np.minimum(earlier, later))
    kept = np.flatnonzero(is_new)
    positions = np.interp(np.arange(len(frames)), kept, np.arange(len(kept)))
    return list(cross_fade((frames[number] for number in kept.tolist()), positions))
