"""`ingest`: decode sources into a corpus of chunked zarr volumes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Unpack

import numpy as np

from dask_sbc.batching import up_to
from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run, record_idle_run, running
from dask_sbc.config import setting
from dask_sbc.engine.options import check_size
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.checks import nothing_usable
from dask_sbc.flows.inputs.finding import STAGED, Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.inputs.probing import check_names, probe_all, renamed
from dask_sbc.flows.inputs.stability import changed_while_read
from dask_sbc.media.source import Location, Source
from dask_sbc.store.arrays import StoredArray, rows_per_chunk
from dask_sbc.store.corpus import Corpus, CorpusManifest, Volume, write_probe
from dask_sbc.store.folder import Folder
from dask_sbc.store.hierarchy import write_groups
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import scaled_size
from dask_sbc.store.writer import Writer, writing

_TASK_FRAMES = 1024
_IMAGE_FRAMES = 32  # opening and writing a file costs as much as this many frames


class _FrameRun(NamedTuple):
    """The frames that one task decodes: whole chunks of `rows` frames of one volume, from frame `start` on."""

    selection: FrameSelection
    volume: Folder
    shape: tuple[int, ...]
    rows: int
    start: int


def ingest(sources: Sources, output: Location, *, size: int | None = None, **reading: Unpack[ReadingOptions]) -> Corpus:
    """Decode videos, images and arrays into a corpus, which `fit` and `score` take as a source.

    Items that the corpus already holds, unchanged, are skipped, and an interrupted item resumes.

    Parameters
    ----------
    sources : path, array, Corpus, or a list or mapping of them
        Files, folders, globs or arrays. A mapping gives them names.
    output : path or URL
        The corpus to make or extend.
    size : int, optional
        The cap on each item's shorter side, in pixels. By default the corpus's own, or else `sbc.size`.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    Corpus
        A mapping from item name to a lazy (t, y, x, 3) array. Its `failed` gives the cause for each unreadable source.

    Examples
    --------
    >>> import numpy as np
    >>> import dask_sbc as sbc
    >>> clip = np.zeros((10, 64, 96), np.uint8)
    >>> corpus = sbc.ingest({"clip": clip}, "corpus.zarr", size=32)
    >>> corpus["clip"].shape
    (10, 32, 48, 3)
    """
    folder = Folder.at(output)
    inputs = find_inputs(sources, Reading(**reading), folder)
    with writing(folder, CorpusManifest(check_size(size))) as writer:
        manifest = writer.manifest
        if size not in (None, manifest.size):
            raise SbcError(f"{folder}: was ingested with --size {manifest.size}; use another output for --size {size}")
        check_names(inputs.sources, manifest.volumes, folder)
        due = [s for s in inputs.sources if s.name in manifest.failed or _held_key(manifest, s) != _key(s, manifest)]
        manifest.forget_past_failures(inputs.sources)
        try:
            _ingest(writer, inputs, due)
        finally:
            for name in renamed(inputs.sources, manifest.volumes):
                del manifest.volumes[name]
            writer.commit()
        nothing_usable(inputs.sources, manifest.failed)
    return Corpus(folder.url)


def _ingest(writer: Writer[CorpusManifest], inputs: Inputs, due: Sequence[Source]) -> None:
    folder, settings = writer.folder, {"size": writer.manifest.size}
    if not due:
        record_idle_run("ingest", folder, settings, len(inputs.sources))
        return
    inputs.stage()
    with running("ingest", output=folder, settings=settings, sees=inputs.samples()) as run:
        run.metrics.items_skipped = len(inputs.sources) - len(due)
        try:
            _Ingestion(run, writer).ingest(due)
        finally:
            writer.commit()  # before the cluster closes, which waits for running tasks
    folder.remove(STAGED)


def _key(source: Source, manifest: CorpusManifest) -> str:
    return key_of(source.name, source.revision, source.hints, manifest.size)


def _held_key(manifest: CorpusManifest, source: Source) -> str | None:
    return manifest.volumes[source.name].key if source.name in manifest.volumes else None


class _Ingestion:
    def __init__(self, run: Run, writer: Writer[CorpusManifest]) -> None:
        self._run, self._writer, self._manifest = run, writer, writer.manifest
        self._open: dict[str, ProbedSource] = {}
        self._written: Counter[str] = Counter()

    def ingest(self, sources: Sequence[Source]) -> None:
        self._run.begin("Decoding", len(sources))
        for frames, _ in map_items(
            self._run.client,
            each("decode", _decode),
            self._frame_runs(sources),
            batches=up_to(_TASK_FRAMES, lambda frames: max(len(frames.selection.marks), _IMAGE_FRAMES)),
            blame=lambda frames: frames.selection.source.url,
            on_error=lambda frames, error: self._fail(frames.selection.source, error),
            wanted=lambda frames: frames.selection.source.name in self._open,
        ):
            self._count(frames)
            self._writer.commit_if_due()

    def _frame_runs(self, sources: Sequence[Source]) -> Iterator[_FrameRun]:
        for probed in probe_all(self._run, sources, self._fail):
            source, probe = probed.source, probed.probe
            self._open[source.name] = probed
            size = scaled_size(probe.size, min(self._manifest.size, *probe.size))
            shape = (probe.frames, *size, 3)
            rows = rows_per_chunk(shape, np.dtype(np.uint8))
            volume = self._writer.folder / "items" / _key(source, self._manifest)
            length = rows * max(1, _TASK_FRAMES // rows)
            for start in range(0, probe.frames, length):
                frames = np.arange(start, min(start + length, probe.frames))
                if source.name in self._open:
                    yield _FrameRun(FrameSelection.of(probed, frames, size), volume, shape, rows, start)

    def _count(self, frame_run: _FrameRun) -> None:
        name, frames = frame_run.selection.source.name, len(frame_run.selection.marks)
        probed = self._open[name]
        self._written[name] += frames
        self._run.metrics.frames += frames
        self._run.advance(frames / probed.probe.frames)
        if self._written[name] < probed.probe.frames:
            return
        del self._open[name], self._written[name]
        if not changed_while_read(probed.source):
            write_probe(frame_run.volume, probed.probe)
            self._manifest.volumes[name] = Volume(probed.item(setting("fps")), _key(probed.source, self._manifest))
            self._manifest.forget_failure(name)
            self._run.metrics.items_done += 1

    def _fail(self, source: Source, error: SbcError) -> None:
        self._open.pop(source.name, None)
        if not changed_while_read(source):
            self._manifest.add_failure(source, str(error))
            self._run.fail(str(error))


def _decode(frame_run: _FrameRun) -> SbcError | None:
    """Decode and write a run of frames. An error in the source is returned, and an error in writing is raised."""
    is_long = len(frame_run.selection.marks) < frame_run.shape[0]
    marker = f"{frame_run.start}.done"
    if is_long and frame_run.volume.exists(marker):
        return None
    frames, pixels = frame_run.selection.read(), None
    for start in range(frame_run.start, frame_run.start + len(frame_run.selection.marks), frame_run.rows):
        try:
            chunk = list(islice(frames, frame_run.rows))
            if len({frame.dtype for frame in chunk} | ({pixels.dtype} if pixels else set())) > 1:
                raise SbcError(
                    f"{frame_run.selection.source.url}: mixes frames of 8 and 16 bits; convert them to one depth"
                )
        except SbcError as error:
            return SbcError(str(error))
        pixels = StoredArray(
            frame_run.volume / "pixels", frame_run.shape, chunk[0].dtype, frame_run.rows, tuple("tyxc")
        )
        pixels.write_rows(start, np.stack(chunk))
        if start == 0:
            write_groups(frame_run.volume)
            pixels.write_metadata()
    if is_long:
        frame_run.volume.write(marker, b"")
    return None
