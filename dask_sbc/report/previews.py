"""Thumbnails and short clips of items, for the pages of the archive's commands. page/previews.js shows them."""

import math
from functools import partial

import numpy as np

from dask_sbc.flows.frames import FrameReader
from dask_sbc.media.timeline import footage_seconds, source_seconds
from dask_sbc.report.site import Assets, Json, ViewMaker, relative_box, view_key
from dask_sbc.store.records import Item, scaled_size

Span = tuple[float, float]
"""Start and end, in the source's seconds. None or NaN means the whole item."""
Box = tuple[float, float, float, float]
"""x0, y0, x1, y1 in the source's pixels. None or NaN means the whole picture."""

LONG_CLIP_SECONDS, SHORT_CLIP_SECONDS = 20, 6
"""The longest preview of a page's main subject, and of an item in a gallery."""
_SIDE, _FPS, _EXCERPT_FRAMES = 240, 15.0, 30
_BACKGROUND = 0.5  # on grey, both black and white drawings on transparency show


class Previews:
    """Collects the previews of a page, each once. Give `makers` to `Site.make`, and put the keys into the rows."""

    def __init__(self) -> None:
        self.makers: dict[str, ViewMaker] = {}

    def of(self, item: Item, span: Span | None = None, box: Box | None = None, limit: int = SHORT_CLIP_SECONDS) -> str:
        """The key of a preview of a span: in excerpts if it lasts more than `limit` seconds, or a still for 0."""
        start, end = _without_pauses(item, span)
        return self._add(item, (start, end), box, end - start, limit)

    def in_step(self, copy: Item, span: Span, source: Item, source_span: Span, box: Box | None) -> list[str]:
        """The keys of a copy's preview and of its source's, which has the box and plays at the copy's speed."""
        start, end = _without_pauses(copy, span)
        return [
            self.of(copy, span, None, LONG_CLIP_SECONDS),
            self._add(source, _without_pauses(source, source_span), box, end - start, LONG_CLIP_SECONDS),
        ]

    def _add(self, item: Item, span: Span, box: Box | None, seconds: float, limit: int) -> str:
        arguments = item, span, crop_box(item, box), seconds, limit
        key = view_key(*arguments)
        self.makers[key] = partial(_preview, *arguments)
        return key


def box_of(row: Json) -> Box:
    return row["x0"], row["y0"], row["x1"], row["y1"]


def crop_box(item: Item, box: Box | None) -> list[float] | None:
    """A box as fractions of the item's picture, or None if it is the whole picture."""
    if not _is_known(box):
        return None
    fractions = relative_box(np.array(box, float), item.size)
    return None if fractions == [0, 0, 1, 1] else fractions


def _is_known(numbers: Span | Box | None) -> bool:
    return numbers is not None and not np.isnan(np.array(numbers, float)).any()


def _without_pauses(item: Item, span: Span | None) -> Span:
    start, end = footage_seconds(np.array(span if _is_known(span) else (0, item.seconds), float), item.pauses).tolist()
    return start, end


def _excerpt_frames(count: int, limit: int) -> np.ndarray:
    """Which of `count` frames a clip of at most `limit` seconds shows: all, or evenly spaced excerpts.

    >>> _excerpt_frames(1000, 6)[[0, 29, 30, 59, 60, 89]].tolist()
    [0, 29, 485, 514, 970, 999]
    """
    if count <= limit * _FPS:
        return np.arange(count)
    starts = np.linspace(0, count - _EXCERPT_FRAMES, math.floor(limit * _FPS / _EXCERPT_FRAMES)).round()
    return np.add.outer(starts.astype(int), np.arange(_EXCERPT_FRAMES)).ravel()


def _preview(item: Item, span: Span, box: list[float] | None, seconds: float, limit: int, assets: Assets) -> Json:
    """The view of a span, which is retimed to last `seconds` and then cut down to `limit` seconds."""
    size = scaled_size(item.size, min(_SIDE, *item.size))
    view: Json = {"size": size, "box": box}
    count = max(1, round(seconds * _FPS)) if item.frames > 1 and limit else 1
    numbers = _excerpt_frames(count, limit) if count > 1 else np.array([0.5])
    # Times are not rounded to frames, so that a copy and its source show the same instants.
    times = span[0] + (span[1] - span[0]) * numbers / count
    with assets.showing("its pictures"):
        frames = FrameReader(item, size, _FPS, _BACKGROUND).frames(times * _FPS)
        if count == 1:
            return view | {"picture": assets.picture(next(frames))}
        view |= assets.video(frames, _FPS, poster=len(numbers) // 2) | {
            "seconds": len(numbers) / _FPS,
            "times": source_seconds(times, item.pauses).round(2).tolist(),
            "excerpts": len(numbers) // _EXCERPT_FRAMES if len(numbers) < count else 0,
        }
    return view
