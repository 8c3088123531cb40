"""The evidence that aligned pictures are copies: the bits that a source saves, beyond those that a look-alike would.

Every take from one camera shares its background, and different people move alike. So in video only what changes
counts, and it counts against a copy unless the source predicts most of it. Nothing here is learned from the archive,
so what the archive repeats cannot raise the bar.
"""

import numpy as np

from dask_sbc.imaging.filters import blur

_LOOK_ALIKE, _UNRELATED = 0.22, 0.5  # the least share of a change's energy that each leaves unexplained
_NOISE, _CHANGING, _LIGHT = 0.1, 1.0, 9.0  # squared grey levels
_DETAIL, _NEIGHBOURHOOD = 1.0, 1.5
_OVERLAP = 8.0  # pixels and moments that share one independent value, through their blur
_MAX_BITS = 1.5
_GAINS = 0.75, 1.33


def change_bits(ours: np.ndarray, theirs: np.ndarray, lag: int) -> np.ndarray:
    """The evidence from the change between each picture and the one `lag` later. Both are (t, y, x).

    It is (2, t − lag): the bits against a look-alike, and those against unrelated footage.
    """
    changes = [_without_light(one[lag:] - one[:-lag], one[lag:] + one[:-lag]) for one in (ours, theirs)]
    visible = ~_overlaid(ours, theirs, changes)
    ours, theirs = (change * visible for change in changes)
    gain = np.clip(np.sqrt(((ours**2).sum(axis=(1, 2)) + 1) / ((theirs**2).sum(axis=(1, 2)) + 1)), *_GAINS)
    # Two people who walk the same path change the same places. Only the fine detail of the change tells them apart.
    return _bits(*(one - blur(one, _DETAIL) for one in (ours, theirs * gain[:, None, None])))


def detail_bits(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The evidence from the fine detail (y, x) of two still pictures."""
    return float(_bits(ours[None], theirs[None])[0, 0])


def _bits(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each of the planes (t, y, x), the bits saved by predicting ours from theirs, where either has any energy."""
    energy, left = blur(np.stack([(ours**2 + theirs**2) / 2, (ours - theirs) ** 2]), _NEIGHBOURHOOD)
    rivals = np.multiply.outer(np.array([_LOOK_ALIKE, _UNRELATED], np.float32), energy)
    bits = np.clip(0.5 * np.log2((rivals + _NOISE) / (left + _NOISE)), -_MAX_BITS, _MAX_BITS)
    return np.asarray((bits * (energy > _CHANGING)).sum(axis=(2, 3)) / _OVERLAP)


def _without_light(changes: np.ndarray, scenes: np.ndarray) -> np.ndarray:
    """Changes without the part that another exposure of the whole scene explains."""
    weights = 1 / (1 + (changes - changes.mean(axis=(1, 2), keepdims=True)) ** 2 / _LIGHT)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("tyx,tyx->t", values, weights) / weights.sum(axis=(1, 2)))[:, None, None]

    changes, scenes = changes - mean(changes), scenes - mean(scenes)
    return np.asarray(changes - scenes * mean(changes * scenes) / (mean(scenes**2) + 1))


def _overlaid(ours: np.ndarray, theirs: np.ndarray, changes: list[np.ndarray]) -> np.ndarray:
    """Where (y, x) one side shows something else that never changes, such as a logo."""
    difference = (ours - theirs).mean(axis=0)
    differs = np.abs(difference - np.median(difference)) > 12
    fixed = np.minimum(*(np.median(change**2, axis=0) + np.quantile(change**2, 0.8, axis=0) for change in changes)) < 2
    return np.asarray(blur((differs & fixed).astype(np.float32), 1.0) > 0.15)
