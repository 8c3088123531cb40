"""An item's snapshots laid over the reference's views: where the camera points, what stays, and what passes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.observation import Observation, are_alike, logarithms
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import NormalizedTexture, Pose, block_mean, log_highpass, registrations, warp
from dask_sbc.jit import kernel

_LOCK, _FEATURELESS = 0.3, 0.15
_MAX_VIEWS = 8
_SAME_VIEW = 0.1
"""A snapshot that lies further from every view than this share of the shorter side makes a new one."""
_MEDIAN_OF, _SORTED_AT_ONCE = 13, 256
_FAINT, _ABOVE_NOISE = 0.05, 4.0
_CAPTION_BAND, _CAPTION_CONTRAST = 0.12, 0.1


class View(NamedTuple):
    """One way in which the camera points: the reliefs (3, y, x) of a snapshot, and its texture."""

    picture: np.ndarray
    texture: NormalizedTexture

    @classmethod
    def of(cls, snapshot: np.ndarray) -> "View":
        picture = np.stack([log_highpass(plane) for plane in logarithms(snapshot, colour=True)])
        return cls(picture, NormalizedTexture.of(picture[0]))


class Sighting(NamedTuple):
    """A snapshot's pose in the view of this number, and the correlation of their textures there."""

    view: int
    pose: Pose
    match: float


