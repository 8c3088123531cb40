"""Whether one still picture is a copy of another.

Two takes from one camera share most of their detail, so shared detail is not enough: nothing may differ either.
"""

import numpy as np
from scipy import ndimage

from dask_sbc.composition.features.filters import blur
from dask_sbc.retrieval.copies.aligning import first_fit
from dask_sbc.retrieval.copies.candidates import Candidate
from dask_sbc.retrieval.copies.evidence import detail_bits
from dask_sbc.retrieval.copies.spans import CopiedSpan
from dask_sbc.retrieval.copies.thumbnails import Frames, Thumbnails, shrunk

_TONES = 3  # the degree of the curve from one picture's greys to the other's
_DETAIL, _NEIGHBOURHOOD = 2.0, 2.0
_UNEXPLAINED, _NOISE = 0.1, 3.0
_STAMP_SHARE, _STAMP_REACH, _STAMP_CONTRAST = 0.12, 1 / 3, 30
DUMP = []


def compare_pictures(query: Frames, source: Thumbnails, candidate: Candidate) -> CopiedSpan | None:
    """The copy that a candidate is, if the pictures agree everywhere but under a stamp such as a logo or a caption."""
    if (fit := first_fit(query, source, candidate)) is None:
        return None
    size = source.size
    window = fit.framing.window(size)
    ours = shrunk(query.pictures[0].astype(np.float32), fit.framing.box, size)[window]
    theirs = _in_tones_of(ours, np.asarray(source.pictures[:1][0], np.float32)[window])
    visible = ~_stamp(ours - theirs)
    ours, theirs = (one * visible for one in (ours - blur(ours, _DETAIL), theirs - blur(theirs, _DETAIL)))
    energy, left = blur(np.stack([(ours**2 + theirs**2) / 2, (ours - theirs) ** 2]), _NEIGHBOURHOOD)
    DUMP[:] = ours, theirs, energy, left, visible
    if (left > _UNEXPLAINED * energy + _NOISE).any():
        return None
    bits = detail_bits(ours, theirs)
    return CopiedSpan(candidate.source, candidate.mirrored, 0, 0, 0, 0, fit.framing.shared, fit.framing.source, bits)


def _in_tones_of(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Their picture under the curve of greys that makes most of it ours."""
    terms = np.polynomial.chebyshev.chebvander((theirs.ravel() - theirs.mean()) / (np.ptp(theirs) + 1), _TONES)
    weights = np.ones(len(terms))
    for _ in range(4):
        toned = terms @ np.linalg.lstsq(terms * weights[:, None], ours.ravel() * weights)[0]
        errors = (ours.ravel() - toned) ** 2
        weights = 1 / (1 + errors / (4 * np.median(errors) + 1))
    return np.asarray(toned.reshape(ours.shape), np.float32)


def _stamp(difference: np.ndarray) -> np.ndarray:
    """Where a logo or a caption lies: all strong differences, if they fit a small box in a corner or along the foot."""
    stamp = np.zeros(difference.shape, bool)
    for rows, columns in ndimage.find_objects((np.abs(difference) > _STAMP_CONTRAST).astype(np.uint8)):
        (top, bottom), (left, right) = (
            np.array([part.start, part.stop]) / side for part, side in zip((rows, columns), stamp.shape, strict=True)
        )
        is_in_a_corner = max(min(bottom, 1 - top), min(right, 1 - left)) <= _STAMP_REACH
        is_a_caption = min(bottom, 1 - top) <= _STAMP_REACH / 2 and right - left > 3 * (bottom - top)
        stamp[rows, columns] = (is_in_a_corner or is_a_caption) and (bottom - top) * (right - left) <= _STAMP_SHARE
    return np.asarray(ndimage.maximum_filter(stamp, 4 * _DETAIL + 3))
