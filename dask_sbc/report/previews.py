"""Small pictures and clips of items, for the pages of the archive's commands. page/previews.js shows them."""

import math
from functools import partial

import numpy as np

from dask_sbc.media.timeline import footage_seconds, source_seconds
from dask_sbc.report.reel import Reel
from dask_sbc.report.site import Assets, Json, Maker, view_key
from dask_sbc.store.records import Item, scaled_size

Span = tuple[float, float]
"""Start and end, in seconds of an item's own clock."""
Box = tuple[float, float, float, float]
"""x0, y0, x1, y1 in an item's source pixels."""

SPAN_SECONDS, GLIMPSE_SECONDS = 20, 6
"""The longest clip of a span that is under study, and of one among many."""
_SIDE, _FPS, _EXCERPT_FRAMES = 240, 15.0, 30


class Previews:
    """The previews to draw, by key, so that an item that is shown many times is drawn once.

    Give `makers` to `Site.make`, and the keys to the page. A span or box with None or NaN in it means the whole.
    """

    def __init__(self) -> None:
        self.makers: dict[str, Maker] = {}

    def of(self, item: Item, span: Span | None = None, box: Box | None = None, limit: int = GLIMPSE_SECONDS) -> str:
        """The key of a preview that plays a span, in excerpts if it lasts more than `limit` seconds."""
        footage = _in_footage(item, span)
        return self._add(item, footage, box, footage[1] - footage[0], limit)

    def in_step(self, copy: Item, span: Span, source: Item, source_span: Span, box: Box | None) -> list[str]:
        """The keys of a copy and of its source, which has the box and is brought to the copy's speed."""
        footage = _in_footage(copy, span)
        seconds = footage[1] - footage[0]
        return [
            self._add(copy, footage, None, seconds, SPAN_SECONDS),
            self._add(source, _in_footage(source, source_span), box, seconds, SPAN_SECONDS),
        ]

    def _add(self, item: Item, footage: Span, box: Box | None, seconds: float, limit: int) -> str:
        facts = item, footage, box_shares(item, box), seconds, limit
        key = view_key(*facts)
        self.makers[key] = partial(_preview, *facts)
        return key


def box_of(row: Json) -> Box:
    return row["x0"], row["y0"], row["x1"], row["y1"]


def box_shares(item: Item, box: Box | None) -> list[float] | None:
    """A box in shares of the picture's sides, or None if it is unknown or the whole picture."""
    if not _is_known(box):
        return None
    shares = np.clip(np.divide(np.array(box, float), item.size[::-1] * 2), 0, 1).round(4).tolist()
    return None if shares == [0, 0, 1, 1] else list(shares)


def _is_known(numbers: Span | Box | None) -> bool:
    return numbers is not None and not np.isnan(np.array(numbers, float)).any()


def _in_footage(item: Item, span: Span | None) -> Span:
    start, end = footage_seconds(np.array(span if _is_known(span) else (0, item.seconds), float), item.pauses).tolist()
    return start, end


def _shown_frames(frames: int, limit: int) -> np.ndarray:
    """Which of so many frames a clip of `limit` seconds shows: all, or evenly spaced excerpts from first to last.

    >>> _shown_frames(1000, 6)[[0, 29, 30, 59, 60, 89]].tolist()
    [0, 29, 485, 514, 970, 999]
    """
    if frames <= limit * _FPS:
        return np.arange(frames)
    starts = np.linspace(0, frames - _EXCERPT_FRAMES, math.floor(limit * _FPS / _EXCERPT_FRAMES)).round()
    return np.add.outer(starts.astype(int), np.arange(_EXCERPT_FRAMES)).ravel()


def _preview(item: Item, footage: Span, box: list[float] | None, seconds: float, limit: int, assets: Assets) -> Json:
    """A picture of the middle of some footage, and a clip in which it would take `seconds` to play whole."""
    size = scaled_size(item.size, min(_SIDE, *item.size))
    view: Json = {"size": size, "box": box}
    with assets.showing("its pictures"):
        count = max(1, round(seconds * _FPS)) if item.frames > 1 else 1
        shown = _shown_frames(count, limit)
        # These need not fall on whole frames, so both sides of a copy show the same instants of it.
        times = footage[0] + (footage[1] - footage[0]) * shown / count
        frames = list(Reel(item, size, _FPS).frames(times * _FPS))
        view["picture"] = assets.picture(frames[len(frames) // 2])
        if count > 1:
            view |= {
                "clip": assets.clip(frames, _FPS),
                "seconds": len(frames) / _FPS,
                "times": source_seconds(times, item.pauses).round(2).tolist(),
                "excerpts": len(shown) // _EXCERPT_FRAMES if len(shown) < count else 0,
            }
    return view
