"""The copies in a stretch of a query: its keys propose alignments, which are fitted in order of their support."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from dask_sbc.retrieval.copies.aligning import follow
from dask_sbc.retrieval.copies.candidates import Candidate, KeyShard, candidates, nearest
from dask_sbc.retrieval.copies.fingerprints import QueryKeys, query_keys
from dask_sbc.retrieval.copies.pictures import compare_pictures
from dask_sbc.retrieval.copies.spans import CopiedSpan, outdoes, without_rivals
from dask_sbc.retrieval.copies.thumbnails import Frames, Thumbnails

MIN_EVIDENCE = 60.0
"""The bits that a span needs by default. docs/figures.md has what copies and look-alikes reach."""
_NEIGHBOURS = 64
_FAILURES, _FAILURE_SECONDS = 9, 0.8  # so many fruitless fits near a moment end its search, whatever the archive's size
_PICTURE_FAILURES = 12  # a picture has only the one moment
_SAME_SECONDS, _SAME_SHIFT = 1.0, 0.1
_CROWD = 3


class Archive(NamedTuple):
    """Sources as the search sees them. `clocks` (sources, 2) has each one's first time and its period."""

    is_still: bool
    clocks: np.ndarray
    shards: Callable[[], Iterable[KeyShard]]
    thumbnails: Callable[[int], Thumbnails]


class Wanted(NamedTuple):
    """Which copies to find. Unless `every` source is wanted, footage that is held very often gives only some."""

    mirror: bool
    min_evidence: float = MIN_EVIDENCE
    every: bool = True


class Findings(NamedTuple):
    """The copies in a stretch of a query, and whether anything moves in it."""

    spans: list[CopiedSpan]
    moves: bool


def find_copies(query: Frames, archive: Archive, wanted: Wanted, without: Collection[int] = ()) -> Findings:
    """Search all of an archive's sources but those to do `without`."""
    keys, spans = query_keys(query, archive.is_still, wanted.mirror), list[CopiedSpan]()
    moves = bool(len(keys.times))
    while len(keys.times):
        found = nearest(
            keys, archive.shards(), _NEIGHBOURS, len(archive.clocks), {*without, *(s.source for s in spans)}
        )
        spans += (new := _fit_each(query, archive, wanted, candidates(keys, found, archive.clocks)))
        # Where a few sources have filled the neighbours, more may lie behind them.
        crowd = sum(((span.start <= keys.times) & (keys.times <= span.end) for span in new), np.zeros(len(keys.times)))
        keys = QueryKeys(*(part[(crowd >= _CROWD) & wanted.every] for part in keys))
    return Findings(spans, moves)


def _fit_each(query: Frames, archive: Archive, wanted: Wanted, proposed: Iterable[Candidate]) -> list[CopiedSpan]:
    fit, patience = (compare_pictures, _PICTURE_FAILURES) if archive.is_still else (follow, _FAILURES)
    spans: dict[int, list[CopiedSpan]] = {}
    failures: list[Candidate] = []
    for candidate in proposed:
        near = [one for one in failures if abs(one.time - candidate.time) < _FAILURE_SECONDS]
        known = spans.setdefault(candidate.source, [])
        if len(near) >= patience or _is_tried(candidate, near) or _is_explained(candidate, known):
            continue
        span = fit(query.flipped() if candidate.mirrored else query, archive.thumbnails(candidate.source), candidate)
        if span and span.evidence >= wanted.min_evidence and not any(outdoes(one, span) for one in known):
            known.append(span)
        if not _is_explained(candidate, known):
            failures.append(candidate)
    found = [span for known in spans.values() for span in known]
    return found if archive.is_still else without_rivals(found)


def _is_tried(candidate: Candidate, failures: Iterable[Candidate]) -> bool:
    """Whether this place of the source has had its chances. A fit can stray, so it gets a second from another start."""
    same = [
        one
        for one in failures
        if (one.source, one.mirrored) == (candidate.source, candidate.mirrored)
        and abs(one.time - candidate.time) < _SAME_SECONDS / 2
        and abs(one.source_time - candidate.source_time) < _SAME_SECONDS
    ]
    return len(same) > 1 or any(
        one.crop == candidate.crop and abs(one.shift - candidate.shift) < _SAME_SHIFT for one in same
    )


def _is_explained(candidate: Candidate, spans: Iterable[CopiedSpan]) -> bool:
    return any(
        span.start - 0.1 <= candidate.time <= span.end + 0.1
        and abs(span.source_time(candidate.time) - candidate.source_time) < _SAME_SECONDS
        for span in spans
    )
