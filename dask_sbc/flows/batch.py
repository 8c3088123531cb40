"""Scoring a batch: which windows are still to do, and each item's row once they are done."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from dask_sbc.cluster.jobs import Crash, run_jobs
from dask_sbc.cluster.run import Run
from dask_sbc.composition.gather import Composition
from dask_sbc.composition.search import Exclusion
from dask_sbc.errors import SbcError
from dask_sbc.flows.footage import blame, probe_all
from dask_sbc.flows.grounds import Grounds
from dask_sbc.flows.layout import Layout
from dask_sbc.flows.settling import changed_while_read
from dask_sbc.flows.spans import Composer, Part, runs_of_windows, spans_of, submit_span
from dask_sbc.media.source import Source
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
    return source.name not in manifest.failed and scored is not None and scored.key == item_key(source, scoring)


@dataclass(frozen=True)
class _WriteWindow:
    """Writes the windows of a part whose STEP table `steps` begins at the time step `first`."""

    files: ItemFiles
    first: int
    steps: np.ndarray

    def __call__(self, start: int, composed: Composition, irregularity: np.ndarray) -> Totals:
        steps = self.steps[start - self.first :][: len(irregularity)]
        return self.files.write_window(start, composed, irregularity, steps)


@dataclass
class _Underway:
    layout: Layout
    state: State
    windows: int
    totals: list[Totals] = field(default_factory=list)


class Batch:
    def __init__(self, run: Run, writer: Writer[ResultsManifest], grounds: Grounds) -> None:
        self._run, self._writer, self._grounds, self._scoring = run, writer, grounds, grounds.key
        self._underway: dict[str, _Underway] = {}

    def score(self, sources: Sequence[Source]) -> None:
        client = self._run.client
        self._run.begin("Composing", len(sources))
        for span, outcomes in run_jobs(
            client,
            spans_of(self._parts(sources)),
            lambda span: submit_span(client, span),
            lambda span: ([part] for part in span if part.name in self._underway),
        ):
            for part, outcome in zip(span, [outcomes] if isinstance(outcomes, Crash) else outcomes, strict=True):
                if (item := self._underway.get(part.name)) is None:  # another of its parts has failed
                    continue
                source = item.layout.footage.source
                if isinstance(outcome, SbcError):
                    self._fail(source, blame(source, outcome))
                else:
                    share = (part.edges[-1] - part.edges[0]) / item.layout.grid[0]
                    self._run.figures.frames += round(share * item.layout.footage.probe.frames)
                    self._add(item, outcome)
            self._writer.commit_if_due()

    def _parts(self, sources: Sequence[Source]) -> Iterator[Part]:
        fitting = 0
        for ready in self._grounds.prepare(self._run, probe_all(self._run, sources, self._fail), self._fail):
            source, needed = ready.layout.footage.source, ready.layout.task_bytes()
            try:
                if needed > fitting:  # the scheduler is not asked for every item
                    self._run.require_memory(source.url, needed)
                    fitting = needed
            except SbcError as error:
                self._fail(source, error)
            else:
                yield from self._parts_of(*ready)

    def _parts_of(self, layout: Layout, composer: Composer, exclusion: Exclusion | None) -> Iterator[Part]:
        source = layout.footage.source
        files = ItemFiles.at(self._writer.folder, item_key(source, self._scoring), layout.grid, layout.settings)
        item = self._underway[source.name] = _Underway(layout, composer.state, len(files.edges) - 1)
        written = files.written_windows() if item.windows > 1 else {}
        self._add(item, list(written.values()))
        for run in runs_of_windows(files.edges, set(written), composer.work(layout.grid[1:])):
            if source.name not in self._underway:
                return
            keep = _WriteWindow(files, run[0], layout.steps(run[0], run[-1]))
            yield Part(source.name, layout.passage(run[0], run[-1]), layout.size, run, composer, keep, exclusion)

    def _add(self, item: _Underway, totals: Sequence[Totals]) -> None:
        item.totals += totals
        self._run.advance(len(totals) / item.windows)
        if len(item.totals) < item.windows:
            return
        layout, manifest = item.layout, self._writer.manifest
        source = layout.footage.source
        if self._left_for_later(source):
            return
        lowers, uppers, log_ns, peaks = zip(*item.totals, strict=True)
        manifest.scored[source.name] = Scored(
            layout.footage.item(layout.settings.fps),
            item_key(source, self._scoring),
            self._scoring,
            item.state.key,
            layout.grid,
            math.fsum(lowers),  # exact, so the order in which windows finish is of no account
            math.fsum(uppers),
            math.fsum(log_ns),
            max(peaks),
            self._grounds.threshold,
        )
        manifest.failed.pop(source.name, None)
        self._run.figures.items_done += 1
        if manifest.scored[source.name].flagged:
            self._run.flag(source.name, max(peaks))
        del self._underway[source.name]
        self._grounds.release(item.state)

    def _left_for_later(self, source: Source) -> bool:
        if not changed_while_read(source):
            return False
        self._underway.pop(source.name, None)
        return True

    def _fail(self, source: Source, error: SbcError) -> None:
        if self._left_for_later(source):
            return
        item = self._underway.pop(source.name, None)
        self._writer.manifest.failed[source.name] = str(error)
        self._run.fail(str(error))
        self._run.advance(1 if item is None else 1 - len(item.totals) / item.windows)
