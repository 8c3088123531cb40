"""The evidence that aligned thumbnails are copies: the bits that the source saves beyond what a look-alike would.

All takes from one camera share their background, and different people move alike. So in video only the frame
differences count, and they count against a copy unless the source predicts most of their energy. Nothing is learned
from the archive, so the evidence does not depend on what else the archive holds.
"""

import numpy as np
from scipy import ndimage

from dask_sbc.imaging.filters import blur, dilate

_LOOK_ALIKE, _UNRELATED = 0.22, 0.5  # the least fraction of the energy that each leaves unexplained
_NOISE, _MIN_ENERGY, _EXPOSURE_VARIANCE = 0.1, 1.0, 9.0  # squared grey levels
_HIGHPASS_SIGMA, _POOLING_SIGMA = 1.0, 1.5
_SAMPLES_PER_VALUE = 8.0  # the blur makes about so many samples in space and time depend on one value
_MAX_BITS = 1.5
_GAIN_RANGE = 0.75, 1.33
_END_RESIDUAL = 8.0  # times the median
_STILL_BITS = 0.01  # so that a copy continues through frames in which neither side changes

_PICTURE_SIGMA = 2.0
_PICTURE_RESIDUAL, _PICTURE_NOISE = 0.15, 5.0
_TONE_KNOTS = 9
_OVERLAY_AREA, _OVERLAY_MARGIN, _OVERLAY_CONTRAST = 0.12, 1 / 3, 30
_LETTER_RADIUS = 4  # joins the letters of a caption


def video_evidence(query: np.ndarray, source: np.ndarray, lag: int) -> np.ndarray:
    """The evidence of a copy in each frame difference of two aligned clips.

    Parameters
    ----------
    query, source : (t, y, x) ndarray of float32
        Thumbnails in grey levels.
    lag : int
        The number of frames between the two of a difference.

    Returns
    -------
    (2, t − lag) ndarray
        The bits in favour of a copy: against a look-alike, and against unrelated footage.

    Examples
    --------
    >>> clip, other = np.random.default_rng(0).uniform(0, 255, (2, 4, 32, 32)).astype(np.float32)
    >>> bool((video_evidence(clip, clip, 1) > 0).all()), bool((video_evidence(clip, other, 1) < 0).all())
    (True, True)
    """
    changes = [_remove_exposure(clip[lag:] - clip[:-lag], clip[lag:] + clip[:-lag]) for clip in (query, source)]
    visible = ~_static_overlay(query, source, changes)
    query, source = (change * visible for change in changes)
    gain = np.clip(np.sqrt(((query**2).sum(axis=(1, 2)) + 1) / ((source**2).sum(axis=(1, 2)) + 1)), *_GAIN_RANGE)
    # Two people who walk the same path change the same pixels. Only the high frequencies tell them apart.
    return _saved_bits(*(change - blur(change, _HIGHPASS_SIGMA) for change in (query, source * gain[:, None, None])))


def picture_evidence(query: np.ndarray, source: np.ndarray) -> tuple[float, bool] | None:
    """The evidence in bits that two aligned pictures (y, x) are copies, and whether a patch had to be left out.

    Two shots from one camera share most of their detail, so shared detail alone is not enough. Returns None if they
    differ anywhere but in their tone curve, and in one patch where a logo or caption would lie.
    """
    source = _match_tones(source, query)
    details = [picture - blur(picture, _PICTURE_SIGMA) for picture in (query, source)]
    for has_patch in False, True:
        ours, theirs = np.multiply(details, ~_picture_overlay(query - source) if has_patch else True)
        energy, residual = _local_energies(ours, theirs, _PICTURE_SIGMA)
        if (residual <= _PICTURE_RESIDUAL * energy + _PICTURE_NOISE).all():
            return float(_saved_bits(ours[None], theirs[None])[0, 0]), has_patch
    return None


def agreeing_frames(query: np.ndarray, source: np.ndarray, lag: int) -> tuple[int, int]:
    """The first and last of the aligned frames (t, y, x) that agree, when up to `lag` + 1 may be dropped at each end.

    Where both clips cut away from shared footage, the frame differences across the cut are alike, although the frames
    after it are not. So those at the ends are compared directly, and must fit about as well as the rest.
    """
    errors = query - source
    errors -= np.median(errors, axis=0)
    residuals = errors.var(axis=(1, 2))
    fitting = np.flatnonzero(residuals <= _END_RESIDUAL * np.median(residuals) + _MIN_ENERGY)
    return min(int(fitting[0]), lag + 1), max(int(fitting[-1]), len(errors) - lag - 2)


