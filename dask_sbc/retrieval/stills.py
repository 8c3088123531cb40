"""Comparing a still picture with video: cells without their motion, and thumbnails by which to find the frame."""

import numpy as np

from dask_sbc.composition.features.video import AT_REST, BRIGHTNESS_PLANE
from dask_sbc.composition.model import MIN_VARIANCE, Encoder, NullModel

_SIDE = 16
_BATCH = 4096


def at_rest(cells: np.ndarray, encoder: Encoder) -> np.ndarray:
    """The descriptors that cells of video would have if nothing in them moved."""
    return encoder.encode(_features_at_rest(cells + 0.5, encoder))


def null_at_rest(null: NullModel, encoder: Encoder) -> NullModel:
    """The null model of such descriptors. Under that of moving footage, any two would be alike for standing still."""
    unmoved = np.delete(np.linalg.inv(encoder.matrix), list(AT_REST), 1) @ np.delete(encoder.matrix, list(AT_REST), 0)
    means = _features_at_rest(null.means + 0.5, encoder) @ encoder.matrix + encoder.offset - 0.5
    return NullModel(null.weights, means, null.variances @ np.square(unmoved) + MIN_VARIANCE)


def _features_at_rest(cells: np.ndarray, encoder: Encoder) -> np.ndarray:
    features: np.ndarray = (cells - encoder.offset) @ np.linalg.inv(encoder.matrix)
    features[..., list(AT_REST)] = list(AT_REST.values())
    return features


def thumbnails(cells: np.ndarray, encoder: Encoder) -> np.ndarray:
    """The brightness of each time step of cells (t, y, x, dimensions) on a small grid, whatever their aspect."""
    down, across = (_pooling(side) for side in cells.shape[1:3])
    pooled = down @ encoder.decode(cells, BRIGHTNESS_PLANE) @ across.T
    return np.asarray(pooled.reshape(len(cells), -1), np.float16)


def _pooling(cells: int) -> np.ndarray:
    """The weights (_SIDE, cells) that average a row of cells over equal stretches."""
    return np.repeat(np.eye(cells), _SIDE, axis=0).reshape(_SIDE, cells, cells).mean(axis=1)


def distances(thumbnail: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The squared distance from a thumbnail to each of the others."""
    batches = (others[start : start + _BATCH].astype(np.float32) - thumbnail for start in range(0, len(others), _BATCH))
    return np.concatenate([np.square(batch).sum(axis=1) for batch in batches])
