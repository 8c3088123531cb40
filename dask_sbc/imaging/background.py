"""Background subtraction for a fixed camera. Frames and pictures are RGB (y, x, 3) of uint8."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.imaging.filters import dilate
from dask_sbc.imaging.registration import RigidTransform, normalized_texture, register, warp
from dask_sbc.imaging.resampling import block_mean, resize
from dask_sbc.jit import inner, kernel

OFF, UNSURE, ON, STRONG = range(4)
"""A pixel's class: background, possible shadow, foreground, and foreground that differs by twice the tolerance."""
_GAIN_BLOCKS, _GAIN_STRIDE = (7, 9), 6
_BLACK = 8.0  # added to both sides of a ratio, since the ratios of dark pixels are mostly noise
_DARKEST_SHADOW, _SHADOW_TINT = np.float32(0.55), np.float32(0.09)
_CONTRAST, _TOLERANCES = 0.16, (8, 20)  # the least tolerance is this share of the median level, within these limits
_NOISE_QUANTILE, _NOISE_FACTOR = 0.25, 7.0
_MIN_GHOST_AREA, _GHOST_EDGE_RATIO, _GHOST_VOTES = 40, 2.0, 3
_MAX_SHIFT, _MAX_SHIFTED_FRAMES, _MAX_CHANGED_PIXELS = 0.015, 0.4, 0.5  # shares of the side, frames and pixels
_MIN_VIEW_CORRELATION, _REDUCED, _UNCHANGED = 0.3, 3, 0.002
_STEADY_PIXELS, _MAX_SHAKE = 0.4, 0.08  # the latter is a share of the side


