"""How much two items share, and the groups of those that share nearly all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from dask_sbc.retrieval.copies.spans import CopiedSpan, Stretch

_WHOLE, _TRIMMED = 0.9, 0.5


class Overlap(NamedTuple):
    """The share of each of two items that is in both, and the strongest span of `item` that is copied from `other`."""

    item: str
    other: str
    share: float
    other_share: float
    span: CopiedSpan

    @property
    def is_whole(self) -> bool:
        """Whether each is the other from start to end."""
        return self.span.is_still or min(self.share, self.other_share) >= _WHOLE

    @property
    def trimmed(self) -> tuple[str, str] | None:
        """The shorter and the longer, if the one is nothing but a large part of the other."""
        (less, longer), (more, shorter) = sorted([(self.share, self.item), (self.other_share, self.other)])
        return (shorter, longer) if not self.is_whole and more >= _WHOLE and less >= _TRIMMED else None

    @property
    def is_cropped(self) -> bool:
        return self.span.box.area < _WHOLE * self.span.picture.area


def overlaps_of(
    item: str, seconds: float, spans: Iterable[CopiedSpan], sources: Sequence[tuple[str, float]]
) -> Iterator[Overlap]:
    """What an item of so many seconds shares with each source of its spans. `sources` has their names and seconds."""
    by_source = defaultdict(list)
    for span in spans:
        by_source[span.source].append(span)
    for source, shared in by_source.items():
        (other, other_seconds), best = sources[source], max(shared, key=attrgetter("evidence"))
        if best.is_still:
            yield Overlap(item, other, 1.0, min(1.0, best.box.area / best.picture.area), best)
        else:
            ours = _covered((span.start, span.end) for span in shared)
            theirs = _covered((span.source_start, span.source_end) for span in shared)
            yield Overlap(item, other, min(1.0, ours / seconds), min(1.0, theirs / other_seconds), best)


def _covered(stretches: Iterable[Stretch]) -> float:
    """The seconds that lie in any of the stretches.

    >>> _covered([(0, 2), (5, 6), (1, 3), (1.5, 2.5)])
    4.0
    """
    total, reached = 0.0, 0.0
    for start, end in sorted(stretches):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def one_for_each_pair(overlaps: Iterable[Overlap]) -> list[Overlap]:
    """Of a pair's two sides, the one that shares the more. That of a cropped item says where the crop lies."""
    pairs: dict[frozenset[str], Overlap] = {}
    for one in sorted(overlaps, key=lambda one: (not (one.is_whole or one.trimmed), not one.is_cropped, -one.share - one.other_share, one[:2])):
        pairs.setdefault(frozenset((one.item, one.other)), one)
    return list(pairs.values())


def group_duplicates(pairs: Sequence[Overlap], pixels: Mapping[str, int]) -> list[list[str]]:
    """The groups of duplicates among items with so many `pixels`. In each, cropped, trimmed and small items come last.

    A trimmed copy joins what it was cut from. An intro lies in several episodes, and joins none of them.
    """
    joined, holders = DisjointSet(pixels), defaultdict(set)
    for one in filter(attrgetter("is_whole"), pairs):
        joined.merge(one.item, one.other)
    trimmed = [one.trimmed for one in pairs if one.trimmed]
    for shorter, longer in trimmed:
        holders[joined[shorter]].add(joined[longer])
    # A part of a part has more holders, which by its turn have been joined.
    for shorter in sorted(holders, key=lambda name: (len(holders[name]), name)):
        if len({joined[longer] for longer in holders[shorter]}) == 1:
            joined.merge(shorter, min(holders[shorter]))
    lesser = {shorter for shorter, _ in trimmed} | {one.item for one in pairs if one.is_cropped and one.is_whole}
    groups = (names for names in joined.subsets() if len(names) > 1)
    return sorted(sorted(names, key=lambda name: (name in lesser, -pixels[name], name)) for names in groups)
