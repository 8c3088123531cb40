"""`ingest`: decode sources into a corpus of chunked zarr volumes."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Unpack

import numpy as np

from dask_sbc.batching import up_to
from dask_sbc.cluster.runner import ItemPlan, Subtask, run_job
from dask_sbc.cluster.tasks import each
from dask_sbc.config import setting
from dask_sbc.engine.options import check_size
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.inputs import STAGED, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.media.source import Location, Probe, Source
from dask_sbc.store.arrays import StoredArray, rows_per_chunk, write_groups
from dask_sbc.store.corpus import Corpus, CorpusManifest, Volume, volume_folder, write_probe
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import scaled_size
from dask_sbc.store.writer import writing

_TASK_FRAMES = 1024
_IMAGE_FRAMES = 32  # opening and writing a file costs as much as this many frames


class _FrameRun(NamedTuple):
    """The frames that one task decodes: whole chunks of `rows` frames of one volume, from frame `start` on.

    A `picture` comes with its probe, and is stored with that.
    """

    selection: FrameSelection
    volume: Folder
    shape: tuple[int, ...]
    rows: int
    start: int
    checkpoint: Folder | None
    picture: Probe | None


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
        skipped = manifest.recognise(inputs.sources, folder)

        def is_current(source: Source) -> bool:
            volume = None if source.name in manifest.failed else manifest.volumes.get(source.name)
            is_held = volume is not None and volume.item.source == source.read_like(volume.item.source)
            return is_held or source.name in skipped

        with run_job("ingest", inputs, writer, is_current=is_current, settings={"size": manifest.size}) as job:
            plans = (_plan(probed, folder, manifest.size) for probed in job.probe())
            batches = up_to(_TASK_FRAMES, lambda run: max(len(run.selection.marks), _IMAGE_FRAMES))
            for (probed, key), _ in job.map("Decoding", each("decode", _decode), plans, batches=batches):
                if probed.probe.is_clip:
                    write_probe(volume_folder(folder, key), probed.probe)
                manifest.admit(item := probed.item(setting("fps")))
                manifest.volumes[item.name] = Volume(item, key)
                job.done(probed.source)
            folder.remove(STAGED)
    return Corpus(folder.url)


def _plan(probed: ProbedSource, corpus: Folder, side: int) -> ItemPlan[tuple[ProbedSource, str]]:
    key = key_of(probed.source.name, probed.digest, probed.source.hints, side)
    subtasks = _subtasks(probed, volume_folder(corpus, key), side)
    return ItemPlan(probed.source, (probed, key), subtasks, probed.probe.frames)


def _subtasks(probed: ProbedSource, volume: Folder, side: int) -> Iterator[Subtask]:
    probe = probed.probe
    size = scaled_size(probe.size, min(side, *probe.size))
    shape = (probe.frames, *size, 3)
    rows = rows_per_chunk(shape, np.dtype(np.uint8))
    length = rows * max(1, _TASK_FRAMES // rows)
    for start in range(0, probe.frames, length):
        frames = np.arange(start, min(start + length, probe.frames))
        checkpoint = volume / f"{start}.done" if probe.frames > length else None
        selection, picture = FrameSelection.of(probed, frames, size), None if probe.is_clip else probe
        argument = _FrameRun(selection, volume, shape, rows, start, checkpoint, picture)
        yield Subtask(argument, len(frames) / probe.frames, checkpoint)


def _decode(frame_run: _FrameRun) -> SbcError | None:
    """Decode and write a run of frames. An error in the source is returned, and an error in writing is raised."""
    selection, volume, shape, rows, first, checkpoint, picture = frame_run
    frames, dtypes = selection.read(), set()
    for start in range(first, first + len(selection.marks), rows):
        if isinstance(chunk := attempt(list[np.ndarray], islice(frames, rows)), SbcError):
            return chunk
        dtypes |= {frame.dtype for frame in chunk}
        if len(dtypes) > 1:
            return SbcError(f"{selection.source.url}: mixes frames of 8 and 16 bits; convert them to one depth")
        if picture:
            write_probe(volume, picture, pixels=np.stack(chunk))
            return None
        pixels = StoredArray(volume / "pixels", shape, chunk[0].dtype, rows, tuple("tyxc"))
        pixels.write_rows(start, np.stack(chunk))
        if start == 0:
            write_groups(volume)
            pixels.write_metadata()
    if checkpoint:
        checkpoint.write("", b"")
    return None
