"""`masks ingest`: mask images and arrays into one store."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Real
from typing import Any

import numpy as np

from dask_sbc.errors import SbcError, blaming
from dask_sbc.flows.inputs.finding import foreign_arrays
from dask_sbc.flows.masks.collection import MAX_GRID, Job, Request, check_shape, collect
from dask_sbc.media.arrays import ARRAY_ERRORS, open_array
from dask_sbc.media.listing import IMAGE_SUFFIXES, Entry, list_entries, once_each
from dask_sbc.media.masks import archive_rows, archive_shapes, binary, read_pages
from dask_sbc.media.source import Location, absolute_url
from dask_sbc.shapes.grid import bounding_box, centre
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, kind_of
from dask_sbc.store.masks import Masks, Origin, shape_text

_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz"}
_IMAGES_PER_JOB = 128
_PICTURE_SIDE = 8  # from here on, (H, W, channels) is likelier than a stack of masks so thin
_READ_PIXELS, _JOB_READS = 2**22, 8


@dataclass(frozen=True)
class _Rules:
    shape: tuple[int, ...] | None
    threshold: float | None
    volumes: bool

    def stacked(self, shape: tuple[int, ...], label: str) -> tuple[int, ...]:
        """An array's shape as (n, *mask shape)."""
        axes = len(self.shape) if self.shape else 3 if self.volumes else None
        is_picture = len(shape) == 3 and axes != 3 and min(shape[:2]) >= _PICTURE_SIDE
        if is_picture and shape[-1] == 3:
            raise SbcError(f"{label}: an array of shape {shape} is a colour picture; give one of its channels")
        kept = shape[:-1] if (is_picture or len(shape) == 4) and shape[-1] == 1 else shape  # one channel
        axes = axes or min(3, max(2, len(kept) - 1))
        if len(kept) - axes not in (0, 1) or 0 in shape:
            raise SbcError(f"{label}: an array of shape {shape} is neither a {axes}-D mask nor a stack of them")
        stacked = kept if len(kept) > axes else (1, *kept)
        if self.shape is None and math.prod(stacked[1:]) > MAX_GRID:
            raise SbcError(f"{label}: masks of {shape_text(stacked[1:])} are too large to model; pass --shape")
        return stacked

    def placed(self, masks: np.ndarray, name: str, first: int | None) -> Iterator[tuple[np.ndarray, Origin]]:
        """Yield each mask, resampled if a shape was asked for, with its origin. A stack is numbered from `first`."""
        for number, mask in enumerate(masks, first or 0):
            box = (0, 0, mask.shape[-1], mask.shape[-2])
            if self.shape is not None:
                *_, y, x = bounding_box(mask)
                mask, box = centre(mask, self.shape), (x.start, y.start, x.stop, y.stop)
            yield mask, Origin(name if first is None else f"{name}/{number}", name, number, *box)


@dataclass(frozen=True)
class _File:
    """A partition of a mask file: an image, the array `member` of an .npz file, or `rows` of another array."""

    entry: Entry
    rules: _Rules
    shape: tuple[int, ...] | None = None
    member: str | None = None
    rows: tuple[int, int] = (0, 0)

    @property
    def name(self) -> str:
        return self.entry.name if self.member is None else f"{self.entry.name}/{self.member}"

    @property
    def key(self) -> str:
        return key_of(self)

    def masks(self) -> Iterator[tuple[np.ndarray, Origin]]:
        if self.shape is None:
            pages = read_pages(self.entry.url, self.rules.threshold)
            masks = pages.reshape(self.rules.stacked(pages.shape, self.entry.url))
            yield from self.rules.placed(masks, self.name, None if len(masks) == 1 else 0)
            return
        label = self.entry.url if self.member is None else f"{self.entry.url}: {self.member}"
        stacked, first = self.rules.stacked(self.shape, label), self.rows[0]
        for values in self._batches(self.shape[0] if stacked[0] == 1 else _rows_per_read(stacked)):
            masks = binary(values.reshape(-1, *stacked[1:]), label, self.rules.threshold)
            yield from self.rules.placed(masks, self.name, None if stacked[0] == 1 else first)
            first += len(masks)

    def _batches(self, step: int) -> Iterator[np.ndarray]:
        if self.member is not None:
            yield from archive_rows(self.entry.url, self.member, step)
            return
        array, (start, stop) = open_array(self.entry.url), self.rows
        with blaming(self.entry.url, "be read", *ARRAY_ERRORS):
            yield from (np.asarray(array[first : min(first + step, stop)]) for first in range(start, stop, step))


