"""Reading a stored item's frames again from its source, for pages and exports."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from dask_sbc.engine.sources import FrameSelection, check_readable, probe_item
from dask_sbc.errors import SbcError
from dask_sbc.flows.worker_cache import cached
from dask_sbc.media.pixels import to_bytes
from dask_sbc.process_state import clear_after_calls
from dask_sbc.store.records import Item

_DURATION_TOLERANCE = 0.5  # seconds
_probed = lru_cache(maxsize=16)(probe_item)
clear_after_calls(_probed.cache_clear)


class FrameReader:
    """Reads an item's frames as uint8 RGB, resized to `size` (y, x) and resampled to `fps`; by default as they are.

    Transparent pixels get the grey level `background`, from 0 to 1. Raises SbcError if the source has gone or changed.
    """

    def __init__(
        self, item: Item, size: tuple[int, int] | None = None, fps: float | None = None, background: float = 0
    ) -> None:
        check_readable(item)
        self.item, self.size, self.probed = item, size or item.size, _probed(item)
        self.background = background
        self.timeline = self.probed.timeline(item.frames / item.seconds)
        if fps is not None:
            if abs(self.timeline.times[: item.frames + 1][-1] - item.seconds) > _DURATION_TOLERANCE:
                raise SbcError(f"{item.source.url}: an earlier release misread its timestamps; compose it again")
            self.timeline = replace(self.timeline, fps=fps)

    def frames(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """The frames with these ascending numbers at the rate `fps`. Numbers out of range give the first or last."""
        in_source = self.timeline.shown_at(np.clip(numbers, 0, self.timeline.working_frames - 1))
        if self.item.frames == 1:  # a reference image is the source of pieces in many queries
            picture = cached((self.item, self.size, self.background), lambda: next(self.source_frames([0])))
            yield from [picture] * len(in_source)
        else:
            yield from self.source_frames(in_source)

    def source_frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[np.ndarray]:
        """The frames with these ascending numbers in the source. Long gaps are skipped by seeking."""
        for selection in FrameSelection.apart(self.probed, np.asarray(numbers), self.size):
            yield from (np.ascontiguousarray(to_bytes(frame)) for frame in selection.read(self.background))
