"""An item's snapshots registered to the reference's views, with their temporal medians and foregrounds.

Pictures here are *high-pass* planes (3, y, x): log brightness and two log colour ratios, less their wide blur, so that
little of the light is left in them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.observation import (
    ABOVE_NOISE,
    FAINT,
    SITE_SIGMA,
    Observation,
    caption_mask,
    changed_sites,
    log_planes,
)
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import RigidTransform, log_highpass, normalized_texture, registrations, warp
from dask_sbc.imaging.resampling import block_mean
from dask_sbc.jit import kernel

_MIN_CORRELATION, _FEATURELESS_CORRELATION, _SURE_CORRELATION = 0.3, 0.15, 0.45
MAX_VIEWS, _LEAST_LASTING = 8, 1 / 8
SAME_VIEW = 0.1
"""A snapshot that lies further from every view than this share of the shorter side makes a new one."""
_MEDIAN_OF, _SORTED_AT_ONCE = 13, 256


class View(NamedTuple):
    """One position of the camera: a snapshot's `log_planes` and high-pass planes, and the texture to register."""

    planes: np.ndarray
    picture: np.ndarray
    texture: np.ndarray

    @classmethod
    def of(cls, snapshot: np.ndarray) -> "View":
        picture = log_highpass(planes := log_planes(snapshot, colour=True))
        return cls(planes, picture, normalized_texture(picture[0]))


class Registration(NamedTuple):
    """A snapshot's pose in the view of this number, and the correlation of their textures there."""

    view: int
    pose: RigidTransform
    correlation: float


def register_to_view(snapshot: View, views: Sequence[View], number: int) -> Registration:
    """Register a snapshot to `views[number]`."""
    view = views[number]
    for pose in registrations(view.texture, snapshot.texture):  # the likeliest shift may be that of a large figure
        if (match := correlation(view.texture, warp(snapshot.texture, pose))) > _MIN_CORRELATION:
            break
    if match > _SURE_CORRELATION:
        return Registration(number, pose, match)
    # A large figure or a floodlight spoils most of the picture, and a caption matches whatever the camera shows.
    poses = RigidTransform(), pose
    matches = [_partial_correlation(view.texture, warp(snapshot.texture, one)) for one in poses]
    return Registration(number, poses[np.argmax(matches)], min(_SURE_CORRELATION, max(matches)))


def _partial_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The upper quartile of the correlations of tiles. The top and bottom are left out, since captions lie there."""
    rows = slice(len(a) // 7, len(a) - len(a) // 7)
    a, b = a[rows], np.nan_to_num(b[rows])
    both, ours, theirs = block_mean(np.stack([a * b, a * a, b * b]), -(-len(a) // 4))
    return float(np.quantile(both / np.sqrt(ours * theirs + 1e-12), 0.75))


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The correlation of two planes of zero mean, over the pixels where neither is NaN."""
    both = ~np.isnan(a + b)
    a, b = a[both], b[both]
    return float((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum() + 1e-12))


def is_lasting(snapshot: View, beside: Sequence[View]) -> bool:
    """Whether a snapshot shows the same as one of those beside it in time. Noise in the dark does not."""
    return any(register_to_view(snapshot, beside, n).correlation > _MIN_CORRELATION for n in range(len(beside)))


