"""Scoring a batch: which windows are still to do, and each item's row once they are done."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from dask_sbc.cluster.jobs import map_items
from dask_sbc.composition.search import Exclusion
from dask_sbc.engine.composer import Composed, runs_of_windows, search_work
from dask_sbc.engine.grid import CellGrid
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.probing import probe_all
from dask_sbc.flows.inputs.stability import changed_while_read
from dask_sbc.flows.scoring.graph import COMPOSE, Recipe, WindowRun, spans_of
from dask_sbc.flows.scoring.providers import ReferenceProvider
from dask_sbc.media.source import Source
from dask_sbc.monitoring.run import Run
from dask_sbc.store.contents import State
from dask_sbc.store.manifest import key_of
from dask_sbc.store.result import Scored
from dask_sbc.store.results import ResultsManifest
from dask_sbc.store.windows import ItemFiles, Totals
from dask_sbc.store.writer import Writer


def item_key(source: Source, scoring: str) -> str:
    return key_of(source.name, source.url, source.revision, source.hints, scoring)


def is_current(manifest: ResultsManifest, source: Source, scoring: str) -> bool:
    scored = manifest.scored.get(source.name)
    return scored is not None and scored.key == item_key(source, scoring)


@dataclass(frozen=True)
class _WriteWindow:
    """Writes the windows of a run whose STEP table `steps` begins at the time step `first`."""

    files: ItemFiles
    first: int
    steps: np.ndarray

    def __call__(self, window: Composed) -> Totals:
        steps = self.steps[window.start - self.first :][: len(window.irregularity)]
        return self.files.write_window(*window, steps)


@dataclass
class _Underway:
    grid: CellGrid
    state: State
    windows: int
    totals: list[Totals] = field(default_factory=list)


class Batch:
    """Scores sources on the cluster, and enters each in the manifest when its last window is written."""

    def __init__(self, run: Run, writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
        self._run, self._writer, self._provider, self._scoring = run, writer, provider, provider.key
        self._underway: dict[str, _Underway] = {}

    def score(self, sources: Sequence[Source]) -> None:
        def source_of(windows: WindowRun) -> Source:
            return self._underway[windows.name].grid.probed.source

        self._run.begin("Composing", len(sources))
        for windows, totals in map_items(
            self._run.client,
            COMPOSE,
            self._runs(sources),
            batches=spans_of,
            blame=lambda windows: source_of(windows).url,
            on_error=lambda windows, error: self._fail(source_of(windows), error),
            wanted=lambda windows: windows.name in self._underway,  # or other windows of the item have failed
        ):
            item = self._underway[windows.name]
            share = (windows.edges[-1] - windows.edges[0]) / item.grid.shape[0]
            self._run.metrics.frames += round(share * item.grid.probed.probe.frames)
            self._run.close_job((windows.name, windows.edges[0]))
            self._add(item, totals)
            self._writer.commit_if_due()

    def _runs(self, sources: Sequence[Source]) -> Iterator[WindowRun]:
        fitting = 0
        for ready in self._provider.prepare(self._run, probe_all(self._run, sources, self._fail), self._fail):
            source, needed = ready.grid.probed.source, ready.grid.task_bytes()
            try:
                if needed > fitting:  # the scheduler is not asked for every item
                    self._run.require_memory(source.url, needed)
                    fitting = needed
            except SbcError as error:
                self._fail(source, error)
            else:
                yield from self._runs_of(*ready)

    def _runs_of(self, grid: CellGrid, recipe: Recipe, exclusion: Exclusion | None) -> Iterator[WindowRun]:
        source = grid.probed.source
        files = ItemFiles.at(self._writer.folder, item_key(source, self._scoring), grid.shape, grid.settings)
        item = self._underway[source.name] = _Underway(grid, recipe.state, len(files.edges) - 1)
        written = files.written_windows() if item.windows > 1 else {}
        self._add(item, list(written.values()))
        for run in runs_of_windows(files.edges, set(written), search_work(grid.shape[1:], grid.settings)):
            if source.name not in self._underway:
                return
            keep = _WriteWindow(files, run[0], grid.steps(run[0], run[-1]))
            chunk, progress = grid.chunk_to_score(run[0], run[-1]), None
            if item.windows > 1:
                weight = (len(run) - 1) / item.windows / ((run[-1] - run[0]) * math.prod(grid.shape[1:]))
                progress = self._run.open_job((source.name, run[0]), weight)
            yield WindowRun(source.name, chunk, grid.size, run, recipe, keep, exclusion, progress)

    def _add(self, item: _Underway, totals: Sequence[Totals]) -> None:
        item.totals += totals
        self._run.advance(len(totals) / item.windows)
        if len(item.totals) < item.windows:
            return
        grid, manifest = item.grid, self._writer.manifest
        source = grid.probed.source
        if self._left_for_later(source):
            return
        lowers, uppers, log_ns, peaks = zip(*item.totals, strict=True)
        scored = Scored(
            grid.probed.item(grid.settings.fps),
            item_key(source, self._scoring),
            self._scoring,
            item.state.key,
            grid.shape,
            math.fsum(lowers),  # exact, so the order in which windows finish is of no account
            math.fsum(uppers),
            math.fsum(log_ns),
            max(peaks),
            self._provider.threshold,
            start_time=grid.probed.probe.start_time,
        )
        manifest.enter(scored)
        manifest.forget_failure(source.name)
        self._run.metrics.items_done += 1
        if scored.flagged:
            self._run.flag(source.name, max(peaks))
        del self._underway[source.name]
        self._provider.release(item.state)

    def _left_for_later(self, source: Source) -> bool:
        if not changed_while_read(source):
            return False
        self._underway.pop(source.name, None)
        return True

    def _fail(self, source: Source, error: SbcError) -> None:
        if self._left_for_later(source):
            return
        item = self._underway.pop(source.name, None)
        for start in range(item.grid.shape[0]) if item else ():
            self._run.close_job((source.name, start))
        self._writer.manifest.add_failure(source, str(error))
        self._run.fail(str(error))
        self._run.advance(1 if item is None else 1 - len(item.totals) / item.windows)
