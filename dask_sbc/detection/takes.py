"""Events in an item that its recorder paused. A *take* is the time steps from one long pause to the next."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np

from dask_sbc.detection.events import Track, find_events

_APART_SECONDS = 60.0  # far more than any event bridges, or reaches beyond its spots


def take_around(step: int, cuts: Sequence[int], item_steps: int) -> range:
    """The take that holds a time step. `cuts` are the first steps of all takes but the first, ascending."""
    return range(*[0, *cuts, item_steps][bisect_right(cuts, step) :][:2])


def find_events_in_takes(
    steps: Iterable[tuple[int, np.ndarray, np.ndarray | None]],
    threshold: float,
    step_seconds: float,
    item_steps: int,
    cuts: Sequence[int],
) -> list[Track]:
    """As `find_events`, with each event inside one take. The takes are laid far apart for it, and put back."""
    apart = round(_APART_SECONDS / step_seconds) + 1
    mixed, starts = set(cuts), [cut + apart * number for number, cut in enumerate(cuts, 1)]
    # The step before a cut may hold frames of both takes.
    spread = ((t + apart * bisect_right(cuts, t), values, causes) for t, values, causes in steps if t + 1 not in mixed)
    tracks = []
    for track in find_events(spread, threshold, step_seconds, item_steps + apart * len(cuts)):
        peak, y, x = track.peak_cell
        offset, box = apart * bisect_right(starts, peak), track.box.copy()
        take = take_around(peak - offset, cuts, item_steps)
        box[0] = np.clip(box[0] - offset, take.start, take.stop - (take.stop in mixed))
        tracks.append(track._replace(box=box, peak_cell=(peak - offset, y, x)))
    return tracks
