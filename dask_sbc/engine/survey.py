"""Finding where long footage changes from its key frames alone, so that a fit need not decode the hours at rest.

What passes wholly between two key frames is not learned that time. Scoring looks at every snapshot.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.detection.observation import changing_snapshots, snapshot_of
from dask_sbc.detection.schedule import PERIOD_STEPS
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.ignoring import paint_over
from dask_sbc.engine.sources import FrameSelection
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import SeekTable

_LONGEST_GAP = 2.5
"""Footage between key frames that lie more seconds apart is always read, since a walker could cross unseen."""
_TASK_FRAMES, _FEWEST_PERIODS = 1024, 4


def changing_periods(executor: Executor, grids: Mapping[int, CellGrid]) -> dict[int, np.ndarray]:
    """By item, the numbers of the periods in which something changes. An item that is left out must be read whole."""
    keys = {item: frames for item, grid in grids.items() if len(frames := _key_frames(grid))}

    def runs() -> Iterator[tuple[FrameSelection, bytes | None]]:
        for item, frames in keys.items():
            for first in range(0, len(frames) - 1, _TASK_FRAMES):
                own, grid = frames[first : first + _TASK_FRAMES + 1], grids[item]
                yield FrameSelection.of(grid.probed, own, grid.size)._replace(is_keys_only=True), grid.settings.ignore

    batches = batched_by_weight(runs(), lambda run: len(run[0].marks), _TASK_FRAMES)
    calls = (Call("survey", _changes, one, work=sum(len(run.marks) - 1 for run, _ in one)) for one in batches)
    total = sum(len(frames) - 1 for frames in keys.values())
    changes = np.fromiter(chain.from_iterable(executor.run("Surveying", total, calls) if keys else ()), np.bool_)
    by_item = np.split(changes, np.cumsum([len(frames) - 1 for frames in keys.values()], dtype=int))
    return {item: _periods(grids[item], keys[item], own) for item, own in zip(keys, by_item, strict=False)}


def _key_frames(grid: CellGrid) -> np.ndarray:
    """At most one key frame a second, or none if looking at them first would save little."""
    marks, seconds = grid.probed.probe.marks, grid.timeline.footage
    frames = marks.key_frames if isinstance(marks, SeekTable) else np.arange(len(marks))
    frames = frames[np.unique(np.floor(seconds[frames] + 0.01), return_index=True)[1]]
    is_worth = seconds[-1] / _LONGEST_GAP < len(frames) < grid.schedule.snapshots / 2
    return frames if is_worth and grid.shape[0] > _FEWEST_PERIODS * PERIOD_STEPS and len(frames) > 1 else frames[:0]


def _changes(runs: Sequence[tuple[FrameSelection, bytes | None]]) -> list[bool]:
    """For each frame of the runs but their first, whether it shows a change."""
    changes: list[bool] = []
    for selection, ignore in runs:
        found = attempt(changing_snapshots, (snapshot_of(paint_over(frame, ignore)) for frame in selection.read()))
        # Some streams have no key frame that decodes alone. If a file is broken, reading it whole will say so.
        changes += [True] * (len(selection.marks) - 1) if isinstance(found, SbcError) else found
    return changes


def _periods(grid: CellGrid, frames: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The periods between key frames that differ, or lie far apart. A new hour counts too, since hours are learned."""
    edges, start = np.append(frames, grid.probed.probe.frames), grid.probed.probe.start_time
    seconds, hours = grid.timeline.footage[edges], (grid.timeline.times[edges] + (start.timestamp() if start else 0))
    is_read = np.append(changes, False) | (np.diff(seconds) > _LONGEST_GAP) | (np.diff(hours // 3600) > 0)
    periods = np.minimum(seconds / grid.settings.step_seconds, grid.shape[0] - 1).astype(np.int64) // PERIOD_STEPS
    return np.unique(np.concatenate([[0], *map(np.arange, periods[:-1][is_read], periods[1:][is_read] + 1)]))
