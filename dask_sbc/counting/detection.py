"""Finding figures in one frame: as plain blobs to learn from, and by placing the learned prototypes."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from dask_sbc.imaging.background import ON, STRONG, Background, interior_blobs, is_shifted
from dask_sbc.jit import kernel
from dask_sbc.shapes.figures import MIN_HEIGHT, normalise_blob
from dask_sbc.shapes.placing import BIT, TemplateBank, place

DETECTION = np.dtype(
    [("frame", "i8"), ("component", "i2"), ("place", "f4", 2), ("height", "f4"), ("bits", "f4"), ("colours", "f4", 6)]
)
"""`place` is the middle of the feet (x, y) in working pixels, and `bits` what the figure saves beyond its cost."""
_CLOSING = 5, 3  # or a belt of the ground's colour would cut a figure in two
_MIN_AREA, _MIN_FILL, _MIN_STRONG = 40, 0.3, 0.25
_SUSPECT_SHARE, _MAX_SHARE = 0.08, 0.7  # of the frame that is foreground
_BANDS = np.array([(0.85, 0.5), (0.5, 0.15)])  # coat and trousers, in heights above the feet
_HALF_WIDTH = 0.1


def solid_blobs(frame: np.ndarray, background: Background) -> Iterator[tuple[tuple[float, ...], np.ndarray]]:
    """The blobs that may each be one whole figure. Leaves and ripples give ragged and faint ones, which are left out.

    Each comes as its measures for `fit_perspective`, and its mask from `normalise_blob`.
    """
    classes = background.classify(frame)
    is_on = classes >= ON
    majority = ndimage.uniform_filter(is_on * np.uint8(90), 3) > 45
    for (rows, columns), blob in interior_blobs(ndimage.grey_closing(majority, _CLOSING), margin=2):
        mask = blob & is_on[rows, columns]
        area, strong = int(mask.sum()), (classes[rows, columns][mask] == STRONG).sum()
        if len(mask) >= MIN_HEIGHT and area >= max(_MIN_AREA, _MIN_FILL * mask.size) and strong >= _MIN_STRONG * area:
            yield (rows.stop, (columns.start + columns.stop) / 2, len(mask), area), normalise_blob(mask)


def detect(frame: np.ndarray, background: Background, bank: TemplateBank) -> np.ndarray | None:
    """The DETECTIONs in an RGB frame of uint8, or None if the lens is covered or the camera has turned."""
    classes = background.classify(frame)
    share = np.count_nonzero(classes) / classes.size
    if share > _MAX_SHARE or (share > _SUSPECT_SHARE and is_shifted(frame, background.picture)):
        return None
    figures, gains = place(classes, bank)
    found, heights = np.zeros(len(figures), DETECTION), bank.layout[figures[:, 2], 0]
    found["component"], found["place"], found["bits"] = figures[:, 3], figures[:, 1::-1], gains / BIT
    found["height"] = heights
    found["colours"] = _mean_colours(np.ascontiguousarray(frame), classes, figures, heights).reshape(-1, 6)
    return found


@kernel
def _mean_colours(frame: np.ndarray, classes: np.ndarray, figures: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The mean colour (n, bands, 3) of each figure's coat and trousers, by which the tracker recognises it."""
    colours = np.zeros((len(figures), len(_BANDS), 3))
    for number in range(len(figures)):
        foot, middle, height = figures[number, 0], figures[number, 1], heights[number]
        left, right = max(0, int(middle - _HALF_WIDTH * height)), int(middle + _HALF_WIDTH * height) + 1
        for band in range(len(_BANDS)):
            total = 1e-9
            for y in range(max(0, int(foot - _BANDS[band, 0] * height)), int(foot - _BANDS[band, 1] * height)):
                for x in range(left, min(right, classes.shape[1]) if y < len(classes) else 0):
                    weight = 1.0 if classes[y, x] >= ON else 0.1
                    total += weight
                    for colour in range(3):
                        colours[number, band, colour] += weight * frame[y, x, colour]
            for colour in range(3):
                colours[number, band, colour] /= total
    return colours
