"""Overlays, small charts, and their encoding as images and MP4 clips.

All is drawn with Pillow, since Matplotlib would take the installation past 1 GB.
"""

import io
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import IO, Any, NamedTuple

import av
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage import color

from dask_sbc.imaging.resampling import resize

_HEAT_RGBA = ((255, 225, 90, 0), (255, 205, 50, 150), (245, 110, 30, 180), (200, 20, 80, 200))
# Both are multiples of the threshold. Normal footage often reaches 80 to 90% of it. With few choices for the top, a
# new item seldom changes the scale, which would outdate every picture of a report.
_HEAT_LOW, _HEAT_HIGHS = 0.9, (1.25, 1.5, 2.0, 3.0)
_RED, _MASK_ALPHA = (255, 30, 60), 50

_PANEL_SIZE = (300, 220)  # (x, y), as Pillow has it
_LEFT, _TOP, _RIGHT, _BOTTOM = 56, 28, _PANEL_SIZE[0] - 16, _PANEL_SIZE[1] - 38
_TEXT_RGB, _DATA_RGB, _AXIS_RGB = (40, 44, 52), (40, 100, 180), (150, 155, 165)


class HeatScale(NamedTuple):
    """The colour scale of a heat map, in bits: transparent up to `low`, yellow at `alarm`, crimson from `high` on."""

    low: float
    alarm: float
    high: float

    @classmethod
    def of(cls, scores: Sequence[float], threshold: float | None) -> "HeatScale":
        """One scale for items with these scores. Without a threshold, their median sets its lower end."""
        highest = max(max(scores, default=0), 1.0)
        if not threshold:
            median = max(float(np.median(scores or [0])), 1.0)
            return cls(0.5 * median, 0.7 * median, highest)
        high = next((factor for factor in _HEAT_HIGHS if factor * threshold >= highest), _HEAT_HIGHS[-1])
        return cls(_HEAT_LOW * threshold, threshold, high * threshold)

    def stops(self) -> list[tuple[float, tuple[int, int, int, int]]]:
        """The gradient's stops, as (bits, RGBA)."""
        return list(zip((self.low, self.alarm, (self.alarm + self.high) / 2, self.high), _HEAT_RGBA, strict=True))


def heat_overlay(frame: np.ndarray, values: np.ndarray, scale: HeatScale, stride: int) -> np.ndarray:
    """The frame in grey, under a heat map of `values` (y, x), which has one value for each `stride` pixels."""
    smooth = resize(values, np.multiply(values.shape, stride).tolist())[: frame.shape[0], : frame.shape[1]]
    levels = np.clip(smooth * (255 / scale.high), 0, 255).astype(np.uint8)
    bits, colours = zip(*scale.stops(), strict=True)
    palette = np.column_stack([np.interp(np.linspace(0, scale.high, 256), bits, c) for c in np.transpose(colours)])
    heat = Image.fromarray(palette.astype(np.uint8)[levels])
    grey = Image.fromarray(frame).convert("L").convert("RGB")
    grey.paste(heat, mask=heat)
    return np.asarray(grey)


