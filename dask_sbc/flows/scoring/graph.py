"""The graph that composes a span of windows: describe it once, search it tile by tile, and gather.

    describe ──┬── search ──┬── gather
               ├── search ──┤
               └── search ──┘

Blocks and windows are fixed by the reference. Spans and tiles only group them into tasks, and change no result.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

from dask_sbc.batching import batched_by_weight
from dask_sbc.cluster.run import ProgressReporter
from dask_sbc.cluster.tasks import Work
from dask_sbc.composition.gather import BlockRegions
from dask_sbc.composition.reference_index import Area, block_areas
from dask_sbc.composition.search import Exclusion
from dask_sbc.composition.still import Window
from dask_sbc.config import setting
from dask_sbc.detection.fusion import ChannelScores
from dask_sbc.engine.composer import ComposedWindow, Composer, search_work
from dask_sbc.engine.executor import Call
from dask_sbc.engine.grid import Chunk
from dask_sbc.engine.loading import composer_of, composer_without_days
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.process_state import one_blas_thread
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import AlarmModel


class ComposerSpec(NamedTuple):
    """What a task needs to open the Composer that its span is composed by, and what that may not use.

    The channels are used without what they have learned on the `days`.
    """

    state: ReferenceState
    settings: Settings
    prior: ShapePrior | None = None
    alarms: AlarmModel = AlarmModel()
    exclusion: Exclusion | None = None
    days: tuple[int, ...] = ()

    def composer(self) -> Composer:
        arguments = WorkerStore(self.state.folder), self.state.key, self.alarms
        stored = composer_without_days(*arguments, self.days) if self.days else composer_of(*arguments)
        return replace(stored, prior=self.prior, outlines=True)


class WindowRun(NamedTuple):
    """The consecutive windows of one item that `query` holds.

    `keep` runs on a worker with the windows as they are composed. What it returns is sent to the client.
    `progress` is told of each tile once it is searched, and of how many of this run's cells it had.
    """

    query: Chunk
    recipe: ComposerSpec
    keep: Callable[[Iterable[ComposedWindow]], Any]
    progress: ProgressReporter | None


class _Target(NamedTuple):
    """A block: its run, its window's number in that run and first time step in the item, and its area."""

    run: int
    window: int
    start: int
    area: Area
    size: tuple[int, int]
    progress: ProgressReporter | None


def spans_of(runs: Iterable[WindowRun]) -> Iterator[list[WindowRun]]:
    """Group consecutive runs that share a reference into spans."""
    # A long span spares a video frames that two would both decode. Separate items share none, and want more tasks.
    limit = setting("span-cells") / 3
    for _, alike in groupby(runs, lambda run: (run.recipe.state, run.recipe.exclusion)):
        yield from batched_by_weight(
            alike, lambda run: max(search_work(run.query.shape, run.recipe.settings), limit / 64), limit
        )


def _composing(span: Sequence[WindowRun]) -> Call:
    """Its result has an outcome for each run: what `keep` returned, or the source's error."""
    recipe = span[0].recipe
    described = Call("describe", _describe, [run.query for run in span], recipe)
    targets = (
        _Target(number, window, start, area, run.query.selection.size, run.progress)
        for number, run in enumerate(span)
        for window, (start, stop) in enumerate(pairwise(run.query.edges))
        for area in block_areas((stop - start, *run.query.shape[1:]), recipe.settings.block)
    )
    tiles = batched_by_weight(
        targets, lambda t: search_work([s.stop - s.start for s in t.area], recipe.settings), setting("tile-cells")
    )
    searched = [Call("search", _search, described, tile, recipe) for tile in tiles]
    return Call("gather", _gather, searched, [run.keep for run in span], recipe)


COMPOSE = Work(_composing)


@one_blas_thread()  # a picture's distances from its places depend on the order of their sums
def _describe(queries: Sequence[Chunk], recipe: ComposerSpec) -> list[list[Window] | SbcError]:
    composer = recipe.composer()
    return [attempt(composer.describe, query) for query in queries]


class _Found(NamedTuple):
    """One block's regions, or its source's error. The first block of a window carries the other channels' scores.

    A window that repeats the one before it has no findings.
    """

    run: int
    start: int
    findings: BlockRegions | SbcError | None
    scores: ChannelScores | None = None


def _search(described: list[list[Window] | SbcError], tile: list[_Target], recipe: ComposerSpec) -> list[_Found]:
    composer, found, searched = recipe.composer(), [], Counter[ProgressReporter]()
    for run, number, start, area, size, progress in tile:
        if isinstance(whole := described[run], SbcError):
            found.append(_Found(run, start, whole))
            continue
        if (window := whole[number]).repeats:
            found.append(_Found(run, start, None))
        else:
            findings = composer.search(window, area, size, recipe.exclusion)
            found.append(_Found(run, start, findings, None if any(findings.corner) else window.scores))
        if progress:
            searched[progress] += math.prod(side.stop - side.start for side in area)
    for progress, cells in searched.items():
        progress(f"{tile[0].run} {tile[0].start} {tile[0].area}", cells)
    return found


def _gather(tiles: list[list[_Found]], keepers: list[Callable[..., Any]], recipe: ComposerSpec) -> list[Any]:
    composer, runs = recipe.composer(), [list[_Found]() for _ in keepers]
    for found in chain.from_iterable(tiles):
        runs[found.run].append(found)
    return [
        run[0].findings if isinstance(run[0].findings, SbcError) else keep(_windows(composer, run))
        for run, keep in zip(runs, keepers, strict=True)
    ]


def _windows(composer: Composer, run: Sequence[_Found]) -> list[ComposedWindow]:
    windows: list[ComposedWindow] = []
    for start, (first, *others) in groupby(run, lambda found: found.start):
        blocks = [one.findings for one in (first, *others) if isinstance(one.findings, BlockRegions)]
        windows.append(composer.gather(blocks, start, first.scores) if blocks else windows[-1].repeated())
    return windows
