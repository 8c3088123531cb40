"""One item's result, in its source's pixels, frames and seconds."""

from contextlib import AbstractContextManager
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
import numpy as np

from dask_sbc.composition.gather import REGION
from dask_sbc.errors import blaming
from dask_sbc.media.timeline import footage_seconds
from dask_sbc.store import display
from dask_sbc.store.contents import Contents
from dask_sbc.store.events import with_ids, with_times
from dask_sbc.store.extents import (
    Event,
    event_table,
    events_above,
    frame_scores,
    region_columns,
    region_table,
)
from dask_sbc.store.folder import Folder
from dask_sbc.store.packs import ITEMS, Cells, Packed, PackedFiles
from dask_sbc.store.records import Frames, Item, Key, Settings
from dask_sbc.store.windows import STEP, ItemFiles, WindowFiles

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd


class Standing(NamedTuple):
    """What a run needs to know of all rows, and learns from their tally without reading them."""

    scoring: str
    threshold: float | None
    kept_above: float | None
    flagged: bool
    awaits_events: bool
    has_news: bool

    def serves(self, threshold: float | None) -> bool:
        """Whether the maps are there for the events at this threshold, or with None for any."""
        return self.kept_above is None or (threshold is not None and threshold >= self.kept_above)


class Scored(msgspec.Struct, frozen=True, omit_defaults=True):
    """An item's row. `key` changes whenever its result would. `events` is None until they are found.

    It `has_news` if its events have changed since they were last looked over for a receiver. An item of format 1 is not
    `packed`, and has its files under items/`key`.
    """

    item: Item
    key: Key
    scoring: Key
    state: Key
    grid: tuple[Frames, Cells, Cells]
    lower: float
    upper: float
    log_n: float
    score: float
    threshold: float | None = None
    events: list[Event] | None = None
    start_time: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    packed: Packed | None = None
    has_news: bool = False

    def __post_init__(self) -> None:
        if self.events and not all(event.id for event in self.events):  # format 1 has none
            msgspec.structs.force_setattr(self, "events", with_ids(self.events, self.item))
            msgspec.structs.force_setattr(self, "has_news", True)

    @property
    def flagged(self) -> bool:
        return self.threshold is not None and self.score > self.threshold

    @property
    def tag(self) -> Standing:
        kept_above, awaits_events = (
            self.packed.kept_above if self.packed else None,
            self.flagged and self.events is None,
        )
        return Standing(self.scoring, self.threshold, kept_above, self.flagged, awaits_events, self.has_news)

    @property
    def folder_key(self) -> str:
        return self.key if self.packed is None else self.packed.pack.key

    def files(self, results: Folder, settings: Settings) -> ItemFiles:
        place = self.item.name, results / ITEMS / self.folder_key, self.grid, settings.block[0]
        return WindowFiles(*place) if self.packed is None else PackedFiles(*place, self.packed)

    def find_events(self, files: ItemFiles, settings: Settings) -> list[Event]:
        if self.threshold is None or not self.flagged:
            return []
        return events_above(self.threshold, files, self.item, settings)


