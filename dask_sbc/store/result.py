"""One item's result, in its source's pixels, frames and seconds."""

from contextlib import AbstractContextManager
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import msgspec
import numpy as np

from dask_sbc.composition.features.descriptor import CELL
from dask_sbc.composition.gather import REGION
from dask_sbc.errors import blaming
from dask_sbc.store import display
from dask_sbc.store.contents import Contents
from dask_sbc.store.extents import Event, box_columns, cells_to_pixels, events_above, extent_columns
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Frames, Item, Key, Settings
from dask_sbc.store.windows import STEP, ItemFiles

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd

_Cells = Annotated[int, msgspec.Meta(gt=0, lt=2**16)]


_EVENT_TYPES = get_type_hints(Event)


class Scored(msgspec.Struct, frozen=True):
    """An item's row in the manifest. Its files are under items/`key`. `events` is None until they are found."""

    item: Item
    key: Key
    scoring: Key
    state: Key
    grid: tuple[Frames, _Cells, _Cells]
    lower: float
    upper: float
    log_n: float
    score: float
    threshold: float | None = None
    events: list[Event] | None = None

    @property
    def flagged(self) -> bool:
        return self.threshold is not None and self.score > self.threshold

    def files(self, results: Folder, settings: Settings) -> ItemFiles:
        return ItemFiles.at(results, self.key, self.grid, settings)

    def find_events(self, files: ItemFiles, settings: Settings) -> list[Event]:
        if self.threshold is None or not self.flagged:
            return []
        return events_above(self.threshold, files, self.item.size, settings)


class Result:
    """How one item is composed from the reference. All evidence is in bits.

    Attributes
    ----------
    ges_lower, ges_upper
        The bounds on the global evidence score.
    log_n
        The windows' log N terms together: `ges_lower` is Σ (les − length) over `regions()`, less this.
    score, threshold, flagged
        The peak of `frame_scores`, where higher is more irregular, and whether it is above the threshold.
    reference_state
        The state of the reference that the item was scored against.
    """

    def __init__(self, results: Folder, scored: Scored, reference: Contents) -> None:
        self._scored, self._reference, self._settings = scored, reference, reference.settings
        self._files = scored.files(results, reference.settings)
        self._step_seconds = self._settings.step_seconds
        self.name, self.reference_state = scored.item.name, reference.key
        self.ges_lower, self.ges_upper, self.log_n = scored.lower, scored.upper, scored.log_n
        self.score, self.threshold, self.flagged = scored.score, scored.threshold, scored.flagged

    def __repr__(self) -> str:
        return (
            f"<Result {self.name!r}: score {self.score:.1f}, GES {self.ges_lower:,.0f} to {self.ges_upper:,.0f} bits>"
        )

    def _repr_html_(self) -> str:
        columns = ["ges_lower", "ges_upper", "score", "threshold", "flagged"]
        step = int(self._files.steps["peak"].argmax())
        peak_map, frame = self._files.map("irregularity")[step], int(self._files.steps["start_frame"][step])
        picture = display.peak_picture(peak_map, frame, self.frame_scores, self.threshold)
        return display.table(self.name, columns, [[getattr(self, column) for column in columns]]) + picture

    @property
    def pes(self) -> "da.Array":
        """Each cell's point evidence score, (t, y, x). It sums to `ges_upper`."""
        return self._files.map("pes").lazy()

    @property
    def irregularity(self) -> "da.Array":
        """The bits that the best pieces leave unexplained around each cell, (t, y, x)."""
        return self._files.map("irregularity").lazy()

    @property
    def pieces(self) -> "da.Array":
        """Each cell's region, (t, y, x): the `piece` column of `regions()`, or 0. Each `window` of time counts anew."""
        return self._files.map("pieces").lazy()

    @cached_property
    def frame_scores(self) -> np.ndarray:
        """The peak irregularity of each source frame."""
        steps = self._files.steps
        counts = steps["end_frame"] - steps["start_frame"] + 1
        frames = np.arange(counts.sum()) + np.repeat(steps["start_frame"] - (counts.cumsum() - counts), counts)
        scores = np.zeros(self._scored.item.frames, np.float32)
        with self._blaming():
            np.maximum.at(scores, frames, np.repeat(steps["peak"], counts))
        return scores

    @property
    def events(self) -> "pd.DataFrame":
        """What rose above the threshold: `peak_score`, the extent, and the time of the peak."""
        import pandas as pd

        if (events := self._scored.events) is None:
            events = self._scored.find_events(self._files, self._settings)
        return pd.DataFrame(events, columns=list(Event._fields)).astype(_EVENT_TYPES)

    def regions(self, start: float | None = None, end: float | None = None) -> "pd.DataFrame":
        """The lower bound's disjoint regions that overlap the time from `start` to `end`, in seconds.

        A shift leads from the query to the reference item, mirrored if `mirrored`, in the query's frames and
        pixels. The `reference_` columns give the piece's place in the reference's own seconds and pixels.
        """
        import pandas as pd

        start, end = -np.inf if start is None else start, np.inf if end is None else end
        margin = self._step_seconds + self._scored.item.seconds / self._scored.item.frames
        with self._blaming():
            windows = [
                self._region_columns(first, *self._files.read_window(first, "regions", "steps"))
                for first, last in pairwise(self._files.edges)
                if first * self._step_seconds - margin < end and last * self._step_seconds + margin > start
            ] or [self._region_columns(0, np.zeros(0, REGION), np.zeros(0, STEP))]
        table = pd.DataFrame({name: np.concatenate([window[name] for window in windows]) for name in windows[0]})
        return table[(table.start_seconds < end) & (table.end_seconds > start)].reset_index(drop=True)

    def _blaming(self) -> AbstractContextManager[None]:
        """For where the item's files point into the manifest's lists and lengths."""
        return blaming(self._files.folder, "be read, it does not match its manifest", IndexError)

    def _region_columns(self, first: int, regions: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
        item, box, shift = self._scored.item, regions["box"], regions["shift"]
        numbers, of_region = np.unique(regions["item"], return_inverse=True)
        sources = [self._reference.items[number] for number in numbers]
        sizes = np.array([source.size for source in sources], np.int64).reshape(-1, 2)[of_region]
        source_box = box + shift[:, :, None]
        in_source = cells_to_pixels(source_box[:, 1:], sizes, self._settings.side)
        in_source[:, 1] = np.where(regions["mirrored"][:, None], sizes[:, 1:] - in_source[:, 1, ::-1], in_source[:, 1])
        pixels_per_cell = CELL * min(item.size) / self._settings.side
        return {
            "reference": np.array([source.name for source in sources], object)[of_region],
            **{name: regions[name] for name in ("mirrored", "cells", "les", "length")},
            "shift_t": np.rint(shift[:, 0] * self._step_seconds * item.frames / item.seconds).astype(np.int64),
            "shift_y": np.rint(shift[:, 1] * pixels_per_cell).astype(np.int64),
            "shift_x": np.rint(shift[:, 2] * pixels_per_cell).astype(np.int64),
            **extent_columns(box - np.array([[first], [0], [0]]), steps, item.size, self._settings.side),
            "reference_start_seconds": source_box[:, 0, 0] * self._step_seconds,
            "reference_end_seconds": source_box[:, 0, 1] * self._step_seconds,
            **box_columns(in_source, "reference_"),
            "window": np.full(len(regions), first // self._files.depth),
            "piece": np.arange(1, len(regions) + 1),
        }
