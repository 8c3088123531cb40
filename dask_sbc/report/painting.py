"""Maps of cells painted over frames."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage.color import hsv2rgb
from skimage.segmentation import find_boundaries

_HEAT = ((255, 225, 90, 0), (255, 205, 50, 150), (245, 110, 30, 180), (200, 20, 80, 200))
_FOOT = 0.9  # normal footage often reaches 80 to 90% of the threshold
_TOPS = (1.25, 1.5, 2.0, 3.0)  # few choices, so that new items seldom change the scale and outdate every picture
_LABEL_HEIGHT, _GAP = 40, 8
_MARK, _TINT = (255, 30, 60), 50


class Scale(NamedTuple):
    """The colour scale, in bits: clear up to `foot`, yellow at `alarm`, and crimson from `top` on."""

    foot: float
    alarm: float
    top: float

    @classmethod
    def of(cls, scores: Sequence[float], threshold: float | None) -> "Scale":
        highest = max(max(scores, default=0), 1.0)
        if not threshold:
            usual = max(float(np.median(scores or [0])), 1.0)
            return cls(0.5 * usual, 0.7 * usual, highest)
        top = next((share for share in _TOPS if share * threshold >= highest), _TOPS[-1])
        return cls(_FOOT * threshold, threshold, top * threshold)

    def stops(self) -> list[tuple[float, tuple[int, int, int, int]]]:
        """Bits, and their RGBA colours."""
        return list(zip((self.foot, self.alarm, (self.alarm + self.top) / 2, self.top), _HEAT, strict=True))


def to_pixels(cells: np.ndarray, size: tuple[int, ...], cell: int) -> np.ndarray:
    return cells.repeat(cell, axis=0).repeat(cell, axis=1)[: size[0], : size[1]]


def heat_overlay(frame: np.ndarray, irregularity: np.ndarray, scale: Scale, cell: int) -> np.ndarray:
    """A grey frame, coloured where it is irregular."""
    height, width = irregularity.shape
    smooth = Image.fromarray(irregularity).resize((width * cell, height * cell), Image.Resampling.BILINEAR)
    levels = np.clip(np.asarray(smooth)[: frame.shape[0], : frame.shape[1]] * (255 / scale.top), 0, 255)
    bits, colours = zip(*scale.stops(), strict=True)
    palette = np.column_stack([np.interp(np.linspace(0, scale.top, 256), bits, c) for c in np.transpose(colours)])
    heat = Image.fromarray(palette.astype(np.uint8)[levels.astype(np.uint8)])
    grey = Image.fromarray(frame).convert("L").convert("RGB")
    grey.paste(heat, mask=heat)
    return np.asarray(grey)


def piece_overlay(frame: np.ndarray, pieces: np.ndarray, cell: int) -> np.ndarray:
    """The frame with each region tinted in a colour of its own, and darkened outside all regions."""
    labels = to_pixels(pieces, frame.shape, cell)
    tints = 255 * hsv2rgb(np.dstack([labels * 0.618034 % 1, np.full(labels.shape, 0.6), np.ones(labels.shape)]))
    painted = np.where(labels[..., None] > 0, 0.68 * frame + 0.32 * tints, 0.6 * frame)
    return np.where(find_boundaries(labels, mode="inner")[..., None], 0.5 * painted + 120, painted).astype(np.uint8)


def mask_overlay(frame: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The frame in its own colours, with the mask outlined, and tinted so lightly that the defect still shows."""
    inner = ndimage.minimum_filter(mask, 2 * _line_width(frame) + 1, mode="constant")
    picture = Image.fromarray(frame)
    picture.paste(_MARK, mask=Image.fromarray(np.where(inner, np.uint8(_TINT), mask * np.uint8(255))))
    return np.asarray(picture)


def box_overlay(frame: np.ndarray, x0: int, y0: int, x1: int, y1: int) -> np.ndarray:
    picture = Image.fromarray(frame)
    ImageDraw.Draw(picture).rectangle((x0, y0, x1 - 1, y1 - 1), outline=_MARK, width=_line_width(frame))
    return np.asarray(picture)


def _line_width(frame: np.ndarray) -> int:
    return 1 + min(frame.shape[:2]) // 400


def side_by_side(panels: Mapping[str, np.ndarray]) -> np.ndarray:
    """Pictures of one size in a row, each under its title."""
    height, width = next(iter(panels.values())).shape[:2]
    sheet = Image.new("RGB", (len(panels) * (width + _GAP) + _GAP, height + _LABEL_HEIGHT + _GAP), (24, 26, 30))
    for column, (title, panel) in enumerate(panels.items()):
        left = _GAP + column * (width + _GAP)
        sheet.paste(Image.fromarray(panel), (left, _LABEL_HEIGHT))
        ImageDraw.Draw(sheet).text((left + 2, 8), title, font=ImageFont.load_default(21))
    return np.asarray(sheet)
