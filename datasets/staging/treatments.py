"""Nuisances and camera faults: what moves the view, and what changes the picture in it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter
from scipy import ndimage

ONSET = 4.0
"""The second at which a sudden nuisance or a fault begins."""
TRAVEL = 32
"""The pixels by which a view can turn and still show real footage."""

Motion = Callable[[np.ndarray, Generator], np.ndarray]
"""From the frames' seconds to the view's poses (t, (x, y, roll)), in pixels and radians."""
Look = Callable[[Image.Image, float, Generator], Image.Image]
"""A picture as it looks at a second."""


def steady(times: np.ndarray, rng: Generator) -> np.ndarray:
    return np.zeros((len(times), 3))


def shake(pixels: float, times: np.ndarray, rng: Generator) -> np.ndarray:
    """Sway and jitter, with this standard deviation on each axis."""
    noise = ndimage.gaussian_filter1d(rng.normal(size=(len(times), 3)), 0.03 / times[1], axis=0)
    return np.clip(noise / noise.std(axis=0), -2.2, 2.2) * pixels * np.array([1, 1, np.radians(0.08)])


def bump(times: np.ndarray, rng: Generator) -> np.ndarray:
    since = np.maximum(times - ONSET, 0)
    return np.outer(np.sin(2 * np.pi * 3 * since) * np.maximum(1 - since / 0.9, 0) ** 2, (6, 8, np.radians(0.4)))


def pan(times: np.ndarray, rng: Generator) -> np.ndarray:
    """To and fro once in 7 s, from any phase."""
    return np.outer(1 + np.sin(2 * np.pi * (times / 7 + rng.random())), (TRAVEL / 2, 0, 0))


def moved(times: np.ndarray, rng: Generator) -> np.ndarray:
    return np.outer(_ramp(times, ONSET, 0.3), (TRAVEL + 4, 5, 0))


def _ramp(time: float | np.ndarray, start: float, seconds: float) -> np.ndarray:
    return np.clip((time - start) / seconds, 0, 1)


def _toned(picture: Image.Image, gain: float | np.ndarray, gamma: float = 1) -> Image.Image:
    levels = np.outer(np.broadcast_to(gain, 3), 255 * np.linspace(0, 1, 256) ** gamma)
    return picture.point(np.clip(np.rint(levels), 0, 255).astype(int).ravel().tolist())


def _noisy(picture: Image.Image, deviation: float, rng: Generator) -> Image.Image:
    noise = rng.standard_normal((picture.height, picture.width, 1), np.float32) * np.float32(deviation)
    return Image.fromarray(np.clip(np.asarray(picture) + (noise + 0.5), 0, 255).astype(np.uint8))


def plain(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    return picture


def brightening(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    return _toned(picture, 1 + 0.35 * _ramp(time, 1, 7))


def dimming(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    return _toned(picture, 1 - 0.35 * _ramp(time, 1, 7), 1 + 0.3 * _ramp(time, 1, 7))


def cloud(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    """A soft shadow with an uneven edge, which crosses in about 10 s."""
    y, x = np.ogrid[: picture.height, : picture.width]
    x, y = x / picture.width + 0.45 - time / 5.5, y / picture.height - 0.4 - time / 50
    reach = np.hypot(x / 0.33 + 0.2 * np.sin(7 * y), y / 0.45 + 0.2 * np.sin(9 * x))
    shade = (1 - 0.2 * (1 + np.tanh(3 * (1 - reach)))).astype(np.float32)
    return Image.fromarray((np.asarray(picture) * shade[..., None] + 0.5).astype(np.uint8))


def exposure_step(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    return _toned(picture, 1 - 0.28 * _ramp(time, ONSET, 0.1))


def white_balance(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    return _toned(picture, 1 + np.array([0.15, 0, -0.2]) * _ramp(time, 1, 7))


def night(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    """Darker and noisier by degrees, and grey at once, as when a camera lifts its infrared filter."""
    dusk = _ramp(time, 1, 5)
    picture = picture.convert("L").convert("RGB") if time >= ONSET else picture
    return _noisy(_toned(picture, 1 - 0.55 * dusk), 5 * dusk, rng)


def flicker(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    """A lamp's beat against the frame rate."""
    return _toned(picture, 1 + 0.07 * np.sin(2 * np.pi * 3.3 * time) + rng.normal(0, 0.015))


def covered(level: int, noise: float, picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    """Something too close to be sharp slides down over the lens."""
    if time < ONSET:
        return picture
    y, x = np.ogrid[: picture.height, : picture.width]
    x, y = x / picture.width, y / picture.height
    cover = Image.fromarray((level * (1 + 0.1 * np.sin(5 * x + 2 * y) - 0.1 * y)).astype(np.uint8)).convert("RGB")
    hidden = Image.fromarray((255 * _ramp((time - ONSET) / 0.3 - y + 0 * x, 0, 0.3)).astype(np.uint8))
    return Image.composite(_noisy(cover, noise, rng), picture, hidden)


def defocused(picture: Image.Image, time: float, rng: Generator) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(3.5 * float(_ramp(time, ONSET, 0.5)))) if time > ONSET else picture


class Treatment(NamedTuple):
    motion: Motion = steady
    look: Look = plain
    crf: int = 18
    freezes: bool = False


NUISANCES = {
    "untouched": Treatment(),
    "shake_1px": Treatment(partial(shake, 1)),
    "shake_3px": Treatment(partial(shake, 3)),
    "bump": Treatment(bump),
    **{
        look.__name__: Treatment(look=look)
        for look in (brightening, dimming, cloud, exposure_step, white_balance, night, flicker)
    },
    "compressed": Treatment(crf=36),
}
FAULTS = {
    "covered_dark": Treatment(look=partial(covered, 14, 4)),
    "covered_light": Treatment(look=partial(covered, 205, 1.5)),
    "frozen": Treatment(freezes=True),
    "defocused": Treatment(look=defocused),
    "moved": Treatment(moved),
}
