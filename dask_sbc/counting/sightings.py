"""The blobs of a foreground that may each be one whole figure."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.counting.foreground import STRONG
from dask_sbc.shapes.figures import upright_mask
from dask_sbc.shapes.perspective import MIN_HEIGHT, Blob
from dask_sbc.shapes.placing import ON

_GAP = 5, 3  # a belt of the ground's colour cuts a figure in two
_MIN_AREA, _MIN_FILL, _MIN_STRONG = 40, 0.3, 0.25


class Sighting(NamedTuple):
    """A blob, and its mask on the grid of figures. One that is cut by the frame's edge has none."""

    blob: Blob
    mask: np.ndarray | None


def sightings(foreground: np.ndarray) -> Iterator[Sighting]:
    """The blobs that are solid and stand out clearly. Leaves and ripples give ragged and faint ones."""
    is_on = foreground >= ON
    solid = ndimage.uniform_filter(is_on * np.uint8(90), 3) > 45
    labels, _ = ndimage.label(ndimage.minimum_filter(ndimage.maximum_filter(solid, _GAP), _GAP), np.ones((3, 3)))
    for number, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        if rows.stop - rows.start < MIN_HEIGHT:
            continue
        inside = labels[rows, columns] == number
        mask = inside & is_on[rows, columns]
        area, strong = int(mask.sum()), (foreground[rows, columns][mask] == STRONG).sum()
        if area >= max(_MIN_AREA, _MIN_FILL * mask.size) and strong >= _MIN_STRONG * area:
            is_whole = min(rows.start, columns.start, len(labels) - rows.stop, labels.shape[1] - columns.stop) > 1
            blob = Blob(rows.stop, (columns.start + columns.stop) / 2, len(mask), mask.shape[1], area)
            yield Sighting(blob, upright_mask(mask) if is_whole else None)
