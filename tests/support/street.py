"""A seeded street as a fixed camera sees it, things that happen in it, and things that happen to the camera.

People walk to the right along one lane. Above it are a crate, and a bush in the wind. Clips are float (t, y, x, 3) from
0 to 255 until they are `filmed`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from tests.support import synthetic

FPS, HEIGHT, WIDTH = 10, 96, 128
LANE, PACE = 66, 15.0  # the top of a walker in pixels, and pixels a second
_MARGIN = 24  # of scene around the picture, for a camera that moves


class Thing(NamedTuple):
    """What appears with its corner at (y, x) at the second `start`, and moves right by `speed` pixels a second."""

    y: float
    x: float
    speed: float = 0.0
    start: float = -np.inf
    stop: float = np.inf
    size: tuple[int, int] = (16, 8)
    look: int = 0

    def box(self, second):
        """(y0, x0, y1, x1)"""
        x = self.x + (self.speed * (second - self.start) if self.speed else 0)
        return self.y, x, self.y + self.size[0], x + self.size[1]

    def draw(self, scene, second):
        y, x, _, _ = self.box(second)
        if not (self.start <= second < self.stop and -_MARGIN <= x < WIDTH + _MARGIN - self.size[1] - 1):
            return
        (height, width), (body, stride, reach) = self.size, _body(self.look, self.size)
        if self.speed:  # two legs swing
            legs = np.clip(2 - abs(abs(np.arange(width) - (width - 1) / 2) - abs(reach * np.sin(stride * x))), 0, 1)
            body = np.concatenate([body[: height // 2], body[height // 2 :] * legs[..., None]])
        part, top, left = x % 1, int(y) + _MARGIN, int(x + _MARGIN)
        shifted = np.zeros((height, width + 1, 4))
        shifted[:, :-1] = (1 - part) * body
        shifted[:, 1:] += part * body
        behind = scene[top : top + height, left : left + width + 1]
        behind[:] = behind * (1 - shifted[..., 3:]) + shifted[..., :3]


@cache
def _body(look, size):
    """Its pixels (y, x, RGBA), how quickly its legs swing, and how far each of their rows does."""
    rng, (height, width) = np.random.default_rng(look), size
    body = np.ones((height, width, 4))
    body[..., :3] = rng.uniform(-14, 14, (height, width, 1)) + (45, 200)[look % 2]
    body[: height // 2, :, :3] += rng.uniform(-30, 30, 3)
    body[height // 2 :, :, :3] += rng.uniform(-30, 30, 3)
    return body, rng.uniform(0.3, 0.5), np.linspace(0, 3, height // 2)[:, None]


CRATE = Thing(24, 88, size=(12, 14), look=1)


def walker(start, y=LANE, speed=PACE, look=2):
    """One who enters the picture at this second."""
    return Thing(y, -8 if speed > 0 else WIDTH, speed, start, look=look)


def walkers(seed, seconds):
    rng = np.random.default_rng(seed)
    return [
        walker(
            start + rng.uniform(0, 1.5), LANE + rng.integers(-3, 4), PACE * rng.uniform(0.85, 1.15), rng.integers(999)
        )
        for start in np.arange(-9, seconds, 4.0)
    ]


@cache
def _ground():
    """Patches of colour, and gravel that a lens out of focus loses."""
    shape = HEIGHT + 2 * _MARGIN, WIDTH + 2 * _MARGIN
    gravel = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 20, shape), 0.6)
    return (synthetic.image(0, *shape) / 2 + 56 + gravel[..., None]).astype(np.float32)


def _bush(seed, frames):
    """Leaves (t, 12, 20, 3) that never flutter in the same way twice."""
    leaves = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 120, (12, 20)), 0.8)
    gusts = ndimage.gaussian_filter(np.random.default_rng(seed).normal(0, 20, (2, frames, 12, 20)), (0, 1, 2, 2))
    return ndimage.map_coordinates(leaves, np.indices((12, 20))[:, None] + gusts, order=1, mode="reflect")[
        ..., None
    ] + (80, 120, 70)


def street(seed, seconds, *things, crate=CRATE, wind=True, offset=lambda second: (0, 0)):
    """The usual walkers and these things. `offset` gives the pixels (y, x) by which the camera is off at a second."""
    ground = _ground()
    things, frames = [crate, *walkers(seed, seconds), *things], []
    for number, leaves in enumerate(_bush(seed, round(seconds * FPS))):
        scene, second = ground.copy(), number / FPS
        if wind:
            scene[_MARGIN + 34 : _MARGIN + 46, _MARGIN + 54 : _MARGIN + 74] = leaves
        for thing in things:
            thing.draw(scene, second)
        (top, down), (left, across) = (divmod(_MARGIN + pixels, 1) for pixels in offset(second))
        seen = scene[int(top) :, int(left) :][: HEIGHT + 1, : WIDTH + 1]
        seen = seen[:-1] + np.float32(down) * (seen[1:] - seen[:-1]) if down else seen[:-1]
        frames.append(seen[:, :-1] + np.float32(across) * (seen[:, 1:] - seen[:, :-1]) if across else seen[:, :-1])
    return np.stack(frames)


def filmed(clip, seed=0, noise=1.5):
    noisy = clip + noise * np.random.default_rng(seed).standard_normal((*clip.shape[:3], 1), np.float32)
    return np.rint(noisy, out=noisy).clip(0, 255, out=noisy).astype(np.uint8)


def shaking(seed, pixels):
    rng = np.random.default_rng(seed)
    return lambda second: rng.normal(0, pixels, 2)


def ramp(clip, start, stop):
    """For each frame, a share that rises from 0 to 1 between these seconds."""
    return np.clip((np.arange(len(clip), dtype=np.float32) / FPS - start) / (stop - start), 0, 1)[:, None, None, None]


def clouded(clip):
    """A soft shadow drifts over the scene, and takes 40% of the light."""
    t, y, x = np.ogrid[: len(clip), :HEIGHT, :WIDTH]
    return clip * (1 - 0.4 * np.exp(-((y - 40) ** 2 + (x + 30 - 180 * t / len(clip)) ** 2) / (2 * 28**2)))[..., None]


def raining(clip, seed, heavy):
    """Duller light, and bright streaks that are new in each frame."""
    drops = np.random.default_rng(seed).random(clip.shape[:3]) < (0.02 if heavy else 0.004)
    return 0.8 * clip + np.float32(90 if heavy else 45) * ndimage.maximum_filter1d(drops, 7, axis=1)[..., None]
