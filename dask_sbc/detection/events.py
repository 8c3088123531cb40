"""Events: what rises above the threshold, followed through time, with gaps bridged and flicker dropped."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, count, groupby, repeat
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.filters import apply_hysteresis_threshold

from dask_sbc.detection.schedule import take_around

Step = tuple[int, np.ndarray, np.ndarray | None]
"""A time step's number, its irregularity (y, x), and the cause of each cell if there are several channels."""
_FLICKER_SECONDS, _MISSED_STEPS = 0.2, 8
_BURST_SECONDS, _BURST_FACTOR, _BURST_SHARE = 1.3, 3.0, 0.04
"""A *burst* is a brief rise, such as a bird. A cause that `must_last` is an event only if it lasts this long, reaches
this many times the threshold, or covers this share of the picture."""
_NESTED_SHARE, _NESTED_SLACK_SECONDS, _MOST_RECENT = 0.5, 1.0, 64
_MASK_SHARE = 0.7  # of the threshold


class LinkingRule(NamedTuple):
    """How spots are linked into events. Causes that share a rule can join into one event.

    A *spot* is a connected area of one time step above the share `hysteresis` of the threshold.

    Attributes
    ----------
    faint : bool
        Whether a spot that never reaches the threshold may carry an event on. Such events also merge when nested.
    gap, near
        A spot joins an event whose latest spot lies within so many seconds, and so many cells.
    core : float
        A box leaves out what is below this share of its peak, since pooling spreads a strong spot far.
    """

    hysteresis: float
    faint: bool
    gap: float
    near: int
    core: float = 0.65

    @property
    def gap_between_files(self) -> float:
        """The seconds of footage that may part an event's ends in two files. It may be missed at the edge of each."""
        return 2 * self.gap


MOVING = LinkingRule(0.6, True, 1.5, 12)
STATIONARY = LinkingRule(0.6, True, 8.0, 6)
CAMERA = LinkingRule(0.6, False, 3.0, 2**16)
UNFUSED = LinkingRule(0.85, False, 1.0, 8)
"""For the composition's raw irregularity, where that is the only channel."""
PICTURE = UNFUSED._replace(core=0.3)


class Cause(NamedTuple):
    """A channel or a camera fault. The numbers in a map of causes index a list of these.

    It is noticed only `lag[0]` seconds after it begins, and is lost `lag[1]` seconds before it ends.
    """

    name: str
    rule: LinkingRule
    must_last: bool = False
    lag: tuple[float, float] = (0.0, 0.0)


def defect_mask(irregularity: np.ndarray, threshold: float | np.ndarray) -> np.ndarray:
    """The cells (y, x) of a picture that are above the threshold, and the fainter ones that are connected to those."""
    # Where good parts hardly vary, all of a picture lies near the threshold.
    faint = np.maximum(_MASK_SHARE * threshold, (np.median(irregularity) + threshold) / 2)
    return np.asarray(apply_hysteresis_threshold(irregularity.astype(np.float64), faint, threshold))


def lowest_level(threshold: float, causes: Sequence[Cause]) -> float:
    """Time steps whose peak is no higher than this play no part in any event."""
    return threshold * min(cause.rule.hysteresis if cause.rule.faint else 1 for cause in causes)


MOVEMENT = Cause("movement", MOVING, must_last=True)
"""Any movement, where a rule asks for it."""


class CellEvent(NamedTuple):
    """An event or a spot in cells: its box (axis, (from, until)), and its strongest cell with that cell's cause."""

    box: np.ndarray
    peak: float
    peak_cell: tuple[int, int, int]
    cause: Cause

    @property
    def moments(self) -> list[int]:
        """Its first, peak and last time step."""
        return [int(self.box[0, 0]), self.peak_cell[0], int(self.box[0, 1]) - 1]


