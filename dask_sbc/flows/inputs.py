"""Turning the paths, globs and arrays that a user gives into sources with distinct names."""

import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypedDict

import numpy as np
import zarr
from numpy.typing import ArrayLike

from dask_sbc.cluster.probing import DEFERRED, has_changed
from dask_sbc.config import setting
from dask_sbc.engine.sources import hints_of, probe
from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.media.arrays import array_paths, checked_extent, find_axes, path_of
from dask_sbc.media.listing import (
    MEDIA_SUFFIXES,
    FileEntry,
    join_frames,
    list_entries,
    media_source,
    without_repeats,
    without_thumbnails,
)
from dask_sbc.media.source import MAX_NAME_LENGTH, Hints, Location, Source, absolute_url, check_chunks, revision_of
from dask_sbc.store.arrays import StoredArray, rows_per_chunk
from dask_sbc.store.corpus import Corpus, corpus_sources
from dask_sbc.store.folder import Folder
from dask_sbc.store.identity import change_order
from dask_sbc.store.manifest import key_of, kind_of
from dask_sbc.store.results_manifest import SEGMENTS

logger = logging.getLogger(__name__)
STAGED = "arrays"
_MAX_WAIT_SECONDS = 5.0
Sources: TypeAlias = Location | Corpus | ArrayLike | Mapping[str, "Sources"] | Iterable["Sources"]
"""A path, URL, glob, corpus or array; a mapping from names to sources; or a list of sources."""


@dataclass(frozen=True)
class Reading:
    """How sources are named and read. Every function that takes sources takes these as options.

    Attributes
    ----------
    root
        Name items by their path below this folder.
    frames
        Read each folder of images as one clip.
    axes
        The axes of arrays, such as "tyxc" or "cyx".
    value_range
        The values of black and white, for floats outside 0..1 or integers that fill part of their type.
    source_fps
        Frames a second of sources that have no clock: arrays, folders of frames and raw streams. By default a raw
        stream runs at the rate that it states or at 25, and the others at the working rate.
    """

    root: Location | None = None
    frames: bool = False
    axes: str | None = None
    value_range: tuple[float, float] | None = None
    source_fps: float | None = None

    @property
    def hints(self) -> Hints:
        return hints_of(self.axes, self.value_range, self.source_fps)


class ReadingOptions(TypedDict, total=False):
    """`Reading`, as the keyword arguments of a public function."""

    root: Location | None
    frames: bool
    axes: str | None
    value_range: tuple[float, float] | None
    source_fps: float | None


@dataclass
class Inputs:
    """The sources of a run.

    `unsettled` are files that are still being written, which are not among `sources`. `unstaged` maps a URL to the
    in-memory array that `stage` will copy there for the workers. Under `watch`, the `queued` wait for later rounds.
    """

    sources: list[Source] = field(default_factory=list)
    unsettled: list[Source] = field(default_factory=list)
    unstaged: dict[str, ArrayLike] = field(default_factory=dict)
    queued: list[Source] = field(default_factory=list)

    def samples(self) -> list[str]:
        """The URLs of the first and last source, to check that workers can read them."""
        return list(dict.fromkeys(source.url for source in self.sources[:1] + self.sources[-1:]))

    def latest_resolution(self) -> tuple[int, int] | None:
        """The width and height of the source that changed last, or None if that cannot be read."""
        if not (sources := self.sources + self.queued):
            return None
        self.stage()
        probed = attempt(probe, max(reversed(sources), key=change_order))
        return None if isinstance(probed, SbcError) else probed.probe.size[::-1]

    def drop_thumbnails(self, output: Folder) -> None:
        """For a camera, leave out the pictures that lie among its videos."""
        kept = {source.name for source in without_thumbnails(self.sources + self.unsettled)}
        if dropped := [source.name for source in self.sources if source.name not in kept]:
            logger.info("%s: skips %s among videos, such as %s", output, counted(len(dropped), "picture"), dropped[0])
        self.sources = [source for source in self.sources if source.name in kept]
        self.unsettled = [source for source in self.unsettled if source.name in kept]

    def stage(self) -> None:
        """Copy in-memory arrays to their URLs, unless an earlier run has."""
        for url, array in self.unstaged.items():
            if not Folder(url).exists("zarr.json"):
                _stage(Folder(url), array)


def find_inputs(given: object, reading: Reading, output: Folder) -> Inputs:
    """Check that `given` is `Sources`, and list them. Arrays are copied below `output` only by `Inputs.stage`."""
    inputs, entries, named = Inputs(), [], list(flatten_sources(given))
    uses = Counter(name for name, _ in named)
    for name, value in named:
        if isinstance(value, str):
            root = None if reading.root is None else absolute_url(reading.root)
            entries += (listed := list_entries(url := absolute_url(value), root, MEDIA_SUFFIXES))
            found = _sources_at(url, listed, reading)
            if name is not None:  # a mapping's key names a lone source, and is a prefix for those of a folder or list
                is_lone = len(found) == uses[name] == 1
                found = [replace(one, name=name if is_lone else f"{name}/{one.name}") for one in found]
            inputs.sources += found
            continue
        _check_array(value, name or "array", reading)
        digest = _digest(value)
        inputs.unstaged[url := output.child(f"{STAGED}/{digest}")] = value
        inputs.sources.append(Source(name or "array", "memory", url, digest, reading.hints))
    inputs.sources = _distinct(join_frames(inputs.sources) if reading.frames else inputs.sources)
    fresh = _unsettled_urls(entries)
    inputs.unsettled = [source for source in inputs.sources if not fresh.isdisjoint((source.url, *source.parts))]
    inputs.sources = [source for source in inputs.sources if fresh.isdisjoint((source.url, *source.parts))]
    return inputs


