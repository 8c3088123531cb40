"""Fitting a reference's channels from its items' observations: what they show, and how normal footage scores."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_sbc.detection.calibration import HeldOut
from dask_sbc.detection.channels import CHANNELS, count, read
from dask_sbc.detection.experience import Counts, Stills
from dask_sbc.detection.faults import wandering
from dask_sbc.detection.lessons import Lessons, Piece, cut_into_pieces, folds_beside, joined, view_sample
from dask_sbc.detection.observation import Observation
from dask_sbc.detection.scenery import View, choose_views
from dask_sbc.detection.surprise import UNIT_SECONDS, Scales
from dask_sbc.store.records import Settings


class Mapper(Protocol):
    """Calls `function(item, *arguments)` on each item, here or on a cluster. The results may come in any order."""

    def __call__(
        self, stage: str, function: Callable[..., Any], items: Sequence[Any], *arguments: Any
    ) -> Iterable[tuple[Any, Any]]: ...


def map_here(
    stage: str, function: Callable[..., Any], items: Sequence[Any], *arguments: Any
) -> Iterable[tuple[Any, Any]]:
    return ((item, function(item, *arguments)) for item in items)


class _Job(NamedTuple):
    """A piece, the observation of its item, and the folds that it is judged without."""

    piece: Piece
    observation: Observation
    without: tuple[int, ...] = ()

    def load(self) -> Observation:
        return self.observation.part(*self.observation.cadence.needs(self.piece.steps.start, self.piece.steps.stop))


def learn_lessons(observations: Sequence[Observation], mapper: Mapper) -> Lessons:
    """Choose the views among the items of the commonest size, and count what each fold shows in them."""
    cadences, by_size = [one.cadence for one in observations], defaultdict(list)
    for item, observation in enumerate(observations):
        by_size[observation.snapshots.shape[1:]].append(item)
    items = max(by_size.values(), key=lambda items: sum(cadences[item].steps for item in items))
    sample = [(observations[item], snapshot) for item, snapshot in view_sample(cadences, items)]
    ((_, (views, lock)),) = mapper("Finding the views", _views, [sample])

    return add_to_lessons(Lessons(views, lock, [], []), observations, cut_into_pieces(cadences), mapper)


def add_to_lessons(
    lessons: Lessons, observations: Sequence[Observation], pieces: Sequence[Piece], mapper: Mapper
) -> Lessons:
    """Count what these pieces show in the views, and add it to their folds."""
    views, lock, new_folds = lessons.snapshots, lessons.lock, pieces[-1].fold + 1 - len(lessons.counts)
    counts = [*lessons.counts, *[Counts.none(len(views), [side // 2 for side in views.shape[2:]])] * new_folds]
    stills = [{(-1, 0): fold} for fold in lessons.stills] + [{} for _ in range(new_folds)]
    jobs = [_Job(piece, observations[piece.item]) for piece in pieces]
    for (piece, *_), (counted, kept) in mapper("Learning the scene", _count, jobs, views, lock):
        counts[piece.fold] = counts[piece.fold].plus(counted)
        stills[piece.fold][piece.item, piece.steps.start] = kept
    return Lessons(views, lock, counts, [joined([fold[key] for key in sorted(fold)]) for fold in stills])


class Judged(NamedTuple):
    """The `windows` have the peak surprise of all channels. `faults` is the worst severity of each that they show."""

    scales: Scales
    windows: list[HeldOut]
    faults: np.ndarray

    def would_alarm(self, threshold: float) -> bool:
        return any(one.peak > threshold for one in self.windows) or bool((self.faults > self.scales.fault_limits).any())


def calibrate_channels(
    observations: Sequence[Observation],
    lessons: Callable[[], Lessons],
    windows: Sequence[HeldOut],
    settings: Settings,
    mapper: Mapper,
    scales: Scales | None = None,
    pieces: Sequence[Piece] = (),
) -> Judged:
    """Judge the `windows`, whose composition was held out, by the rest of the reference in the other channels too.

    The scales are fitted unless they are given.
    `pieces` are those of the lessons, if these were not learned from all the observations at once.
    """
    pieces = pieces or cut_into_pieces([one.cadence for one in observations])
    of_item, pieces_of = defaultdict(list), defaultdict(list)
    for piece in pieces:
        pieces_of[piece.item].append(piece)
    for window in windows:
        of_item[window.item].append(range(window.start, window.start + window.steps))
    jobs = [
        _Job(piece, observations[piece.item], without)
        for piece in pieces
        if any(
            steps.start < piece.steps.stop and piece.steps.start < steps.stop for steps in of_item.get(piece.item, ())
        )
        if len(without := folds_beside(piece, pieces_of[piece.item])) <= pieces[-1].fold
    ]
    peaks = {item: np.zeros((observations[item].cadence.steps, len(CHANNELS) - 1), np.float32) for item in of_item}
    worst, unit, in_units = (
        wandering([View.of(one) for one in lessons().snapshots], lessons().lock),
        UNIT_SECONDS / settings.step_seconds,
        [],
    )
    for (piece, *_), (values, faults) in mapper("Calibrating the channels", _judge, jobs, lessons, settings.mirror):
        peaks[piece.item][piece.steps.start : piece.steps.stop], worst = values, np.maximum(worst, faults)
        in_units += [
            part.max(axis=0) for part in np.array_split(values, np.clip(round(len(values) / unit), 1, len(values)))
        ]
    if scales is None:
        steps = [
            sum(window.steps for window in windows),
            *[sum(len(job.piece.steps) for job in jobs)] * (len(CHANNELS) - 1),
        ]
        samples = [[window.peak for window in windows], *np.reshape(in_units, (-1, len(CHANNELS) - 1)).T.tolist()]
        scales = Scales.fit(samples, [length * settings.step_seconds for length in steps], worst)
    combined = []
    for window in windows:
        others = scales.of_channels(peaks[window.item][window.start : window.start + window.steps])
        combined.append(window._replace(peak=float(max(scales.of_composition(np.array(window.peak)), others.max()))))
    return Judged(scales, combined, worst)


def _views(sample: Sequence[tuple[Observation, int]]) -> tuple[np.ndarray, float]:
    return choose_views([observation.snapshots[snapshot] for observation, snapshot in sample])


def _count(job: _Job, views: np.ndarray, lock: float) -> tuple[Counts, Stills]:
    return count(job.load(), job.piece.steps, [View.of(one) for one in views], lock, job.piece.still_steps)


def _judge(job: _Job, lessons: Callable[[], Lessons], mirror: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each time step's peak in each channel, and the worst severity of each fault."""
    readings = read(job.load(), job.piece.steps, lessons().experience(mirror, job.without))
    return readings.values.max(axis=(2, 3)), readings.faults.max(axis=0)
