"""An item's frames, read again from its source for showing."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from dask_sbc.engine.sources import FrameSelection, ProbedSource, check_unchanged, probe
from dask_sbc.errors import SbcError
from dask_sbc.flows.reference.worker_cache import cached
from dask_sbc.media.pixels import to_bytes
from dask_sbc.media.timeline import Timeline
from dask_sbc.process_state import clear_after_calls
from dask_sbc.store.records import Item

_SLACK_SECONDS = 0.5


@lru_cache(maxsize=16)
def _probed(item: Item) -> ProbedSource:
    return probe(item.source)


clear_after_calls(_probed.cache_clear)


class Reel:
    """Reads an item's frames at `size` (y, x) and `fps`. A source without timestamps keeps its composed rate."""

    def __init__(self, item: Item, size: tuple[int, int], fps: float) -> None:
        check_unchanged(item)
        self.item, self.size, self.probed = item, size, _probed(item)._replace(pauses=item.pauses)
        times = self.probed.times(item.frames / item.seconds)
        if abs(times[-1] - item.seconds) > _SLACK_SECONDS:
            raise SbcError(f"{item.source.url}: an earlier release misread its clock; compose it again")
        self._timeline = Timeline(times, fps, pauses=item.pauses)

    def frames(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """The frames with these ascending numbers in the footage. Beyond either end, the frame at that end is held."""
        shown = self._timeline.shown_at(np.clip(numbers, 0, self._timeline.working_frames - 1))
        if self.item.frames == 1:  # an image lends pieces to many queries
            yield from [cached((self.item, self.size), lambda: next(self.source_frames(shown[:1])))] * len(shown)
        else:
            yield from self.source_frames(shown)

    def source_frames(self, frames: np.ndarray) -> Iterator[np.ndarray]:
        for selection in FrameSelection.apart(self.probed, frames, self.size):
            yield from (np.ascontiguousarray(to_bytes(frame)) for frame in selection.read())
