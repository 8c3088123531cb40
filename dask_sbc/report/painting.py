"""Maps of cells painted over frames."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage.color import hsv2rgb
from skimage.segmentation import find_boundaries

from dask_sbc.composition.descriptors import CELL

HEAT = ((0.0, (60, 20, 140)), (0.5, (215, 40, 90)), (0.8, (255, 140, 20)), (1.0, (255, 245, 120)))
"""The colour scale: shares of its top, and their colours."""
_LABEL_HEIGHT, _GAP = 22, 4


def to_pixels(cells: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cells.repeat(CELL, axis=0).repeat(CELL, axis=1)[: size[0], : size[1]]


def heat_overlay(frame: np.ndarray, irregularity: np.ndarray, top: float) -> np.ndarray:
    """A grey frame, coloured where it is irregular. `top` is the end of the scale, in bits."""
    height, width = irregularity.shape
    smooth = Image.fromarray(irregularity).resize((width * CELL, height * CELL), Image.Resampling.BILINEAR)
    level = np.clip(np.asarray(smooth)[: frame.shape[0], : frame.shape[1]] / top, 0, 1)
    stops, colours = zip(*HEAT, strict=True)
    heat = np.dstack([np.interp(level, stops, channel) for channel in zip(*colours, strict=True)])
    opacity = 0.85 * np.clip((level[..., None] - 0.3) / 0.45, 0, 1)
    return ((1 - opacity) * 0.8 * frame.mean(axis=2, keepdims=True) + opacity * heat).astype(np.uint8)


def piece_overlay(frame: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """Each piece in a tint of its own, and what no piece covers dark."""
    labels = to_pixels(pieces, frame.shape)
    tints = 255 * hsv2rgb(np.dstack([labels * 0.618034 % 1, np.full(labels.shape, 0.65), np.ones(labels.shape)]))
    painted = np.where(labels[..., None] > 0, 0.6 * frame + 0.4 * tints, 0.45 * frame)
    return np.where(find_boundaries(labels, mode="inner")[..., None], 0.5 * painted, painted).astype(np.uint8)


def side_by_side(panels: Mapping[str, np.ndarray]) -> np.ndarray:
    """Pictures of one size in a row, each under its title."""
    height, width = next(iter(panels.values())).shape[:2]
    sheet = Image.new("RGB", (len(panels) * (width + _GAP) - _GAP, height + _LABEL_HEIGHT), (24, 26, 30))
    for column, (title, panel) in enumerate(panels.items()):
        sheet.paste(Image.fromarray(panel), (column * (width + _GAP), _LABEL_HEIGHT))
        ImageDraw.Draw(sheet).text((column * (width + _GAP) + 5, 3), title, font=ImageFont.load_default(13))
    return np.asarray(sheet)
