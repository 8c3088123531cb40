"""Keys by which a moment of footage finds its likely sources, whatever its crop and speed.

A key holds the coarse look of a picture and where it changes. A source is entered under a key for each of many crops.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from dask_sbc.retrieval.copies.thumbnails import CHANGE_SECONDS, Box, Frames, Thumbnails, picture_box, shrunk

KEY_BYTES = 64
_SIDES = [
    (0.0, 1.0),
    *((low, low + 0.87) for low in (0, 0.065, 0.13)),
    *((n * 0.26 / 3, n * 0.26 / 3 + 0.74) for n in range(4)),
]
CROPS = [Box(*rows, *columns) for rows, columns in product(_SIDES, _SIDES)]
"""Every crop to 70% of each side or more has its edges within 5% of those of one of these. The first is no crop."""
WITH_BARS = len(CROPS)
"""In place of a crop: a whole still picture, in which what looks like bars may be its own plain margins."""
_LOOK_BYTES, _FREQUENCIES = 24, 10
_SOURCE_SECONDS, _QUERY_SECONDS = 0.32, 0.16
_CHANGE = 0.06  # of the picture's contrast: less is noise
_MIN_CONTRAST = 8.0
_QUERY_SIDE, _PICTURE_SIDE = 40, 128  # about as the thumbnails have, or grain would give other keys


class SourceKeys(NamedTuple):
    """Keys (n, KEY_BYTES), and for each its time step and its place in CROPS."""

    keys: np.ndarray
    steps: np.ndarray
    crops: np.ndarray


class QueryKeys(NamedTuple):
    """Keys (n, KEY_BYTES), and for each its time, the box (n, 4) of the frame that it describes and its side."""

    keys: np.ndarray
    times: np.ndarray
    boxes: np.ndarray
    mirrored: np.ndarray


def source_keys(source: Thumbnails, is_still: bool) -> SourceKeys:
    """The keys of a picture, or of a clip's moments at which something changes. Crops are of what lies between bars."""
    pictures, lag = source.pictures[:].astype(np.float32), max(1, round(CHANGE_SECONDS / source.period))
    found = []
    for step in range(0, len(pictures), max(1, round(_SOURCE_SECONDS / source.period))):
        around = pictures[np.clip([step, step - lag // 2, step - lag // 2 + lag], 0, len(pictures) - 1)]
        keys, is_telling = _keys(around, box := picture_box(around[0]), _SIDES, is_still)
        if is_still and box != Box():
            whole, tells = _keys(around, Box(), _SIDES[:1], is_still)
            keys, is_telling = np.concatenate([keys, whole]), np.append(is_telling, tells)
        found.append((keys[is_telling], np.full(is_telling.sum(), step), np.flatnonzero(is_telling)))
    return SourceKeys(*map(np.concatenate, zip(*found, strict=True)))


def query_keys(query: Frames, is_still: bool, mirror: bool) -> QueryKeys:
    height, width = query.pictures.shape[1:]
    scale = min(1, (_PICTURE_SIDE if is_still else _QUERY_SIDE) / min(height, width))
    size, reach = (round(height * scale), round(width * scale)), max(CHANGE_SECONDS, query.period) / 2
    found = [(np.zeros((0, KEY_BYTES), np.uint8), np.zeros(0), np.zeros((0, 4)), np.zeros(0, bool))]
    for frame in range(0, len(query.pictures), max(1, round(_QUERY_SECONDS / query.period))):
        time, box = query.times[frame], picture_box(query.pictures[frame].astype(np.float32))
        around = shrunk(query.at(time + np.array([-reach, 0, reach]), 0.04)[[1, 0, 2]], Box(), size)
        # What looks like bars may be the picture's own, and a source's may not have been seen.
        for part, mirrored in product(dict.fromkeys([box, Box()]), (False, True)[: 1 + mirror]):
            keys, is_telling = _keys(around[..., :: -1 if mirrored else 1], part, _SIDES[:1], is_still)
            if is_telling[0]:
                found.append((keys, np.array([time]), np.array([part]), np.array([mirrored])))
    return QueryKeys(*map(np.concatenate, zip(*found, strict=True)))


def _keys(
    around: np.ndarray, box: Box, sides: list[tuple[float, float]], is_still: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The key of each crop of a box, and whether it tells anything. `around` is a picture, one before and one after."""
    height, width = around.shape[1:]
    rows = _cosines(height, box.top, box.bottom, tuple(sides))
    columns = _cosines(width, box.left, box.right, tuple(sides))
    inside = around[
        0, int(box.top * height) : int(box.bottom * height) + 1, int(box.left * width) : int(box.right * width) + 1
    ]
    middle = inside.mean()
    contrast = max(np.abs(inside - middle).mean(), _MIN_CONTRAST)

    def spectra(plane: np.ndarray) -> np.ndarray:
        table = (rows @ plane @ columns.T).reshape(len(sides), _FREQUENCIES, len(sides), _FREQUENCIES)
        return np.asarray(table.transpose(0, 2, 1, 3).reshape(len(sides) ** 2, -1)[:, _ORDER])

    look = spectra(np.tanh((around[0] - middle) / (2 * contrast)))[:, 1:] * _WHITENING  # so that a logo weighs little
    if is_still:
        parts = [look[:, :KEY_BYTES]]
        is_telling = np.linalg.norm(parts[0], axis=1) > 1e-3
    else:
        change = around[2] - around[1]
        change = np.abs(change - np.median(change[::3, ::3])) / contrast
        moving = spectra(np.sqrt(np.maximum(change - _CHANGE, 0)))
        parts = [look[:, :_LOOK_BYTES], moving[:, 1 : 1 + KEY_BYTES - _LOOK_BYTES]]
        is_telling = moving[:, 0] > 5e-4
    keys = np.hstack([part / (np.linalg.norm(part, axis=1, keepdims=True) + 1e-9) for part in parts])
    return np.asarray(np.clip(128.5 + 160 * keys, 0, 255), np.uint8), is_telling


_RADII = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES))).ravel()
_ORDER = np.argsort(_RADII, kind="stable")
_WHITENING = np.sqrt(_RADII[_ORDER[1:]])


@lru_cache(256)
def _cosines(pixels: int, low: float, high: float, sides: tuple[tuple[float, float], ...]) -> np.ndarray:
    """The cosine transform (sides · frequencies, pixels) of each of these parts of the stretch from `low` to `high`."""
    starts, ends = (low + (high - low) * np.array(sides).T)[:, :, None, None]
    edges = np.clip((np.arange(pixels + 1) / pixels - starts) / (ends - starts), 0, 1)
    integrals = edges * np.sinc(np.arange(_FREQUENCIES)[:, None] * edges)
    return np.asarray(np.diff(integrals).reshape(-1, pixels), np.float32)
