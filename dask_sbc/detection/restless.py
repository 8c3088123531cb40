"""Damping the areas of a picture that look new most of the time, such as a building site or a car park.

One tail serves the whole picture, so their peaks would otherwise raise the threshold of the calm areas too.
"""

import numpy as np

from dask_sbc.detection.channels.appearance import Appearance
from dask_sbc.detection.folds import Folds

AREAS = 4  # each way
_RESTLESS_SHARE = 0.25
"""An area is damped by the peak that this share of the folds exceed. No one incident lasts through so many."""


def area_peaks(maps: np.ndarray) -> np.ndarray:
    """The peaks (..., AREAS, AREAS) of maps (..., y, x), in the areas that `resize_nearest` would fill with them."""
    for axis in -2, -1:
        starts = np.ceil(np.arange(AREAS) * maps.shape[axis] / AREAS - 0.5).astype(np.intp)
        maps = np.maximum.reduceat(maps, starts.clip(max=maps.shape[axis] - 1), axis)
    return maps


def area_gains(peaks: np.ndarray, labels: np.ndarray, folds: Folds) -> np.ndarray:
    """The factors (maps, y, x) that bring the usual held-out `area_peaks` of `Appearance` down to its floors.

    `labels` has the fold of each row of the peaks. A trusted fold counts as calm, since all that it shows is normal.
    """
    by_fold = [peaks[labels == fold].max(axis=0) * ~folds.trusted[fold] for fold in np.unique(labels)]
    floors = np.array([prior.floor for prior in Appearance.priors])[:, None, None]
    return np.asarray(floors / np.maximum(np.quantile(by_fold, 1 - _RESTLESS_SHARE, axis=0, method="lower"), floors))


def peak_gains(peaks: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """The factors (n, maps) by which the gains lower the peak of the whole picture, in each row of `area_peaks`."""
    before, after = (one.max(axis=(2, 3)) for one in (peaks, peaks * gains))
    return np.divide(after, before, out=np.ones_like(after), where=before > 0)
