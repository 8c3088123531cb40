"""Bringing a folder of counts up to date with its sources."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run, record_idle_run, running
from dask_sbc.engine.options import check_size
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.flows.counting.following import Following, counted_key, follow
from dask_sbc.flows.counting.learning import learn
from dask_sbc.flows.counting.marks import check_marks
from dask_sbc.flows.counting.periods import Footage, is_footage, shows_other_view, with_backgrounds
from dask_sbc.flows.counting.placing import place_all, placed_key
from dask_sbc.flows.inputs.finding import Inputs
from dask_sbc.flows.inputs.probing import check_names, probe_all, renamed
from dask_sbc.media.source import Source
from dask_sbc.shapes.stamps import sides_of
from dask_sbc.store.counting_model import CountingModel
from dask_sbc.store.counts import (
    MODEL,
    MOT,
    CountsManifest,
    Marks,
    Placed,
    remove_unused_work,
    write_count_tables,
)
from dask_sbc.store.file_names import bare_name, folded, safe_path
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of
from dask_sbc.store.records import scaled_size
from dask_sbc.store.writer import Writer

logger = logging.getLogger(__name__)
_SIDE = 360
_BATCH = 32  # items whose frames' times are held at once


def update_counts(
    writer: Writer[CountsManifest], inputs: Inputs, given: CountingModel | None, marks: Marks, size: int | None
) -> None:
    """Count the sources that are new or changed, and follow all items anew if the marks are others."""
    folder, manifest = writer.folder, writer.manifest
    known = {name: row.placed for name, row in manifest.counted.items()}
    check_names(inputs.sources, known, folder)
    for name, placed in known.items():
        check_marks(marks, placed.item.size, name)
    job = _Counting(writer, _model_of(folder, given, size), marks, size)
    manifest.forget_past_failures(inputs.sources)
    due = [source for source in inputs.sources if not job.is_placed(source)]
    settings = {"zones": [name for name, _ in marks.zones], "lines": marks.lines, "size": size}
    if due or job.to_follow_again():
        inputs.stage()
        with running("count", output=folder, settings=settings, sees=[folder.url, *inputs.samples()]) as run:
            run.metrics.items_skipped = len(inputs.sources) - len(due)
            job.count(run, due)
    else:
        record_idle_run("count", folder, settings, len(inputs.sources))
    for old in renamed(inputs.sources, {name: row.placed for name, row in manifest.counted.items()}):
        (folder / MOT).remove(manifest.counted.pop(old).mot)
    manifest.marks = marks
    write_count_tables(folder, manifest)
    writer.commit()
    remove_unused_work(folder, manifest)


def held_model(folder: Folder) -> CountingModel | None:
    return CountingModel.read(folder / MODEL) if kind_of(folder / MODEL) else None


def _model_of(folder: Folder, given: CountingModel | None, size: int | None) -> CountingModel | None:
    held = held_model(folder)
    if held and given and held.manifest.key != given.manifest.key:
        raise SbcError(f"{folder}: was counted with another model; leave out --model, or name another output")
    model = held or given
    if model and size is not None and check_size(size) < min(model.manifest.size):
        raise SbcError(f"the model works at a --size of {min(model.manifest.size)}; for {size}, learn a new one")
    if given and not held:
        given.write(folder / MODEL)
    return model


class _Counting:
    def __init__(
        self, writer: Writer[CountsManifest], model: CountingModel | None, marks: Marks, side: int | None
    ) -> None:
        self._writer, self._folder, self._manifest = writer, writer.folder, writer.manifest
        self._model, self._marks, self._side = model, marks, check_size(_SIDE if side is None else side)
        self._size = model.manifest.size if model else None
        self._failed: set[str] = set()
        self._paths = {folded(row.mot) for row in self._manifest.counted.values()}

    def is_placed(self, source: Source) -> bool:
        row = self._manifest.counted.get(source.name)
        model = self._model.manifest if self._model else None
        if is_current := row is not None and row.placed.key == placed_key(source, row.placed.size, model):
            self._manifest.forget_failure(source.name)
        return is_current

    def to_follow_again(self) -> list[Placed]:
        return [
            row.placed
            for row in self._manifest.counted.values()
            if row.key != counted_key(row.placed, self._marks) or not (self._folder / MOT).exists(row.mot)
        ]

    def count(self, run: Run, due: Sequence[Source]) -> None:
        self._run = run
        batches = self._batches(due)
        if self._model is None and due:
            first = next(batches)
            self._learn(chain([first], batches), due)
            batches = chain([first], self._batches(due, skip=1))
        for batch in batches:
            for footage in batch:
                if self._model and shows_other_view(footage, self._model.view):
                    name = footage.probed.source.name
                    logger.warning("%s: shows another view than the model's, so its counts may be wrong", name)
            model = self._model.manifest if self._model else None
            placed = place_all(run, self._folder, batch, model, self._fail)
            self._follow(placed)
            run.metrics.items_done += len(placed)
        self._follow(self.to_follow_again())

    def _batches(self, due: Sequence[Source], skip: int = 0) -> Iterator[list[Footage]]:
        """Each batch is spread over all the sources, so that the first is a fair sample to learn from."""
        count = -(-len(due) // _BATCH)
        for number in range(skip, count):
            sources = [source for source in due[number::count] if source.name not in self._failed]
            probed = [one for one in probe_all(self._run, sources, self._fail) if is_footage(one, self._fail)]
            self._size = self._size or self._working_size(probed)
            for one in probed:
                check_marks(self._marks, one.probe.size, one.source.name)
            yield with_backgrounds(self._run, self._folder, probed, self._size, self._fail) if self._size else []

    def _working_size(self, probed: Sequence[ProbedSource]) -> tuple[int, int] | None:
        sizes = Counter(sorted(scaled_size(one.probe.size, min(self._side, one.probe.side)) for one in probed))
        return sizes.most_common(1)[0][0] if sizes else None

    def _learn(self, batches: Iterator[list[Footage]], due: Sequence[Source]) -> None:
        self._model = learn(self._run, batches, due[0].url if len(due) == 1 else f"the footage of {len(due)} sources")
        if self._model:
            self._model.write(self._folder / MODEL)

    def _follow(self, placed: Sequence[Placed]) -> None:
        sides = sides_of(self._model.figures) if self._model else np.zeros((1, 2))
        jobs = [Following(one, self._mot_path(one.item.source)) for one in placed]
        self._run.begin("Following", len(jobs))
        for _, row in map_items(self._run.client, each("follow", follow, self._folder, self._marks, sides), jobs):
            self._manifest.counted[row.placed.item.name] = row
            if row.placed.item.name not in self._failed:
                self._manifest.forget_failure(row.placed.item.name)
            self._run.advance()
            self._writer.commit_if_due()

    def _mot_path(self, source: Source) -> str:
        if row := self._manifest.counted.get(source.name):
            return row.mot
        stem, number = safe_path(bare_name(source)), 1
        while folded(path := f"{stem}{f'~{number}' * (number > 1)}.txt") in self._paths:
            number += 1
        self._paths.add(folded(path))
        return path

    def _fail(self, source: Source, error: SbcError) -> None:
        self._failed.add(source.name)
        self._manifest.add_failure(source, str(error))
        self._run.fail(str(error))