def mask_overlay(frame: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The frame with the mask outlined, and tinted so lightly that the defect still shows."""
    inner = ndimage.minimum_filter(mask, 2 * _line_width(frame) + 1, mode="constant")
    picture = Image.fromarray(frame)
    picture.paste(_RED, mask=Image.fromarray(np.where(inner, np.uint8(_MASK_ALPHA), mask * np.uint8(255))))
    return np.asarray(picture)


def box_overlay(frame: np.ndarray, x0: int, y0: int, x1: int, y1: int) -> np.ndarray:
    """The frame with a box outlined. `x1` and `y1` are exclusive."""
    picture = Image.fromarray(frame)
    ImageDraw.Draw(picture).rectangle((x0, y0, x1 - 1, y1 - 1), outline=_RED, width=_line_width(frame))
    return np.asarray(picture)


def _line_width(frame: np.ndarray) -> int:
    return 1 + min(frame.shape[:2]) // 400


def pixel_labels(labels: np.ndarray, size: tuple[int, ...], stride: int) -> np.ndarray:
    """Enlarge a map (y, x) of cells' labels to a frame of `size`, by repeating each over its `stride` pixels."""
    return labels.repeat(stride, axis=0).repeat(stride, axis=1)[: size[0], : size[1]]


def label_colours(labels: ArrayLike, saturation: float) -> np.ndarray:
    """RGB (..., 3) from 0 to 255 for integer labels. Hues step by the golden ratio, so that neighbours differ."""
    hsv = np.broadcast_arrays(np.multiply(labels, 0.618034) % 1, saturation, 1.0)
    return np.asarray(255 * color.hsv2rgb(np.stack(hsv, axis=-1)))


def _blank_panel(title: str, size: tuple[int, int]) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    draw = ImageDraw.Draw(panel := Image.new("RGB", size, "white"))
    draw.text((size[0] / 2, _TOP / 2), title, _TEXT_RGB, ImageFont.load_default(13), "mm")
    return panel, draw


def grey_panel(title: str, values: np.ndarray, top: float, size: tuple[int, int] = _PANEL_SIZE) -> Image.Image:
    """A map (y, x) from black at 0 to white at `top`, under its title."""
    panel, _ = _blank_panel(title, size)
    scale = min((size[0] - 8) / values.shape[1], (size[1] - _TOP - 4) / values.shape[0])
    grey = Image.fromarray(np.rint(255 * np.clip(values / (top or 1), 0, 1)).astype(np.uint8))
    shown = grey.resize((max(1, round(grey.width * scale)), max(1, round(grey.height * scale))), Image.Resampling.BOX)
    panel.paste(shown, ((size[0] - shown.width) // 2, _TOP))
    return panel


def chart(
    title: str, label: str, points: Sequence[tuple[float, float]], bars: bool = False, level: float | None = None
) -> Image.Image:
    """A line or bar chart of (x, y) points, with `label` on the x axis and a horizontal line at y = `level`."""
    panel, draw = _blank_panel(title, _PANEL_SIZE)
    xs, ys = np.array(points, float).T
    heights = [*ys, *([0] if bars else []), *([] if level is None else [level])]
    low, high = min(heights), max(heights)
    columns = _LEFT + (_RIGHT - _LEFT) * (xs - xs.min() + 0.5) / (np.ptp(xs) + 1)
    *rows, level_row = np.interp([*ys, low if level is None else level], (low, high), (_BOTTOM, _TOP))
    draw.line([(_LEFT, _TOP), (_LEFT, _BOTTOM), (_RIGHT, _BOTTOM)], _AXIS_RGB)
    draw.line([(_LEFT, level_row), (_RIGHT, level_row)], _AXIS_RGB)
    if bars:
        for x, y in zip(columns, rows, strict=True):
            draw.line([(x, _BOTTOM), (x, y)], _DATA_RGB, max(1, int(0.8 * (_RIGHT - _LEFT) / len(xs))))
    else:
        draw.line(list(zip(columns, rows, strict=True)), _DATA_RGB, 2)
    for position, text, anchor in (
        ((_LEFT - 4, _TOP), f"{high:.4g}", "rm"),
        ((_LEFT - 4, _BOTTOM), f"{low:.4g}", "rm"),
        ((columns[0], _BOTTOM + 4), f"{xs[0]:.0f}", "mt"),
        ((columns[-1], _BOTTOM + 4), f"{xs[-1]:.0f}", "mt"),
        (((_LEFT + _RIGHT) / 2, _BOTTOM + 18), label, "mt"),
    ):
        draw.text(position, text, _TEXT_RGB, ImageFont.load_default(11), anchor)
    return panel


def montage(rows: Sequence[Sequence[Image.Image]]) -> np.ndarray:
    """Rows of panels, each row centred, as one RGB picture."""
    width = max(sum(panel.width for panel in row) for row in rows)
    sheet, top = Image.new("RGB", (width, sum(row[0].height for row in rows)), "white"), 0
    for row in rows:
        left = (width - sum(panel.width for panel in row)) // 2
        for panel in row:
            sheet.paste(panel, (left, top))
            left += panel.width
        top += row[0].height
    return np.asarray(sheet)


_TIME_BASE = Fraction(1, 90_000)
_BT601 = 6  # FFmpeg converts RGB with this matrix; without the tag, players assume BT.709 for large frames


def picture_bytes(rgb: np.ndarray, file_format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, file_format, quality=88)
    return file.getvalue()


def clip_bytes(frames: Iterable[np.ndarray], fps: float) -> bytes:
    file = io.BytesIO()
    write_clip(file, frames, fps)
    return file.getvalue()


def write_clip(
    file: str | IO[bytes], frames: Iterable[np.ndarray], fps: float, crf: int = 21, times: np.ndarray | None = None
) -> None:
    """Write an MP4 file that browsers play. H.264 needs even sides, so an odd last row or column is repeated.

    A lower `crf` gives a higher quality. `times` gives each frame's start in seconds, if they are unevenly spaced.
    """
    with av.open(file, "w", format="mp4") as container:
        # With its AVX-512 code, x264 gives other pixels from run to run.
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1", "x264-params": "cpu-independent=1"}
        stream: Any = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.colorspace = "yuv420p", _BT601
        if times is not None:
            encoder.time_base = _TIME_BASE
        for number, rgb in enumerate(frames):
            even = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
            if number == 0:
                encoder.height, encoder.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(even, format="rgb24")
            if times is not None:
                frame.pts, frame.time_base = round(times[number] / _TIME_BASE), _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
