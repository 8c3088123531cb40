"""What a reference keeps for its channels: each item's observation, and the lessons drawn from all of them."""

import numpy as np

from dask_sbc.detection.experience import Counts, Stills
from dask_sbc.detection.lessons import Lessons, joined
from dask_sbc.detection.observation import Cadence, Observation, observed_size
from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import StoredArray, load_arrays, save_group
from dask_sbc.store.contents import Contents
from dask_sbc.store.folder import Folder
from dask_sbc.store.hierarchy import write_groups
from dask_sbc.store.layout import ObservationRecord
from dask_sbc.store.records import Settings
from dask_sbc.store.state import State

ROWS = 32
"""The time steps, or the snapshots, in one chunk."""


def stored_observation(
    reference: Folder, record: ObservationRecord, size: tuple[int, int], settings: Settings
) -> Observation:
    """The observation of an item whose source has this size. Its arrays are read as they are sliced."""
    folder, cadence = reference / "observations" / record.key, Cadence(settings.fps, record.frames, record.cuts)
    height, width = observed_size(settings.working_size(size))
    velocities = StoredArray(
        folder / "velocities",
        (cadence.steps, 2, height // 2, width // 2),
        np.dtype(np.int16),
        min(ROWS, cadence.steps),
        ("t", "axis", "y", "x"),
        "zstd",
    )
    snapshots = StoredArray(
        folder / "snapshots",
        (cadence.snapshots, 3, height, width),
        np.dtype(np.uint8),
        min(ROWS, cadence.snapshots),
        ("snapshot", "c", "row", "column"),
    )
    return Observation(cadence, 0, velocities, 0, snapshots)


def observations_of(reference: Folder, contents: Contents, first_item: int = 0) -> list[Observation]:
    observations = []
    for member in map(contents.member, range(first_item, len(contents.items))):
        if member.observation is None:
            raise SbcError(f"{reference}: is damaged: it lacks the observation of {member.item.name}")
        observations.append(stored_observation(reference, member.observation, member.item.size, contents.settings))
    return observations


def read_observation_through(reference: Folder, key: str) -> None:
    """Read a stored observation a chunk at a time, which raises if any is damaged or missing."""
    for name in "velocities", "snapshots":
        array = StoredArray.open(reference / "observations" / key / name)
        for start in range(0, array.shape[0], array.rows_per_chunk):
            array[start : start + array.rows_per_chunk]


def has_part(whole: Observation, first_step: int) -> bool:
    return bool(whole.velocities.folder.parent.exists(f"{first_step}.done"))


def save_part(whole: Observation, part: Observation) -> None:
    """Write whole chunks of a stored observation."""
    for array, first, rows in (
        (whole.velocities, part.first_step, part.velocities),
        (whole.snapshots, part.first_snapshot, part.snapshots),
    ):
        array.write_rows(first, rows)
        if first == 0:
            write_groups(array.folder.parent)
            array.write_metadata()
    whole.velocities.folder.parent.write(f"{part.first_step}.done", b"")


def save_lessons(state: State, lessons: Lessons) -> None:
    counts = {
        name: np.stack(values) for name, values in zip(Counts._fields, zip(*lessons.counts, strict=True), strict=True)
    }
    stills = joined(lessons.stills)
    save_group(
        state.folder / "lessons" / state.key,
        {"views": "view c row column", "stills": "still c row column", "still_views": "still"},
        views=lessons.snapshots,
        lock=np.array([lessons.lock]),
        stills=stills.pictures,
        still_views=stills.views,
        still_counts=np.array([len(fold.views) for fold in lessons.stills]),
        **counts,
    )


def load_lessons(state: State) -> Lessons:
    names = "views", "lock", "stills", "still_views", "still_counts", *Counts._fields
    views, lock, pictures, still_views, lengths, *counts = load_arrays(state.folder / "lessons" / state.key, *names)
    stills = (np.split(values, np.cumsum(lengths)[:-1]) for values in (pictures, still_views))
    return Lessons(
        views,
        float(lock[0]),
        [Counts(*fold) for fold in zip(*counts, strict=True)],
        [Stills(*fold) for fold in zip(*stills, strict=True)],
    )
