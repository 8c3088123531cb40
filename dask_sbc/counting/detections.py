"""The figures that are placed on one frame, with the colours by which a track knows its own."""

import numpy as np

from dask_sbc.counting.background import is_shifted
from dask_sbc.counting.foreground import Background, foreground
from dask_sbc.jit import kernel
from dask_sbc.shapes.placing import ON, place
from dask_sbc.shapes.stamps import BIT, Stamps

DETECTION = np.dtype(
    [("frame", "i8"), ("component", "i2"), ("place", "f4", 2), ("height", "f4"), ("bits", "f4"), ("colours", "f4", 6)]
)
"""`place` is the middle of the foot (x, y) in working pixels. `bits` are what the figure saves beyond its cost."""
_SUSPECT, _SWAMPED = 0.08, 0.7  # shares of the frame that are foreground
_BANDS = np.array([(0.85, 0.5), (0.5, 0.15)])  # coat and trousers, in heights above the foot
_HALF_WIDTH = 0.1


def detect(frame: np.ndarray, background: Background, stamps: Stamps) -> np.ndarray | None:
    """The DETECTIONs in an RGB frame of uint8, or None if it does not show the background's scene."""
    mask = foreground(frame, background)
    share = np.count_nonzero(mask) / mask.size
    if share > _SWAMPED or (share > _SUSPECT and is_shifted(frame, background.picture)):
        return None
    figures, gains = place(mask, stamps)
    found = np.zeros(len(figures), DETECTION)
    found["component"], found["place"], found["bits"] = figures[:, 3], figures[:, 1::-1], gains / BIT
    found["height"], colours = stamps.layout[figures[:, 2], 0], np.zeros((len(figures), len(_BANDS), 3))
    _mean_colours(np.ascontiguousarray(frame), mask, figures, stamps.layout, colours)
    found["colours"] = colours.reshape(-1, 6)
    return found


@kernel
def _mean_colours(
    frame: np.ndarray, mask: np.ndarray, figures: np.ndarray, layout: np.ndarray, colours: np.ndarray
) -> None:
    for number in range(len(figures)):
        foot, middle, height = figures[number, 0], figures[number, 1], layout[figures[number, 2], 0]
        left, right = max(0, int(middle - _HALF_WIDTH * height)), int(middle + _HALF_WIDTH * height) + 1
        for band in range(len(_BANDS)):
            total = 1e-9
            for y in range(max(0, int(foot - _BANDS[band, 0] * height)), int(foot - _BANDS[band, 1] * height)):
                for x in range(left, min(right, mask.shape[1]) if y < len(mask) else 0):
                    weight = 1.0 if mask[y, x] >= ON else 0.1
                    total += weight
                    for colour in range(3):
                        colours[number, band, colour] += weight * frame[y, x, colour]
            for colour in range(3):
                colours[number, band, colour] /= total
