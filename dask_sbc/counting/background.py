"""A fixed camera's empty scene, from frames that are spread over some minutes."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from dask_sbc.counting.foreground import Background, Light
from dask_sbc.imaging.registration import NormalizedTexture, block_mean, register
from dask_sbc.jit import inner, kernel

_CONTRAST, _TOLERANCES = 0.16, (8, 20)  # of the scene's brightness, and within these grey levels
_QUIET, _NOISE = 0.25, 7.0  # a pixel tolerates so many times the difference that this share of the frames stay under
_MIN_GHOST, _GHOST_EDGES, _GHOST_VOTES = 40, 2.0, 3
_MOVED_SHARE, _MOVED_FRAMES, _CHANGED_SHARE = 0.015, 0.4, 0.5
_SAME_VIEW = 0.3


def background_of(frames: Sequence[np.ndarray]) -> Background:
    """The commonest colours of RGB frames of uint8 in one light, without those who stood still in most of them."""
    first = _commonest(np.stack(frames[:: max(1, len(frames) // 9)]), _TOLERANCES[1])
    evened = np.stack([Light.of(frame, first).taken_from(frame) for frame in frames])
    least = int(np.clip(_CONTRAST * np.median(first), *_TOLERANCES))
    picture, seen = _without_ghosts(evened, _commonest(evened, least), least)
    noise = np.where(seen, 0, _quantile(np.stack([_apart(frame, picture) for frame in evened]), _QUIET))
    tolerance = np.maximum(_NOISE * ndimage.uniform_filter(noise.astype(np.float32), 3), least)
    return Background(picture, tolerance.clip(0, 255).astype(np.uint8))


def has_moved(frames: Sequence[np.ndarray], background: Background) -> bool:
    """Whether the frames show different views: many are shifted, or the background is like none of them."""
    some = frames[:: max(1, len(frames) // 12)]
    shifted = np.mean([is_shifted(frame, some[len(some) // 2]) for frame in some])
    evened = (Light.of(frame, background.picture).taken_from(frame) for frame in some)
    changed = np.median([(_apart(frame, background.picture) > _TOLERANCES[1]).mean() for frame in evened])
    return bool(shifted > _MOVED_FRAMES or changed > _CHANGED_SHARE)


def is_shifted(frame: np.ndarray, picture: np.ndarray) -> bool:
    """Whether the camera has turned between two pictures of a scene, by more than it would shake."""
    ours, theirs = _texture(frame), _texture(picture)
    return register(theirs, ours).distance(ours.plane.shape) > _MOVED_SHARE * min(ours.plane.shape)


def is_other_view(picture: np.ndarray, other: np.ndarray) -> bool:
    """Whether two backgrounds of one size have little detail in common, whatever their light."""
    ours, theirs = _texture(picture).plane, _texture(other).plane
    return bool((ours * theirs).sum() < _SAME_VIEW * np.sqrt(np.square(ours).sum() * np.square(theirs).sum()))


def _texture(frame: np.ndarray) -> NormalizedTexture:
    return NormalizedTexture.of(np.log(block_mean(frame[..., 1], 3) + 8))


def _commonest(frames: np.ndarray, within: int) -> np.ndarray:
    """Each pixel's mode. In a crowd the ground shows in fewer than half the frames, and a median would miss it."""
    picture = np.empty(frames.shape[1:], np.uint8)
    _modes(frames, np.uint8(within), picture)
    return picture


@kernel
def _modes(frames: np.ndarray, within: np.uint8, picture: np.ndarray) -> None:
    """The mean of the colours that lie `within` so many levels of the one which is closest to the others."""
    count, width = len(frames), frames.shape[2]
    row, remoteness = np.empty((count, 3, width), np.uint8), np.empty((count, width), np.uint16)
    for y in range(frames.shape[1]):
        for number in range(count):
            for x in range(width):
                for colour in range(3):
                    row[number, colour, x] = frames[number, y, x, colour]
        remoteness[:] = 0
        for number in range(count):
            for other in range(count):
                for x in range(width):
                    remoteness[number, x] += min(_distance(row, number, other, x), within)
        for x in range(width):
            best = red = green = blue = near = 0
            for number in range(count):
                best = number if remoteness[number, x] < remoteness[best, x] else best
            for other in range(count):
                if _distance(row, best, other, x) <= within:
                    red, green, blue = red + row[other, 0, x], green + row[other, 1, x], blue + row[other, 2, x]
                    near += 1
            for colour, total in enumerate((red, green, blue)):
                picture[y, x, colour] = total / near + 0.5


@inner
def _distance(row: np.ndarray, one: int, other: int, x: int) -> np.uint8:
    most = np.uint8(0)
    for colour in range(3):
        ours, theirs = row[one, colour, x], row[other, colour, x]
        most = max(most, np.uint8(max(ours, theirs) - min(ours, theirs)))
    return most


def _quantile(planes: np.ndarray, share: float) -> np.ndarray:
    """Of planes of uint8, found bit by bit, which is many times as fast as sorting."""
    level = np.zeros(planes.shape[1:], np.uint8)
    for bit in 128, 64, 32, 16, 8, 4, 2, 1:
        level += np.uint8(bit) * ((planes < level + bit).sum(axis=0, dtype=np.uint8) <= int(share * len(planes)))
    return level


def _apart(frame: np.ndarray, picture: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(np.maximum(frame, picture) - np.minimum(frame, picture), -1, 0)
    return np.asarray(np.maximum(np.maximum(red, green), blue))


def _without_ghosts(frames: np.ndarray, picture: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The picture with what lies behind those who stood still, and where that is.

    Where such a one has left, a frame differs from the picture by a ghost: a patch whose outline is an edge in the
    picture, and none in the frame.
    """
    edges, shows_ground = _edges(picture), np.zeros(frames.shape[:3], bool)
    for frame, ghosts in zip(frames, shows_ground, strict=True):
        differs = _grown(~_grown(_apart(frame, picture) <= least))
        patches, count = ndimage.label(differs)
        outline = differs & _grown(~differs)
        theirs, ours = (np.bincount(patches[outline], one[outline], count + 1) for one in (edges, _edges(frame)))
        is_ghost = (theirs > _GHOST_EDGES * ours) & (np.bincount(patches[differs], None, count + 1) >= _MIN_GHOST)
        if is_ghost.any():
            ghosts[:] = _grown(_grown(is_ghost[patches]))
    votes = shows_ground.sum(axis=0)
    seen, mended = votes >= _GHOST_VOTES, picture.copy()
    ranked = np.sort(np.where(shows_ground[:, seen, None], frames[:, seen], 255), axis=0)
    mended[seen] = ranked[votes[seen] // 2, np.arange(seen.sum())]
    return mended, seen


def _grown(mask: np.ndarray) -> np.ndarray:
    """Dilated by a square of three pixels, in a tenth of SciPy's time."""
    padded = np.pad(mask, 1)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    return np.asarray(rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:])


def _edges(picture: np.ndarray) -> np.ndarray:
    edges = np.zeros(picture.shape[:2], np.uint8)
    edges[1:-1, 1:-1] = np.maximum(
        _apart(picture[2:, 1:-1], picture[:-2, 1:-1]), _apart(picture[1:-1, 2:], picture[1:-1, :-2])
    )
    return edges
