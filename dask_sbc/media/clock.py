"""From the stamps that a recorder wrote to the times at which its frames were filmed."""

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter, uniform_filter1d

_NEIGHBOURS = 16  # frames on either side of a stamp that show whether the clock went on as before
_LONGEST_DELAY = 2.0  # seconds for which frames may wait to be stamped; a longer gap is a pause
_HASTY_SHARE, _BURST_STEP = 0.6, 1 / 80
_PACE_SPAN = 32
_PACE_MARGIN = 0.997  # a pace that is taken too long would add up over an hour, and one too short does not


def frame_times(stamps: np.ndarray, period: float) -> np.ndarray:
    """Each frame's start in seconds from the first, and then the end. They always rise.

    `stamps` are in the order shown, and may be NaN. A clock that is missing, or is set back where recordings were
    joined, goes on at the usual pace, or at `period` if the stamps show none. Gaps keep their length.

    >>> frame_times(np.array([7.0, 7.5, 8.0, 0.0, 0.5, 60.0]), 0.04).tolist()
    [0.0, 0.5, 1.0, 1.5, 2.0, 61.5, 62.0]
    """
    steps = np.diff(_in_order(stamps))
    for run in np.split(np.arange(len(steps)), np.flatnonzero(~((steps >= 0) & (steps <= _LONGEST_DELAY)))):
        if len(run := run[(steps[run] >= 0) & (steps[run] <= _LONGEST_DELAY)]) > 1:
            steps[run] = _evened(steps[run])
    usual = _usual(steps, period)
    return np.append(0, np.cumsum(np.append(np.where(steps > 1e-8, steps, usual), usual))).round(9)


def _usual(steps: np.ndarray, period: float) -> float:
    forward = np.sort(steps[steps > 1e-8])
    if 2 * len(forward) <= len(steps):  # a clock that mostly stands still shows its pauses, and not its pace
        forward = forward[forward <= _LONGEST_DELAY]
    # The mean of the two in the middle will do unless one is a pause.
    return float(min(np.median(forward), 2 * forward[(len(forward) - 1) // 2])) if len(forward) else period


def _in_order(stamps: np.ndarray) -> np.ndarray:
    """Mend the steps back after which the clock is where it should be: stray stamps, and frames out of their turn."""
    stamps, usual = stamps.astype(np.float64), _usual(np.diff(stamps), 0.0)
    for back in np.flatnonzero(np.diff(stamps) < 0).tolist():
        near = stamps[max(0, back - _NEIGHBOURS) : back + 2 + _NEIGHBOURS]
        falls = stamps[back + 1] < stamps[back]
        if falls and near[-1] - near[0] >= (len(near) - 1 - min(4, len(near) / 4)) * usual:
            inside = np.flatnonzero((near >= near[0]) & (near <= near[-1]))
            has_pause = near[-1] - near[0] > len(near) * usual + _LONGEST_DELAY  # which may hide a true step back
            if len(near) - len(inside) <= (0 if has_pause else 2):
                near[:] = np.sort(np.interp(np.arange(len(near)), inside, near[inside]))
    return stamps


def _evened(steps: np.ndarray) -> np.ndarray:
    """Undo the delays of frames that were stamped on arrival, or by a coarse clock.

    A frame is never stamped before it was filmed. So where steps are too short for the camera's pace, the earlier
    frames are moved back until they keep it. Steps that are merely long, as where frames were dropped, stay.
    """
    in_burst = np.minimum(_BURST_STEP, uniform_filter1d(steps, 4 * _PACE_SPAN, mode="reflect") / 2)
    is_hasty = steps < np.maximum(_HASTY_SHARE * median_filter(steps, 9, mode="mirror"), in_burst)
    times, anchors = np.append(0, np.cumsum(steps)), np.flatnonzero(~is_hasty)
    if not is_hasty.any() or len(anchors) < 2:
        return steps
    # The last frame of each burst has waited least, so the pace is measured between those.
    span = max(1, min(_PACE_SPAN, len(anchors) // 3))
    paces = (times[anchors[span:]] - times[anchors[:-span]]) / (anchors[span:] - anchors[:-span])
    middles = (anchors[span:] + anchors[:-span]) / 2
    pace = np.interp(np.arange(len(steps)), middles, median_filter(paces, 4 * span + 1, mode="reflect"))
    is_near = maximum_filter1d(is_hasty, 2 * _PACE_SPAN + 1)
    steady = np.append(0, np.cumsum(np.where(is_near, _PACE_MARGIN * pace, steps / 2)))
    delays = times - steady
    if is_hasty[-1]:  # the last burst may be unfinished
        delays[-1] = min(delays[-1], delays[anchors[-1]])
    evened = steady + np.minimum.accumulate(delays[::-1])[::-1]
    return np.diff(evened) if (times - evened).max() <= 2 * _LONGEST_DELAY else steps
