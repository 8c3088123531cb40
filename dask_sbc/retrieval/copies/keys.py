"""The keys by which a frame finds its likely sources at any crop and speed, and the candidates that they give.

A key holds low-frequency DCT coefficients of a frame, and in video also of its frame difference. A source is indexed
under one key for each of many crops.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.index import NOT_FOUND, Neighbours
from dask_sbc.retrieval.copies.thumbnails import GreyFrames, UnitBox, content_box, to_thumbnails

KEY_BYTES = 64
SPEED_RANGE = 0.5, 2.0
CHANGE_SECONDS = 0.24
"""The lag of frame differences. Over a shorter one, compression artefacts would outweigh the motion."""
_SIDES = (
    (0.0, 1.0),
    *((low, low + 0.87) for low in (0, 0.065, 0.13)),
    *((n * 0.26 / 3, n * 0.26 / 3 + 0.74) for n in range(4)),
)
_CROPS = [UnitBox(*rows, *columns) for rows, columns in product(_SIDES, _SIDES)]
"""Every crop to 70% of each side or more has its edges within 5% of those of one of these. The first is no crop."""
_WITH_BARS = len(_CROPS)
"""The crop number of a whole still picture with its bars, which may really be plain margins of its content."""
_APPEARANCE_BYTES, _FREQUENCIES = 24, 10
_RADII = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES))).ravel()
_ORDER = np.argsort(_RADII, kind="stable")
_WHITENING = np.sqrt(_RADII[_ORDER[1:]])
_SOURCE_SECONDS, _QUERY_SECONDS = 0.32, 0.16  # between keys
_MIN_CHANGE = 0.06  # of the picture's contrast: less is noise
_MIN_CONTRAST = 8.0
_QUERY_SIDE, _PICTURE_SIDE = 40, 128  # about the thumbnails' size, or grain would give the query other keys
_SUPPORT_SECONDS, _SLACK_SECONDS = 1.0, 0.25
_SPEEDS = np.geomspace(*SPEED_RANGE, 9)


class SourceKeys(NamedTuple):
    """Keys (n, KEY_BYTES), and for each its time step and its index in _CROPS."""

    keys: np.ndarray
    steps: np.ndarray
    crops: np.ndarray


class QueryKeys(NamedTuple):
    """Keys (n, KEY_BYTES), and for each its time, the box (n, 4) that it describes, and whether it is mirrored."""

    keys: np.ndarray
    times: np.ndarray
    boxes: np.ndarray
    mirrored: np.ndarray

    def where(self, mask: np.ndarray) -> "QueryKeys":
        return QueryKeys(*(field[mask] for field in self))


class Candidate(NamedTuple):
    """A possible copy: `box` of the query's frame at `time` resembles a crop of a source's frame at `source_time`."""

    time: float
    box: UnitBox
    mirrored: bool
    source: int
    source_time: float
    crop: int

    @property
    def offset(self) -> float:
        return self.source_time - self.time

    def frame_box(self, source_content: UnitBox) -> UnitBox:
        """Where the query's whole frame lies in the source's, given the box inside the source's bars."""
        crop = UnitBox() if self.crop == _WITH_BARS else source_content.compose(_CROPS[self.crop])
        return crop.compose(self.box.inverse())


