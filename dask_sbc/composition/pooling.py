"""Averaging a map of cells over the few cells that an irregularity spans."""

import numpy as np

from dask_sbc.composition.filters import blur


def pool_frames(surplus: np.ndarray, sigma: float) -> np.ndarray:
    """Blur each frame of (t, y, x) with nothing irregular beyond its edges.

    Mirroring the edges would count their cells twice, and put most false alarms there.
    """
    return blur(np.pad(surplus, [(0, 0), (1, 1), (1, 1)]), sigma)[:, 1:-1, 1:-1]
