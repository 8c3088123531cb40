"""Sources of every kind behind one way to probe them and one way to read them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.jobs import Crash, run_jobs, submit
from dask_sbc.cluster.run import Run
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media import arrays, images, videos
from dask_sbc.media.digests import content_digest
from dask_sbc.media.source import Probe, Source
from dask_sbc.store.corpus import probe_volume, read_volume
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

logger = logging.getLogger(__name__)
_MODULES = {"image": images, "frames": images, "video": videos, "array": arrays, "memory": arrays}
_IMAGES_PER_PROBE = 64
Fail = Callable[[Source, SbcError], None]
"""Told of each source that has to be left out."""


class Footage(NamedTuple):
    """A source that has been probed."""

    source: Source
    probe: Probe
    digest: str

    def times(self, fps: float) -> np.ndarray:
        """The frames' times, at `fps` if the source has no clock."""
        return np.arange(self.probe.frames + 1) / fps if self.probe.times is None else self.probe.times

    def item(self, fps: float) -> Item:
        return Item(self.source, self.digest, self.probe.size, self.probe.frames, float(self.times(fps)[-1]))


class Excerpt(NamedTuple):
    """Frames of a source at one size. The frame of each mark comes `repeats` times."""

    source: Source
    marks: np.ndarray
    repeats: np.ndarray
    size: tuple[int, int]

    @classmethod
    def of(cls, footage: Footage, frames: np.ndarray, size: tuple[int, int]) -> "Excerpt":
        distinct, repeats = np.unique(frames, return_counts=True)
        parts = tuple(footage.source.parts[frame] for frame in distinct) if footage.source.parts else ()
        return cls(replace(footage.source, parts=parts), footage.probe.marks[distinct], repeats, size)

    def read(self) -> Iterator[np.ndarray]:
        reader = read_volume if self.source.kind == "volume" else _MODULES[self.source.kind].read
        for frame, repeats in zip(reader(self.source, self.marks, self.size), self.repeats, strict=True):
            for _ in range(repeats):
                yield frame


def probe(source: Source) -> Footage:
    found = probe_volume(Folder(source.url)) if source.kind == "volume" else _MODULES[source.kind].probe(source)
    if found.times is None and found.is_clip and source.hints.fps:
        found = found._replace(times=np.arange(found.frames + 1) / source.hints.fps)
    return Footage(source, found, content_digest(source))


def probe_all(run: Run, sources: Iterable[Source], fail: Fail) -> Iterator[Footage]:
    """Probe on the workers, as the results are asked for, and in no fixed order."""
    batches = run_jobs(
        run.client,
        _batches(sources),
        lambda batch: submit(run.client, "probe", _probe_batch, batch),
        lambda batch: [[source] for source in batch],
    )
    doubts: set[str | None] = {None}
    for batch, found in batches:
        for source, footage in zip(batch, [blame(batch[0], found)] if isinstance(found, Crash) else found, strict=True):
            if isinstance(footage, SbcError):
                fail(source, footage)
                continue
            if footage.probe.doubt not in doubts:  # once, however many share it
                doubts.add(footage.probe.doubt)
                logger.warning("%s: %s", source.name, footage.probe.doubt)
            yield footage


def noting_in(causes: dict[str, str]) -> Fail:
    return lambda source, error: causes.update({source.name: str(error)})


def blame(source: Source, error: SbcError) -> SbcError:
    """A crash does not know its source. Any other error names it already."""
    return SbcError(f"{source.url}: {error}") if isinstance(error, Crash) else error


def check_names(sources: Iterable[Source], known: Mapping[str, Item], output: Folder) -> None:
    """Refuse a source whose name another has taken. A file that has only moved keeps its name."""
    for source in sources:
        item = known.get(source.name)
        if item is None or item.source.url == source.url or item.source.kind == source.kind == "memory":
            continue
        if item.source.kind == source.kind == "volume" and Folder(item.source.url).parent == Folder(source.url).parent:
            continue  # the same corpus, after the item was ingested anew
        if item.digest != content_digest(source):
            raise SbcError(
                f"{source.url}: its name {source.name} is taken in {output} by {item.source.url}; "
                "tell them apart with --root, or use another output"
            )


def _batches(sources: Iterable[Source]) -> Iterator[list[Source]]:
    batch: list[Source] = []
    for source in sources:
        if source.kind == "video":
            yield [source]
            continue
        batch.append(source)
        if len(batch) == _IMAGES_PER_PROBE:
            yield batch
            batch = []
    if batch:
        yield batch


def _probe_batch(sources: Sequence[Source]) -> list[Footage | SbcError]:
    return [attempt(probe, source) for source in sources]
