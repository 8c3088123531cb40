"""Rules: where and when events are muted, have another threshold, must be large or long, or are any movement."""

import io
from datetime import datetime
from typing import Annotated, Literal, get_args

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from dask_sbc.store.records import Item, Settings, Side

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_Above0 = Annotated[float, msgspec.Meta(gt=0, lt=1e12)]
_Pixel = Annotated[float, msgspec.Meta(gt=-1e6, lt=1e6)]
_DAY_MINUTES = 24 * 60


class Rule(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One table of a rules file. `mask` is a PNG file's bytes.

    `box`, `polygon` and `min_size` are in the pixels of a frame whose width and height are `resolution`, or else in
    each item's own. `hours` has the minutes of the day at which each period starts and ends. One that runs past
    midnight belongs to the day on which it starts.
    """

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    camera: list[str] = []
    box: tuple[_Pixel, _Pixel, _Pixel, _Pixel] | None = None
    polygon: Annotated[list[tuple[_Pixel, _Pixel]], msgspec.Meta(min_length=3)] | None = None
    mask: bytes | None = None
    hours: list[tuple[int, int]] = []
    days: list[Day] = []
    mute: bool = False
    threshold: _Above0 | None = None
    min_size: _Above0 | None = None
    min_seconds: _Above0 | None = None
    movement: bool = False
    resolution: tuple[Side, Side] | None = None

    @property
    def needs_clock(self) -> bool:
        return bool(self.hours or self.days)

    @property
    def corners(self) -> list[tuple[float, float]] | None:
        if self.box is None:
            return self.polygon
        x0, y0, x1, y1 = self.box
        return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]

    @property
    def in_pixels(self) -> list[tuple[float, float]] | float | None:
        """What the user has measured on a frame, if anything."""
        return self.corners or self.min_size

    def is_large_enough(self, width: int, height: int, item: Item) -> bool:
        """Whether an event's box, in the item's pixels, reaches `min_size`."""
        scale = self.resolution[1] / item.size[0] if self.resolution else 1
        return scale * max(width, height) >= (self.min_size or 0)

    def cells(self, item: Item, settings: Settings) -> np.ndarray:
        """A mask (y, x) of the item's cells whose centres lie in its area."""
        (height, width), stride = settings.working_size(item.size), settings.descriptor.stride
        picture = Image.new("1", (width, height), self.corners is None)
        if self.corners:
            across, down = np.divide((width, height), self.resolution or item.size[::-1])
            ImageDraw.Draw(picture).polygon([(x * across, y * down) for x, y in self.corners], 1)
        elif self.mask:
            picture = Image.open(io.BytesIO(self.mask)).resize((width, height))
        y, x = (np.minimum(np.arange(0, side, stride) + stride // 2, side - 1) for side in (height, width))
        return np.asarray(picture, np.bool_)[y[:, None], x]

    def holds_at(self, start: datetime | None, seconds: np.ndarray, zone: str | None) -> np.ndarray:
        """Whether it holds at each of these seconds after `start`. A rule with hours or days needs a `start`."""
        if not self.needs_clock or start is None:
            return np.full(len(seconds), not self.needs_clock)
        import pandas as pd

        times = pd.to_datetime(start.timestamp() + seconds, unit="s", utc=True).tz_convert(zone)
        minutes, days = times.hour * 60 + times.minute, [get_args(Day).index(day) for day in self.days] or range(7)
        holds = np.zeros(len(seconds), np.bool_)
        for since, until in self.hours or [(0, _DAY_MINUTES)]:
            is_within = (minutes - since) % _DAY_MINUTES <= (until - since - 1) % _DAY_MINUTES
            holds |= is_within & np.isin((times.day_of_week - (minutes < since)) % 7, days)
        return holds


class Rules(msgspec.Struct, frozen=True):
    """At each cell and time, the first of the `rules` that holds applies. Their hours are in the time `zone`."""

    rules: list[Rule] = []
    zone: str | None = None

    def thresholds(self, usual: float, item: Item, start: datetime | None, settings: Settings) -> np.ndarray:
        """The threshold of each cell (y, x) of a picture. If no rule holds, it is the scalar `usual`."""
        limits = np.array(usual, np.float64)
        for rule in (rule for rule in reversed(self.rules) if rule.holds_at(start, np.zeros(1), self.zone)[0]):
            limits = np.where(rule.cells(item, settings), np.inf if rule.mute else rule.threshold or usual, limits)
        return limits

    def is_long_enough(self, rule: str, seconds: float) -> bool:
        return all(seconds >= (one.min_seconds or 0) for one in self.rules if one.name == rule)

    def of_camera(self, camera: str) -> "Rules":
        own = [rule for rule in self.rules if not rule.camera or camera in rule.camera]
        return Rules(own, self.zone) if own else Rules()