def sight(snapshot: View, views: Sequence[View], number: int) -> Sighting:
    view = views[number]
    if view.picture.shape != snapshot.picture.shape:
        return Sighting(number, Pose(), -1.0)  # above no lock, not even a featureless scene's
    for pose in registrations(view.texture, snapshot.texture, (1, 6)):  # the likeliest may be a large figure's shift
        if (match := correlation(view.texture.plane, warp(snapshot.texture.plane, pose))) > _LOCK:
            break
    return Sighting(number, pose, match)


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Of two planes around 0, where both have values."""
    both = ~np.isnan(a + b)
    a, b = a[both], b[both]
    return float((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum() + 1e-12))


def choose_views(snapshots: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """A few of these snapshots (3, y, x), which have one size, such that most lie close to one of them.

    Also the *lock*: the match above which a snapshot is taken to show a view. A scene with little texture gets a
    lower one, and one with none is always taken to be in view.
    """
    candidates = [View.of(snapshot) for snapshot in snapshots]
    # The most typical come first, so that the main view is no flash, and not the end of a pan.
    thumbnails = np.stack([block_mean(one.picture[0], 8).ravel() for one in candidates])
    chosen: list[int] = []
    matches = []
    for number in np.argsort(np.abs(thumbnails - np.median(thumbnails, axis=0)).sum(axis=1), kind="stable").tolist():
        views, shape = [candidates[other] for other in chosen], snapshots[number].shape
        sightings = [sight(candidates[number], views, view) for view in range(len(views))]
        matches += [max(one.match for one in sightings)] if sightings else []
        is_near = (one.match > _LOCK and one.pose.distance(shape) < _SAME_VIEW * min(shape[1:]) for one in sightings)
        if len(chosen) < _MAX_VIEWS and not any(is_near):
            chosen.append(number)
    usual = float(np.median(matches or [1.0]))
    if usual < _FEATURELESS:
        return snapshots[chosen[0]][None], -1.0
    return np.stack([snapshots[number] for number in chosen]), min(_LOCK, usual / 2)


class Still(NamedTuple):
    """What some seconds of snapshots show at each pixel of a view, as reliefs (3, y, x). NaN where few reach.

    `middle` is their median. Half of them lie between the two planes of `usual`, and nearly all within `nearly_all`.
    `captions` marks the sites (y, x) of burned-in text, in it or in the view.
    """

    middle: np.ndarray
    usual: tuple[np.ndarray, np.ndarray]
    nearly_all: tuple[np.ndarray, np.ndarray]
    captions: np.ndarray


class Scenery:
    """Works out what is asked about the snapshots of an observation, and each thing once.

    A snapshot that is like its leader is not worked out at all: the leader stands in for it.
    """

    def __init__(self, observation: Observation, views: Sequence[View], lock: float) -> None:
        self._observation, self.views, self.lock, self.cadence = observation, views, lock, observation.cadence
        self._stand_ins: dict[int, int] = {}
        self._pictures: dict[int, View] = {}
        self._sightings: dict[tuple[int, int], Sighting] = {}
        self._aligned: dict[tuple[int, int], np.ndarray] = {}
        self._foregrounds: dict[tuple[int, int, int], np.ndarray] = {}
        self._stills: dict[tuple[int, int], Still] = {}

    def move_on(self, snapshot: int) -> None:
        """Free what only earlier snapshots than this one need."""
        still = self.cadence.still_at(snapshot)
        first = self.cadence.leader(self.cadence.around(still).start)
        self._pictures = {number: picture for number, picture in self._pictures.items() if number >= first}
        self._aligned = {key: picture for key, picture in self._aligned.items() if key[0] >= first}
        self._stills = {key: held for key, held in self._stills.items() if key[0] >= still}
        self._foregrounds = {key: held for key, held in self._foregrounds.items() if key[2] >= still}

    def pixels(self, snapshot: int) -> np.ndarray:
        return np.asarray(self._observation.snapshots[snapshot - self._observation.first_snapshot])

    def stand_in(self, snapshot: int) -> int:
        if snapshot not in self._stand_ins:
            leader = self.cadence.leader(snapshot)
            is_like = leader != snapshot and are_alike(self.pixels(leader), self.pixels(snapshot))
            self._stand_ins[snapshot] = leader if is_like else snapshot
        return self._stand_ins[snapshot]

    def picture(self, snapshot: int) -> View:
        if (snapshot := self.stand_in(snapshot)) not in self._pictures:
            self._pictures[snapshot] = View.of(self.pixels(snapshot))
        return self._pictures[snapshot]

    def sighting(self, snapshot: int, view: int) -> Sighting:
        if (snapshot := self.stand_in(snapshot), view) not in self._sightings:
            self._sightings[snapshot, view] = sight(self.picture(snapshot), self.views, view)
        return self._sightings[snapshot, view]

    def best_sighting(self, snapshot: int, views: Sequence[int]) -> Sighting:
        """Of the views with these numbers, the one that the snapshot shows most of, and most clearly."""
        shape = self.pixels(snapshot).shape
        sightings = (self.sighting(snapshot, view) for view in views)
        return max(sightings, key=lambda one: one.match * max(0.1, 1 - 2 * one.pose.distance(shape) / min(shape[1:])))

    def aligned(self, snapshot: int, view: int) -> np.ndarray:
        if (snapshot := self.stand_in(snapshot), view) not in self._aligned:
            pose = self.sighting(snapshot, view).pose
            self._aligned[snapshot, view] = np.stack([warp(plane, pose) for plane in self.picture(snapshot).picture])
        return self._aligned[snapshot, view]

    def still(self, still: int, view: int) -> Still:
        """Of the snapshots around this one that show the view."""
        if (still, view) not in self._stills:
            around = self.cadence.around(still)
            members = [n for n in around[:: -(-len(around) // _MEDIAN_OF)] if self.sighting(n, view).match > self.lock]
            ranked = np.stack([self.aligned(n, view) for n in members or [still]])
            _sort_rows(ranked.reshape(len(ranked), -1))
            middle, quarter, few = ranked[len(ranked) // 2].copy(), len(ranked) // 4, len(ranked) // 8
            usual, nearly_all = ((ranked[k].copy(), ranked[-1 - k].copy()) for k in (quarter, few))
            self._stills[still, view] = Still(
                middle, usual, nearly_all, captions(middle[0]) | captions(self.views[view].picture[0])
            )
        return self._stills[still, view]

    def foreground(self, snapshot: int, view: int, still: int) -> np.ndarray:
        """From 0 to 1, how clearly each of the view's sites shows something that the still does not.

        Only what lies outside a pixel's usual range counts, so leaves and water, which vary all the time, do not.
        """
        if (snapshot := self.stand_in(snapshot), view, still) not in self._foregrounds:
            picture, known = self.aligned(snapshot, view), self.still(still, view)
            excess = blur(block_mean(beyond([picture] * 2, known.usual, matching_gains(picture, known.middle))), 0.8)
            noise = np.float32(_FAINT + _ABOVE_NOISE * np.sort(some := excess[::2, ::2].ravel())[len(some) * 3 // 4])
            self._foregrounds[snapshot, view, still] = np.clip(excess / noise - 1, 0, 1) * ~known.captions
        return self._foregrounds[snapshot, view, still]


def captions(highpass: np.ndarray) -> np.ndarray:
    """The sites of what looks like a burned-in clock or name: a long, thin row of strokes at the top or the bottom."""
    strokes = block_mean(np.nan_to_num(np.abs(np.diff(highpass, axis=1, append=highpass[:, -1:]))))
    band, length = max(1, round(_CAPTION_BAND * len(strokes))), max(3, strokes.shape[1] // 8)
    rows = ndimage.uniform_filter1d(strokes, length, axis=1, mode="constant")
    beside = np.pad(rows, [(3, 3), (0, 0)])
    found = (rows > _CAPTION_CONTRAST) & (rows > 1.5 * np.maximum(beside[:-6], beside[6:]))
    found &= ndimage.uniform_filter1d((strokes > _CAPTION_CONTRAST / 2) * 1.0, length, axis=1, mode="constant") > 0.75
    found[band:-band] = False
    return np.asarray(ndimage.maximum_filter(found, (7, length + 5))) if found.any() else found


def beyond(picture: Sequence[np.ndarray], known: Sequence[np.ndarray], gains: np.ndarray) -> np.ndarray:
    """At each pixel, how far one range of reliefs lies outside all that another has within a pixel of that place.

    Each range is its lower and upper planes (3, y, x). `gains` (2, 3) first scales the two.
    """
    excess = np.zeros(picture[0].shape[1:], np.float32)
    _excess(picture[0], picture[1], known[0], known[1], gains, excess)
    return excess


@kernel
def matching_gains(picture: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The `gains` that match the contrast and saturation of two reliefs. A grey one is so judged by brightness alone.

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
        gains[side, 0] = max(0.5, min(1.0, sums[1 - side, 0] / sums[side, 0]))
        gains[side, 1] = gains[side, 2] = min(
            1.0, (sums[1 - side, 1] + sums[1 - side, 2]) / (sums[side, 1] + sums[side, 2])
        )
    return gains


@kernel
def _excess(
    low: np.ndarray,
    high: np.ndarray,
    known_low: np.ndarray,
    known_high: np.ndarray,
    gains: np.ndarray,
    excess: np.ndarray,
) -> None:
    _, height, width = low.shape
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
