"""Events: what rises above the threshold, followed through time, with gaps bridged and flicker dropped."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.channels import CHANNELS
from dask_sbc.detection.faults import FAULTS
from dask_sbc.detection.takes import take_around

PICTURE_CHANNELS = ("composition", "pretrained", "place")
CAUSES = (*CHANNELS, *FAULTS, *PICTURE_CHANNELS)
FIRST_OF_PICTURES = len(CHANNELS) + len(FAULTS)
_FLICKER_SECONDS = 0.2
_BURST_SECONDS, _BURST_FACTOR, _BURST_SHARE = 1.3, 3.0, 0.04
"""A few quick steps, or a bird, are commonplace. So speed or direction must last, unless it is this many
times the threshold, or covers this share of the picture."""
_NESTED_SHARE, _NESTED_SLACK_SECONDS, _MOST_RECENT = 0.5, 1.0, 64
_APART_SECONDS = 60.0  # far more than any event bridges, or reaches beyond its spots


class Family(NamedTuple):
    """Causes whose spots may join into one event, and how they are followed.

    A spot is what stays above the share `skirt` of the threshold. It joins an event whose latest spot lies within
    `gap` seconds and `near` cells. With `faint`, so does one that never reaches the threshold. The cause is noticed
    only `lag[0]` seconds after it begins, and lost `lag[1]` before it ends. A box leaves out what is below the share
    `core` of its peak, since pooling spreads a strong spot far.
    """

    causes: range
    skirt: float
    faint: bool
    gap: float
    near: int
    lag: tuple[float, float] = (0.0, 0.0)
    core: float = 0.65


_RAW = Family(range(1), 0.85, False, 1.0, 8)
"""For a reference whose only channel is the composition's raw score."""
_STILL, _FAULT = CAUSES.index("still"), len(CHANNELS)
_MOVING = Family(range(_STILL), 0.6, True, 1.5, 12)
_STAYING = Family(range(_STILL, _FAULT), 0.6, True, 8.0, 2, lag=(4.6, 3.0))
_CAMERA = Family(range(_FAULT, FIRST_OF_PICTURES), 0.6, False, 3.0, 2**16)
_PICTURE = _RAW._replace(causes=range(FIRST_OF_PICTURES, len(CAUSES)), core=0.3)
LONGEST_LAG = max(_STAYING.lag)


def lowest_level(threshold: float, has_channels: bool) -> float:
    """Time steps whose peak is no higher than this play no part in any event."""
    return threshold * (_MOVING.skirt if has_channels else 1)


class Track(NamedTuple):
    """A box (axis, (from, until)) of cells, and the strongest cell in it, with its number in CAUSES."""

    box: np.ndarray
    peak: float
    peak_cell: tuple[int, int, int]
    cause: int = 0

    @property
    def moments(self) -> list[int]:
        """Its first, peak and last time step."""
        return [int(self.box[0, 0]), self.peak_cell[0], int(self.box[0, 1]) - 1]


class Trail:
    """The spots of one event so far. Only its latest place attracts more, or a long path would swallow the picture.

    Its size does not grow with its length: spots of one strength share a box, and strengths are quantised.
    `strong` holds the first few time steps in which it was above the threshold, and `sure` those that were no burst.
    """

    def __init__(self, spot: Track, family: Family, strong: set[int], sure: set[int]) -> None:
        self.family, self.latest, self.first, self.strong, self.sure = family, spot.box, spot.peak_cell[0], strong, sure
        self.merged_into: Trail | None = None
        self._strongest, self._boxes = spot, {spot.peak: spot.box}

    def absorb(self, other: "Trail", enough_steps: float) -> None:
        other.merged_into, self.first = self, min(self.first, other.first)
        self._strongest = max(self._strongest, other._strongest, key=lambda spot: spot.peak)
        for peak, box in other._boxes.items():
            self._boxes[peak] = _union([box, self._boxes.get(peak, box)])
        for ours, theirs in (self.strong, other.strong), (self.sure, other.sure):
            ours.update(theirs if len(ours) < enough_steps else ())
        end = max(self.latest[0, 1], other.latest[0, 1])
        self.latest = _union([box for box in (self.latest, other.latest) if box[0, 1] == end])

    def is_near(self, spot: Track) -> bool:
        return _gap(self.latest, spot.box) <= self.family.near

    def track(self, step_seconds: float, item_steps: int) -> Track:
        box = _union([box for peak, box in self._boxes.items() if peak >= self.family.core * self._strongest.peak])
        late, early = (int(seconds / step_seconds) for seconds in self.family.lag)
        box[0] = max(0, self.first - late), min(item_steps, self.latest[0, 1] + early)
        return self._strongest._replace(box=box)


