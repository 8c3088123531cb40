"""The main stage of `score`: compose each item on the cluster, pack it, and add its row to the manifest."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np
from msgspec.structs import replace

from dask_sbc.cluster.run import ProgressReporter
from dask_sbc.cluster.runner import ItemPlan, Job, Subtask
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.engine.composer import runs_of_windows, search_work
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.scoring.graph import COMPOSE, ComposerSpec, WindowRun, spans_of
from dask_sbc.flows.scoring.packing import ComposedItem, Packer, ResultSpec, RunResult, store_run
from dask_sbc.flows.scoring.providers import ReferenceProvider
from dask_sbc.media.source import Source
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.manifest import key_of
from dask_sbc.store.packs import PackSlot
from dask_sbc.store.parts import ResultPart, part_name
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import Writer


def result_key(source: Source, scoring: str) -> str:
    return key_of(source.name, source.url, source.revision, source.hints, scoring)


def compose_sources(
    job: Job, writer: Writer[ResultsManifest], provider: ReferenceProvider, pattern: NameTime | None
) -> None:
    """Score the job's sources. Their events are found afterwards."""
    folder, manifest = writer.folder, writer.manifest

    def add_row(item: ComposedItem, packed: PackSlot | SbcError) -> None:
        spec, source = item.spec, item.spec.item.source
        if isinstance(packed, SbcError):
            job.fail(source, SbcError(f"{source.url}: {packed}"))
            return
        lower, upper, log_n, peaks = np.concatenate([run.totals for run in item.runs]).T.tolist()
        totals = math.fsum(lower), math.fsum(upper), math.fsum(log_n), max(peaks)  # exact, so the order is irrelevant
        identity = spec.item, spec.key, provider.key, spec.state.key, spec.grid
        scored = ResultRow(*identity, *totals, provider.threshold, start_time=spec.start_time, packed=packed)
        manifest.admit(spec.item)
        if (old := manifest.scored.get(source.name)) and old.item.digest in spec.item.digests:
            scored = replace(scored, first_scored=old.scored_since(folder))
        manifest.enter(scored)
        job.done(source, obsolete=spec.parts if len(item.runs) > 1 else None)
        if scored.flagged and not manifest.rules.rules:
            job.run.flag(source.name, scored.score)

    def dated(probed: ProbedSource) -> ProbedSource:
        """With the time in its name, or else that which an earlier run gave it."""
        old = manifest.scored.get(probed.source.name)
        known = old.start_time if old and old.item.digest in probed.digests else None
        return probed.starting_at((pattern.read(probed.source) if pattern else None) or known)

    def plans() -> Iterator[ItemPlan[ResultSpec]]:
        kept_above = provider.threshold if manifest.keep == "events" else None
        for grid, recipe in provider.prepare(job.run, map(dated, job.probe()), job.fail):
            source, probe = grid.probed.source, grid.probed.probe
            if error := attempt(job.run.require_memory, source.url, grid.task_bytes()):
                job.fail(source, error)
                continue
            key, item = result_key(source, provider.key), grid.probed.item(grid.settings.fps)
            spec = ResultSpec(
                folder, key, recipe.state, item, probe.start_time, grid.shape, grid.settings, kept_above, manifest.rules
            )
            yield ItemPlan(source, spec, _subtasks(grid, recipe, spec), probe.frames)

    with closing(Packer(job.run.client, add_row)) as packer:
        for spec, runs in job.map("Composing", COMPOSE, plans(), batches=spans_of, restore=_restore, poll=packer.poll):
            provider.release(spec.state)
            packer.add(ComposedItem(spec, runs))
        packer.poll(wait=True)


def _subtasks(grid: CellGrid, recipe: ComposerSpec, spec: ResultSpec) -> Iterator[Subtask]:
    """One for each run of consecutive windows. A task reports each tile that it searches, by its number of cells."""
    steps = spec.grid[0]
    edges = window_edges(steps, spec.settings.block[0])
    for run in runs_of_windows(edges, search_work(spec.grid[1:], spec.settings)):
        start, stop = run[0], run[-1]
        progress = ProgressReporter(1 / math.prod(spec.grid)) if steps > 1 else None
        store = partial(store_run, spec, grid.steps(start, stop))
        checkpoint = spec.parts / part_name(start, stop) if stop - start < steps else None
        windows = WindowRun(grid.chunk_to_score(start, stop), recipe, store, progress)
        yield Subtask(windows, (stop - start) / steps, checkpoint, progress)


def _restore(subtask: Subtask) -> RunResult:
    assert subtask.checkpoint is not None
    return RunResult.of(ResultPart.read(subtask.checkpoint))
