"""Adding a few items to the channels beside composition, at a cost that does not grow with the reference.

Learning those channels anew reads much of the reference. So it waits until a share of that is new, or until a new item
would have raised an alarm, and so has more to teach: other views, places, scales or limits.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from dask_sbc.detection.calibration import HeldOut
from dask_sbc.detection.lessons import Later, later_pieces
from dask_sbc.detection.places import MOST_LAYOUTS
from dask_sbc.engine.inspecting import fit_picture_channels
from dask_sbc.engine.teaching import Mapper, add_to_lessons, calibrate_channels
from dask_sbc.flows.reference.worker_cache import lessons_of
from dask_sbc.store.contents import Contents
from dask_sbc.store.observations import load_lessons, observations_of, save_lessons
from dask_sbc.store.pictures import load_places, save_places
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.shards import read_cells
from dask_sbc.store.state import State


class Addition(NamedTuple):
    """`state` holds the items of `before`, and more from `first_item` on.

    `rescored` are the items whose held-out peaks are new or have changed. `threshold` is that of `before`.
    """

    before: State
    state: State
    contents: Contents
    first_item: int
    rescored: Collection[int]
    threshold: float

    def enter(self, manifest: ReferenceManifest, mapper: Mapper) -> bool:
        """Store the channels of `state` and judge its new windows, or return False if it is time to learn anew."""
        contents, settings = self.contents, self.contents.settings
        steps = [contents.member(number).grid[0] for number in range(self.first_item, len(contents.items))]
        later = Later(manifest.later.items + len(steps), manifest.later.steps + sum(steps))
        # Pictures wait only once the places are a sample, which so few would hardly enter.
        can_wait = settings.temporal or (len(contents.items) - later.items) * len(settings.poses) > MOST_LAYOUTS
        if not (can_wait and later.are_few_of(contents.steps)):
            return False
        if (judged := (self._videos if settings.temporal else self._pictures)(manifest, mapper)) is None:
            return False
        kept = {window[:2] for window in manifest.held_out} - {window[:2] for window in judged}
        manifest.combined = sorted([window for window in manifest.combined if window[:2] in kept] + judged)
        manifest.later = later
        return True

    def _videos(self, manifest: ReferenceManifest, mapper: Mapper) -> list[HeldOut] | None:
        """They are counted in the views that there are."""
        first, contents, earlier = self.first_item, self.contents, manifest.later
        observations, lessons = observations_of(self.state.folder, contents, first), load_lessons(self.before)
        cadences = [one.cadence for one in observations]
        done = contents.steps - sum(cadence.steps for cadence in cadences)
        pieces = later_pieces(cadences, len(lessons.counts) - bool(earlier.items), done, done - earlier.steps)
        windows = [one._replace(item=one.item - first) for one in manifest.held_out if one.item >= first]
        judged = calibrate_channels(
            observations, partial(lessons_of, self.before), windows, contents.settings, mapper, manifest.scales, pieces
        )
        if judged.would_alarm(self.threshold):
            return None
        save_lessons(self.state, add_to_lessons(lessons, observations, pieces, mapper))
        return [one._replace(item=one.item + first) for one in judged.windows]

    def _pictures(self, manifest: ReferenceManifest, mapper: Mapper) -> list[HeldOut] | None:
        windows = [window for window in manifest.held_out if window.item in self.rescored]
        cells_of, places = partial(read_cells, self.state.folder, start=0, stop=1), load_places(self.before)
        *_, judged = fit_picture_channels(
            self.contents, windows, manifest.held_out_pretrained, cells_of, mapper, manifest.balance, places
        )
        if any(window.peak > self.threshold for window in judged if window.item >= self.first_item):
            return None
        save_places(self.state, places)
        return judged