class Tracker:
    """Follows what rises above a threshold, one time step after another.

    `live` holds the trails that may go on, and `recent` ended ones that may yet prove to lie within another.
    `item_steps` is the item's length; a stream raises it as it goes.
    """

    def __init__(self, threshold: float, step_seconds: float, item_steps: int) -> None:
        self._threshold, self._step_seconds, self.item_steps = threshold, step_seconds, item_steps
        self._flicker_steps = _FLICKER_SECONDS / step_seconds
        self.live: list[Trail] = []
        self.recent: list[Trail] = []

    def add(self, step: int, irregularity: np.ndarray, causes: np.ndarray | None = None) -> list[Trail]:
        """Take in the maps (y, x) of a later time step, and return the events that ended before it."""
        ended = self._end([t for t in self.live if (step - t.latest[0, 1]) * self._step_seconds > t.family.gap])
        if irregularity.max() <= lowest_level(self._threshold, causes is not None):
            return ended
        for family in [_RAW] if causes is None else [_MOVING, _STAYING, _CAMERA, _PICTURE]:
            for spot, share in _spots(step, irregularity, causes, family, self._threshold):
                is_burst = CAUSES[spot.cause] in ("speed", "direction") and spot.peak < _BURST_FACTOR * self._threshold
                is_burst &= share < _BURST_SHARE
                strong = {step} if spot.peak > self._threshold else set()
                new = Trail(spot, family, strong, set() if is_burst else set(strong))
                first, *others = [
                    *(trail for trail in self.live if trail.family is family and trail.is_near(spot)),
                    new,
                ]
                for other in others:
                    first.absorb(other, self._flicker_steps)
                self.live = [*(trail for trail in self.live if trail is not first and trail not in others), first]
        self._join_scattering()
        return ended

    def _join_scattering(self) -> None:
        """Moving events that go on together on paths that come close are one, as is a crowd that scatters."""
        events = [trail for trail in self.live if trail.family is _MOVING and self.is_established(trail)]
        for one, other in combinations(events, 2):
            if (
                not (one.merged_into or other.merged_into)
                and _gap(self.track(one).box, self.track(other).box) <= 2 * _MOVING.near
            ):
                one.absorb(other, self._flicker_steps)
                self.live.remove(other)

    def finish(self) -> list[Trail]:
        """End the item, and return the events that were still going on."""
        for trail in self.live:
            if trail.latest[0, 1] >= self.item_steps - 1:  # cut short, it cannot show that it lasts
                trail.sure |= trail.strong
        return self._end(self.live)

    def is_established(self, trail: Trail) -> bool:
        """Whether a trail is an event, and no flicker or burst. A short item asks for less."""
        flicker, burst = (
            min(steps, self.item_steps / 2) - 1e-9
            for steps in (self._flicker_steps, _BURST_SECONDS / self._step_seconds)
        )
        return len(trail.sure) >= flicker or (
            len(trail.strong) >= flicker and trail.latest[0, 1] - trail.first >= burst
        )

    def track(self, trail: Trail) -> Track:
        return trail.track(self._step_seconds, self.item_steps)

    def _end(self, trails: list[Trail]) -> list[Trail]:
        """An event that lies within another is merged into it. The latest that have ended are kept to compare."""
        if not trails:
            return []
        self.live = [trail for trail in self.live if trail not in trails]
        # In the order in which they ran out, which does not depend on whether calm steps were left out.
        events = sorted(
            filter(self.is_established, trails), key=lambda t: t.latest[0, 1] + int(t.family.gap / self._step_seconds)
        )
        for trail in (event for event in events if event.family in (_MOVING, _STAYING)):
            trail.merged_into = next((other for other in self.recent if self._holds(other, trail)), None)
            for other in self.recent if trail.merged_into is None else ():
                other.merged_into = trail if self._holds(trail, other) else None
            self.recent = [one for one in [*self.recent, trail] if one.merged_into is None][-_MOST_RECENT:]
        return events

    def _holds(self, outer: Trail, inner: Trail) -> bool:
        ours, theirs = self.track(outer).box, self.track(inner).box
        slack = _NESTED_SLACK_SECONDS / self._step_seconds
        shared = (np.minimum(ours, theirs)[:, 1] - np.maximum(ours, theirs)[:, 0]).clip(0)
        is_during = shared[0] > 0 and ours[0, 0] - slack <= theirs[0, 0] and theirs[0, 1] <= ours[0, 1] + slack
        return bool(is_during and shared[1:].prod() >= _NESTED_SHARE * np.diff(theirs[1:]).prod())


