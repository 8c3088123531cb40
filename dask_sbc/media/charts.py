"""Small charts drawn with Pillow. Matplotlib would take the installation past a gigabyte."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIZE = (300, 220)
_LEFT, _TOP, _RIGHT, _BOTTOM = 56, 28, SIZE[0] - 16, SIZE[1] - 38
_INK, _MARK, _FAINT = (40, 44, 52), (40, 100, 180), (150, 155, 165)


def _blank(title: str, size: tuple[int, int]) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    draw = ImageDraw.Draw(sheet := Image.new("RGB", size, "white"))
    draw.text((size[0] / 2, _TOP / 2), title, _INK, ImageFont.load_default(13), "mm")
    return sheet, draw


def grey_panel(title: str, values: np.ndarray, top: float, size: tuple[int, int] = SIZE) -> Image.Image:
    """A map (y, x) from black at 0 to white at `top`, under its title."""
    sheet, _ = _blank(title, size)
    scale = min((size[0] - 8) / values.shape[1], (size[1] - _TOP - 4) / values.shape[0])
    grey = Image.fromarray(np.rint(255 * np.clip(values / (top or 1), 0, 1)).astype(np.uint8))
    shown = grey.resize((max(1, round(grey.width * scale)), max(1, round(grey.height * scale))), Image.Resampling.BOX)
    sheet.paste(shown, ((size[0] - shown.width) // 2, _TOP))
    return sheet


def chart(
    title: str, label: str, points: Sequence[tuple[float, float]], bars: bool = False, level: float | None = None
) -> Image.Image:
    """A line or bars through (x, y) points, with `label` along x and a rule at the height `level`."""
    sheet, draw = _blank(title, SIZE)
    xs, ys = np.array(points, float).T
    heights = [*ys, *([0] if bars else []), *([] if level is None else [level])]
    low, high = min(heights), max(heights)
    across = _LEFT + (_RIGHT - _LEFT) * (xs - xs.min() + 0.5) / (np.ptp(xs) + 1)
    *up, rule = np.interp([*ys, low if level is None else level], (low, high), (_BOTTOM, _TOP))
    draw.line([(_LEFT, _TOP), (_LEFT, _BOTTOM), (_RIGHT, _BOTTOM)], _FAINT)
    draw.line([(_LEFT, rule), (_RIGHT, rule)], _FAINT)
    if bars:
        for x, y in zip(across, up, strict=True):
            draw.line([(x, _BOTTOM), (x, y)], _MARK, max(1, int(0.8 * (_RIGHT - _LEFT) / len(xs))))
    else:
        draw.line(list(zip(across, up, strict=True)), _MARK, 2)
    for place, text, anchor in (
        ((_LEFT - 4, _TOP), f"{high:.4g}", "rm"),
        ((_LEFT - 4, _BOTTOM), f"{low:.4g}", "rm"),
        ((across[0], _BOTTOM + 4), f"{xs[0]:.0f}", "mt"),
        ((across[-1], _BOTTOM + 4), f"{xs[-1]:.0f}", "mt"),
        (((_LEFT + _RIGHT) / 2, _BOTTOM + 18), label, "mt"),
    ):
        draw.text(place, text, _INK, ImageFont.load_default(11), anchor)
    return sheet


def arranged(rows: Sequence[Sequence[Image.Image]]) -> np.ndarray:
    """Rows of panels, each centred, as one RGB picture."""
    width = max(sum(panel.width for panel in row) for row in rows)
    sheet, top = Image.new("RGB", (width, sum(row[0].height for row in rows)), "white"), 0
    for row in rows:
        left = (width - sum(panel.width for panel in row)) // 2
        for panel in row:
            sheet.paste(panel, (left, top))
            left += panel.width
        top += row[0].height
    return np.asarray(sheet)
