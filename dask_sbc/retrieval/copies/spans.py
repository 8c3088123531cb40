"""Copied spans: where they end, which of several rivals count, and joining those that were found in parts."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dask_sbc.retrieval.copies.thumbnails import Box

Stretch = tuple[float, float]
"""A start and an end, in seconds."""

_STILL_BITS = 0.01  # so that a copy goes on through moments in which neither side changes
_BRIDGED_SECONDS, _SLIP_SECONDS, _DRIFT = 1.0, 0.25, 0.01
_AS_GOOD = 0.8
_UNSEEN_SECONDS = 0.06


class CopiedSpan(NamedTuple):
    """From `start` to `end` the query shows this `box` of a source, from `source_start` to `source_end`.

    `picture` is what lies between the source's bars, and `evidence` is in bits. A still picture lasts no time.
    """

    source: int
    mirrored: bool
    start: float
    end: float
    source_start: float
    source_end: float
    box: Box
    picture: Box
    evidence: float

    @property
    def is_still(self) -> bool:
        return self.end == self.start

    @property
    def speed(self) -> float:
        return 1.0 if self.is_still else (self.source_end - self.source_start) / (self.end - self.start)

    def source_time(self, time: float) -> float:
        return self.source_start + self.speed * (time - self.start)

    def over(self, start: float, end: float) -> "CopiedSpan":
        """The same copy, over another stretch of the query."""
        return self._replace(
            start=start, end=end, source_start=self.source_time(start), source_end=self.source_time(end)
        )

    def within(self, query_seconds: float, source_seconds: float) -> "CopiedSpan":
        """The part that both items have."""
        first, last = (self.start + (time - self.source_start) / self.speed for time in (0, source_seconds))
        return self.over(max(self.start, first, 0), min(self.end, last, query_seconds))

    def at_plain_speed(self) -> "CopiedSpan":
        """At a speed of exactly 1, if the span is too short to tell its own speed from that."""
        gained = (self.speed - 1) * (self.end - self.start)
        if abs(gained) > _UNSEEN_SECONDS:
            return self
        return self._replace(source_start=self.source_start + gained / 2, source_end=self.source_end - gained / 2)


def best_run(bits: np.ndarray) -> tuple[int, int, float]:
    """The start, stop and sum of the consecutive moments that have the most evidence.

    >>> best_run(np.array([-9, 9, 9, -1, 9, 0, -50, 1]))
    (1, 6, 26.0)
    """
    sums = np.append(0, np.cumsum(bits + _STILL_BITS))
    stop = int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax()) + 1
    first = int(sums[:stop].argmin())
    return first, stop, float(bits[first:stop].sum())


def shared_seconds(one: Stretch, other: Stretch) -> float:
    return max(0.0, min(one[1], other[1]) - max(one[0], other[0]))


def outdoes(best: CopiedSpan, rival: CopiedSpan) -> bool:
    """Whether a span makes a weaker one in the same source needless.

    A repeated movement nearly matches at each of its cycles. Footage that the source holds twice matches as well at
    both places, and those are apart.
    """
    shared = shared_seconds((best.start, best.end), (rival.start, rival.end))
    if best.source != rival.source or best.evidence < rival.evidence or shared < (rival.end - rival.start) / 2:
        return False
    is_apart = not shared_seconds((best.source_start, best.source_end), (rival.source_start, rival.source_end))
    is_as_good = rival.evidence / (rival.end - rival.start) >= _AS_GOOD * best.evidence / (best.end - best.start)
    return not (is_apart and is_as_good)


def without_rivals(spans: Iterable[CopiedSpan]) -> list[CopiedSpan]:
    kept: dict[int, list[CopiedSpan]] = {}
    for span in sorted(spans, key=lambda span: (-span.evidence, span)):
        better = kept.setdefault(span.source, [])
        if not any(outdoes(one, span) for one in better):
            better.append(span)
    return sorted((span for better in kept.values() for span in better), key=attrgetter("start", "source"))


def join_spans(spans: Iterable[CopiedSpan], still: Sequence[Stretch] = ()) -> list[CopiedSpan]:
    """Make one span of the parts of each copy. It goes on through a `still` stretch of the query that it reaches."""
    joined: dict[int, list[CopiedSpan]] = {}
    for span in sorted(spans, key=lambda span: (span.start, span)):
        earlier, reach = joined.setdefault(span.source, []), _through(span, still)
        for place, (one, its_reach) in enumerate((one, _through(one, still)) for one in earlier):
            if reach[0] <= its_reach[1] + _BRIDGED_SECONDS and _continues(one, span):
                earlier[place] = _joined(one, span)
                break
        else:
            earlier.append(span)
    return [span.over(*_through(span, still)) for spans in joined.values() for span in spans]


def _through(span: CopiedSpan, still: Sequence[Stretch]) -> Stretch:
    start, end = span.start, span.end
    for first, last in sorted(still):
        end = last if first <= end < last else end
    for first, last in sorted(still, reverse=True):
        start = first if first < start <= last else start
    return start, end


def _continues(first: CopiedSpan, second: CopiedSpan) -> bool:
    """Whether the second lies where the first would have led."""
    slip = _SLIP_SECONDS + _DRIFT * max(0, second.start - first.end)
    meeting = second.start, min(first.end, second.end)
    is_in_step = all(abs(first.source_time(time) - second.source_time(time)) <= slip for time in meeting)
    return first.mirrored == second.mirrored and is_in_step and np.allclose(first.box, second.box, atol=0.05)


def _joined(first: CopiedSpan, second: CopiedSpan) -> CopiedSpan:
    stronger, last = max(first, second, key=attrgetter("evidence")), max(first, second, key=attrgetter("end"))
    shared = shared_seconds((first.start, first.end), (second.start, second.end))
    counted_twice = shared * min(span.evidence / (span.end - span.start) for span in (first, second))
    return stronger._replace(
        start=first.start,
        end=last.end,
        source_start=first.source_start,
        source_end=last.source_end,
        evidence=first.evidence + second.evidence - counted_twice,
    )
