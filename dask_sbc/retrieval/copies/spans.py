"""Copied spans: suppressing redundant ones, and joining their parts."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dask_sbc.retrieval.copies.thumbnails import UnitBox

Interval = tuple[float, float]
"""A start and an end, in seconds."""

_MAX_GAP_SECONDS = 1.0  # between two spans that are joined
_SYNC_SECONDS, _DRIFT = 0.25, 0.01  # how far their source times may disagree, and how much more per second of gap
_AS_GOOD = 0.8  # of the stronger span's evidence per second
_TIMING_RESOLUTION = 0.06  # seconds


class CopiedSpan(NamedTuple):
    """From `start` to `end` the query shows this `box` of a source, from `source_start` to `source_end`.

    `content` is the box inside the source's bars, and `evidence` is in bits. A still picture has `end == start`.
    `query_box` and `query_content` are the same two boxes in the query's frame.

    A copy `is_altered` if it differs in more than size and compression, as in tone, a logo or speed. A picture
    `has_patch` if it differs in one corner or along one edge, where a logo looks no different from a passing animal.
    """

    source: int
    mirrored: bool
    start: float
    end: float
    source_start: float
    source_end: float
    box: UnitBox
    content: UnitBox
    evidence: float
    query_box: UnitBox = UnitBox()
    query_content: UnitBox = UnitBox()
    is_altered: bool = False
    has_patch: bool = False

    @property
    def is_still(self) -> bool:
        return self.end == self.start

    @property
    def speed(self) -> float:
        return 1.0 if self.is_still else (self.source_end - self.source_start) / (self.end - self.start)

    def source_time(self, time: float) -> float:
        return self.source_start + self.speed * (time - self.start)

    def over(self, start: float, end: float) -> "CopiedSpan":
        """The same copy, extended or cut to another interval of the query."""
        return self._replace(
            start=start, end=end, source_start=self.source_time(start), source_end=self.source_time(end)
        )

    def clipped(self, query_seconds: float, source_seconds: float) -> "CopiedSpan":
        """The span, cut to the durations of the query and the source."""
        first, last = (self.start + (time - self.source_start) / self.speed for time in (0, source_seconds))
        return self.over(max(self.start, first, 0), min(self.end, last, query_seconds))

    def with_rounded_speed(self) -> "CopiedSpan":
        """Round the speed to 1, if the difference adds up to less than the timing's resolution."""
        gained = (self.speed - 1) * (self.end - self.start)
        if abs(gained) > _TIMING_RESOLUTION:
            return self
        return self._replace(source_start=self.source_start + gained / 2, source_end=self.source_end - gained / 2)


def _shared_seconds(one: Interval, other: Interval) -> float:
    return max(0.0, min(one[1], other[1]) - max(one[0], other[0]))


def suppresses(best: CopiedSpan, rival: CopiedSpan) -> bool:
    """Of two spans of one source, whether `rival` is a weaker match of the same footage, and so redundant.

    Periodic motion nearly matches at each of its cycles, and those matches are suppressed. Footage that the source
    holds twice matches equally well in two disjoint intervals, and both are kept.
    """
    shared = _shared_seconds((best.start, best.end), (rival.start, rival.end))
    if best.evidence < rival.evidence or shared < (rival.end - rival.start) / 2:
        return False
    is_disjoint = not _shared_seconds((best.source_start, best.source_end), (rival.source_start, rival.source_end))
    is_as_good = rival.evidence / (rival.end - rival.start) >= _AS_GOOD * best.evidence / (best.end - best.start)
    return not (is_disjoint and is_as_good)


def suppress_redundant(spans: Iterable[CopiedSpan]) -> list[CopiedSpan]:
    """Non-maximum suppression within each source. The result is sorted by start time."""
    kept: dict[int, list[CopiedSpan]] = {}
    for span in sorted(spans, key=lambda span: (-span.evidence, span)):
        better = kept.setdefault(span.source, [])
        if not any(suppresses(one, span) for one in better):
            better.append(span)
    return sorted((span for better in kept.values() for span in better), key=attrgetter("start", "source"))


def join_spans(spans: Iterable[CopiedSpan], still: Sequence[Interval]) -> list[CopiedSpan]:
    """Join the spans that continue each other. They extend through `still` intervals of the query that they touch."""
    joined: dict[int, list[CopiedSpan]] = {}
    for span in sorted(spans, key=lambda span: (span.start, span)):
        earlier, extent = joined.setdefault(span.source, []), _extended(span, still)
        for place, (one, earlier_extent) in enumerate((one, _extended(one, still)) for one in earlier):
            if extent[0] <= earlier_extent[1] + _MAX_GAP_SECONDS and _continues(one, span):
                earlier[place] = _joined(one, span)
                break
        else:
            earlier.append(span)
    return [span.over(*_extended(span, still)) for spans in joined.values() for span in spans]


def _extended(span: CopiedSpan, still: Sequence[Interval]) -> Interval:
    """The span's interval, extended by the still intervals that it touches."""
    start, end = span.start, span.end
    for first, last in sorted(still):
        end = last if first <= end < last else end
    for first, last in sorted(still, reverse=True):
        start = first if first < start <= last else start
    return start, end


def _continues(first: CopiedSpan, second: CopiedSpan) -> bool:
    """Whether the second span agrees with the first in its time mapping, box and mirroring."""
    tolerance = _SYNC_SECONDS + _DRIFT * max(0, second.start - first.end)
    meeting = second.start, min(first.end, second.end)
    is_in_step = all(abs(first.source_time(time) - second.source_time(time)) <= tolerance for time in meeting)
    return first.mirrored == second.mirrored and is_in_step and np.allclose(first.box, second.box, atol=0.05)


def _joined(first: CopiedSpan, second: CopiedSpan) -> CopiedSpan:
    stronger, last = max(first, second, key=attrgetter("evidence")), max(first, second, key=attrgetter("end"))
    shared = _shared_seconds((first.start, first.end), (second.start, second.end))
    counted_twice = shared * min(span.evidence / (span.end - span.start) for span in (first, second))
    return stronger._replace(
        start=first.start,
        end=last.end,
        source_start=first.source_start,
        source_end=last.source_end,
        evidence=first.evidence + second.evidence - counted_twice,
        is_altered=first.is_altered or second.is_altered,
    )