def flatten_sources(given: object) -> Iterator[tuple[str | None, Any]]:
    """Flatten nested sources into (name, URL or array). The name is the mapping's key, or None."""
    if isinstance(given, Corpus):
        yield None, given.url
    elif isinstance(given, str | os.PathLike):
        yield None, os.fspath(given)
    elif path := path_of(given):
        yield None, path
    elif hasattr(given, "shape") and hasattr(given, "dtype"):
        yield None, given
    elif isinstance(given, Mapping):
        yield from ((str(name), value) for name, inner in given.items() for _, value in flatten_sources(inner))
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        yield from (named for part in given for named in flatten_sources(part))
    else:
        raise SbcError(f"a source must be a path, an array, or a list or mapping of them, not {type(given).__name__}")


def foreign_arrays(entry: FileEntry) -> list[FileEntry]:
    """The arrays of a zarr store that another tool wrote."""
    paths = array_paths(entry.url)
    return [FileEntry(entry.name + path, entry.url + path, revision_of(entry.url + path), True) for path in paths]


def _sources_at(url: str, entries: Sequence[FileEntry], reading: Reading) -> list[Source]:
    """The sources among the entries that were listed at `url`."""
    sources = []
    for entry in entries:
        try:
            if not entry.is_zarr:
                sources.append(media_source(entry, reading.hints))
            elif kind_of(Folder(entry.url)) is None:
                sources += [media_source(array, reading.hints) for array in foreign_arrays(entry)]
            elif entry.url == url and (segments := Folder(url) / SEGMENTS).exists():  # what `watch` has recorded
                sources += find_inputs(segments.url, reading, segments).sources
            elif entry.url == url:  # our own stores count only when named: results often lie beside their sources
                sources += corpus_sources(Folder(url), Hints(fps=reading.hints.fps))
        except SbcError:
            if entry.url == url:
                raise
            sources.append(media_source(entry, reading.hints))  # it fails as an item, and the rest are done
    if not sources:
        has_references = any(kind_of(Folder(entry.url)) == "reference" for entry in entries)
        hint = "; its folders are references, so name one or give --per-folder" * has_references
        raise SbcError(f"{url}: holds no videos, images or arrays{hint}")
    return sources


def _distinct(sources: list[Source]) -> list[Source]:
    """Each source once, sorted by name. Raises if a name is invalid or belongs to two sources."""
    by_name: dict[str, Source] = {}
    for source in without_repeats(sources):
        if not 0 < len(source.name) <= MAX_NAME_LENGTH:
            raise SbcError(f"{source.name[:60]!r}: a name must have 1 to {MAX_NAME_LENGTH} characters")
        other = by_name.setdefault(source.name, source)
        if other.url != source.url:
            if source.kind == "memory":
                raise SbcError(f"two sources are named {source.name}; pass arrays as a mapping from name to array")
            raise SbcError(f"{other.url} and {source.url} are both named {source.name}; tell them apart with --root")
    if not by_name:
        raise SbcError("no sources were given")
    return [by_name[name] for name in sorted(by_name)]


def _check_array(array: Any, name: str, reading: Reading) -> None:
    """Check an array's type and shape before it is copied, since a lazy array may be of any size."""
    is_sized = all(isinstance(length, int | np.integer) and length > 0 for length in array.shape)
    if getattr(array.dtype, "kind", "O") not in "buif" or len(array.shape) < 2 or not is_sized:
        raise SbcError(f"{name}: an array of {array.dtype} and shape {array.shape} holds no picture")
    checked_extent(array.shape, find_axes(array.shape, reading.axes, _dimensions(array), name), name)
    check_chunks(name, (1, *array.shape[1:]), array.dtype.itemsize)


def _dimensions(array: Any) -> tuple[str, ...]:
    """The names that xarray or zarr gives the axes."""
    names = getattr(array.metadata, "dimension_names", None) if isinstance(array, zarr.Array) else None
    return tuple(map(str, array.dims if hasattr(array, "coords") else names or ()))


def _row_blocks(array: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Load an array a few chunks at a time, as (first row, rows)."""
    dtype = np.dtype(array.dtype).newbyteorder("=")
    rows = 8 * rows_per_chunk(array.shape, dtype)
    for start in range(0, array.shape[0], rows):
        yield start, np.ascontiguousarray(array[start : start + rows], dtype)


def _digest(array: Any) -> str:
    """A hash of the array's values. Dask's token would not do: it stays the same when the data behind it changes."""
    values = hashlib.sha256()
    for _, rows in _row_blocks(array):
        values.update(rows.data)
    return key_of([*map(int, array.shape)], np.dtype(array.dtype).name, _dimensions(array), values.hexdigest())


def _stage(folder: Folder, array: Any) -> None:
    dtype = np.dtype(array.dtype).newbyteorder("=")
    stored = StoredArray(folder, tuple(array.shape), dtype, rows_per_chunk(array.shape, dtype), _dimensions(array))
    for start, rows in _row_blocks(array):
        stored.write_rows(start, rows)
    stored.write_metadata()


def _unsettled_urls(entries: Sequence[FileEntry]) -> set[str]:
    """The URLs of files that were modified within the last `sbc.settle`.

    If that time is short, wait for it to pass and return only the files that changed meanwhile.
    """
    settle, now = setting("settle"), time.time()
    fresh = [entry for entry in entries if entry.modified is not None and abs(now - entry.modified) < settle]
    if fresh and settle <= _MAX_WAIT_SECONDS:
        time.sleep(min(settle, max(entry.modified or 0 for entry in fresh) + settle - now))
        fresh = [entry for entry in fresh if has_changed(entry.url, entry.revision)]
    for entry in fresh:
        logger.info(DEFERRED, entry.url)
    return {entry.url for entry in fresh}
