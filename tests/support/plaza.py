"""Made-up footage of walkers in perspective, with their true places."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

SIZE, FPS = (96, 192), 10
_COLOURS = [(200, 30, 30), (20, 30, 160), (250, 240, 60), (15, 15, 15), (250, 250, 250), (180, 20, 200)]


class Walker(NamedTuple):
    """`path` has (frame, x) at each turn. The feet stay in the row `foot`."""

    foot: int
    path: list[tuple[int, float]]

    def x(self, frame):
        frames, xs = zip(*self.path, strict=True)
        return float(np.interp(frame, frames, xs)) if frames[0] <= frame <= frames[-1] else None

    @property
    def height(self):
        return 12 + 0.25 * self.foot


def crossing(foot, start, rightwards=True, frames=70):
    return Walker(foot, list(zip((start, start + frames), (-8, SIZE[1] + 8)[:: 1 if rightwards else -1], strict=True)))


CROWD = [crossing(foot, 22 * n - 20, n % 2 == 0) for n, foot in enumerate([40, 88, 62, 48, 92, 70])]


def ground(seed=0):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SIZE), 1.5)
    return np.clip(np.array([110, 135, 105]) + 90 * texture[..., None], 0, 255).astype(np.uint8)


def footage(walkers, frames=160, seed=0, shadows=False):
    clip = []
    for frame in range(frames):
        scene = ground(seed)
        shown = [(one, x, n) for n, one in enumerate(walkers) if (x := one.x(frame)) is not None]
        for one, x, _ in shown * shadows:
            scene[one.foot - 5 : one.foot, max(0, int(x)) : max(0, int(x + one.height))] //= np.uint8(3)
            scene[one.foot - 5 : one.foot, max(0, int(x)) : max(0, int(x + one.height))] *= np.uint8(2)
        draw = ImageDraw.Draw(picture := Image.fromarray(scene))
        for one, x, number in sorted(shown):
            tall, top, colour = one.height, one.foot - one.height, _COLOURS[number % len(_COLOURS)]
            draw.ellipse((x - tall / 12, top, x + tall / 12, top + tall / 6), colour)
            draw.rectangle((x - tall / 7, top + tall / 6, x + tall / 7, top + 0.6 * tall), colour)
            for step in 0.12 * tall * np.sin(x / 4) * np.array([-1, 1]):
                draw.line((x, top + tall / 2, x + step, one.foot - 1), colour, round(tall / 8))
        clip.append(np.asarray(picture))
    return np.stack(clip)


def true_counts(walkers, frames=160):
    xs = [[one.x(frame) for one in walkers] for frame in range(frames)]
    return np.array([sum(x is not None and 4 <= x <= SIZE[1] - 4 for x in row) for row in xs])
