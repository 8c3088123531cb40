"""Calibrating a camera: the peaks of held-out footage in each map, their fitted tails, and the rare moments."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.base import Arrays, Learner
from dask_sbc.detection.calibration import HeldOutScore
from dask_sbc.detection.channels.appearance import Appearance
from dask_sbc.detection.channels.speed import Speed
from dask_sbc.detection.faults import (
    FAULTS,
    OTHER_SCENE,
    UNRECOGNISED,
    severities_between_views,
    tolerating_other_scenes,
)
from dask_sbc.detection.folds import SETTLING_DAYS, UNIT_SECONDS, Folds, Sample, counted_seconds, moment
from dask_sbc.detection.fusion import FAULT_BITS, ChannelModels, NormalFaults, VideoFusion
from dask_sbc.detection.restless import area_gains, peak_gains
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.tails import ExponentialTail, TailPrior

_BLOCKS = 48
_LOWEST_SHARE = 2**-11.5
"""The tail of a long reference starts at this share of its units, so that the usual thresholds lie within it."""
_GAP = 2.0
"""Normal peaks thin out gradually. Rises that stand this many times above all others are of another kind."""
_MORE_SUSPECTS, _MOST_NAMED = 8, 20
_ALIKE = 0.8
"""A rise has recurred if another occasion has one of this share of its surprise."""


class Activity(Learner[VideoClip]):
    """The `folds.moment` at which each period of the newly added footage begins, unless it continues a rest.

    Periods at rest score as their neighbours do, so only a sample of them is held out.
    """

    name = "activity"

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        schedule, step = clip.frames.schedule, clip.steps.start
        is_idle = clip.is_at_rest and step not in (0, *schedule.cuts)
        return {} if is_idle else {"start": np.array([moment(clip.item, schedule.period_at(step).start)])}

    @classmethod
    def merge(cls, first: Arrays, second: Arrays) -> Arrays:
        return {"start": np.union1d(first["start"], second["start"])}

    @classmethod
    def renumber(cls, rows: Arrays, numbers: np.ndarray) -> Arrays:
        return {}


class Peaks(Learner[None]):
    """A table with a row for each unit of held-out footage, or for each block of them in a long fold.

    values, at, units : (n, maps)
        Each map's peak, its `folds.moment`, and how many units it is the peak of. That is 0 if the map was not made.
    typical : (n, maps)
        The peak of the block's first unit.
    alone : (n, maps)
        The peak without all folds of the item, if those are trusted and a minority, or else 0.
    areas : (n, 2, y, x)
        The `area_peaks` of the maps of `Appearance`.
    steps, empty
        The time steps, and those of them that lie in minutes that are wholly at rest.
    faults : (n, FAULTS)
        The worst severity of each.
    """

    name = "peaks"

    @staticmethod
    def of(sample: Sample, step_seconds: float, by_step: Arrays) -> Arrays:
        """The rows of a sample, from each time step's `values`, `alone`, `areas`, `faults` and `empty`.

        NaN marks a map that was not made.
        """
        values, minute = by_step["values"], round(60 / counted_seconds(step_seconds))
        steps = moment(sample.item, np.array(sample.steps))[:, None].repeat(values.shape[1], axis=1)
        known, units = np.nan_to_num(values), counted_seconds(step_seconds) / UNIT_SECONDS
        rows = by_step | {"values": known, "typical": known, "at": steps, "steps": np.ones(len(values), np.int64)}
        rows["units"] = (~np.isnan(values) * units).astype(np.float32)
        rows["empty"] = ndimage.minimum_filter1d(by_step["empty"], minute).astype(np.int64)
        rows = _in_blocks(rows, round(len(values) * units))
        return Peaks.merge(rows | {"typical": rows["values"]}, {})

    @classmethod
    def merge(cls, first: Arrays, second: Arrays) -> Arrays:
        rows = super().merge(first, second)
        return _in_blocks(rows, _BLOCKS) if len(rows["steps"]) > 2 * _BLOCKS else rows


def _in_blocks(rows: Arrays, count: int) -> Arrays:
    """Join consecutive rows into about so many of one length."""
    before = np.cumsum(rows["steps"]) - rows["steps"]
    starts = np.unique(before * max(1, count) // rows["steps"].sum(), return_index=True)[1]
    joined = {name: np.maximum.reduceat(rows[name], starts) for name in ("values", "alone", "areas", "faults")}
    joined |= {name: np.add.reduceat(rows[name], starts) for name in ("units", "steps", "empty")}
    for name, by in ("at", np.maximum(rows["values"], rows["alone"])), ("typical", rows["units"] > 0):
        chosen = [start + part.argmax(axis=0) for start, part in zip(starts, np.split(by, starts[1:]), strict=True)]
        joined[name] = np.take_along_axis(rows[name], np.array(chosen), axis=0)
    return joined


def rises(values: np.ndarray, is_trusted: np.ndarray) -> Iterator[slice]:
    """The rows of each separate rise in a series of peaks, the highest first. A trusted or low row is its own.

    One lasting incident gives many peaks, and would otherwise fill the tail alone.

    >>> list(islice(rises(np.array([1, 8, 9, 7, 1, 1, 5, 1, 1]), np.zeros(9, bool)), 2))
    [slice(1, 4, None), slice(6, 7, None)]
    """
    usual, is_taken = np.median(values), np.zeros(len(values) + 1, np.bool_)
    for row in np.argsort(-values, kind="stable").tolist():
        if is_trusted[row] or (values[row] <= usual and not is_taken[row]):
            yield slice(row, row + 1)
        elif not is_taken[row]:
            ends = np.flatnonzero(np.r_[True, (values <= (values[row] + usual) / 2) | is_trusted, True]) - 1
            start, stop = int(ends[ends < row][-1]) + 1, int(ends[ends > row][0])
            if not is_taken[max(0, start - 1) : stop + 1].any():  # or it is the flank of a higher rise
                yield slice(start, stop)
            is_taken[start:stop] = True


def _empty_share(rows: Arrays) -> float:
    return float(rows["empty"].sum() / rows["steps"].sum())


def _is_routine(rises: Sequence[slice], labels: np.ndarray) -> bool:
    """Whether rises came on several and on most of the days or passages that `labels` numbers the rows by, from 1."""
    return len({labels[rise].max() for rise in rises} - {0}) >= max(SETTLING_DAYS + 1, 2 / 3 * len({*labels} - {0}))


class _MapTail(NamedTuple):
    """A map's tail, the rows of its `highest` untrusted rises, and the `ceiling` at which suspect ones are capped."""

    tail: ExponentialTail
    highest: list[slice]
    ceiling: float

    @classmethod
    def fit(cls, rows: Arrays, column: int, is_trusted: np.ndarray, prior: TailPrior, hours: float) -> "_MapTail":
        """Fit to one column of the `Peaks` of so many `hours`. Suspected incidents are capped, unless they are trusted.

        Those are the highest rise, one more for each tenfold of hours, and a tenth of a long tail, where empty minutes
        do not count. So are rises in an eighth of the folds that the tail of the others rules out, and those in under a
        third that lie above a _GAP, unless they are routine. If the map was made for only a sample, each of its rises
        stands for several.
        """
        made, units = np.flatnonzero(rows["units"][:, column]), rows["units"][:, column].sum()
        values, is_trusted = rows["values"][made, column], is_trusted[made]
        if is_trusted.all():
            return cls(ExponentialTail.fit(values, prior, units), [], np.inf)
        count = int(min(prior.share * len(made), max(prior.max_peaks, _LOWEST_SHARE * units))) + 1
        sampled = units / rows["units"].sum(axis=0).max()
        active = 1 - _empty_share(rows)
        incidents = 1 + int(np.log10(1 + hours * sampled * active) + _LOWEST_SHARE * units * active / 10)
        found = list(islice(rises(values, is_trusted), count + incidents + _MORE_SUSPECTS))
        peaks, folds = np.array([values[rise].max() for rise in found]), rows["fold"][made]

        def tail_of(highest: np.ndarray, recurring: float = 0) -> ExponentialTail:
            of_all = prior._replace(share=1, max_peaks=min(count, len(highest)) - 1)
            return ExponentialTail.fit(highest, of_all, units, recurring)

        for above in range(incidents + 1, len(peaks)):
            if any(_is_routine(found[:above], rows[name][made]) for name in ("day", "passage")):
                break
            share = len({folds[rise.start] for rise in found[:above]}) / len(set(folds)) / sampled
            is_apart = share < 1 / 3 and peaks[above - 1] > _GAP * max(peaks[above], prior.floor)
            if is_apart or (share <= 1 / 8 and tail_of(peaks[above:]).rules_out(peaks[above - 1], units)):
                incidents = above
        capped = int(np.cumprod([not is_trusted[rise.start] for rise in found[:-1]])[:incidents].sum())
        ceiling = float(peaks[capped])
        # A trusted peak may have happened once, so adding footage to a short reference must not widen its tail.
        recurring = peaks[capped:][~is_trusted[[rise.start for rise in found[capped:]]]].max(initial=0)
        tail = tail_of(peaks.clip(max=ceiling), recurring).with_body(rows["typical"][made, column])
        highest = [slice(made[rise.start], made[rise.stop - 1] + 1) for rise in found if not is_trusted[rise.start]]
        return cls(tail, highest[:_MOST_NAMED], ceiling)


