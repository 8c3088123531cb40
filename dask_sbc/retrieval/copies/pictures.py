"""Whether one still picture is a copy of another.

Two takes from one camera share most of their detail, so shared detail is not enough: nothing may differ either.
"""

import numpy as np
from scipy import ndimage

from dask_sbc.imaging.filters import blur
from dask_sbc.retrieval.copies.aligning import first_fit
from dask_sbc.retrieval.copies.candidates import Candidate
from dask_sbc.retrieval.copies.evidence import detail_bits
from dask_sbc.retrieval.copies.spans import CopiedSpan
from dask_sbc.retrieval.copies.thumbnails import Frames, Thumbnails, shrunk

_KNOTS = 9  # of the curve from one picture's greys to the other's, which may clip
_DETAIL, _NEIGHBOURHOOD = 2.0, 2.0
_UNEXPLAINED, _NOISE = 0.15, 5.0
_STAMP_SHARE, _STAMP_REACH, _STAMP_CONTRAST = 0.12, 1 / 3, 30
_LETTER_GAP = 9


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
    if (left > _UNEXPLAINED * energy + _NOISE).any():
        return None
    bits = detail_bits(ours, theirs)
    return CopiedSpan(candidate.source, candidate.mirrored, 0, 0, 0, 0, fit.framing.shared, fit.framing.source, bits)


def _in_tones_of(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Their picture under the curve of greys that makes most of it ours."""
    greys = (theirs.reshape(-1, 1) - theirs.min()) / (np.ptp(theirs) + 1) * (_KNOTS - 1)
    terms = np.maximum(1 - np.abs(greys - np.arange(_KNOTS, dtype=np.float32)), 0)
    weights = np.ones(len(terms), np.float32)
    for _ in range(4):
        weighted = terms.T * weights
        toned = terms @ np.linalg.lstsq(weighted @ terms, weighted @ ours.ravel())[0]
        errors = (ours.ravel() - toned) ** 2
        weights = 1 / (1 + errors / (4 * np.median(errors) + 1))
    return np.asarray(toned.reshape(ours.shape), np.float32)


def _stamp(difference: np.ndarray) -> np.ndarray:
    """Where a logo or a caption lies: the largest strong difference, if it is small and in a corner or on an edge."""
    stamp = np.zeros(difference.shape, bool)
    is_strong = np.abs(difference) > _STAMP_CONTRAST
    patches, count = ndimage.label(ndimage.maximum_filter(is_strong, _LETTER_GAP))
    if count:
        largest = np.bincount(patches[is_strong]).argmax()
        rows, columns = ndimage.find_objects(patches * is_strong)[largest - 1]
        top, bottom, left, right = [rows.start, rows.stop, columns.start, columns.stop] / np.repeat(stamp.shape, 2)
        is_in_a_corner = max(min(bottom, 1 - top), min(right, 1 - left)) <= _STAMP_REACH
        is_a_caption = min(bottom, 1 - top) <= _STAMP_REACH / 2 and right - left > 3 * (bottom - top)
        stamp[rows, columns] = (is_in_a_corner or is_a_caption) and (bottom - top) * (right - left) <= _STAMP_SHARE
    return np.asarray(ndimage.maximum_filter(stamp, 4 * _DETAIL + 3))
