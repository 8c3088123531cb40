"""The counts store: its manifest, its tables, its counting model, and the work files that later runs reuse."""

import shutil
from contextlib import ExitStack
from datetime import datetime
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from dask_sbc.counting.figures import FigureModel, Perspective
from dask_sbc.counting.zones import Line
from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.source import Location, escape_name, written_at
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import csv_bytes, escape_formula
from dask_sbc.store.identity import WithItems
from dask_sbc.store.manifest import key_of, kind_of, read_manifest, write_manifest
from dask_sbc.store.records import Count, Item, Key, Positive, Side
from dask_sbc.store.writer import Writer

if TYPE_CHECKING:
    import pandas as pd

MODEL, WORK, MOT, SUMMARY_FILE = "model.zarr", "work", "mot", "digest.npz"
ITEM_TABLES = "counts", "detections", "tracks", "crossings"
"""The tables that are joined from a part for each item."""


class ZonesAndLines(msgspec.Struct, frozen=True):
    """What the user has drawn on the scene: zones by name, as PNG masks, and lines in pixels.

    `resolutions` has the width and height of the frame that each line was drawn on, if that is known.
    """

    zones: tuple[tuple[str, bytes], ...] = ()
    lines: tuple[Line, ...] = ()
    resolutions: tuple[tuple[Side, Side] | None, ...] = ()

    def lines_in(self, size: tuple[int, int]) -> list[Line]:
        """The lines in the pixels of an item of this size (y, x)."""
        pairs = zip_longest(self.lines, self.resolutions)
        return [tuple((line * np.tile(size[::-1], 2) / np.tile(own or size[::-1], 2)).tolist()) for line, own in pairs]

    @property
    def zone_names(self) -> list[str]:
        return [name for name, _ in self.zones]

    def columns(self, table: str) -> list[str]:
        return {
            "counts": ["item", "frame", "seconds", "count", *(f"count_in_{name}" for name in self.zone_names)],
            "detections": ["item", "frame", "track", "component", "x0", "y0", "x1", "y1"],
            "tracks": [
                *("item", "track", "first_frame", "last_frame", "start_seconds", "end_seconds", "seconds"),
                *(f"seconds_in_{name}" for name in self.zone_names),
            ],
            "crossings": ["item", "track", "line", "frame", "seconds", "direction"],
            "summary": ["item", "frames", "uncounted_frames", "mean_count", "highest_count", "tracks", "mean_seconds"],
        }[table]


class DetectedItem(msgspec.Struct, frozen=True):
    """An item whose figures have been detected, at the working `size`, in one frame of each `stride`.

    Its backgrounds are in the work folder `scene`, and the detections of its `spans` in the work folder `key`.
    """

    item: Item
    scene: Key
    key: Key
    size: tuple[Side, Side]
    stride: Positive
    spans: Positive

    def counted_key(self, areas: ZonesAndLines) -> str:
        return key_of("counted", self.key, self.item.name, areas)


class CountTotals(msgspec.Struct, frozen=True):
    """`visitors` and `seconds_in` are summed over the tracks, for the picture and then each zone.

    `crossings` has the number in each direction for each line.
    """

    uncounted_frames: Count
    mean_count: float
    highest_count: Count
    visitors: list[Count]
    seconds_in: list[float]
    crossings: list[dict[str, Count]]


class CountedItem(msgspec.Struct, frozen=True):
    """An item whose parts of the tables are in the work folder `key`, and whose MOTChallenge file is `mot`."""

    detected: DetectedItem = msgspec.field(name="placed")
    key: Key
    mot: str
    totals: CountTotals

    @property
    def item(self) -> Item:
        return self.detected.item


class CountsManifest(WithItems):
    """`areas` are remembered for later runs. `tables` is a hash of what the CSV files hold, of those that exist."""

    KIND: ClassVar[str] = "counts"
    FORMAT_VERSION: ClassVar[int] = 2

    areas: ZonesAndLines = msgspec.field(name="marks", default=ZonesAndLines())
    counted: dict[str, CountedItem] = msgspec.field(default_factory=dict)
    tables: str = ""

    @property
    def rows(self) -> dict[str, CountedItem]:
        return self.counted

    def rename(self, name: str, item: Item) -> None:
        row = self.counted.pop(name)  # its parts of the tables are then outdated, and are written again
        self.counted[item.name] = replace(row, detected=replace(row.detected, item=item), mot="")

    def remove(self, name: str) -> None:
        del self.counted[name]

    def is_worth_keeping(self, name: str) -> bool:
        return self.counted[name].totals.visitors[0] > 0

    def scored_since(self, name: str, folder: Folder) -> datetime | None:
        return written_at(work_folder(folder, self.counted[name].detected.scene).child("0.npz"))


