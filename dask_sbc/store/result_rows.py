"""What a results store records of each scored item, and of what it was scored against."""

import posixpath
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from dask_sbc.errors import attempt
from dask_sbc.media.source import written_at
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.extents import Event, EventSearch
from dask_sbc.store.folder import METADATA, Folder
from dask_sbc.store.manifest import kind_of
from dask_sbc.store.migrate import WindowFiles
from dask_sbc.store.packs import Cells, ItemFiles, PackedFiles, PackSlot
from dask_sbc.store.records import Frames, Item, Key, Settings
from dask_sbc.store.reference import RareMoment
from dask_sbc.store.rules import Rules


class RowStatus(NamedTuple):
    """The fields by which result rows are counted, so that a run finds out what is to do without reading the rows."""

    scoring: str
    threshold: float | None
    kept_above: float | None
    flagged: bool
    awaits_events: bool
    has_news: bool

    def serves(self, threshold: float | None) -> bool:
        """Whether enough maps were kept to find the events at this threshold, or at any threshold for None."""
        return self.kept_above is None or (threshold is not None and threshold >= self.kept_above)


class ResultRow(msgspec.Struct, frozen=True, omit_defaults=True):
    """A scored item. `key` names its result, and `state` is the key of the reference's state.

    `events` is None until they have been looked for. `has_news` means that they have changed since they were last
    checked for notifications. `first_scored` is set once a second result has replaced the first. By the id of
    an event, `continues` names the one of an earlier file that it is part of, and if it goes on in later files, `ends`
    and `peaks` have its last second and highest score. An item that `is_ruled` is flagged by its events, and not by its
    score. One that `predates_fit` was scored against another model before, and may show what the camera no longer does.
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
    threshold: float | None
    packed: PackSlot
    events: list[Event] | None = None
    start_time: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    has_news: bool = False
    first_scored: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    continues: dict[str, str] = {}
    ends: dict[str, float] = {}
    peaks: dict[str, float] = {}
    is_ruled: bool = False
    predates_fit: bool = False

    @property
    def flagged(self) -> bool:
        return self.threshold is not None and (self.events != [] if self.is_ruled else self.score > self.threshold)

    @property
    def tag(self) -> RowStatus:
        flagged, awaits_events = self.flagged, self.flagged and self.events is None
        return RowStatus(self.scoring, self.threshold, self.packed.kept_above, flagged, awaits_events, self.has_news)

    def whole(self, event: Event) -> Event:
        """One of its events, with the end and the highest score of its parts in later files."""
        end, peak = self.ends.get(event.id, event.end_seconds), self.peaks.get(event.id, event.peak_score)
        return event._replace(end_seconds=end, peak_score=peak)

    @property
    def folder_key(self) -> str:
        return self.packed.pack.key

    def scored_since(self, results: Folder) -> datetime | None:
        """When the item was first scored. That is read from its pack, so that equal runs write equal manifests."""
        return self.first_scored or written_at(self.packed.pack.folder(results).child(f"pes/{METADATA}"))

    def files(self, results: Folder, settings: Settings) -> ItemFiles:
        """Open the item's maps, regions and time steps."""
        pack = self.packed.pack
        arguments = self.item, settings, pack.folder(results), self.grid, pack.causes
        return WindowFiles(*arguments) if pack.layout == 1 else PackedFiles(*arguments, self.packed)

    def find_events(self, files: ItemFiles, rules: Rules) -> list[Event]:
        if self.threshold is None or not self.flagged:
            return []
        return [event for event, _ in EventSearch(files, self.threshold, rules, self.start_time).found()]


def with_files(results: Folder, rows: Iterable[ResultRow]) -> Iterator[tuple[ResultRow, ItemFiles]]:
    """Each row with its opened files. Each state of the reference is read once, for its settings."""
    settings = cache(lambda state: ReferenceState(results, state).read().settings)
    return ((row, row.files(results, settings(row.state))) for row in rows)


class Scoring(msgspec.Struct, frozen=True):
    """What items were scored against: the URL of a reference (None for --self), and that of a shape prior.

    `outliers` has what stands out from the rest of the reference, and `catches` the `Sensitivity.smallest` objects and
    a sentence on them. `accepted` has the ids of the reference's accepted events, or is None if they are not known.
    Scorings that differ only in those have the same `family`, and share a threshold. `beside` is the reference's path
    relative to the results, and `model` the key of its model, which learning keeps.
    """

    reference: str | None
    shape_prior: str | None
    outliers: list[RareMoment] = []
    accepted: list[str] | None = None
    family: str = ""
    beside: str = ""
    catches: tuple[list[list[float]], str] | None = None
    model: str = ""

    def has_model(self, model: str) -> bool:
        return self.model in (model, "")  # earlier formats do not record it

    def reference_of(self, results: Folder) -> str | None:
        """The reference's URL. If it was copied or moved together with the results, that is where it lies now."""
        protocol, separator, path = results.url.rpartition("://")
        url = protocol + separator + posixpath.normpath(posixpath.join(path, self.beside))
        return url if self.beside and attempt(kind_of, Folder(url)) == "reference" else self.reference

    def following(self, other: "Scoring", results: Folder) -> "Scoring":
        """With the place of the `other`'s reference, if this one's has been moved there."""
        if self.reference == other.reference or not self.model or self.model != other.model:
            return self
        url = self.reference_of(results) or ""
        has_moved = url == other.reference or attempt(kind_of, Folder(url)) != "reference"
        return replace(self, reference=other.reference, beside=other.beside) if has_moved else self

    def is_related(self, other: "Scoring", results: Folder) -> bool:
        """Whether it is of the same reference as `other`. One that has gone may have been moved there."""
        if self.family == other.family or other.reference in (self.reference, url := self.reference_of(results)):
            return True
        return bool(url and other.reference and attempt(kind_of, Folder(url)) != "reference")