class Background(NamedTuple):
    """The empty scene, and the colour distance (y, x) from it that each pixel tolerates as noise.

    The frames of a camera that `shakes` must be `aligned` to it.
    """

    picture: np.ndarray
    tolerance: np.ndarray
    shakes: bool = False

    @classmethod
    def estimate(cls, frames: Sequence[np.ndarray]) -> "Background":
        """Take each pixel's mode under a common illumination, and remove objects that stood still in most frames."""
        middle = frames[len(frames) // 2]
        poses = [_pose(frame, middle) for frame in frames[:: max(1, len(frames) // 12)]]
        if shakes := bool(np.quantile([pose.distance(middle.shape[:2]) for pose in poses], 0.75) > _STEADY_PIXELS):
            frames = [cls(middle, middle, True).aligned(frame) for frame in frames]
        rough = _temporal_mode(np.stack(frames[:: max(1, len(frames) // 9)]), _TOLERANCES[1])
        relit = np.stack([_relight(frame, rough) for frame in frames])
        least = int(np.clip(_CONTRAST * np.median(rough), *_TOLERANCES))
        picture, is_repaired = _remove_ghosts(relit, _temporal_mode(relit, least), least)
        noise = temporal_quantile(np.stack([colour_distance(frame, picture) for frame in relit]), _NOISE_QUANTILE)
        noise = ndimage.uniform_filter(np.where(is_repaired, 0, noise).astype(np.float32), 3)
        return cls(picture, np.maximum(_NOISE_FACTOR * noise, least).clip(0, 255).astype(np.uint8), shakes)

    def aligned(self, frame: np.ndarray) -> np.ndarray:
        """Register a frame to the background. A frame that has moved by more than a shake is returned unchanged."""
        pose = _pose(frame, self.picture) if self.shakes else RigidTransform()
        if not 0 < pose.distance(frame.shape[:2]) <= _MAX_SHAKE * min(frame.shape[:2]):
            return frame
        planes = warp(frame.transpose(2, 0, 1), pose, fill=self.picture.transpose(2, 0, 1).astype(np.float32))
        return (planes.transpose(1, 2, 0) + 0.5).astype(np.uint8, order="C")

    def moves_in(self, frames: Sequence[np.ndarray]) -> bool:
        """Whether many of the frames are shifted against each other, or most differ from the background."""
        sample, picture = list(map(self.aligned, frames[:: max(1, len(frames) // 12)])), self.picture
        shifted = np.mean([is_shifted(frame, sample[len(sample) // 2]) for frame in sample])
        changed = [(colour_distance(_relight(frame, picture), picture) > _TOLERANCES[1]).mean() for frame in sample]
        return bool(shifted > _MAX_SHIFTED_FRAMES or np.median(changed) > _MAX_CHANGED_PIXELS)

    def classify(self, frame: np.ndarray) -> np.ndarray:
        """The class (y, x) of each pixel, whatever the illumination.

        A pixel that is only darker may be a shadow or a grey coat, so it is UNSURE.
        """
        return _classify(np.ascontiguousarray(frame), self.picture, self.tolerance, *_illumination(frame, self.picture))


def colour_distance(frame: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """The largest absolute difference (y, x) among the three colours."""
    red, green, blue = np.moveaxis(np.maximum(frame, picture) - np.minimum(frame, picture), -1, 0)
    return np.maximum(np.maximum(red, green), blue)


def temporal_quantile(stack: np.ndarray, share: float) -> np.ndarray:
    """A quantile along the first axis of up to 255 arrays of uint8. Bisection is many times as fast as sorting.

    >>> temporal_quantile(np.uint8([[9, 0], [1, 7], [4, 8]]), 0.5)
    array([4, 7], dtype=uint8)
    """
    level = np.zeros(stack.shape[1:], np.uint8)
    for bit in 128, 64, 32, 16, 8, 4, 2, 1:
        level += np.uint8(bit) * ((stack < level + bit).sum(axis=0, dtype=np.uint8) <= int(share * len(stack)))
    return level


def interior_blobs(mask: np.ndarray, margin: int) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """The box and the cropped mask of each 8-connected component that stays `margin` pixels from every edge."""
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    for number, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        if min(rows.start, columns.start, len(mask) - rows.stop, mask.shape[1] - columns.stop) >= margin:
            yield (rows, columns), labels[rows, columns] == number


def is_shifted(frame: np.ndarray, picture: np.ndarray) -> bool:
    """Whether the camera has turned between two aligned pictures of a scene."""
    return _pose(frame, picture).distance(frame.shape[:2]) > _MAX_SHIFT * min(frame.shape[:2])


def _pose(frame: np.ndarray, picture: np.ndarray) -> RigidTransform:
    fixed, moving = _reduced(picture), _reduced(frame)
    change = moving - fixed
    if np.median(np.abs(change - np.median(change))) < _UNCHANGED:  # on a plain ground, it would follow a figure
        return RigidTransform()
    y, x, turn = register(normalized_texture(fixed), normalized_texture(moving))
    return RigidTransform(_REDUCED * y, _REDUCED * x, turn)


def is_other_view(picture: np.ndarray, other: np.ndarray) -> bool:
    """Whether the textures of two backgrounds of one size are uncorrelated, whatever their illumination."""
    a, b = (normalized_texture(_reduced(one)) for one in (picture, other))
    return bool((a * b).sum() < _MIN_VIEW_CORRELATION * np.sqrt(np.square(a).sum() * np.square(b).sum()))


def _reduced(frame: np.ndarray) -> np.ndarray:
    return np.log(block_mean(frame[..., 1], _REDUCED) + _BLACK)


def _illumination(frame: np.ndarray, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much brighter a frame is than a picture, as the product of gains for colours (3,) and for pixels (y, x)."""
    ratios = np.divide(*(one[::_GAIN_STRIDE, ::_GAIN_STRIDE] + np.float32(_BLACK) for one in (frame, picture)))
    colour_gains = _medians(ratios[::2, ::2].reshape(-1, 3).T)
    brightness = ratios @ (1 / (3 * colour_gains))
    rows, columns = np.minimum(_GAIN_BLOCKS, brightness.shape)
    height, width = len(brightness) // rows, brightness.shape[1] // columns
    blocks = brightness[: rows * height, : columns * width].reshape(rows, height, columns, width)
    # An object can fill a block, but seldom most of nine.
    gains = ndimage.median_filter(_medians(blocks.swapaxes(1, 2).reshape(rows, columns, -1)), 3, mode="mirror")
    return colour_gains, resize(gains, frame.shape[:2])


def _medians(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.sort(values)[..., values.shape[-1] // 2])


def _relight(frame: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """The frame as it would look under the picture's illumination."""
    return _remove_gains(np.ascontiguousarray(frame), *_illumination(frame, picture))


@kernel
def _remove_gains(frame: np.ndarray, colour_gains: np.ndarray, gains: np.ndarray) -> np.ndarray:
    relit, black, offset = np.empty_like(frame), np.float32(_BLACK), np.float32(_BLACK - 0.5)
    for y in range(len(gains)):
        row, result = frame[y].ravel(), relit[y].ravel()
        for x in range(gains.shape[1]):
            for c in range(3):
                level = (np.float32(row[3 * x + c]) + black) / (gains[y, x] * colour_gains[c]) - offset
                result[3 * x + c] = np.uint8(min(max(level, np.float32(0)), np.float32(255)))
    return relit


@kernel
def _classify(
    frame: np.ndarray, picture: np.ndarray, tolerance: np.ndarray, colour_gains: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    classes = np.empty_like(tolerance)
    red_gain, green_gain, blue_gain = colour_gains[0], colour_gains[1], colour_gains[2]
    for y in range(len(classes)):
        seen, empty = frame[y].ravel(), picture[y].ravel()
        for x in range(classes.shape[1]):
            gain = gains[y, x]
            r, g, b = np.float32(seen[3 * x]), np.float32(seen[3 * x + 1]), np.float32(seen[3 * x + 2])
            red, green = _amplify(empty[3 * x], red_gain * gain), _amplify(empty[3 * x + 1], green_gain * gain)
            blue = _amplify(empty[3 * x + 2], blue_gain * gain)
            distance = max(abs(r - red), abs(g - green), abs(b - blue))
            limit = np.float32(tolerance[y, x]) * min(max(green_gain * gain, np.float32(0.7)), np.float32(1.5))
            shade = (r + g + b) / (red + green + blue + np.float32(1))
            tint = max(abs(r - shade * red), abs(g - shade * green), abs(b - shade * blue))
            is_darker = (shade > _DARKEST_SHADOW) & (shade < np.float32(1))
            is_shadow = is_darker & (tint < _SHADOW_TINT * shade * max(red, green, blue))
            strength = STRONG if distance > limit + limit else ON
            classes[y, x] = OFF if distance <= limit else UNSURE if is_shadow else strength
    return classes


@inner
def _amplify(level: np.uint8, gain: np.float32) -> np.float32:
    return min((np.float32(level) + np.float32(_BLACK)) * gain - np.float32(_BLACK), np.float32(255))


@kernel
def _temporal_mode(frames: np.ndarray, tolerance: int) -> np.ndarray:
    """Each pixel's mode: the mean of the colours within `tolerance` of the one that is closest to all the others.

    In a crowd the ground shows in fewer than half the frames, and a median would miss it.
    """
    count, height, width, _ = frames.shape
    picture, limit = np.empty((height, width, 3), np.uint8), np.uint8(tolerance)
    row, distances = np.empty((count, 3, width), np.uint8), np.empty((count, width), np.uint16)
    for y in range(height):
        for number in range(count):
            for x in range(width):
                for colour in range(3):
                    row[number, colour, x] = frames[number, y, x, colour]
        distances[:] = 0
        for number in range(count):
            for other in range(count):
                for x in range(width):
                    distances[number, x] += min(_pixel_distance(row, number, other, x), limit)
        for x in range(width):
            best = red = green = blue = near = 0
            for number in range(count):
                best = number if distances[number, x] < distances[best, x] else best
            for other in range(count):
                if _pixel_distance(row, best, other, x) <= limit:
                    red, green, blue = red + row[other, 0, x], green + row[other, 1, x], blue + row[other, 2, x]
                    near += 1
            for colour, total in enumerate((red, green, blue)):
                picture[y, x, colour] = total / near + 0.5
    return picture


@inner
def _pixel_distance(row: np.ndarray, one: int, other: int, x: int) -> np.uint8:
    largest = np.uint8(0)
    for colour in range(3):
        a, b = row[one, colour, x], row[other, colour, x]
        largest = max(largest, np.uint8(max(a, b) - min(a, b)))
    return largest


def _remove_ghosts(frames: np.ndarray, picture: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Replace objects in the picture by the ground behind them. Returns the result, and a mask of the replaced pixels.

    Once such an object has left, a frame differs from the picture by a ghost: a patch whose outline is an edge in the
    picture and not in the frame. There the frame shows the ground.
    """
    edges, shows_ground = _edge_strength(picture), np.zeros(frames.shape[:3], bool)
    for frame, ghosts in zip(frames, shows_ground, strict=True):
        differs = dilate(~dilate(colour_distance(frame, picture) <= tolerance))
        patches, count = ndimage.label(differs)
        outline, areas = differs & dilate(~differs), np.bincount(patches[differs], None, count + 1)
        old, new = (np.bincount(patches[outline], one[outline], count + 1) for one in (edges, _edge_strength(frame)))
        is_ghost = (old > _GHOST_EDGE_RATIO * new) & (areas >= _MIN_GHOST_AREA)
        if is_ghost.any():
            ghosts[:] = dilate(is_ghost[patches], 2)
    votes = shows_ground.sum(axis=0)
    is_repaired, repaired = votes >= _GHOST_VOTES, picture.copy()
    ranked = np.sort(np.where(shows_ground[:, is_repaired, None], frames[:, is_repaired], 255), axis=0)
    repaired[is_repaired] = ranked[votes[is_repaired] // 2, np.arange(is_repaired.sum())]
    return repaired, is_repaired


def _edge_strength(picture: np.ndarray) -> np.ndarray:
    down = colour_distance(picture[2:, 1:-1], picture[:-2, 1:-1])
    across = colour_distance(picture[1:-1, 2:], picture[1:-1, :-2])
    return np.pad(np.maximum(down, across), 1)
