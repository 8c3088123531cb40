"""Synthetic footage for the demo: people walk across a courtyard, with or without an incident."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw
from skimage import data

FPS = 25
SIZE = (144, 256)
_ZOOM = 2  # frames are drawn this much larger and then reduced, for anti-aliasing
_WALKERS = 5
_RADIUS = 15  # of the ball
_COATS = ((52, 70, 120), (140, 56, 48), (48, 96, 70), (60, 56, 62))


def frames(
    seed: int, seconds: float, during: tuple[float, float] | None = None, incident: str = "ball"
) -> Iterator[np.ndarray]:
    """Yield RGB frames. The `incident`, "ball", "bag" or "covered", lasts `during` (start, end) in seconds."""
    rng = np.random.default_rng(seed)
    height, width = SIZE
    background = _background()
    rows, starts = np.sort(rng.uniform(0.55, 0.95, _WALKERS)) * height, rng.uniform(0, width, _WALKERS)
    speeds = rng.uniform(22, 30, _WALKERS) * np.resize([1, -1], _WALKERS)
    for time in np.arange(round(seconds * FPS)) / FPS:
        picture = background.copy()
        draw = ImageDraw.Draw(picture)
        progress = (time - during[0]) / (during[1] - during[0]) if during else -1
        active = incident if 0 <= progress < 1 else None
        if active == "bag":
            _bag(draw, 0.7 * width * _ZOOM, 0.5 * height * _ZOOM)
        for number, (y, start, speed) in enumerate(zip(rows, starts, speeds, strict=True)):
            x = (start + speed * time) % (width + 30) - 15
            _walker(draw, x * _ZOOM, y * _ZOOM, np.sin(x / 4.5), _COATS[number % len(_COATS)])
        if active == "covered":
            draw.rectangle((0, 0, *picture.size), fill=(30, 26, 24))
        if active == "ball":
            y = (0.62 - 0.3 * abs(np.sin(progress * 3 * np.pi))) * height
            _ball(draw, (progress * (width + 2 * _RADIUS) - _RADIUS) * _ZOOM, y * _ZOOM, 900 * progress)
        noisy = np.asarray(picture.reduce(_ZOOM)) + rng.normal(0, 1.5, (height, width, 1))
        yield np.clip(noisy, 0, 255).astype(np.uint8)


def _background() -> Image.Image:
    height, width = (side * _ZOOM for side in SIZE)
    wall = data.brick()[:width, : height // 3].T[..., None] * np.array([1.25, 0.95, 0.8])
    ground = 140 + data.gravel()[: height - height // 3, :width, None] * np.array([0.26, 0.25, 0.2])
    return Image.fromarray(np.clip(np.vstack([wall, ground]), 0, 255).astype(np.uint8))


def _walker(draw: ImageDraw.ImageDraw, x: float, y: float, swing: float, coat: tuple[int, int, int]) -> None:
    for side in (-1, 1):
        draw.line([(x, y - 30), (x + side * swing * 13, y)], fill=(35, 35, 45), width=7)
        draw.line([(x, y - 56), (x - side * swing * 11, y - 32)], fill=coat, width=5)
    draw.line([(x, y - 60), (x, y - 28)], fill=coat, width=14)
    draw.circle((x, y - 68), 7, fill=(205, 160, 130))


def _bag(draw: ImageDraw.ImageDraw, x: float, y: float) -> None:
    draw.arc((x - 9, y - 38, x + 9, y - 18), 180, 360, fill=(30, 30, 30), width=3)
    draw.rounded_rectangle((x - 20, y - 28, x + 20, y), 5, fill=(25, 45, 110))


def _ball(draw: ImageDraw.ImageDraw, x: float, y: float, degrees: float) -> None:
    radius = _RADIUS * _ZOOM
    for sector, colour in enumerate([(215, 40, 40), (250, 248, 240), (25, 60, 170), (250, 248, 240)] * 2):
        start = degrees + 45 * sector
        draw.pieslice((x - radius, y - radius, x + radius, y + radius), start, start + 45, fill=colour)
    draw.circle((x, y), radius, outline=(40, 40, 50), width=_ZOOM)
