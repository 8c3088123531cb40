"""Choosing what a fit reads of long footage. Its key frames alone tell where it changes, and where it is at rest.

What passes wholly between two key frames is not learned that time. Scoring looks at every snapshot.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.detection.folds import Folds, Sample
from dask_sbc.detection.observation import changing_snapshots, snapshot_of
from dask_sbc.detection.schedule import PERIOD_STEPS, STRETCH_STEPS
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.ignoring import paint_over
from dask_sbc.engine.sources import FrameSelection
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import SeekTable

_LONGEST_GAP = 2.5
"""Footage between key frames that lie more seconds apart is always read, since a walker could cross unseen."""
_TASK_FRAMES, _FEWEST_PERIODS, _IDLE_PERIODS = 1024, 4, 64


def changing_periods(executor: Executor, grids: Mapping[int, CellGrid]) -> dict[int, np.ndarray]:
    """By item, the numbers of the periods in which something changes. An item that is left out must be read whole."""
    keys = {item: frames for item, grid in grids.items() if len(frames := _key_frames(grid))}
    if not keys:
        return {}

    def runs() -> Iterator[tuple[FrameSelection, bytes | None]]:
        for item, frames in keys.items():
            for first in range(0, len(frames) - 1, _TASK_FRAMES):
                own, grid = frames[first : first + _TASK_FRAMES + 1], grids[item]
                yield FrameSelection.of(grid.probed, own, grid.size)._replace(is_keys_only=True), grid.settings.ignore

    batches = batched_by_weight(runs(), lambda run: len(run[0].marks), _TASK_FRAMES)
    calls = (Call("survey", _changes, one, work=sum(len(run.marks) - 1 for run, _ in one)) for one in batches)
    total = sum(len(frames) - 1 for frames in keys.values())
    changes = chain.from_iterable(list(executor.run("Surveying", total, calls)))
    return {item: _periods(grids[item], own, list(islice(changes, len(own) - 1))) for item, own in keys.items()}


def runs_to_read(
    samples: Sequence[Sample], folds: Folds, active: np.ndarray | None
) -> Iterator[tuple[list[Sample], int]]:
    """The samples in each run of an item's time steps that is to be read, and how many steps after it are not.

    A run lies within a stretch. Of a rest, only the first period in each fold is read, and then one in
    _IDLE_PERIODS. Without the numbers of the `active` periods, and in trusted folds, all are.
    """
    steps = samples[-1].steps.stop
    periods = latest_read = np.arange(steps + 1) // PERIOD_STEPS
    if active is not None:
        read = np.unique([*active, *(active + 1), *(one.steps.start // PERIOD_STEPS for one in samples)])
        latest_read = read[read.searchsorted(periods, side="right") - 1]
    is_read = (periods - latest_read) % _IDLE_PERIODS == 0
    is_read[: samples[0].steps.start] = False
    for sample in samples:
        is_read[sample.steps.start : sample.steps.stop] |= folds.trusted[sample.fold]
    changes = (np.flatnonzero(np.diff(is_read[:steps])) + 1).tolist()
    edges = sorted({*(edge for edge in window_edges(steps, STRETCH_STEPS) if is_read[edge]), *changes, steps})
    for (start, stop), after in zip(pairwise(edges), [*edges[2:], steps], strict=True):
        if is_read[start]:
            cut = (range(max(start, one.steps.start), min(stop, one.steps.stop)) for one in samples)
            parts = [one._replace(steps=own) for one, own in zip(samples, cut, strict=True) if own]
            yield parts, 0 if is_read[stop] else after - stop


def changing_runs(samples: Sequence[Sample], folds: Folds, changing: np.ndarray | None) -> Iterator[range]:
    """The time steps of the `runs_to_read` that have one of the `changing` periods, or of all if those are unknown."""
    for parts, _ in runs_to_read(samples, folds, changing):
        steps = range(parts[0].steps.start, parts[-1].steps.stop)
        if changing is None or np.isin(np.floor_divide(steps, PERIOD_STEPS), changing).any():
            yield steps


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


def _periods(grid: CellGrid, frames: np.ndarray, changes: list[bool]) -> np.ndarray:
    """The periods between key frames that differ, or lie far apart. A new hour counts too, since hours are learned."""
    edges, start = np.append(frames, grid.probed.probe.frames), grid.probed.probe.start_time
    seconds, hours = grid.timeline.footage[edges], (grid.timeline.times[edges] + (start.timestamp() if start else 0))
    is_read = np.append(changes, False) | (np.diff(seconds) > _LONGEST_GAP) | (np.diff(hours // 3600) > 0)
    periods = np.minimum(seconds / grid.settings.step_seconds, grid.shape[0] - 1).astype(np.int64) // PERIOD_STEPS
    return np.unique(np.concatenate([[0], *map(np.arange, periods[:-1][is_read], periods[1:][is_read] + 1)]))
