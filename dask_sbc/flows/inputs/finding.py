"""From whatever a user names to a list of sources with distinct names."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np
import zarr

from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.stability import unsettled
from dask_sbc.media.arrays import array_paths, checked_extent, path_of
from dask_sbc.media.axes import find_axes
from dask_sbc.media.listing import MEDIA_SUFFIXES, Entry, join_frames, list_entries, media_source, revision_of
from dask_sbc.media.source import MAX_NAME_LENGTH, Hints, Location, Source, absolute_url, check_chunks
from dask_sbc.store.arrays import StoredArray, rows_per_chunk
from dask_sbc.store.corpus import Corpus, corpus_sources
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, kind_of

Sources = Any
"""A path, URL, glob, corpus or array; a mapping from names to arrays or paths; or a list of those."""
STAGED = "arrays"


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
        Frames a second of arrays and folders of frames. By default they run at the working rate.
    """

    root: Location | None = None
    frames: bool = False
    axes: str | None = None
    value_range: tuple[float, float] | None = None
    source_fps: float | None = None

    @property
    def hints(self) -> Hints:
        limits = None if self.value_range is None else (float(self.value_range[0]), float(self.value_range[1]))
        return Hints(self.axes, limits, None if self.source_fps is None else float(self.source_fps))


class ReadingOptions(TypedDict, total=False):
    """`Reading`, as the keyword arguments of a public function."""

    root: Location | None
    frames: bool
    axes: str | None
    value_range: tuple[float, float] | None
    source_fps: float | None


@dataclass
class Inputs:
    """Sources, and the arrays among them that have yet to be copied to where workers can read them.

    Those that are still being written are listed apart, as `unsettled`.
    """

    sources: list[Source] = field(default_factory=list)
    unsettled: list[Source] = field(default_factory=list)
    unstaged: dict[str, Any] = field(default_factory=dict)

    def samples(self) -> list[str]:
        """A few sources' URLs, by which to tell whether a worker can see them."""
        return list(dict.fromkeys(source.url for source in self.sources[:1] + self.sources[-1:]))

    def stage(self) -> None:
        for url, array in self.unstaged.items():
            if not Folder(url).exists("zarr.json"):
                _stage(Folder(url), array)


def find_inputs(given: Sources, reading: Reading, output: Folder) -> Inputs:
    """List the sources. Nothing is written until `Inputs.stage`, which copies arrays below `output`."""
    inputs, entries = Inputs(), []
    for name, thing in named_things(given):
        if isinstance(thing, str):
            root = None if reading.root is None else absolute_url(reading.root)
            entries += (listed := list_entries(url := absolute_url(thing), root, MEDIA_SUFFIXES))
            found = _sources_at(url, listed, reading)
            inputs.sources += [_renamed(source, name, len(found)) for source in found]
            continue
        _check_array(thing, name or "array", reading)
        token = _digest(thing)
        inputs.unstaged[url := output.child(f"{STAGED}/{token}")] = thing
        inputs.sources.append(Source(name or "array", "memory", url, token, reading.hints))
    inputs.sources = _distinct(join_frames(inputs.sources) if reading.frames else inputs.sources)
    left = unsettled(entries)
    inputs.unsettled = [source for source in inputs.sources if not left.isdisjoint((source.url, *source.parts))]
    inputs.sources = [source for source in inputs.sources if left.isdisjoint((source.url, *source.parts))]
    return inputs


def named_things(given: Sources) -> Iterator[tuple[str | None, Any]]:
    """Flatten what was given into locations, as strings, and arrays, each with the name it was given under."""
    if isinstance(given, Corpus):
        yield None, given.url
    elif isinstance(given, str | os.PathLike):
        yield None, os.fspath(given)
    elif path := path_of(given):
        yield None, path
    elif hasattr(given, "shape") and hasattr(given, "dtype"):
        yield None, given
    elif isinstance(given, Mapping):
        yield from ((str(name), thing) for name, value in given.items() for _, thing in named_things(value))
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        yield from (named for part in given for named in named_things(part))
    else:
        raise SbcError(f"a source must be a path, an array, or a list or mapping of them, not {type(given).__name__}")


def foreign_arrays(entry: Entry) -> list[Entry]:
    """The arrays of a zarr store that another tool wrote."""
    paths = array_paths(entry.url)
    return [Entry(entry.name + path, entry.url + path, revision_of(entry.url + path), True) for path in paths]


def _sources_at(url: str, entries: Iterable[Entry], reading: Reading) -> list[Source]:
    sources = []
    for entry in entries:
        try:
            if not entry.is_zarr:
                sources.append(media_source(entry, reading.hints))
            elif kind_of(Folder(entry.url)) is None:
                sources += [media_source(array, reading.hints) for array in foreign_arrays(entry)]
            elif entry.url == url:  # our own stores count only when named: results often lie beside their sources
                sources += corpus_sources(Folder(url), Hints(fps=reading.hints.fps))
        except SbcError:
            if entry.url == url:
                raise
            sources.append(media_source(entry, reading.hints))  # it fails as an item, and the rest are done
    if not sources:
        raise SbcError(f"{url}: holds no videos, images or arrays")
    return sources


def _renamed(source: Source, name: str | None, siblings: int) -> Source:
    if name is None:
        return source
    return replace(source, name=name if siblings == 1 else f"{name}/{source.name}")


def _distinct(sources: list[Source]) -> list[Source]:
    by_name: dict[str, Source] = {}
    for source in sources:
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
    """Before it is copied, since a lazy array may be of any size."""
    is_sized = all(isinstance(length, int | np.integer) and length > 0 for length in array.shape)
    if getattr(array.dtype, "kind", "O") not in "buif" or len(array.shape) < 2 or not is_sized:
        raise SbcError(f"{name}: an array of {array.dtype} and shape {array.shape} holds no picture")
    checked_extent(array.shape, find_axes(array.shape, reading.axes, _dimensions(array), name), name)
    check_chunks(name, (1, *array.shape[1:]), array.dtype.itemsize)


def _dimensions(array: Any) -> tuple[str, ...]:
    """The names that xarray or zarr gives the axes."""
    names = getattr(array.metadata, "dimension_names", None) if isinstance(array, zarr.Array) else None
    return tuple(map(str, array.dims if hasattr(array, "coords") else names or ()))


def _batches(array: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Whole chunks of rows, each with its first row."""
    dtype = np.dtype(array.dtype).newbyteorder("=")
    rows = 8 * rows_per_chunk(array.shape, dtype)
    for start in range(0, array.shape[0], rows):
        yield start, np.ascontiguousarray(array[start : start + rows], dtype)


def _digest(array: Any) -> str:
    """Of the values themselves: a lazy array keeps its token when the data behind it changes."""
    values = hashlib.sha256()
    for _, rows in _batches(array):
        values.update(rows.data)
    return key_of([*map(int, array.shape)], np.dtype(array.dtype).name, _dimensions(array), values.hexdigest())


def _stage(folder: Folder, array: Any) -> None:
    dtype = np.dtype(array.dtype).newbyteorder("=")
    stored = StoredArray(folder, tuple(array.shape), dtype, rows_per_chunk(array.shape, dtype), _dimensions(array))
    for start, rows in _batches(array):
        stored.write_rows(start, rows)
    stored.write_metadata()
