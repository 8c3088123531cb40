"""A seeded street as a fixed camera sees it, things that happen in it, and things that happen to the camera.

People walk to the right along one lane. Above it are a crate, and a bush in the wind. Clips are float (t, y, x, 3) from
0 to 255 until they are `filmed`.
"""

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
        rng, (height, width) = np.random.default_rng(self.look), self.size
        body = np.ones((height, width, 4))
        body[..., :3] = rng.uniform(-14, 14, (height, width, 1)) + (45, 200)[self.look % 2]
        body[: height // 2, :, :3] += rng.uniform(-30, 30, 3)
        body[height // 2 :, :, :3] += rng.uniform(-30, 30, 3)
        if self.speed:  # two legs swing
            swing = np.linspace(0, 3, height // 2)[:, None] * np.sin(rng.uniform(0.3, 0.5) * x)
            body[height // 2 :] *= np.clip(2 - abs(abs(np.arange(width) - (width - 1) / 2) - abs(swing)), 0, 1)[
                ..., None
            ]
        part, top, left = x % 1, int(y) + _MARGIN, int(x + _MARGIN)
        body = (1 - part) * np.pad(body, [(0, 0), (0, 1), (0, 0)]) + part * np.pad(body, [(0, 0), (1, 0), (0, 0)])
        behind = scene[top : top + body.shape[0], left : left + body.shape[1]]
        behind[:] = behind * (1 - body[..., 3:]) + body[..., :3]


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
        seen = seen[:-1] + np.float32(down) * (seen[1:] - seen[:-1])
        frames.append(seen[:, :-1] + np.float32(across) * (seen[:, 1:] - seen[:, :-1]))
    return np.stack(frames)


def filmed(clip, seed=0, noise=1.5):
    grain = np.random.default_rng(seed).standard_normal((*clip.shape[:3], 1), np.float32)
    return np.clip(np.rint(clip + noise * grain), 0, 255).astype(np.uint8)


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