def ingest_masks(
    sources: Location | Sequence[Location],
    output: Location,
    *,
    shape: Sequence[int] | None = None,
    threshold: float | None = None,
    volumes: bool = False,
    root: Location | None = None,
    overwrite: bool = False,
) -> Masks:
    """Gather mask images and .npy, .npz and zarr arrays into one store.

    Parameters
    ----------
    sources
        Files, folders, globs or zarr stores.
    output
        The store to write. An interrupted run resumes.
    shape
        Crop each mask to its foreground, and resample it to (H, W) or (T, H, W), keeping its aspect.
    threshold
        Take values above this as foreground. Without it, grey values are an error.
    volumes
        Read a 3-D array, or a file of several pages, as one 3-D mask. A 3-D `shape` implies this.
    root
        Name masks by their path below this folder.
    overwrite
        Read the sources anew, and replace whatever masks are there.
    """
    if threshold is not None and not (isinstance(threshold, Real) and math.isfinite(threshold)):
        raise SbcError(f"--threshold must be a number, not {threshold!r}")
    rules = _Rules(None if shape is None else check_shape(shape), threshold, volumes)
    entries = _entries(list(sources) if isinstance(sources, list | tuple) else [sources], root)
    request = Request(
        "masks ingest",
        key_of(entries, rules),
        lambda _, failed: _jobs(entries, rules, failed),
        f"{entries[0].url}: holds no masks; give arrays of shape (n, H, W) or (n, T, H, W)",
        {"rules": rules},
        [entry.url for entry in entries],
    )
    return collect(request, Folder.at(output), overwrite)


def _entries(sources: list[Any], root: Location | None) -> list[Entry]:
    entries: list[Entry] = []
    for source in sources:
        for found in list_entries(absolute_url(source), None if root is None else absolute_url(root), _SUFFIXES):
            if found.is_zarr and kind_of(Folder(found.url)) is not None:
                # Our own stores count only when named: the output often lies beside its sources.
                entries += foreign_arrays(found) if found.url == absolute_url(source) else []
            else:
                entries += foreign_arrays(found) if found.is_zarr else [found]
    by_name: dict[str, Entry] = {}
    for entry in once_each(entries):
        if (other := by_name.setdefault(entry.name, entry)).url != entry.url:
            raise SbcError(f"{other.url} and {entry.url} are both named {entry.name}; tell them apart with --root")
    if not by_name:
        raise SbcError(f"{', '.join(map(str, sources))}: holds no masks; give images, or .npy, .npz or zarr arrays")
    return list(by_name.values())


def _rows_per_read(stacked: tuple[int, ...]) -> int:
    return max(1, _READ_PIXELS // math.prod(stacked[1:]))


def _jobs(entries: Iterable[Entry], rules: _Rules, failed: dict[str, str]) -> Iterator[Job]:
    for is_array, group in groupby(entries, lambda entry: entry.is_zarr or entry.suffix in (".npy", ".npz")):
        alike = list(group)
        if not is_array:
            for start in range(0, len(alike), _IMAGES_PER_JOB):
                yield [_File(entry, rules) for entry in alike[start : start + _IMAGES_PER_JOB]]
            continue
        for entry in alike:
            try:
                yield from ([partition] for partition in _partitions(entry, rules))
            except SbcError as error:
                failed[entry.name] = str(error)


def _partitions(entry: Entry, rules: _Rules) -> list[_File]:
    if entry.suffix == ".npz":  # its arrays of one axis are labels and the like
        return [_File(entry, rules, shape, key) for key, shape in archive_shapes(entry.url).items() if len(shape) > 1]
    shape = tuple(open_array(entry.url).shape)
    stacked = rules.stacked(shape, entry.url)
    step = shape[0] if stacked[0] == 1 else _JOB_READS * _rows_per_read(stacked)
    return [
        _File(entry, rules, shape, None, (start, min(start + step, shape[0]))) for start in range(0, shape[0], step)
    ]
