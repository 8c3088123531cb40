"""Incidents, put into a camera's normal frames. Places are in the source's pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps
from scipy import ndimage
from skimage.restoration import inpaint_biharmonic

from datasets.staging.figures import Figure

Point = tuple[float, float]
Box = tuple[int, int, int, int]
Staged = tuple[list[Image.Image], dict[int, Box]]
"""Frames, and the incident's box in each frame that shows it."""

_FINE = 3
"""Cut-outs are placed at this many times the resolution, so that they move smoothly."""
_FADE_SECONDS = 0.25


class Setting(NamedTuple):
    """How a camera shows people: their height with the feet on two rows, as (row, pixels), and their brightness."""

    far: Point
    near: Point
    gain: float = 1
    grey: bool = False

    def height(self, row: float) -> float:
        return self.far[1] + (row - self.far[0]) * (self.near[1] - self.far[1]) / (self.near[0] - self.far[0])


class Stays(NamedTuple):
    """A figure that is there throughout. If it is `behind`, whatever passes hides it."""

    figure: Figure
    place: Point
    behind: bool = False

    def stage(self, frames: Sequence[Image.Image], fps: int, setting: Setting) -> Staged:
        layer, box = _layer(self.figure, 0, self.place, setting)
        empty = background(frames) if self.behind else None
        return [_pasted(frame, layer, box, empty) for frame in frames], dict.fromkeys(range(len(frames)), box)


class Crosses(NamedTuple):
    """A figure that goes from `start` to `end` at `speed` heights of a person a second, from `delay` seconds on."""

    figure: Figure
    start: Point
    end: Point
    speed: float
    delay: float = 2
    behind: bool = False

    def stage(self, frames: Sequence[Image.Image], fps: int, setting: Setting) -> Staged:
        staged, boxes = list(frames), {}
        empty = background(frames) if self.behind else None
        way = np.subtract(self.end, self.start)
        length, gone = float(np.hypot(*way)), 0.0
        for count, number in enumerate(range(round(self.delay * fps), len(frames))):
            x, y = self.start + way * gone / length
            pace = self.speed * setting.height(y)
            layer, box = _layer(self.figure, count * self.speed / fps, (x, y), setting, mirrored=way[0] < 0)
            if (shown := min((count + 1) / fps, (length - gone) / pace) / _FADE_SECONDS) < 1:
                layer.putalpha(Image.blend(Image.new("L", layer.size), layer.getchannel("A"), shown))
            staged[number], boxes[number] = _pasted(frames[number], layer, box, empty), box
            if (gone := gone + pace / fps) >= length:
                break
        return staged, boxes


class Taken(NamedTuple):
    """A fixed thing within an outline is painted out, where nothing passes."""

    outline: Sequence[Point]

    def stage(self, frames: Sequence[Image.Image], fps: int, setting: Setting) -> Staged:
        mask = Image.new("L", frames[0].size)
        ImageDraw.Draw(mask).polygon(self.outline, fill=255)
        empty, hole = np.asarray(background(frames)), np.asarray(mask) > 0
        filled = inpaint_biharmonic(empty, hole, channel_axis=-1) * 255
        rim = ndimage.binary_dilation(hole, iterations=4) & ~hole
        filled = np.clip(filled, *np.percentile(empty[rim], (20, 80), axis=0))  # or the rim's edges overshoot
        soft, rng, staged = mask.filter(ImageFilter.GaussianBlur(0.6)), np.random.default_rng(0), []
        for frame in frames:
            pixels = np.array(frame)
            light = np.median(pixels[rim] / np.maximum(empty[rim], 1))
            pixels[hole] = np.clip(filled[hole] * light + rng.normal(0, 1, (hole.sum(), 1)), 0, 255)
            staged.append(Image.composite(Image.fromarray(pixels), frame, soft))
        return staged, dict.fromkeys(range(len(frames)), mask.getbbox())


Incident = Stays | Crosses | Taken


def background(frames: Sequence[Image.Image]) -> Image.Image:
    """The scene without what passes through it."""
    return Image.fromarray(np.median(frames[:: max(1, len(frames) // 20)], axis=0).astype(np.uint8))


def _layer(
    figure: Figure, covered: float, place: Point, setting: Setting, mirrored: bool = False
) -> tuple[Image.Image, Box]:
    """The figure and its shadow as the camera shows them, after it has `covered` some heights of ground."""
    pose = figure.poses[int(covered / figure.stride * len(figure.poses)) % len(figure.poses)]
    pose = ImageOps.mirror(pose) if mirrored else pose
    (x, y), height = place, figure.height * setting.height(place[1])
    width = height * pose.width / pose.height
    box = (int(x - width / 2 - 2), int(y - height - 2), int(x + width / 2 + 3), int(y + 4))
    pose = pose.resize((round(width * _FINE), round(height * _FINE)), Image.Resampling.BICUBIC)
    gain = setting.gain * figure.gain
    colours = pose.convert("L" if setting.grey else "RGB").point(lambda level: min(255, round(level * gain)))
    pose = Image.merge("RGBA", (*colours.convert("RGB").split(), pose.getchannel("A")))
    layer = Image.new("RGBA", ((box[2] - box[0]) * _FINE, (box[3] - box[1]) * _FINE))
    left, top = round((x - width / 2 - box[0]) * _FINE), round((y - height - box[1]) * _FINE)
    first, _, last, _ = pose.getbbox()
    shadow = (left + first, top + pose.height - 2 * _FINE, left + last, top + pose.height + _FINE)
    ImageDraw.Draw(layer).ellipse(shadow, fill=(0, 0, 0, 60))
    layer.alpha_composite(pose, (left, top))
    return layer.convert("RGBa").filter(ImageFilter.GaussianBlur(0.4 * _FINE)).reduce(_FINE).convert("RGBA"), box


def _pasted(frame: Image.Image, layer: Image.Image, box: Box, empty: Image.Image | None) -> Image.Image:
    mask = layer.getchannel("A")
    if empty is not None:
        changed = np.asarray(ImageChops.difference(frame.crop(box), empty.crop(box))).max(axis=2) > 28
        passing = ndimage.binary_closing(np.pad(ndimage.binary_opening(changed), 3, "edge"), iterations=3)[3:-3, 3:-3]
        mask = ImageChops.multiply(mask, Image.fromarray(~passing).convert("L"))
    frame = frame.copy()
    frame.paste(layer.convert("RGB"), box, mask)
    return frame
