"""Scoring a batch: which windows are still to do, and each item's row once they are packed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from distributed import Future

from dask_sbc.cluster.jobs import Crash, map_items, result_of
from dask_sbc.cluster.run import Run
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.search import Exclusion
from dask_sbc.engine.composer import runs_of_windows, search_work
from dask_sbc.engine.grid import CellGrid
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.probing import probe_all
from dask_sbc.flows.inputs.stability import changed_while_read
from dask_sbc.flows.scoring.graph import COMPOSE, Recipe, WindowRun, spans_of
from dask_sbc.flows.scoring.packing import KeepRun, Kept, Packing, WaitingPictures, submit_packing
from dask_sbc.flows.scoring.providers import ReferenceProvider
from dask_sbc.media.source import Source
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.packs import Packed
from dask_sbc.store.parts import Totals, Written, written_windows
from dask_sbc.store.result import Scored
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.state import State
from dask_sbc.store.writer import Writer


def item_key(source: Source, scoring: str) -> str:
    return key_of(source.name, source.url, source.revision, source.hints, scoring)


@dataclass
class _Underway:
    grid: CellGrid
    state: State
    packing: Packing
    windows: int
    written: dict[int, Written] = field(default_factory=dict)


class _Composed(NamedTuple):
    """An item that only waits to be packed."""

    packing: Packing
    state: str
    totals: Totals
    start_time: datetime | None


class Batch:
    """Scores sources on the cluster, and enters each in the manifest when it is packed."""

    def __init__(self, run: Run, writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
        self._run, self._writer, self._provider, self._scoring = run, writer, provider, provider.key
        self._kept_above = provider.threshold if writer.manifest.keep == "events" else None
        self._underway: dict[str, _Underway] = {}
        self._composed: dict[str, _Composed] = {}
        self._pictures = WaitingPictures()
        self._videos: dict[str, Future] = {}
        self._used_parts: list[Folder] = []

    def score(self, sources: Sequence[Source]) -> None:
        self._run.begin("Composing", len(sources))
        try:
            self._compose(sources)
            self._enter_videos(list(self._videos))
        finally:
            for future in self._videos.values():
                future.release()
            self._enter_pictures()

    def _compose(self, sources: Sequence[Source]) -> None:
        def source_of(windows: WindowRun) -> Source:
            return self._underway[windows.name].grid.probed.source

        for windows, kept in map_items(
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
            self._add(item, kept)
            self._enter_videos([name for name, future in self._videos.items() if future.done()])
            if self._pictures.have_waited_long():
                self._enter_pictures()
            if self._writer.commit_if_due():  # not before, or a kill would lose the item
                while self._used_parts:
                    self._used_parts.pop().remove()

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
        source, settings = grid.probed.source, grid.settings
        key, edges = item_key(source, self._scoring), window_edges(grid.shape[0], settings.block[0])
        described = grid.probed.item(settings.fps)
        packing = Packing(self._writer.folder, key, described, grid.shape, settings, self._kept_above)
        item = self._underway[source.name] = _Underway(grid, recipe.state, packing, len(edges) - 1)
        written = written_windows(packing.parts) if item.windows > 1 else {}
        self._add(item, Kept(written))
        for run in runs_of_windows(edges, set(written), search_work(grid.shape[1:], settings)):
            if source.name not in self._underway:
                return
            keep = KeepRun(packing, grid.steps(run[0], run[-1]))
            chunk, progress = grid.chunk_to_score(run[0], run[-1]), None
            if item.windows > 1:
                weight = (len(run) - 1) / item.windows / ((run[-1] - run[0]) * math.prod(grid.shape[1:]))
                progress = self._run.open_job((source.name, run[0]), weight)
            yield WindowRun(source.name, chunk, grid.size, run, recipe, keep, exclusion, progress)

    def _add(self, item: _Underway, kept: Kept) -> None:
        item.written |= kept.windows
        self._run.advance(len(kept.windows) / item.windows)
        source, packing = item.grid.probed.source, item.packing
        if len(item.written) < item.windows or self._left_for_later(source):
            return
        *bounds, peaks = zip(*(window.totals for window in item.written.values()), strict=True)
        lower, upper, log_n = map(math.fsum, bounds)  # exact, so the order in which windows finish is of no account
        totals, start_time = Totals(lower, upper, log_n, max(peaks)), item.grid.probed.probe.start_time
        self._composed[source.name] = _Composed(packing, item.state.key, totals, start_time)
        del self._underway[source.name]
        self._provider.release(item.state)
        if kept.packed is not None:
            self._enter(source.name, kept.packed)
        elif kept.part is None:
            self._videos[source.name] = submit_packing(self._run.client, packing, item.written)
        else:
            if not self._pictures.has_room_for(packing):
                self._enter_pictures()
            self._pictures.add(packing, kept.part)

    def _enter_videos(self, names: Sequence[str]) -> None:
        for name in names:
            packing = self._composed[name].packing
            try:
                self._enter(name, result_of(self._videos[name]))
                self._used_parts.append(packing.parts)
            except Crash as crash:
                self._record_failure(packing.item.source, f"{packing.item.source.url}: {crash}")
            del self._videos[name]

    def _enter_pictures(self) -> None:
        for name, packed in self._pictures.pack().items():
            self._enter(name, packed)

    def _enter(self, name: str, packed: Packed) -> None:
        packing, state, totals, start_time = self._composed.pop(name)
        known = packing.item, packing.key, self._scoring, state, packing.grid
        scored = Scored(*known, *totals, self._provider.threshold, start_time=start_time, packed=packed)
        self._writer.manifest.enter(scored)
        self._writer.manifest.forget_failure(name)
        self._run.metrics.items_done += 1
        if scored.flagged:
            self._run.flag(name, scored.score)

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
        self._record_failure(source, str(error))
        self._run.advance(1 if item is None else 1 - len(item.written) / item.windows)

    def _record_failure(self, source: Source, cause: str) -> None:
        self._writer.manifest.add_failure(source, cause)
        self._run.fail(cause)
