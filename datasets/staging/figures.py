"""Cut-outs to paste in: Weizmann's people, and drawn things. Each stands on the middle of its lower edge."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from datasets.staging.clips import Stretch

_WIDTH = 64
_GAIN, _SATURATION = 1.4, 0.55
"""The people were filmed too dark, and with a purple cast."""
_CYCLE_FRAMES = {"walk": range(22, 36), "run": range(15, 24)}


class Figure(NamedTuple):
    """A cycle of RGBA poses that face right. `height`, and the `stride` of a cycle, are in people's heights."""

    poses: list[Image.Image]
    height: float = 1
    stride: float = 1
    gain: float = 1

    def lighter(self, times: float = 1.7) -> "Figure":
        return self._replace(gain=times * self.gain)


@cache
def moving(data: Path, person: str, action: str) -> Figure:
    """The two steps of a walk or run whose end best matches their start, so that they repeat without a jump."""
    with np.load(data / "weizmann/silhouettes.npz") as silhouettes:
        masks = silhouettes[f"{person}_{action}"]
    frames = Stretch(f"weizmann/clips/{person}_{action}.avi").read(data)
    times = np.arange(len(masks))
    line = np.polyfit(times, [np.nonzero(mask)[1].mean() for mask in masks], 1)
    centres = np.polyval(line, times)
    ground = np.polyval(np.polyfit(times, [np.nonzero(mask)[0].max() + 2 for mask in masks], 1), times)
    height = max(np.ptp(np.nonzero(mask)[0]) for mask in masks) + 3
    poses = []
    for frame, mask, x, y in zip(frames, masks, centres, ground, strict=True):
        frame = ImageEnhance.Color(frame).enhance(_SATURATION)
        frame.putalpha(Image.fromarray(mask))
        box = (x - _WIDTH / 2, y - height, x + _WIDTH / 2, y)
        pose = frame.transform((_WIDTH, height), Image.Transform.EXTENT, box, Image.Resampling.BILINEAR)
        poses.append(pose if line[0] > 0 else ImageOps.mirror(pose))
    shapes = [np.asarray(pose.getchannel("A"), float) for pose in poses]
    whole = times[(centres > 20) & (centres < masks.shape[2] - 20)]
    cycles = [(start, start + length) for start in whole for length in _CYCLE_FRAMES[action] if start + length in whole]
    start, stop = min(cycles, key=lambda cycle: np.abs(shapes[cycle[0]] - shapes[cycle[1]]).sum())
    return Figure(poses[start:stop], stride=abs(line[0]) * (stop - start) / height, gain=_GAIN)


def standing(data: Path, person: str) -> Figure:
    """A walker at the moment when the feet pass each other."""
    crops = [pose.crop(pose.getbbox()) for pose in moving(data, person, "walk").poses]
    return Figure([min(crops, key=lambda crop: crop.width)], gain=_GAIN)


def lying(data: Path, person: str, degrees: float) -> Figure:
    """A person on the ground, with the head this far round from upright."""
    upright = standing(data, person).poses[0]
    turned = upright.rotate(degrees, Image.Resampling.BICUBIC, expand=True)
    turned = turned.crop(turned.getbbox())
    return Figure([turned], turned.height / upright.height, gain=_GAIN)


def bag() -> Figure:
    picture, draw = _canvas(60, 48)
    draw.rounded_rectangle((20, 0, 40, 16), 5, outline=(30, 30, 34), width=4)
    draw.rounded_rectangle((0, 9, 59, 47), 7, fill=(58, 62, 88))
    draw.rounded_rectangle((2, 9, 57, 18), 4, fill=(88, 92, 118))
    draw.rectangle((12, 26, 47, 41), fill=(42, 44, 64))
    return _shaded(picture, 0.34)


def crate() -> Figure:
    picture, draw = _canvas(60, 52)
    draw.polygon([(0, 14), (14, 0), (59, 0), (46, 14)], fill=(205, 165, 110))
    draw.polygon([(46, 14), (59, 0), (59, 37), (46, 51)], fill=(110, 80, 48))
    draw.rectangle((0, 14, 46, 51), fill=(165, 122, 74))
    draw.line([(23, 34), (23, 14), (36, 0)], fill=(95, 70, 45), width=5)
    return _shaded(picture, 0.42)


def van() -> Figure:
    picture, draw = _canvas(240, 110)
    draw.polygon([(0, 90), (0, 8), (8, 0), (175, 0), (206, 44), (236, 54), (239, 90)], fill=(175, 180, 190))
    draw.polygon([(8, 0), (175, 0), (182, 10), (0, 10)], fill=(215, 218, 224))
    draw.polygon([(140, 16), (178, 16), (197, 45), (140, 45)], fill=(35, 42, 50))
    draw.rectangle((72, 16, 130, 45), fill=(35, 42, 50))
    draw.rectangle((0, 78, 239, 92), fill=(60, 60, 64))
    for x in (45, 190):
        draw.circle((x, 90), 19, fill=(18, 18, 18))
        draw.circle((x, 90), 9, fill=(140, 140, 140))
    return _shaded(picture, 1.3)


def boat() -> Figure:
    picture, draw = _canvas(240, 70)
    draw.polygon([(80, 36), (88, 0), (140, 0), (168, 32)], fill=(205, 205, 200))
    draw.polygon([(96, 24), (99, 7), (137, 7), (151, 24)], fill=(30, 40, 50))
    draw.polygon([(30, 36), (239, 26), (200, 67), (34, 67)], fill=(150, 40, 36))
    draw.line([(30, 38), (235, 28)], fill=(220, 220, 215), width=5)
    draw.ellipse((0, 58, 210, 69), fill=(230, 236, 240))
    return _shaded(picture, 1.1)


def _canvas(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    picture = Image.new("RGBA", (width, height))
    return picture, ImageDraw.Draw(picture)


def _shaded(picture: Image.Image, height: float) -> Figure:
    """Lit from above, and with some grain, since nothing real is flat."""
    pixels = np.array(picture, float)
    grain = np.random.default_rng(0).normal(0, 0.06, (picture.height, picture.width, 1))
    pixels[..., :3] *= np.linspace(1.1, 0.8, picture.height)[:, None, None] + grain
    return Figure([Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))], height)