def choose_views(
    snapshots: Sequence[np.ndarray], known: Sequence[np.ndarray] | np.ndarray = ()
) -> tuple[np.ndarray, float]:
    """Choose views among snapshots (3, y, x) of one size, in order of time, such that most lie close to one of them.

    Returns the views, the `known` ones first, and the correlation above which a snapshot is taken to show one. That is
    lower for a scene with little texture, and −1 for one with none.
    """
    snapshots = [*known, *snapshots]
    candidates = [View.of(snapshot) for snapshot in snapshots]
    # The most typical come first, so that the main view is no flash, and not the end of a pan.
    thumbnails = np.stack([block_mean(one.picture[0], 8).ravel() for one in candidates])
    chosen, matches = list(range(len(known))), []
    order = np.argsort(np.abs(thumbnails - np.median(thumbnails, axis=0)).sum(axis=1), kind="stable")
    new = order[order >= len(known)].tolist()
    beside = {n: [candidates[k] for k in (n - 1, n + 1) if len(known) <= k < len(candidates)] for n in new}
    lasting = [n for n in new if is_lasting(candidates[n], beside[n])]
    # Long nights must not decide what the camera shows. In a scene without texture, though, hardly anything lasts.
    for number in lasting if len(lasting) > _LEAST_LASTING * len(new) else new:
        views, shape = [candidates[other] for other in chosen], snapshots[number].shape
        found = [register_to_view(candidates[number], views, view) for view in range(len(views))]
        if found:
            matches.append(max(one.correlation for one in found))
        shifts = (one.pose.distance(shape) for one in found if one.correlation > _MIN_CORRELATION)
        is_new = not any(shift < SAME_VIEW * min(shape[1:]) for shift in shifts)
        if not chosen or (is_new and number in lasting and len(chosen) < MAX_VIEWS):
            chosen.append(number)
    usual = float(np.median(matches or [1.0]))
    if usual < _FEATURELESS_CORRELATION:
        return np.stack(snapshots[: len(known)] or [snapshots[chosen[0]]]), -1.0
    return np.stack([snapshots[number] for number in chosen]), min(_MIN_CORRELATION, usual / 2)


class TemporalMedian(NamedTuple):
    """The median of some seconds of snapshots at each pixel of a view, as high-pass planes. NaN where few reach.

    Half of the snapshots lie between the two `quartiles`, and three quarters between the two `outer` planes.
    `captions` marks the sites (y, x) of burned-in text, in the median or in the view.
    """

    middle: np.ndarray
    quartiles: tuple[np.ndarray, np.ndarray]
    outer: tuple[np.ndarray, np.ndarray]
    captions: np.ndarray