def work_folder(folder: Folder, key: str) -> Folder:
    return folder / f"{WORK}/{key}"


def write_count_tables(writer: Writer[CountsManifest]) -> None:
    """Commit the manifest, and join the items' parts into the tables that are outdated or missing.

    The outdated tables are removed just before the commit and the new ones appear just after it, so that a kill never
    leaves tables of two runs.
    """
    folder, manifest = writer.folder, writer.manifest
    rows, areas = sorted(manifest.counted.items()), manifest.areas
    key = key_of([row.key for _, row in rows], areas)
    due = [table for table in (*ITEM_TABLES, "summary") if key != manifest.tables or not folder.exists(f"{table}.csv")]
    with ExitStack() as stack:
        for table in due:
            file = stack.enter_context(folder.streaming(f"{table}.csv"))
            file.write(csv_bytes([areas.columns(table)]))
            for name, row in rows:
                if table == "summary":
                    file.write(csv_bytes([_summary(name, row)]))
                else:
                    with work_folder(folder, row.key).reading(f"{table}.csv") as part:
                        shutil.copyfileobj(part, file)
        for table in due:
            folder.remove(f"{table}.csv")
        manifest.tables = key
        writer.commit()


def _summary(name: str, row: CountedItem) -> tuple[object, ...]:
    totals, tracks = row.totals, row.totals.visitors[0]
    mean_count, mean_seconds = round(totals.mean_count, 3), round(totals.seconds_in[0] / max(1, tracks), 3)
    return name, row.item.frames, totals.uncounted_frames, mean_count, totals.highest_count, tracks, mean_seconds


class CountTables:
    """What `count` has written. Each table is read when it is first asked for.

    Attributes
    ----------
    summary, counts, detections, tracks, crossings : pandas.DataFrame
        The CSV files of these names.
    failed : dict
        The cause for each item that could not be counted.
    url : str
    """

    summary = cached_property(lambda self: self._read("summary"))
    counts = cached_property(lambda self: self._read("counts"))
    detections = cached_property(lambda self: self._read("detections"))
    tracks = cached_property(lambda self: self._read("tracks"))
    crossings = cached_property(lambda self: self._read("crossings"))

    def __init__(self, location: Location) -> None:
        folder = Folder.at(location)
        manifest = read_manifest(folder, CountsManifest)
        self.url, self.failed = folder.url, manifest.failed
        self._names = {escape_name(str(escape_formula(name))): name for name in manifest.counted}

    def _read(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        path = Folder(self.url) / f"{name}.csv"
        with blaming(path, "be read", OSError), path.reading("") as file:
            table = pd.read_csv(file, dtype={"item": str}, keep_default_na=False, na_values=[""])
        return table.assign(item=table["item"].map(self._names))


class CountingModelManifest(msgspec.Struct, frozen=True):
    """`key` is a hash of the model. It was learned from `lone` blobs of a single figure, in frames of this `size`."""

    KIND: ClassVar[str] = "counting model"
    FORMAT_VERSION: ClassVar[int] = 2

    key: Key
    size: tuple[Side, Side]
    perspective: Perspective
    lone: Positive


class CountingModel(NamedTuple):
    """A camera's usual figure, and the background (y, x, 3) of the `view` in which it was learned."""

    manifest: CountingModelManifest
    figures: FigureModel
    view: np.ndarray

    @classmethod
    def read(cls, folder: Folder) -> "CountingModel":
        manifest = read_manifest(folder, CountingModelManifest)
        weights, means, view = load_arrays(folder, "weights", "means", "view")
        if means.ndim != 3 or weights.shape != means.shape[:1] or view.shape != (*manifest.size, 3):
            raise SbcError(f"{folder}: is damaged: its arrays are not the model that it describes")
        return cls(manifest, FigureModel(manifest.size, manifest.perspective, weights, means), view)

    @classmethod
    def of_counts(cls, folder: Folder) -> "CountingModel | None":
        """The model of a counts store, if it has one yet."""
        return cls.read(folder / MODEL) if kind_of(folder / MODEL) else None

    def write(self, folder: Folder) -> None:
        axes = {"weights": "component", "means": "component row column", "view": "y x c"}
        save_arrays(folder, axes, weights=self.figures.weights, means=self.figures.means, view=self.view)
        write_manifest(folder, self.manifest)