def source_keys(thumbnails: np.ndarray, period: float, is_still: bool) -> SourceKeys:
    """The keys of all crops of thumbnails (t, y, x), `period` seconds apart. Video has keys only where it changes."""
    pictures, lag = thumbnails.astype(np.float32), max(1, round(CHANGE_SECONDS / period))
    found = []
    for step in range(0, len(pictures), max(1, round(_SOURCE_SECONDS / period))):
        frames = pictures.take([step, step - lag // 2, step - lag // 2 + lag], axis=0, mode="clip")
        keys, is_valid = _keys(frames, box := content_box(frames[0]), _SIDES, is_still)
        if is_still and box != UnitBox():
            whole, is_whole_valid = _keys(frames, UnitBox(), _SIDES[:1], is_still)
            keys, is_valid = np.concatenate([keys, whole]), np.append(is_valid, is_whole_valid)
        found.append((keys[is_valid], np.full(is_valid.sum(), step), np.flatnonzero(is_valid)))
    return SourceKeys(*map(np.concatenate, zip(*found, strict=True)))


def query_keys(query: GreyFrames, is_still: bool, mirror: bool) -> QueryKeys:
    """The keys of a query's uncropped frames, and with `mirror` of their mirror images."""
    height, width = query.pictures.shape[1:]
    scale = min(1, (_PICTURE_SIDE if is_still else _QUERY_SIDE) / min(height, width))
    size, reach = (round(height * scale), round(width * scale)), max(CHANGE_SECONDS, query.period) / 2
    found = [(np.zeros((0, KEY_BYTES), np.uint8), np.zeros(0), np.zeros((0, 4)), np.zeros(0, bool))]
    for frame in range(0, len(query.pictures), max(1, round(_QUERY_SECONDS / query.period))):
        time, content = query.times[frame], content_box(query.pictures[frame].astype(np.float32))
        frames = to_thumbnails(query.at(time + np.array([-reach, 0, reach]), 0.04)[[1, 0, 2]], UnitBox(), size)
        # The whole frame is tried too: what looks like bars may be content, and a source's bars may have been missed.
        for box, mirrored in product(dict.fromkeys([content, UnitBox()]), (False, True)[: 1 + mirror]):
            keys, is_valid = _keys(frames[..., :: -1 if mirrored else 1], box, _SIDES[:1], is_still)
            if is_valid[0]:
                found.append((keys, np.array([time]), np.array([box]), np.array([mirrored])))
    return QueryKeys(*map(np.concatenate, zip(*found, strict=True)))


def _keys(
    frames: np.ndarray, box: UnitBox, sides: tuple[tuple[float, float], ...], is_still: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The key of each crop of `box`, and whether that crop has any signal. `frames` are (current, earlier, later)."""
    (picture, earlier, later), (height, width) = frames, frames.shape[1:]
    rows, columns = _dct_matrix(height, box.top, box.bottom, sides), _dct_matrix(width, box.left, box.right, sides)
    top, bottom, left, right = np.multiply(box, (height, height, width, width)).astype(int)
    inside = picture[top : bottom + 1, left : right + 1]
    mean = inside.mean()
    contrast = max(np.abs(inside - mean).mean(), _MIN_CONTRAST)

    def spectra(plane: np.ndarray) -> np.ndarray:
        table = (rows @ plane @ columns.T).reshape(len(sides), _FREQUENCIES, len(sides), _FREQUENCIES)
        return np.asarray(table.transpose(0, 2, 1, 3).reshape(len(sides) ** 2, -1)[:, _ORDER])

    appearance = spectra(np.tanh((picture - mean) / (2 * contrast)))[:, 1:] * _WHITENING  # tanh limits a logo's weight
    if is_still:
        parts = [appearance[:, :KEY_BYTES]]
        is_valid = np.linalg.norm(parts[0], axis=1) > 1e-3
    else:
        change = later - earlier
        change = np.abs(change - np.median(change[::3, ::3])) / contrast
        motion = spectra(np.sqrt(np.maximum(change - _MIN_CHANGE, 0)))
        parts = [appearance[:, :_APPEARANCE_BYTES], motion[:, 1 : 1 + KEY_BYTES - _APPEARANCE_BYTES]]
        is_valid = motion[:, 0] > 5e-4
    keys = np.hstack([part / (np.linalg.norm(part, axis=1, keepdims=True) + 1e-9) for part in parts])
    return np.asarray(np.clip(128.5 + 160 * keys, 0, 255), np.uint8), is_valid


@lru_cache(256)
def _dct_matrix(pixels: int, low: float, high: float, sides: tuple[tuple[float, float], ...]) -> np.ndarray:
    """The cosine transforms (sides · frequencies, pixels) of each of the sub-intervals `sides` of [low, high]."""
    starts, ends = (low + (high - low) * np.array(sides).T)[:, :, None, None]
    edges = np.clip((np.arange(pixels + 1) / pixels - starts) / (ends - starts), 0, 1)
    integrals = edges * np.sinc(np.arange(_FREQUENCIES)[:, None] * edges)
    return np.asarray(np.diff(integrals).reshape(-1, pixels), np.float32)


def rank_candidates(query: QueryKeys, found: Neighbours, timings: np.ndarray) -> list[Candidate]:
    """The neighbours of a query's keys, by descending support. `timings` (sources, 2) holds each start and period.

    A neighbour is supported by the neighbours of nearby frames that lie in the same source, where one constant speed
    would put them. Of a key's neighbours at nearly one time of one source, only the nearest is kept.
    """
    distances, is_found = np.sqrt(found.distances, dtype=np.float32), found.distances != NOT_FOUND
    sources, crops, steps, _ = np.moveaxis(found.entries, -1, 0)
    times = timings[sources, 0] + steps * timings[sources, 1]
    farthest = np.where(is_found, distances, 0).max(axis=1, keepdims=True) + 1
    weights = np.where(is_found, (1 - distances / farthest + 0.02) * np.exp(-distances / 100), 0)
    ranked = []
    for row, (time, box, mirrored) in enumerate(zip(*(field.tolist() for field in query[1:]), strict=True)):
        _, firsts = np.unique(sources[row] * 2.0**24 + np.rint(times[row] / _SLACK_SECONDS), return_index=True)
        columns = np.sort(firsts[is_found[row, firsts]])
        near = np.flatnonzero((np.abs(query.times - time) <= _SUPPORT_SECONDS) & (query.mirrored == mirrored))
        supported, supporter = np.nonzero(sources[near].ravel() == sources[row, columns, None])
        frame, neighbour = np.divmod(supporter, sources.shape[1])
        other = near[frame], neighbour
        elapsed = (query.times[other[0]] - time)[:, None] * _SPEEDS
        errors = (times[other] - times[row, columns[supported]])[:, None] - elapsed
        votes = np.zeros((len(columns), len(near), len(_SPEEDS)))
        np.maximum.at(votes, (supported, frame), weights[other][:, None] * (1 - (errors / _SLACK_SECONDS) ** 2))
        support = votes.sum(axis=1).max(axis=1) + 2 * weights[row, columns]
        for value, *entry in zip(support, *(a[row, columns].tolist() for a in (sources, times, crops)), strict=True):
            ranked.append((value, Candidate(time, UnitBox(*box), mirrored, *entry)))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: -pair[0])]
