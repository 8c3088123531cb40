"""Groups of duplicates: how far two items overlap, which belong together, and which members can be deleted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from dask_sbc.retrieval.copies.spans import CopiedSpan, Interval
from dask_sbc.retrieval.copies.thumbnails import UnitBox

_WHOLE, _TRIMMED = 0.9, 0.5  # the fraction of its original that a duplicate, and a trimmed video, must keep
_BOX_ERROR, _END_ERROR_SECONDS = 0.03, 0.4  # the precision of a span's box, as a fraction, and of its two ends
_DATE_ERROR_SECONDS = 2.0  # FAT rounds dates to this
_BITRATE_MARGIN = 1.25  # within this factor, two encodings count as equally good
_WINDOW, _MAX_ROWS = 64, 512
_CODEC_NOISE = 2.0  # the variance that compression adds, in squared grey levels
_REAL_DETAIL = 0.35  # photographs have 0.45 to 1.4 of the lower band's power in the upper; enlarged ones 0.05 to 0.3
_MAX_SCALE = 0.8  # sizes that are closer leave no band in which to look for detail
Group = dict[str, str | None]
"""The members, the best first, each with the kept one that replaces it, or with None if it is kept."""


class Overlap(NamedTuple):
    """The fraction of each of two items that the other holds too, and the strongest span that `item` copies."""

    item: str
    other: str
    share: float
    other_share: float
    span: CopiedSpan

    @property
    def is_whole(self) -> bool:
        """Whether each item holds nearly all of the other."""
        return min(self.share, self.other_share) >= _WHOLE and not self.span.has_patch

    @property
    def trimmed(self) -> tuple[str, str] | None:
        """The names (part, whole) if one item is a trimmed video or a cropped picture of the other, or else None."""
        (less, whole), (more, part) = sorted([(self.share, self.item), (self.other_share, self.other)])
        is_contained = more >= _WHOLE > less and not self.span.has_patch
        return (part, whole) if is_contained and (self.span.is_still or less >= _TRIMMED) else None


def overlaps_of(
    item: str, seconds: float, spans: Iterable[CopiedSpan], sources: Sequence[tuple[str, float]]
) -> Iterator[Overlap]:
    """An item's overlap with each source of its spans. `sources` holds each source's name and duration."""
    by_source = defaultdict(list)
    for span in spans:
        by_source[span.source].append(span)
    for source, shared in by_source.items():
        (other, other_seconds), best = sources[source], max(shared, key=attrgetter("evidence"))
        if best.is_still:
            share, other_share = best.query_box.area / best.query_content.area, best.box.area / best.content.area
        else:
            share = _union_length((span.start, span.end) for span in shared) / seconds
            other_share = _union_length((span.source_start, span.source_end) for span in shared) / other_seconds
        best = best._replace(is_altered=any(span.is_altered for span in shared))
        yield Overlap(item, other, min(1.0, share), min(1.0, other_share), best)


def _union_length(intervals: Iterable[Interval]) -> float:
    """The length of the union of intervals.

    >>> _union_length([(0, 2), (5, 6), (1, 3), (1.5, 2.5)])
    4.0
    """
    total, reached = 0.0, 0.0
    for start, end in sorted(intervals):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def _group_duplicates(pairs: Sequence[Overlap]) -> list[set[str]]:
    """Group the items that are duplicates.

    A trimmed or cropped copy joins the group that contains it, unless several do: an intro lies in several episodes,
    and joins none of them.
    """
    joined, containers = DisjointSet(name for one in pairs for name in one[:2]), defaultdict(set)
    for one in filter(attrgetter("is_whole"), pairs):
        joined.merge(one.item, one.other)
    for part, whole in filter(None, (one.trimmed for one in pairs)):
        containers[joined[part]].add(joined[whole])
    # A trim of a trim has more containers, which have been merged by the time that its turn comes.
    for part in sorted(containers, key=lambda name: (len(containers[name]), name)):
        if len({joined[whole] for whole in containers[part]}) == 1:
            joined.merge(part, min(containers[part]))
    return [names for names in joined.subsets() if len(names) > 1]


def detail_spectrum(grey: np.ndarray) -> np.ndarray:
    """The power spectrum of a picture's horizontal gradient, less codec noise, in even steps from 0 to Nyquist.

    It is about flat for a photograph, and falls off at the original's resolution for an enlarged one. Enlarging by
    repeating pixels leaves edges at all frequencies; that is recognised by itself, and gives zeros.
    """
    height, width = grey.shape  # the middle has no letterbox bars, whose edges would pass for detail
    steps = np.diff(grey[height // 8 : height - height // 8 : -(-height // _MAX_ROWS), width // 4 : -width // 4])
    energy, window = (steps**2).mean(axis=0), np.hanning(_WINDOW)
    if np.minimum(energy[1:], energy[:-1]).sum() <= 0.55 * energy.sum():
        return np.zeros(_WINDOW // 2 + 1)
    rows = np.pad(steps, [(0, 0), (0, -len(energy) % _WINDOW)]).reshape(-1, _WINDOW)
    power = (np.abs(np.fft.rfft(rows * window)) ** 2).mean(axis=0) / (window**2).sum()
    return np.asarray(np.maximum(power - 2 * _CODEC_NOISE, 0))


class Member(NamedTuple):
    """What decides whether a duplicate is worth keeping.

    Attributes
    ----------
    searched_as
        The item that stood for it in the search. Identical files share one.
    size, seconds, fps
        Its height and width, duration and mean frame rate.
    file_bytes, codec, modified
        Of its file; `modified` is a POSIX time. Numbers that are unknown are 0.
    remoteness
        The number of links, bins and snapshot folders in its path.
    features
        What it has of "colour" and "16 bits", and a name for each sound channel and each track of subtitles.
    spectrum, pixel_digest
        The `detail_spectrum` and a hash of its middle frame.
    """

    searched_as: str
    size: tuple[int, int]
    seconds: float
    fps: float
    file_bytes: int
    codec: str
    modified: float
    remoteness: int
    features: frozenset[str]
    spectrum: np.ndarray
    pixel_digest: str

    def is_newer_than(self, other: "Member") -> bool:
        return self.modified > other.modified + _DATE_ERROR_SECONDS

    def has_detail_beyond(self, scale: float) -> bool:
        """Whether it would lose real detail if it were scaled down by this factor."""
        frequencies, step = np.linspace(0, 1, len(self.spectrum), retstep=True)
        lower = self.spectrum[(frequencies > scale / 2 - step) & (frequencies <= scale)]
        upper = self.spectrum[(frequencies > 1.2 * scale) & (frequencies <= 2 * scale + step)]
        return scale <= _MAX_SCALE and bool(upper.mean() > _REAL_DETAIL * lower.mean())

    def seems_enlarged_from(self, smaller: "Member", scale: float) -> bool:
        """Whether its detail ends where that of a sharp smaller copy does. So may that of a soft original."""
        is_cut_off = scale <= _MAX_SCALE and not self.has_detail_beyond(scale) and smaller.has_detail_beyond(0.5)
        return is_cut_off and not smaller.is_newer_than(self)


class _SharedPart(NamedTuple):
    """What one member has in common with another: a `box` of its `content`, for a `time_share` of its duration."""

    member: Member
    box: UnitBox
    content: UnitBox
    time_share: float

    @classmethod
    def of(cls, member: Member, overlap: Overlap) -> "_SharedPart":
        span = overlap.span
        if member.searched_as == overlap.item:
            return cls(member, span.query_box, span.query_content, 1.0 if span.is_still else overlap.share)
        return cls(member, span.box, span.content, 1.0 if span.is_still else overlap.other_share)

    @property
    def area_share(self) -> float:
        return min(1.0, self.box.area / self.content.area)

    @property
    def pixels(self) -> np.ndarray:
        """The height and width of the box."""
        return np.asarray(np.diff(self.box)[::2] * self.member.size)

    def lies_within(self, other: "_SharedPart") -> bool:
        """Whether the shared part is all of this member, so that it has no footage that the other lacks."""
        seconds = self.member.seconds
        is_longer = (seconds - other.member.seconds) * self.member.fps > 1.5
        is_covered = (1 - self.time_share) * seconds <= _END_ERROR_SECONDS and self.area_share >= 1 - _BOX_ERROR
        return is_covered and not is_longer


def _compare(one: Member, other: Member, overlap: Overlap) -> tuple[bool, bool]:
    """Whether `one` seems the better of two copies, and whether all signs agree that it makes the other needless.

    No single sign is safe. An enlarged copy has more pixels, a transcoded one can have more bytes, and copying resets
    dates. Of two that differ in tone, logo, mirroring or speed, nothing says which is the original.
    """
    ours, theirs = _SharedPart.of(one, overlap), _SharedPart.of(other, overlap)
    scale = theirs.pixels / ours.pixels
    is_smaller, is_larger = scale.max() > 1 + _BOX_ERROR, scale.min() < 1 - _BOX_ERROR
    shared_bytes = one.file_bytes * ours.time_share * ours.area_share
    has_more_footage = not ours.lies_within(theirs)
    if not theirs.lies_within(ours) or (ours.content.area < _WHOLE * theirs.content.area and not has_more_footage):
        return False, False
    if is_smaller:
        return has_more_footage or other.seems_enlarged_from(one, 1 / scale[1]), False
    if is_larger and not one.has_detail_beyond(scale[1]):
        return has_more_footage or not (one.seems_enlarged_from(other, scale[1]) or one.is_newer_than(other)), False
    is_better = is_larger or has_more_footage or theirs.content.area < _WHOLE * ours.content.area
    is_better = is_better or (one.codec == other.codec and shared_bytes > _BITRATE_MARGIN * other.file_bytes)
    keeps_quality = _BITRATE_MARGIN * shared_bytes >= other.file_bytes and one.fps > (1 - _BOX_ERROR) * other.fps
    is_safe = keeps_quality and one.features >= other.features and not one.is_newer_than(other)
    return is_better, is_better and is_safe and not overlap.span.is_altered


def _rank_members(members: Mapping[str, Member], overlaps: Mapping[frozenset[str], Sequence[Overlap]]) -> Group:
    """Order a group, and decide what replaces each member. `overlaps` has the one or two directions of each pair.

    Both directions of a pair must agree. Members that were linked only through a third do not replace each other.
    """
    oldest = {one.searched_as: one for one in sorted(members.values(), key=lambda one: -one.modified)}
    losses, replacements = Counter[str](), {(name, name) for name in oldest}  # identical files replace each other
    for pair in permutations(oldest, 2):
        verdicts = [_compare(oldest[pair[0]], oldest[pair[1]], one) for one in overlaps.get(frozenset(pair), ())]
        losses[pair[1]] += any(is_better for is_better, _ in verdicts)
        if verdicts and all(replaces for _, replaces in verdicts):
            replacements.add(pair)

    def order(name: str) -> tuple[int, int, float, int, str]:
        return members[name].remoteness, losses[members[name].searched_as], members[name].modified, len(name), name

    replaced_by: Group = {}
    kept: list[str] = []
    for name in sorted(members, key=order):
        better = (one for one in kept if (members[one].searched_as, members[name].searched_as) in replacements)
        replaced_by[name] = next(better, None)
        if replaced_by[name] is None:
            kept.append(name)
    return replaced_by


def find_groups(overlaps: Iterable[Overlap], members: Mapping[str, Member]) -> tuple[list[Group], list[Overlap]]:
    """The groups of duplicates, and each pair's overlap in the more informative of the directions that were found.

    That is one that saw a difference, then the cropped item's, which locates the crop, and then the larger.
    """

    def preference(one: Overlap) -> tuple[bool, bool, bool, float]:
        is_cropped = one.span.box.area < _WHOLE * one.span.content.area
        return one.span.has_patch, bool(one.is_whole or one.trimmed), is_cropped, one.share + one.other_share

    directions = defaultdict(list)
    for overlap in sorted(overlaps, key=lambda one: (preference(one), one[:2]), reverse=True):
        directions[frozenset(overlap[:2])].append(overlap)
    pairs = [found[0] for found in directions.values()]
    groups = [_rank_members({name: members[name] for name in names}, directions) for names in _group_duplicates(pairs)]
    return sorted(groups, key=list), pairs