class CameraCalibration(NamedTuple):
    """The fusion of a camera's channels, the scores of its held-out `blocks`, and its `rare` moments, highest first.

    `unique` has each `folds.moment` that the composition explains far worse than any other occasion.
    """

    fusion: VideoFusion
    blocks: list[HeldOutScore]
    rare: list[HeldOutScore]
    unique: np.ndarray
    empty_share: float

    @classmethod
    def fit(cls, rows: Arrays, models: ChannelModels, folds: Folds, hours: float) -> "CameraCalibration":
        """Fit to the `Peaks` of so many `hours` of footage."""
        rows = {name: values[np.argsort(rows["fold"], kind="stable")] for name, values in rows.items()}
        speed = rows["values"][:, models.first_map(Speed.name)]
        # In a passage something travels. Where there are few, they all stand far above the empty scene.
        rows["day"], rows["passage"] = folds.day[rows["fold"]], ndimage.label(speed > 0)[0]
        gains, first = area_gains(rows["areas"], rows["fold"], folds), models.first_map(Appearance.name)
        for name in "values", "typical", "alone":
            rows[name][:, first : first + len(gains)] *= peak_gains(rows["areas"], gains)
        is_trusted, values, priors = folds.trusted[rows["fold"]], rows["values"], models.priors
        fitted = [_MapTail.fit(rows, column, is_trusted, prior, hours) for column, prior in enumerate(priors)]
        assert models.scene is not None
        faults = _normal_faults(rows["faults"], rows["fold"], models.scene)
        fusion = VideoFusion.fit(models, [one.tail for one in fitted], faults, gains)
        scores = fusion.surprise(np.minimum(values, [one.ceiling for one in fitted])).max(axis=1)
        blocks = [
            HeldOutScore(at // 2**32, at % 2**32, steps, score)
            for at, steps, score in zip(rows["at"][:, 0].tolist(), rows["steps"].tolist(), scores.tolist(), strict=True)
        ]

        bits, rare = fusion.surprise(values), []
        for column, one in enumerate(fitted):
            rare += [_moment(rows["at"][rise, column], bits[rise, column]) for rise in one.highest]
        for run in ndimage.find_objects(ndimage.label(fusion.are_faults(rows["faults"]).any(axis=1))[0]):
            rare.append(_moment(rows["at"][run][:, 0], np.array([FAULT_BITS])))
        items = rows["at"][:, 0] // 2**32
        for item in np.unique(items[rows["alone"].any(axis=1)]):  # score each under tails that are fitted without it
            own = items == item
            tails = map(ExponentialTail.fit, values[~own].T, priors, rows["units"][~own].sum(axis=0))
            alone = VideoFusion.fit(models, list(tails), faults, gains).surprise(rows["alone"][own])
            rare.append(_moment(rows["at"][own].flat[[alone.argmax()]], alone.max(keepdims=True)[0]))
        composed = bits[:, : len(models.channels[0].priors)] * ~is_trusted[:, None]
        recurring = min(composed[kept].max(initial=0) for kept in folds.subsets(rows["fold"]))
        unique = rows["at"][np.nonzero(_ALIKE * composed > recurring)]
        blocks = blocks if rows["units"][:, 0].any() else []
        return cls(fusion, blocks, _distinct(rare)[:_MOST_NAMED], unique, _empty_share(rows))


def _normal_faults(severities: np.ndarray, labels: np.ndarray, scene: SceneModel) -> NormalFaults:
    """The first days of a view that is now normal do not count as `moved`, or one new aim would hide further knocks."""
    first_days = [fold for view in scene.seen for fold in scene.folds_of(view)[:SETTLING_DAYS] if scene.folds.day[fold]]
    severities = severities * ~np.outer(np.isin(labels, first_days), np.equal(FAULTS, "moved"))
    normal = partial(_normal_severities, labels=labels, folds=scene.folds)
    trusted = np.vstack([severities[scene.folds.trusted[labels]], severities_between_views(scene)]).max(axis=0)
    # Where the camera moves about in trusted footage, that is too short to show all that it may look at.
    has_other_scenes = trusted[FAULTS.index("moved")] > UNRECOGNISED or normal(severities).max() >= OTHER_SCENE
    worst = np.maximum(normal(tolerating_other_scenes(severities)), tolerating_other_scenes(trusted))
    return NormalFaults(worst, bool(has_other_scenes))


def _normal_severities(severities: np.ndarray, labels: np.ndarray, folds: Folds) -> np.ndarray:
    """The worst that is normal of each fault, from `severities` (n, FAULTS) in the folds `labels`.

    What stays below 1 need only recur. A real fault must show in an eighth of the folds, and four where there are
    enough, as dark nights do. Otherwise a lens that was covered twice would hide all further ones.
    """
    both = np.stack([severities, severities * (severities <= 1)], axis=1)
    recurring, mild = np.min([both[kept].max(axis=0, initial=0) for kept in folds.subsets(labels)], axis=0)
    by_fold = np.sort([severities[labels == fold].max(axis=0) for fold in np.unique(labels)], axis=0)
    routine = by_fold[min(-len(by_fold) // 8, max(-4, -len(by_fold) // 2))]
    trusted = severities[folds.trusted[labels]].max(axis=0, initial=0)
    return np.asarray(np.max([mild, np.minimum(recurring, routine), trusted], axis=0))


def _moment(moments: np.ndarray, bits: np.ndarray) -> HeldOutScore:
    """The time steps between the first and last peak of a rise, within the item that holds its highest peak."""
    items, steps = np.divmod(moments, 2**32)
    own = steps[items == items[bits.argmax()]]
    return HeldOutScore(int(items[bits.argmax()]), int(own.min()), int(np.ptp(own)) + 1, float(bits.max()))


def _distinct(moments: Sequence[HeldOutScore]) -> list[HeldOutScore]:
    """The highest first, without those that overlap a higher one."""
    kept: list[HeldOutScore] = []
    for one in sorted(moments, key=lambda one: -one.peak):
        same_item = (other for other in kept if other.item == one.item)
        if not any(-other.steps <= other.start - one.start <= one.steps for other in same_item):
            kept.append(one)
    return kept