class Result:
    """How one item is composed from the reference. All evidence is in bits.

    Attributes
    ----------
    ges_lower, ges_upper
        The bounds on the global evidence score. The lower one holds whatever the search misses. The upper one
        bounds only the compositions of the regions that were found: a fuller search may exceed it.
    log_n
        The windows' log N terms together: `ges_lower` is Σ (les − length) over `regions()`, less this.
    score, threshold, flagged
        The peak of `frame_scores`, where higher is more irregular, and whether it is above the threshold.
    reference_state
        The state of the reference that the item was scored against.
    kept
        The slices of time steps whose maps and regions can be read. Unless it was scored with `keep="events"`, all.
    """

    def __init__(self, results: Folder, scored: Scored, reference: Contents) -> None:
        self._scored, self._reference, self._settings = scored, reference, reference.settings
        self._files = scored.files(results, reference.settings)
        self._step_seconds = self._settings.step_seconds
        self.name, self.reference_state = scored.item.name, scored.state
        self.ges_lower, self.ges_upper, self.log_n = scored.lower, scored.upper, scored.log_n
        self.score, self.threshold, self.flagged = scored.score, scored.threshold, scored.flagged
        self.kept = [slice(start, stop) for start, stop in self._files.kept]

    def __repr__(self) -> str:
        return (
            f"<Result {self.name!r}: score {self.score:.1f}, GES {self.ges_lower:,.0f} to {self.ges_upper:,.0f} bits>"
        )

    def _repr_html_(self) -> str:
        columns = ["ges_lower", "ges_upper", "score", "threshold", "flagged"]
        table = display.table(self.name, columns, [[getattr(self, column) for column in columns]])
        step = int(self._files.steps["peak"].argmax())
        if not self._files.is_kept(step, step + 1):
            return table
        peak_map, frame = self._files.map("irregularity")[step], int(self._files.steps["start_frame"][step])
        return table + display.peak_picture(peak_map, frame, self.frame_scores, self.threshold)

    @property
    def pes(self) -> "da.Array":
        """Each cell's point evidence score, (t, y, x). It sums to `ges_upper`."""
        return self._files.map("pes").lazy()

    @property
    def irregularity(self) -> "da.Array":
        """The score of each cell, (t, y, x): its channels' highest surprise, or else the bits left unexplained."""
        return self._files.map("irregularity").lazy()

    @property
    def pieces(self) -> "da.Array":
        """Each cell's region, (t, y, x): the `piece` column of `regions()`, or 0. Each `window` of time counts anew."""
        return self._files.map("pieces").lazy()

    @cached_property
    def frame_scores(self) -> np.ndarray:
        """The peak irregularity of each source frame."""
        with self._blaming():
            return frame_scores(self._files.steps, self._scored.item.frames)

    @property
    def events(self) -> "pd.DataFrame":
        """What rose above the threshold: the item's `current` rows of events.csv."""
        if (events := self._scored.events) is None:
            found = self._scored.find_events(self._files, self._settings)
            events = with_times(with_ids(found, self._scored.item), self._scored.start_time)
        return event_table(events)

    def regions(self, start: float | None = None, end: float | None = None) -> "pd.DataFrame":
        """The lower bound's disjoint regions that overlap the time from `start` to `end`, in seconds.

        A shift leads from the query to the reference item, mirrored if `mirrored`, in the query's frames and
        pixels. The `reference_` columns give the piece's place in the reference's own seconds and pixels.
        """
        start, end = -np.inf if start is None else start, np.inf if end is None else end
        item, reference = self._scored.item, self._reference
        margin = self._step_seconds + item.footage_seconds / item.frames
        since, until = footage_seconds([start, end], item.pauses)
        edges, files = np.array(self._files.edges), self._files
        near = np.flatnonzero(
            (edges[:-1] * self._step_seconds - margin < until) & (edges[1:] * self._step_seconds + margin > since)
        )
        with self._blaming():
            steps = (
                np.split(files.read_steps(range(near[0], near[-1] + 1)), edges[near[1:]] - edges[near[0]])
                if len(near)
                else []
            )
            during = {
                number: own
                for number, own in zip(near.tolist(), steps, strict=True)
                if own["start_seconds"].min() < end and own["end_seconds"].max() > start
            }
            tables = files.read_regions(range(min(during, default=0), max(during, default=-1) + 1))
            columns = [
                region_columns(files.edges[number], regions, during[number], item, reference)
                for number, regions in zip(during, tables, strict=True)
            ] or [region_columns(0, np.zeros(0, REGION), np.zeros(0, STEP), item, reference)]
        return region_table(columns, start, end)

    def _blaming(self) -> AbstractContextManager[None]:
        """For where the item's files point into the manifest's lists and lengths."""
        return blaming(self._files.folder, "be read, it does not match its manifest", IndexError)
