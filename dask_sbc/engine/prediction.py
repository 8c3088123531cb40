"""What a detector says of one image or clip."""

from functools import cached_property
from itertools import count, repeat
from typing import TYPE_CHECKING

import numpy as np

from dask_sbc.detection.events import find_events_in_takes
from dask_sbc.engine.grid import CellGrid
from dask_sbc.store.extents import RECORD_FIELDS, event_of, event_table, frame_scores, source_mask

if TYPE_CHECKING:
    import pandas as pd


class Prediction:
    """The same values that `score` stores for an item, in memory.

    Attributes
    ----------
    score, threshold, flagged
        The peak of `frame_scores`, where higher is more irregular, and whether it is above the threshold.
    irregularity : ndarray
        The score of each cell, (t, y, x).
    frame_scores : ndarray
        The peak irregularity of each source frame.
    """

    def __init__(
        self, grid: CellGrid, irregularity: np.ndarray, causes: np.ndarray | None, threshold: float | None
    ) -> None:
        self._settings, self._causes = grid.settings, causes
        self._size, self._is_clip = grid.probed.probe.size, grid.probed.probe.is_clip
        self._cuts = grid.cuts
        self._steps = grid.steps(0, len(irregularity))
        self._steps["peak"] = irregularity.max(axis=(1, 2))
        self.irregularity, self.frame_scores = irregularity, frame_scores(self._steps, grid.probed.probe.frames)
        self.score, self.threshold = float(irregularity.max()), threshold
        self.flagged = threshold is not None and self.score > threshold

    def __repr__(self) -> str:
        return f"<Prediction: score {self.score:.1f}, {'flagged' if self.flagged else 'not flagged'}>"

    @cached_property
    def events(self) -> "pd.DataFrame":
        """What rose above the threshold: `peak_score`, the extent, the time of the peak, `kind` and `fault`."""
        if self.threshold is None or not self.flagged:
            return event_table([]).drop(columns=list(RECORD_FIELDS))
        settings = self._settings
        causes = repeat(None) if self._causes is None else self._causes
        tracks = find_events_in_takes(
            zip(count(), self.irregularity, causes), self.threshold, settings.step_seconds, len(self._steps), self._cuts
        )
        events = [event_of(track, self._steps[track.moments], self._size, settings) for track in tracks]
        return event_table(events).drop(columns=list(RECORD_FIELDS))

    @cached_property
    def mask(self) -> np.ndarray:
        """Which of the source's pixels lie in a cell above the threshold: (y, x), or (t, y, x) for a clip."""
        above = self.irregularity > (np.inf if self.threshold is None else self.threshold)
        by_frame = np.zeros((len(self.frame_scores), *above.shape[1:]), np.bool_)
        for step, cells in zip(self._steps, above, strict=True):
            by_frame[step["start_frame"] : step["end_frame"] + 1] |= cells
        mask = source_mask(by_frame, self._size, self._settings)
        return mask if self._is_clip else mask[0]
