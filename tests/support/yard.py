"""Days of a seeded yard, as a time-lapse camera sees them: dark at night, with a cart that comes in working hours."""

import numpy as np
from scipy import ndimage

from tests.support import synthetic

SIZE, FRAMES = (64, 96), 48  # in a day
READING = {"source_fps": FRAMES / 86400, "name_time": "%Y%m%d-%H", "time_zone": "UTC"}
TENT, VAN = np.s_[8:26, 10:34], np.s_[8:26, 62:88]
_GROUND = (
    synthetic.image(0, *SIZE) / 2
    + 56
    + ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 25, SIZE), 0.6)[..., None]
)


def name(day):
    return f"{np.datetime64('2026-03-01') + day}".replace("-", "") + "-00"


def day(number, *things):
    """One day's frames. A thing is its area and the hours from and until which it stands there."""
    rng, hours = np.random.default_rng(number), np.arange(FRAMES) * 24 / FRAMES
    frames = np.repeat(_GROUND[None], FRAMES, axis=0)
    for frame, hour in zip(frames, hours, strict=True):
        if 8 <= hour < 17 and rng.random() < 0.5:
            frame[46:54, (x := rng.integers(4, 84)) : x + 8] = 40
        for area, since, until in things:
            if since <= hour < until:
                frame[area] = (230, 220, 60) if area == TENT else (30, 30, 70)
    light = (0.65 - 0.35 * np.cos(hours * np.pi / 12)) * rng.uniform(0.85, 1)
    return np.clip(frames * light[:, None, None, None] + rng.normal(0, 1.5, (FRAMES, *SIZE, 1)), 0, 255).astype(
        np.uint8
    )


def days(numbers, *things):
    return {name(number): day(number, *things) for number in numbers}