class AlignedFrames:
    """Caches each snapshot's registration, median and foreground.

    A snapshot that differs only by noise from the first of its group is not processed: that one represents it.
    """

    def __init__(self, observation: Observation, views: Sequence[View], min_correlation: float) -> None:
        self._observation, self.schedule = observation, observation.schedule
        self.views, self.min_correlation = views, min_correlation
        self._captions_of = cache(lambda view: caption_mask(views[view].picture[0]))
        self._representatives: dict[int, int] = {}
        self._pictures: dict[int, View] = {}
        self._registrations: dict[tuple[int, int], Registration] = {}
        self._aligned: dict[tuple[int, int], np.ndarray] = {}
        self._foregrounds: dict[tuple[int, int, int], np.ndarray] = {}
        self._medians: dict[tuple[int, int], TemporalMedian] = {}

    def held_by(self, snapshot: int) -> "AlignedFrames":
        """The frames of a period at rest, where this snapshot represents all the others."""
        observation = self._observation._replace(schedule=replace(self.schedule, only=snapshot))
        return AlignedFrames(observation, self.views, self.min_correlation)

    def release_before(self, snapshot: int) -> None:
        """Free what only earlier snapshots than this one need."""
        centre = self.schedule.median_at(snapshot)
        first = self.schedule.group_start(self.schedule.median_window(centre).start)
        self._pictures = {number: picture for number, picture in self._pictures.items() if number >= first}
        self._aligned = {key: picture for key, picture in self._aligned.items() if key[0] >= first}
        self._medians = {key: held for key, held in self._medians.items() if key[0] >= centre}
        self._foregrounds = {key: held for key, held in self._foregrounds.items() if key[2] >= centre}

    def pixels(self, snapshot: int) -> np.ndarray:
        return self._observation.snapshot(snapshot)

    def hour(self, snapshot: int) -> int | None:
        hours = self._observation.hours
        return None if hours is None else int(hours[snapshot - self._observation.first_snapshot])

    def representative(self, snapshot: int) -> int:
        if self.schedule.only is not None:
            return self.schedule.only
        if snapshot not in self._representatives:
            first, smoothed = self.schedule.group_start(snapshot), self._observation.smoothed
            is_like = first != snapshot and not changed_sites(smoothed(snapshot) - smoothed(first)).any()
            self._representatives[snapshot] = first if is_like else snapshot
        return self._representatives[snapshot]

    def picture(self, snapshot: int) -> View:
        if (snapshot := self.representative(snapshot)) not in self._pictures:
            self._pictures[snapshot] = View.of(self.pixels(snapshot))
        return self._pictures[snapshot]

    def registration(self, snapshot: int, view: int) -> Registration:
        if (snapshot := self.representative(snapshot), view) not in self._registrations:
            self._registrations[snapshot, view] = register_to_view(self.picture(snapshot), self.views, view)
        return self._registrations[snapshot, view]

    def best_registration(self, snapshot: int, views: Sequence[int]) -> Registration:
        """The registration to one of these views with the highest correlation, discounted by the size of its shift."""
        shape = self.pixels(snapshot).shape
        found = (self.registration(snapshot, view) for view in views)
        return max(found, key=lambda one: one.correlation * max(0.1, 1 - 2 * one.pose.distance(shape) / min(shape[1:])))

    def aligned(self, snapshot: int, view: int) -> np.ndarray:
        if (snapshot := self.representative(snapshot), view) not in self._aligned:
            pose = self.registration(snapshot, view).pose
            self._aligned[snapshot, view] = warp(self.picture(snapshot).picture, pose)
        return self._aligned[snapshot, view]

    def median(self, centre: int, view: int) -> TemporalMedian:
        """The median of the snapshots around this one that show the view."""
        if (centre, view) not in self._medians:
            around = self.schedule.median_window(centre)
            members = [n for n in around[:: -(-len(around) // _MEDIAN_OF)] if self._shows(n, view)]
            ranked = np.stack([self.aligned(n, view) for n in members or [centre]])
            _sort_rows(ranked.reshape(len(ranked), -1))
            middle, quarter, few = ranked[len(ranked) // 2].copy(), len(ranked) // 4, len(ranked) // 8
            quartiles, outer = ((ranked[k].copy(), ranked[-1 - k].copy()) for k in (quarter, few))
            captions = caption_mask(middle[0]) | self._captions_of(view)
            self._medians[centre, view] = TemporalMedian(middle, quartiles, outer, captions)
        return self._medians[centre, view]

    def foreground(self, snapshot: int, view: int, centre: int) -> np.ndarray:
        """From 0 to 1, how clearly each of the view's sites differs from the median around the snapshot `centre`.

        Only what lies outside a pixel's usual range counts, so leaves and water, which vary all the time, do not.
        """
        if (snapshot := self.representative(snapshot), view, centre) not in self._foregrounds:
            picture, known = self.aligned(snapshot, view), self.median(centre, view)
            excess = range_excess([picture] * 2, known.quartiles, matching_gains(picture, known.middle))
            excess = blur(block_mean(excess), SITE_SIGMA)
            ranked = np.sort(excess[::2, ::2], axis=None)
            noise = np.float32(FAINT + ABOVE_NOISE * ranked[len(ranked) * 3 // 4])
            self._foregrounds[snapshot, view, centre] = np.clip(excess / noise - 1, 0, 1) * ~known.captions
        return self._foregrounds[snapshot, view, centre]

    def passing(self, snapshot: int, view: int) -> np.ndarray:
        """From 0 to 1 for each site: its foreground, if an adjacent snapshot also has foreground nearby."""
        neighbours = [n for n in self.schedule.near(snapshot, 1) if n != snapshot and self._shows(n, view)]
        centre = self.schedule.median_at(snapshot)
        now = self.foreground(snapshot, view, centre)
        if not neighbours or not now.any():
            return np.zeros_like(now)
        then = np.max([self.foreground(n, view, centre) for n in neighbours], axis=0)
        return np.asarray(np.minimum(now, ndimage.maximum_filter(then, min(now.shape) // 4)))

    def _shows(self, snapshot: int, view: int) -> bool:
        return self.registration(snapshot, view).correlation > self.min_correlation


def range_excess(picture: Sequence[np.ndarray], known: Sequence[np.ndarray], gains: np.ndarray) -> np.ndarray:
    """At each pixel, how far one range of values lies outside all that another has within a pixel of that place.

    Each range is its lower and upper planes (3, y, x). `gains` (2, 3) first scales the two.
    """
    return _excess(picture[0], picture[1], known[0], known[1], gains)


@kernel
def matching_gains(picture: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The `gains` that match the contrast and saturation of two pictures. A grey one is so judged by brightness alone.

    The stronger side is scaled down, so that noise is never magnified.
    """
    sums = np.full((2, 3), 1e-3)
    for plane in range(3):
        ours = theirs = 0.0
        for y in range(0, picture.shape[1], 4):
            for x in range(0, picture.shape[2], 4):
                if not np.isnan(picture[0, y, x] + known[0, y, x]):
                    ours, theirs = ours + abs(picture[plane, y, x]), theirs + abs(known[plane, y, x])
        sums[0, plane], sums[1, plane] = sums[0, plane] + ours, sums[1, plane] + theirs
    gains = np.empty((2, 3), np.float32)
    for side in range(2):
        own, other = sums[side], sums[1 - side]
        gains[side, 0] = max(0.5, min(1.0, other[0] / own[0]))
        gains[side, 1] = gains[side, 2] = min(1.0, (other[1] + other[2]) / (own[1] + own[2]))
    return gains


@kernel
def _excess(
    low: np.ndarray, high: np.ndarray, known_low: np.ndarray, known_high: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    _, height, width = low.shape
    excess = np.zeros((height, width), np.float32)
    lowest, highest = np.empty(width, np.float32), np.empty(width, np.float32)
    for plane in range(len(low)):
        gain, known_gain = gains[0, plane], gains[1, plane]
        for y in range(1, height - 1):
            above, here, below = known_low[plane, y - 1], known_low[plane, y], known_low[plane, y + 1]
            for x in range(width):
                lowest[x] = np.minimum(np.minimum(above[x], here[x]), below[x])
            above, here, below = known_high[plane, y - 1], known_high[plane, y], known_high[plane, y + 1]
            for x in range(width):
                highest[x] = np.maximum(np.maximum(above[x], here[x]), below[x])
            least, most, row = low[plane, y, 1:], high[plane, y, 1:], excess[y, 1:]
            for x in range(width - 2):
                floor = np.minimum(np.minimum(lowest[x], lowest[x + 1]), lowest[x + 2])
                ceiling = np.maximum(np.maximum(highest[x], highest[x + 1]), highest[x + 2])
                outside = np.maximum(gain * least[x] - known_gain * ceiling, known_gain * floor - gain * most[x])
                row[x] = np.fmax(row[x], outside)  # so NaN leaves it alone
    return excess


@kernel
def _sort_rows(stack: np.ndarray) -> None:
    """Sort (n, pixels) along its first axis, by a network so that the loops over pixels vectorise.

    Missing values go to both ends alike, and stay missing.
    """
    count, pixels = stack.shape
    batch, fill = np.zeros((count, _SORTED_AT_ONCE), np.float32), np.empty(_SORTED_AT_ONCE, np.float32)
    for start in range(0, pixels, _SORTED_AT_ONCE):
        size, missing = min(_SORTED_AT_ONCE, pixels - start), False
        for number in range(count):
            row, into = stack[number, start:], batch[number]
            for i in range(size):
                into[i] = row[i]
                missing |= np.isnan(row[i])
        fill[:] = np.inf
        for number in range(count if missing else 0):
            for i in range(size):
                value, end = batch[number, i], fill[i]
                batch[number, i], fill[i] = end if np.isnan(value) else value, -end if np.isnan(value) else end
        for sweep in range(count):
            for number in range(sweep % 2, count - 1, 2):
                first, second = batch[number], batch[number + 1]
                for i in range(_SORTED_AT_ONCE):
                    a, b = first[i], second[i]
                    first[i], second[i] = np.minimum(a, b), np.maximum(a, b)
        for number in range(count):
            row, into = batch[number], stack[number, start:]
            for i in range(size):
                into[i] = row[i] if abs(row[i]) < np.float32(np.inf) else np.float32(np.nan)