def best_run(bits: np.ndarray) -> tuple[int, int, float]:
    """The start, stop and sum of the consecutive frames with most evidence: the maximum subarray.

    >>> best_run(np.array([-9, 9, 9, -1, 9, 0, -50, 1]))
    (1, 6, 26.0)
    """
    sums = np.append(0, np.cumsum(bits + _STILL_BITS))
    stop = int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax()) + 1
    first = int(sums[:stop].argmin())
    return first, stop, float(bits[first:stop].sum())


def best_prefix(bits: np.ndarray) -> int:
    """The length of the prefix with most evidence.

    >>> best_prefix(np.array([-1, 5, -2, -9, 3])), best_prefix(np.array([-1, 0]))
    (2, 0)
    """
    return int(np.append(0, np.cumsum(bits)).argmax())


def _local_energies(query: np.ndarray, source: np.ndarray, sigma: float) -> np.ndarray:
    """The mean energy of the two signals, and the energy of their difference, pooled around each pixel."""
    return blur(np.stack([(query**2 + source**2) / 2, (query - source) ** 2]), sigma)


def _saved_bits(query: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The bits (2, t) saved by predicting the planes (t, y, x) from the source, and not from either alternative."""
    energy, residual = _local_energies(query, source, _POOLING_SIGMA)
    alternatives = np.multiply.outer(np.array([_LOOK_ALIKE, _UNRELATED], np.float32), energy)
    bits = np.clip(0.5 * np.log2((alternatives + _NOISE) / (residual + _NOISE)), -_MAX_BITS, _MAX_BITS)
    return np.asarray((bits * (energy > _MIN_ENERGY)).sum(axis=(2, 3)) / _SAMPLES_PER_VALUE)


def _remove_exposure(changes: np.ndarray, scenes: np.ndarray) -> np.ndarray:
    """Subtract from frame differences what a global change of gain and offset explains, by robust regression."""
    weights = 1 / (1 + (changes - changes.mean(axis=(1, 2), keepdims=True)) ** 2 / _EXPOSURE_VARIANCE)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("tyx,tyx->t", values, weights) / weights.sum(axis=(1, 2)))[:, None, None]

    changes, scenes = changes - mean(changes), scenes - mean(scenes)
    return np.asarray(changes - scenes * mean(changes * scenes) / (mean(scenes**2) + 1))


def _static_overlay(query: np.ndarray, source: np.ndarray, changes: list[np.ndarray]) -> np.ndarray:
    """The mask (y, x) where the clips differ and one of them never changes, as under a logo."""
    difference = (query - source).mean(axis=0)
    differs = np.abs(difference - np.median(difference)) > 12
    fixed = np.minimum(*(np.median(change**2, axis=0) + np.quantile(change**2, 0.8, axis=0) for change in changes)) < 2
    return np.asarray(blur((differs & fixed).astype(np.float32), 1.0) > 0.15)


def _match_tones(picture: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Map a picture's grey levels to the target's, by a robust piecewise-linear fit that allows for clipping."""
    greys = (picture.reshape(-1, 1) - picture.min()) / (np.ptp(picture) + 1) * (_TONE_KNOTS - 1)
    terms = np.maximum(1 - np.abs(greys - np.arange(_TONE_KNOTS, dtype=np.float32)), 0)
    weights = np.ones(len(terms), np.float32)
    for _ in range(4):
        weighted = terms.T * weights
        toned = terms @ np.linalg.lstsq(weighted @ terms, weighted @ target.ravel())[0]
        errors = (target.ravel() - toned) ** 2
        weights = 1 / (1 + errors / (4 * np.median(errors) + 1))
    return np.asarray(toned.reshape(target.shape), np.float32)


def _picture_overlay(difference: np.ndarray) -> np.ndarray:
    """The mask of a logo or caption: the largest strong difference, if it is small and in a corner or on an edge."""
    mask = np.zeros(difference.shape, bool)
    is_strong = np.abs(difference) > _OVERLAY_CONTRAST
    labels, count = ndimage.label(dilate(is_strong, _LETTER_RADIUS))
    if count:
        largest = np.bincount(labels[is_strong]).argmax()
        rows, columns = ndimage.find_objects(labels * is_strong)[largest - 1]
        top, bottom, left, right = [rows.start, rows.stop, columns.start, columns.stop] / np.repeat(mask.shape, 2)
        is_in_a_corner = max(min(bottom, 1 - top), min(right, 1 - left)) <= _OVERLAY_MARGIN
        is_a_caption = min(bottom, 1 - top) <= _OVERLAY_MARGIN / 2 and right - left > 3 * (bottom - top)
        mask[rows, columns] = (is_in_a_corner or is_a_caption) and (bottom - top) * (right - left) <= _OVERLAY_AREA
    return dilate(mask, int(2 * _PICTURE_SIGMA) + 1)