def find_events(
    steps: Iterable[tuple[int, np.ndarray, np.ndarray | None]], threshold: float, step_seconds: float, item_steps: int
) -> list[Track]:
    """Events in order of time, from (time step, irregularity, causes) in order. Calm steps may be left out."""
    tracker = Tracker(threshold, step_seconds, item_steps)
    trails = [trail for step in steps for trail in tracker.add(*step)] + tracker.finish()
    tracks = (tracker.track(trail) for trail in trails if trail.merged_into is None)
    return sorted(tracks, key=lambda track: track.box[:, 0].tolist())


def find_events_in_takes(
    steps: Iterable[tuple[int, np.ndarray, np.ndarray | None]],
    threshold: float,
    step_seconds: float,
    item_steps: int,
    cuts: Sequence[int],
) -> list[Track]:
    """As `find_events`, with each event inside one take. The takes are laid far apart for it, and put back."""
    apart = round(_APART_SECONDS / step_seconds) + 1
    mixed, starts = set(cuts), [cut + apart * number for number, cut in enumerate(cuts, 1)]
    # The step before a cut may hold frames of both takes.
    spread = ((t + apart * bisect_right(cuts, t), values, causes) for t, values, causes in steps if t + 1 not in mixed)
    tracks = []
    for track in find_events(spread, threshold, step_seconds, item_steps + apart * len(cuts)):
        peak, y, x = track.peak_cell
        offset, box = apart * bisect_right(starts, peak), track.box.copy()
        take = take_around(peak - offset, cuts, item_steps)
        box[0] = np.clip(box[0] - offset, take.start, take.stop - (take.stop in mixed))
        tracks.append(track._replace(box=box, peak_cell=(peak - offset, y, x)))
    return tracks


def _spots(
    step: int, irregularity: np.ndarray, causes: np.ndarray | None, family: Family, threshold: float
) -> Iterator[tuple[Track, float]]:
    """Each spot, and the share of the picture that it covers."""
    above = irregularity > family.skirt * threshold
    if causes is not None:
        above &= (causes >= family.causes.start) & (causes < family.causes.stop)
    labels, count = ndimage.label(above)
    areas = ndimage.find_objects(labels)
    for label in range(1, count + 1) if family.faint else np.unique(labels[above & (irregularity > threshold)]):
        rows, columns = area = areas[label - 1]
        values = np.where(labels[area] == label, irregularity[area], 0)
        y, x = np.add(np.unravel_index(values.argmax(), values.shape), (rows.start, columns.start)).tolist()
        core = np.argwhere(values >= family.core * values.max()) + np.array([rows.start, columns.start])
        box = np.array([(step, step + 1), *zip(core.min(axis=0), core.max(axis=0) + 1, strict=True)])
        yield (
            Track(box, float(values.max()), (step, y, x), 0 if causes is None else int(causes[y, x])),
            np.count_nonzero(values) / irregularity.size,
        )


def _gap(box: np.ndarray, other: np.ndarray) -> int:
    """The cells between two boxes in the picture, along the axis where they lie further apart."""
    return int((np.maximum(box, other)[1:, 0] - np.minimum(box, other)[1:, 1]).max())


def _union(boxes: list[np.ndarray]) -> np.ndarray:
    return np.column_stack([np.min(boxes, axis=0)[:, 0], np.max(boxes, axis=0)[:, 1]])
