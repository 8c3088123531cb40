"""From boxes of cells to the source's own pixels, frames and seconds, for regions and for events."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import CELL
from dask_sbc.detection.events import find_events
from dask_sbc.store.records import Count, Settings
from dask_sbc.store.windows import ItemFiles


class Event(NamedTuple):
    """When, where and how strong, in the source's frames, seconds and pixels. `end_frame` is included."""

    peak_score: float
    start_frame: Count
    end_frame: Count
    start_seconds: float
    end_seconds: float
    x0: Count
    y0: Count
    x1: Count
    y1: Count
    peak_frame: Count
    peak_seconds: float


def events_above(threshold: float, files: ItemFiles, size: tuple[int, int], settings: Settings) -> list[Event]:
    """The events of an item whose source has this size. Only windows that rise above the threshold are read."""
    events = []
    for track in find_events(_maps_above(threshold, files), threshold, settings.step_seconds, files.grid[0]):
        extent = extent_columns(track.box[None], files.steps, size, settings.side)
        peak = files.steps[track.peak_cell[0]]
        columns = {name: values.item() for name, values in extent.items()}
        at = {"peak_frame": peak["start_frame"].item(), "peak_seconds": peak["start_seconds"].item()}
        events.append(Event(track.peak, **columns, **at))
    return events


def _maps_above(threshold: float, files: ItemFiles) -> Iterator[tuple[int, np.ndarray]]:
    for first, last in pairwise(files.edges):
        if len(above := np.flatnonzero(files.steps["peak"][first:last] > threshold)):
            window = files.map("irregularity")[first:last]
            yield from ((first + int(step), window[step]) for step in above)


def cells_to_pixels(boxes: np.ndarray, sizes: np.ndarray, side: int) -> np.ndarray:
    """Boxes (n, (y, x), (from, until)) in the pixels of sources of `sizes` (n, 2)."""
    working = np.rint(sizes * side / sizes.min(axis=1, keepdims=True))
    pixels = boxes * CELL * (sizes / working)[:, :, None]
    outward = np.stack([np.floor(pixels[..., 0] + 1e-6), np.ceil(pixels[..., 1] - 1e-6)], axis=-1)
    return np.minimum(outward, sizes[:, :, None]).astype(np.int64)


def extent_columns(boxes: np.ndarray, steps: np.ndarray, size: tuple[int, int], side: int) -> dict[str, np.ndarray]:
    """The extent of boxes (n, (t, y, x), (from, until)), whose times are rows of `steps`."""
    first, last = steps[boxes[:, 0, 0]], steps[boxes[:, 0, 1] - 1]
    return {
        "start_frame": first["start_frame"],
        "end_frame": last["end_frame"],
        "start_seconds": first["start_seconds"],
        "end_seconds": last["end_seconds"],
        **box_columns(cells_to_pixels(boxes[:, 1:], np.array([size]), side), ""),
    }


def box_columns(pixels: np.ndarray, prefix: str) -> dict[str, np.ndarray]:
    return {f"{prefix}{axis}{end}": pixels[:, "yx".index(axis), end] for end in (0, 1) for axis in "xy"}
