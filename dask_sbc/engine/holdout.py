"""Composing parts of a reference from the rest of it, to learn how normal material scores."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.search import Exclusion
from dask_sbc.composition.still import Window
from dask_sbc.config import setting
from dask_sbc.detection.base import ChannelState
from dask_sbc.detection.calibration import HeldOutScore, held_out_reach, units_needed
from dask_sbc.detection.folds import counted_seconds
from dask_sbc.engine.composer import Composer, search_work
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.loading import index_of
from dask_sbc.store.contents import Contents, PlacedSegment
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference_arrays import ReferenceStore

_LEAST_IMAGES, _LEAST_MINUTES, _SPARE = 1000, 120, 1.1


class HeldOutWindow(NamedTuple):
    """The time steps from `start` to `stop` of a stored segment, and what they may not be composed from."""

    placed: PlacedSegment
    start: int
    stop: int
    size: tuple[int, int]
    exclusion: Exclusion

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.stop - self.start, *self.placed.segment.shape[1:]


def hold_out(
    executor: Executor,
    store: ReferenceStore,
    key: str,
    contents: Contents,
    known: Sequence[HeldOutScore],
    first_item: int | None,
    rate: float,
) -> list[HeldOutScore]:
    """The composition's held-out peaks in the state `key`: the `known` ones, and those of `windows_to_hold_out`."""
    settings, limit = contents.settings, setting("tile-cells")
    if first_item is not None:
        known = thinned(known, settings, rate) if first_item else []
    windows = list(windows_to_hold_out(contents, known, first_item, rate))
    batches = batched_by_weight(windows, lambda one: max(search_work(one.shape, settings), limit / 64), limit)
    calls = (Call("search", _compose, store, key, settings, batch, work=len(batch)) for batch in batches)
    found = [score for scores in executor.run("Calibrating", len(windows), calls) for score in scores]
    return sorted({(one.item, one.start): one for one in [*known, *found]}.values())


def _compose(store: ReferenceStore, key: str, settings: Settings, batch: Sequence[HeldOutWindow]) -> list[HeldOutScore]:
    composer, scores = Composer(index_of(store, key), settings, outlines=False), []
    for placed, start, stop, size, exclusion in batch:
        (window,) = composer.compose_run([Window(store.read_cells(placed, start, stop), start)], size, exclusion)
        values = window.irregularity
        if settings.has_channels:
            (values,) = settings.channel_types[0](ChannelState({}, {})).score(values)
        scores.append(HeldOutScore(placed.segment.item, start, stop - start, float(values.max())))
    return scores


def enough_steps(settings: Settings, rate: float) -> float:
    """How many time steps to compose, to vouch for a false-alarm rate."""
    units = max(_LEAST_MINUTES if settings.temporal else _LEAST_IMAGES, _SPARE * units_needed(rate))
    return units * 60 / counted_seconds(settings.step_seconds) if settings.temporal else units


def thinned(known: Sequence[HeldOutScore], settings: Settings, rate: float) -> list[HeldOutScore]:
    """At most twice what the `rate` needs, chosen without regard to scores. Else each append would slow the next."""
    shuffled = sorted(known, key=lambda window: key_of(window.item, window.start))
    totals, most = accumulate(window.steps for window in shuffled), 2 * enough_steps(settings, rate)
    return sorted(window for window, total in zip(shuffled, totals, strict=True) if total <= most)


def windows_to_hold_out(
    contents: Contents, known: Sequence[HeldOutScore], first_item: int | None, rate: float
) -> Iterator[HeldOutWindow]:
    """The windows of the items from `first_item` on, and those of the `known` ones that need scoring again.

    More reference can only explain more, and the threshold rests on the highest scores. So those are the ones
    scored again, half as many as there are new ones. Of a large reference only a sample is taken, which is enough to
    vouch for the false-alarm `rate`. With no new item, these are the windows that such a sample still lacks.
    """
    settings = contents.settings

    def edges(one: PlacedSegment) -> list[int]:
        return window_edges(one.segment.shape[0], settings.block[0], one.segment.start)

    added = [one for one in contents.placed(range(first_item or 0, len(contents.items))) if one.segment.is_plain]
    count = min(len(added), math.ceil(len(added) * enough_steps(settings, rate) / contents.steps))
    chosen = (added[i * len(added) // count] for i in range(count))
    due = {(one.segment.item, start) for one in chosen for start in edges(one)[:-1]}
    if first_item is None:
        due -= {(window.item, window.start) for window in known}
    else:
        due |= {(w.item, w.start) for w in sorted(known, key=lambda window: -window.peak)[: math.ceil(len(due) / 2)]}

    members = {number: contents.member(number) for number in sorted({number for number, _ in due})}
    for one in (one for one in contents.placed(members) if one.segment.is_plain):
        number = one.segment.item
        item, steps = members[number].item, members[number].grid[0]
        twins = contents.twins(number)
        if (reach := held_out_reach(steps, settings.step_seconds, len(contents.items) == 1 + len(twins))) is None:
            continue
        for start, stop in pairwise(edges(one)):
            if (number, start) in due:
                yield HeldOutWindow(one, start, stop, settings.working_size(item.size), Exclusion(number, reach, twins))