class EventTrack:
    """The spots of one event so far. New ones are linked to its `latest` box only, since its whole path may be large.

    Its size does not grow with its length: spots of one strength share a box, and strengths are quantised.
    `strong` holds the first few time steps in which it was above the threshold, and `sure` those that were no burst.
    """

    def __init__(self, spot: CellEvent, is_strong: bool, is_burst: bool, step_seconds: float) -> None:
        self.rule, self.latest, self.first = spot.cause.rule, spot.box, spot.peak_cell[0]
        self.strong = {self.first} if is_strong else set()
        self.sure = set() if is_burst else set(self.strong)
        self.merged_into: EventTrack | None = None
        self._strongest, self._boxes = spot, {spot.peak: spot.box}
        late, early = (int(seconds / step_seconds) for seconds in spot.cause.lag)
        self._extent = self.first - late, self.first + 1 + early

    def absorb(self, other: "EventTrack", enough_steps: float) -> None:
        other.merged_into, self.first = self, min(self.first, other.first)
        self._strongest = max(self._strongest, other._strongest, key=lambda spot: spot.peak)
        self._extent = min(self._extent[0], other._extent[0]), max(self._extent[1], other._extent[1])
        for peak, box in other._boxes.items():
            self._boxes[peak] = _union([box, self._boxes.get(peak, box)])
        for ours, theirs in (self.strong, other.strong), (self.sure, other.sure):
            ours.update(theirs if len(ours) < enough_steps else ())
        end = max(self.latest[0, 1], other.latest[0, 1])
        self.latest = _union([box for box in (self.latest, other.latest) if box[0, 1] == end])

    def event(self, item_steps: int) -> CellEvent:
        box = _union([box for peak, box in self._boxes.items() if peak >= self.rule.core * self._strongest.peak])
        box[0] = max(0, self._extent[0]), min(item_steps, self._extent[1])
        return self._strongest._replace(box=box)


class EventTracker:
    """Follows what rises above a threshold, one time step after another.

    `live` holds the tracks that may go on, and `recent` ended ones that may yet prove to lie within another.
    `item_steps` is the item's length; a stream raises it as it goes.
    """

    def __init__(self, threshold: float, causes: Sequence[Cause], step_seconds: float, item_steps: int) -> None:
        self._causes, self._rules = causes, list(dict.fromkeys(cause.rule for cause in causes))
        self._threshold, self._step_seconds, self.item_steps = threshold, step_seconds, item_steps
        self._flicker_steps = _FLICKER_SECONDS / step_seconds
        self.live: list[EventTrack] = []
        self.recent: list[EventTrack] = []

    def add(self, step: int, irregularity: np.ndarray, causes: np.ndarray | None = None) -> list[EventTrack]:
        """Take in the maps (y, x) of a later time step, and return the events that ended before it."""
        ended = self._end([t for t in self.live if step - t.latest[0, 1] > self._gap_steps(t.rule)])
        if irregularity.max() <= lowest_level(self._threshold, self._causes):
            return ended
        causes = np.zeros(irregularity.shape, np.uint8) if causes is None else causes
        for rule in self._rules:
            for spot, share in self._spots(step, irregularity, causes, rule):
                is_burst = spot.cause.must_last and spot.peak < _BURST_FACTOR * self._threshold and share < _BURST_SHARE
                self._link(EventTrack(spot, spot.peak > self._threshold, is_burst, self._step_seconds))
        self._join_scattering()
        return ended

    def _link(self, new: EventTrack) -> None:
        """Join a new spot's track and all live ones near it into the first of them."""
        near = [one for one in self.live if one.rule == new.rule and _gap(one.latest, new.latest) <= new.rule.near]
        first, *others = *near, new
        for other in others:
            first.absorb(other, self._flicker_steps)
        self.live = [track for track in self.live if track not in near] + [first]

    def _gap_steps(self, rule: LinkingRule) -> int:
        """The longest gap that is bridged. In a slow recording, a stationary object may be missed for a few steps."""
        return max(int(rule.gap / self._step_seconds), _MISSED_STEPS * (rule == STATIONARY))

    def _spots(
        self, step: int, irregularity: np.ndarray, causes: np.ndarray, rule: LinkingRule
    ) -> Iterator[tuple[CellEvent, float]]:
        """Each spot of the causes that have this rule, and the share of the picture that it covers."""
        has_rule = np.array([cause.rule == rule for cause in self._causes])
        above = (irregularity > rule.hysteresis * self._threshold) & has_rule[causes]
        labels, _ = ndimage.label(above)
        areas = ndimage.find_objects(labels)
        for label in np.unique(labels[above if rule.faint else above & (irregularity > self._threshold)]):
            rows, columns = area = areas[label - 1]
            values = np.where(labels[area] == label, irregularity[area], 0)
            y, x = np.add(np.unravel_index(values.argmax(), values.shape), (rows.start, columns.start)).tolist()
            core = np.argwhere(values >= rule.core * values.max()) + np.array([rows.start, columns.start])
            box = np.array([(step, step + 1), *zip(core.min(axis=0), core.max(axis=0) + 1, strict=True)])
            spot = CellEvent(box, float(values.max()), (step, y, x), self._causes[causes[y, x]])
            yield spot, np.count_nonzero(values) / irregularity.size

    def _join_scattering(self) -> None:
        """Merge simultaneous moving events whose paths come close, so that a crowd that scatters is one event."""
        events = [track for track in self.live if track.rule == MOVING and self.is_established(track)]
        for one, other in combinations(events, 2):
            if one.merged_into or other.merged_into:
                continue
            if _gap(self.event(one).box, self.event(other).box) <= 2 * MOVING.near:
                one.absorb(other, self._flicker_steps)
                self.live.remove(other)

    def finish(self) -> list[EventTrack]:
        """End the item, and return the events that were still going on."""
        for track in self.live:
            if track.latest[0, 1] >= self.item_steps - 1:  # cut short, it cannot show that it lasts
                track.sure |= track.strong
        return self._end(self.live)

    def is_established(self, track: EventTrack) -> bool:
        """Whether a track is an event, and no flicker or burst. In a short item, half its length is enough."""
        flicker = min(self._flicker_steps, self.item_steps / 2) - 1e-9
        burst = min(_BURST_SECONDS / self._step_seconds, self.item_steps / 2) - 1e-9
        lasts = len(track.strong) >= flicker and track.latest[0, 1] - track.first >= burst
        return lasts or len(track.sure) >= flicker

    def event(self, track: EventTrack) -> CellEvent:
        return track.event(self.item_steps)

    def _end(self, tracks: list[EventTrack]) -> list[EventTrack]:
        """End these tracks, and return those that are events. One that lies within another is merged into it."""
        if not tracks:
            return []
        self.live = [track for track in self.live if track not in tracks]
        # In the order in which they ran out, which does not depend on whether calm steps were left out.
        events = sorted(filter(self.is_established, tracks), key=lambda t: t.latest[0, 1] + self._gap_steps(t.rule))
        for track in (event for event in events if event.rule.faint):
            track.merged_into = next((other for other in self.recent if self._contains(other, track)), None)
            for other in self.recent if track.merged_into is None else ():
                other.merged_into = track if self._contains(track, other) else None
            self.recent = [one for one in [*self.recent, track] if one.merged_into is None][-_MOST_RECENT:]
        return events

    def _contains(self, outer: EventTrack, inner: EventTrack) -> bool:
        ours, theirs = self.event(outer).box, self.event(inner).box
        slack = _NESTED_SLACK_SECONDS / self._step_seconds
        shared = (np.minimum(ours, theirs)[:, 1] - np.maximum(ours, theirs)[:, 0]).clip(0)
        is_during = shared[0] > 0 and ours[0, 0] - slack <= theirs[0, 0] and theirs[0, 1] <= ours[0, 1] + slack
        # Each cell has one cause, so two channels that see one thing give boxes that lie partly side by side.
        is_simultaneous = np.abs(ours[0] - theirs[0]).max() <= slack
        least = 1 if is_simultaneous else _NESTED_SHARE * np.diff(theirs[1:]).prod()
        return bool(is_during and shared[1:].prod() >= least)


