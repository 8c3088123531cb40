"""Cutting an event out of its item, so that it can be accepted as normal."""

import numpy as np
from scipy import ndimage

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.detection.events import lowest_level
from dask_sbc.detection.excuses import LOOKS, cause_bits, peaks_along
from dask_sbc.engine.composer import Composer
from dask_sbc.engine.grid import CellGrid
from dask_sbc.store.accepted import Excerpt
from dask_sbc.store.extents import Event

_MOST_STEPS, _STILL_STEPS = 256, 32
_MARGIN_CELLS = 7
"""Irregularity is pooled over about so many cells each way, so all of them must be explained."""
_OUTLINE = 0.85


def excerpt_of(event: Event, threshold: float, grid: CellGrid, composer: Composer) -> Excerpt:
    """The cells of an event that rose towards this threshold, with a margin. Of a long one, those around its peak."""
    steps, level = (
        _steps_of(event, grid),
        lowest_level(threshold, True) if grid.settings.is_observed else _OUTLINE * threshold,
    )
    edges = [steps.start + edge for edge in window_edges(len(steps), grid.settings.block[0])]
    windows = list(composer.compose_windows(grid, edges))
    box = np.zeros(grid.shape[1:], np.bool_)
    down, across = np.divide(grid.size, grid.probed.probe.size) / grid.descriptor.stride
    box[int(event.y0 * down) : int(event.y1 * down) + 1, int(event.x0 * across) : int(event.x1 * across) + 1] = True
    irregularity = np.concatenate([window.irregularity for window in windows]) * box
    raised, peaks = irregularity > level, peaks_along(irregularity)
    causes = [] if windows[0].causes is None else np.concatenate([window.causes for window in windows])[raised].tolist()
    # The reference may have learned of it since.
    shown = ndimage.maximum_filter(raised | (box & ~raised.any()), (5, 2 * _MARGIN_CELLS + 1, 2 * _MARGIN_CELLS + 1))
    _, rows, columns = ndimage.find_objects(shown.astype(np.uint8))[0]
    features = np.stack(
        [one[rows, columns].astype(np.float16) for one in grid.chunk(steps.start, steps.stop).features()]
    )
    stills = np.zeros((0, 3, 1, 1), np.uint8)
    if event.kind == "still":
        snapshots = grid.chunk_to_score(middle := steps[len(steps) // 2], middle + 1).observe()[1].snapshots
        stills = np.median(snapshots, axis=0, keepdims=True).astype(np.uint8)
    return Excerpt(
        features, shown[:, rows, columns], shown.any(axis=0), peaks, stills, cause_bits(causes) | LOOKS, level
    )


def _steps_of(event: Event, grid: CellGrid) -> range:
    table = grid.steps(0, grid.shape[0])
    first, peak = np.searchsorted(table["end_frame"], [event.start_frame, event.peak_frame]).tolist()
    end = int(np.searchsorted(table["start_frame"], event.end_frame, side="right"))
    length = min(end - first, _STILL_STEPS if event.kind == "still" else _MOST_STEPS)
    start = min(max(peak - length // 2, first), end - length)
    return range(start, start + length)
