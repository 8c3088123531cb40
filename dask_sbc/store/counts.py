"""The folder that `count` fills: its manifest, its tables, and the work that later runs reuse."""

import shutil
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import msgspec

from dask_sbc.counting.census import Line
from dask_sbc.errors import blaming
from dask_sbc.media.source import Location, filesystem
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.records import Count, Item, Key, Positive, Side
from dask_sbc.store.tables import as_text, csv_bytes

if TYPE_CHECKING:
    import pandas as pd

MODEL, WORK, MOT = "model.zarr", "work", "mot"
ITEM_TABLES = "counts", "detections", "tracks", "crossings"
"""The tables that are joined from a part for each item."""


class Marks(msgspec.Struct, frozen=True):
    """What the user has drawn on the scene: zones by name, as PNG masks, and lines in the sources' pixels."""

    zones: tuple[tuple[str, bytes], ...] = ()
    lines: tuple[Line, ...] = ()

    def columns(self, table: str) -> list[str]:
        names = [name for name, _ in self.zones]
        return {
            "counts": ["item", "frame", "seconds", "count", *(f"count_in_{name}" for name in names)],
            "detections": ["item", "frame", "track", "component", "x0", "y0", "x1", "y1"],
            "tracks": [
                *("item", "track", "first_frame", "last_frame", "start_seconds", "end_seconds", "seconds"),
                *(f"seconds_in_{name}" for name in names),
            ],
            "crossings": ["item", "track", "line", "frame", "seconds", "direction"],
            "summary": ["item", "frames", "uncounted_frames", "mean_count", "highest_count", "tracks", "mean_seconds"],
        }[table]


class Placed(msgspec.Struct, frozen=True):
    """An item whose figures are placed, at the working `size`, in one frame of each `stride`.

    Its backgrounds are in the folder `scene`, and its `spans` of detections in the folder `key`.
    """

    item: Item
    scene: Key
    key: Key
    size: tuple[Side, Side]
    stride: Positive
    spans: Positive


class Totals(msgspec.Struct, frozen=True):
    """`visitors` and `seconds_in` are summed over the tracks, for the picture and then each zone.

    `crossings` has the number in each direction for each line.
    """

    uncounted_frames: Count
    mean_count: float
    highest_count: Count
    visitors: list[Count]
    seconds_in: list[float]
    crossings: list[dict[str, Count]]


class Counted(msgspec.Struct, frozen=True):
    """An item whose parts of the tables are in the folder `key`, and whose MOTChallenge file is `mot`."""

    placed: Placed
    key: Key
    mot: str
    totals: Totals


class CountsManifest(WithFailures):
    """`tables` is a hash of what the CSV files hold."""

    KIND: ClassVar[str] = "counts"
    FORMAT_VERSION: ClassVar[int] = 1

    marks: Marks = Marks()
    counted: dict[str, Counted] = msgspec.field(default_factory=dict)
    tables: str = ""


def work_folder(folder: Folder, key: str) -> Folder:
    return folder / f"{WORK}/{key}"


def write_count_tables(folder: Folder, manifest: CountsManifest) -> None:
    """Join the items' parts, unless the tables are there and current."""
    rows, marks = sorted(manifest.counted.items()), manifest.marks
    key = key_of([row.key for _, row in rows], marks)
    for table in (*ITEM_TABLES, "summary"):
        if key == manifest.tables and folder.exists(f"{table}.csv"):
            continue
        with folder.streaming(f"{table}.csv") as file:
            file.write(csv_bytes([marks.columns(table)]))
            for name, row in rows:
                if table == "summary":
                    file.write(csv_bytes([_summary(name, row)]))
                else:
                    with work_folder(folder, row.key).reading(f"{table}.csv") as part:
                        shutil.copyfileobj(part, file)
    manifest.tables = key


def _summary(name: str, row: Counted) -> tuple[object, ...]:
    totals = row.totals
    tracks, means = totals.visitors[0], (totals.mean_count, totals.seconds_in[0] / max(1, totals.visitors[0]))
    frames = row.placed.item.frames, totals.uncounted_frames
    return name, *frames, round(means[0], 3), totals.highest_count, tracks, round(means[1], 3)


def remove_unused_work(folder: Folder, manifest: CountsManifest) -> None:
    used = {key for row in manifest.counted.values() for key in (row.key, row.placed.key, row.placed.scene)}
    for name in set((folder / WORK).names()) - used:
        folder.remove(f"{WORK}/{name}")


def counts_facts(_: Folder, manifest: CountsManifest) -> dict[str, object]:
    rows = manifest.counted.values()
    return {
        "items": len(rows),
        "failed": len(manifest.failed),
        "frames": sum(row.placed.item.frames for row in rows),
        "tracks": sum(row.totals.visitors[0] for row in rows),
    }


class Counts:
    """What `count` has written. Each table is read when it is first asked for.

    Attributes
    ----------
    summary, counts, detections, tracks, crossings : pandas.DataFrame
        The CSV files of these names.
    failed : dict
        The cause for each item that could not be counted.
    url : str
    """

    def __init__(self, location: Location) -> None:
        folder = Folder.at(location)
        manifest = read_manifest(folder, CountsManifest)
        self.url, self.failed = folder.url, manifest.failed
        self._names = {str(as_text(name)).encode(errors="backslashreplace").decode(): name for name in manifest.counted}

    @cached_property
    def summary(self) -> "pd.DataFrame":
        return self._read("summary")

    @cached_property
    def counts(self) -> "pd.DataFrame":
        return self._read("counts")

    @cached_property
    def detections(self) -> "pd.DataFrame":
        return self._read("detections")

    @cached_property
    def tracks(self) -> "pd.DataFrame":
        return self._read("tracks")

    @cached_property
    def crossings(self) -> "pd.DataFrame":
        return self._read("crossings")

    def _read(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        fs, path = filesystem(f"{self.url}/{name}.csv")
        with blaming(path, "be read", OSError), fs.open(path) as file:
            table = pd.read_csv(file, dtype={"item": str}, keep_default_na=False, na_values=[""])
        return table.assign(item=table["item"].map(self._names))