def find_events(
    steps: Iterable[Step],
    threshold: float,
    causes: Sequence[Cause],
    step_seconds: float,
    item_steps: int,
    cuts: Sequence[int] = (),
) -> list[CellEvent]:
    """Events in order of time, from steps in order. Those below the `lowest_level` may be left out.

    Each take is tracked on its own, so no event runs across one of the `cuts` between takes.
    """
    events = []
    for take, own in groupby(steps, lambda step: take_around(step[0], cuts, item_steps)):
        stop = take.stop if take.stop == item_steps else take.stop - 1  # the step before a cut may mix both takes
        tracker = EventTracker(threshold, causes, step_seconds, item_steps)
        tracks = [track for step in own if step[0] < stop for track in tracker.add(*step)] + tracker.finish()
        found = [tracker.event(track) for track in tracks if track.merged_into is None]
        for event in sorted(found, key=lambda event: event.box[:, 0].tolist()):
            event.box[0] = event.box[0].clip(take.start, stop)
            events.append(event)
    return events


def numbered_steps(irregularity: np.ndarray, causes: np.ndarray | None, start: int = 0) -> Iterator[Step]:
    """The time steps of maps (t, y, x) that begin at `start`."""
    return zip(count(start), irregularity, repeat(None) if causes is None else causes)


def _gap(box: np.ndarray, other: np.ndarray) -> int:
    """The cells between two boxes in the picture, along the axis where they lie further apart."""
    return int((np.maximum(box, other)[1:, 0] - np.minimum(box, other)[1:, 1]).max())


def _union(boxes: list[np.ndarray]) -> np.ndarray:
    return np.column_stack([np.min(boxes, axis=0)[:, 0], np.max(boxes, axis=0)[:, 1]])
