"""`compose`: the method in one call, on arrays."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import ArrayLike

from dask_sbc.engine.composer import ComposedWindow, Composer, in_process
from dask_sbc.engine.executor import Executor
from dask_sbc.engine.fit import fit_reference
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.loading import index_of
from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.sources import ArrayOptions, Arrays, hints_of, probe_array, probe_arrays
from dask_sbc.store.contents import Contents
from dask_sbc.store.extents import region_columns, region_table
from dask_sbc.store.reference_arrays import MemoryStore

if TYPE_CHECKING:
    import pandas as pd


class QueryComposition:
    """How a query is composed from a reference. All evidence is in bits, and maps are (t, y, x) in cells.

    Attributes
    ----------
    ges_lower, ges_upper : float
        The bounds on the global evidence score. The lower one holds whatever the search misses. The upper one
        bounds only the compositions of the regions that were found.
    log_n : float
        `ges_lower` is Σ (les − length) over `regions()`, less this.
    pes : ndarray
        Each cell's point evidence score. It sums to `ges_upper`.
    pieces : ndarray
        Each cell's region: the `piece` column of `regions()`, or 0. Each `window` of time counts anew.
    irregularity : ndarray
        The bits that the best pieces leave unexplained around each cell.
    """

    def __init__(self, grid: CellGrid, reference: Contents, windows: Sequence[ComposedWindow]) -> None:
        parts, item = [window.composition for window in windows], grid.probed.item(grid.settings.fps)
        self.ges_lower, self.ges_upper = math.fsum(p.lower for p in parts), math.fsum(p.upper for p in parts)
        self.log_n = math.fsum(part.log_n for part in parts)
        self.pes, self.pieces = np.concatenate([p.pes for p in parts]), np.concatenate([p.pieces for p in parts])
        self.irregularity = np.concatenate([window.irregularity for window in windows])
        self._regions = [
            region_columns(start, part.regions, grid.steps(start, start + len(part.pes)), item, reference)
            for start, part in zip((window.start for window in windows), parts, strict=True)
        ]

    def __repr__(self) -> str:
        return f"<Composition: GES {self.ges_lower:,.0f} to {self.ges_upper:,.0f} bits>"

    def regions(self, start: float | None = None, end: float | None = None) -> "pd.DataFrame":
        """The lower bound's disjoint regions, with the columns of a stored result's `regions`.

        `start` and `end`, in seconds, keep only those that overlap that time.
        """
        return region_table(self._regions, -np.inf if start is None else start, np.inf if end is None else end)


def compose(
    query: ArrayLike,
    reference: Arrays,
    *,
    mirror: bool = False,
    size: int | None = None,
    fps: float | None = None,
    **reading: Unpack[ArrayOptions],
) -> QueryComposition:
    """Compose an image or a clip from large pieces of others, in this process.

    Parameters
    ----------
    query : array
        An image (y, x[, c]) or a clip (t, y, x[, c]). Integers fill their type, and floats run from 0 to 1.
    reference : array, list of arrays or mapping from names to arrays
        Images for an image, clips for a clip.
    mirror : bool
        Let pieces come from the reference's left-right mirror images too.
    size : int, optional
        The cap on the shorter side in pixels. The query is brought to the reference's scale.
    fps : float, optional
        The cap on frames a second.
    **reading
        `axes`, `value_range` and `source_fps`: how the arrays are read.

    Returns
    -------
    composition
        With `ges_lower`, `ges_upper`, `pes`, `pieces`, `irregularity` and `regions()`.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> cat, coffee = data.chelsea()[:128, 100:228], data.coffee()[:128, 200:328]
    >>> collage = np.hstack([cat[:, :64], coffee[:, 64:]])
    >>> pieces = sbc.compose(collage, {"cat": cat, "coffee": coffee}).regions()
    >>> sorted(pieces.nlargest(2, "cells").reference)
    ['cat', 'coffee']
    """
    hints = hints_of(**reading)
    probed = probe_array(query, "query", hints)
    sources, options = probe_arrays(reference, hints), FitOptions(size, fps, mirror, alarms=False)
    with in_process():
        contents, manifest = fit_reference(sources, options.settings_for(sources), Executor(), store := MemoryStore())
        index = index_of(store, manifest.state)
    grid = CellGrid(probed, contents.settings)
    return QueryComposition(grid, contents, list(Composer(index, contents.settings).compose_windows(grid)))
