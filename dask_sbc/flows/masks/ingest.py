"""`masks ingest`: mask images and arrays into one store."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from dask_sbc.cluster.runner import Job
from dask_sbc.errors import SbcError, blaming
from dask_sbc.flows.inputs import Inputs, foreign_arrays
from dask_sbc.flows.masks.collection import MAX_GRID, MaskReader, MasksRequest, MaskStream, check_shape, write_masks
from dask_sbc.media.arrays import ARRAY_ERRORS, open_array
from dask_sbc.media.listing import IMAGE_SUFFIXES, FileEntry, list_entries, without_repeats
from dask_sbc.media.masks import archive_rows, archive_shapes, binary, read_pages
from dask_sbc.media.source import Location, Source, absolute_url
from dask_sbc.shapes.grid import bounding_box, centre
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, kind_of
from dask_sbc.store.shapes import MaskOrigin, Masks, shape_text

_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz"}
_IMAGES_PER_TASK = 128
_PICTURE_SIDE = 8  # with sides this long, (H, W, 1, 3 or 4) is taken for a picture, not for a stack of thin masks
_READ_PIXELS, _READS_PER_TASK = 2**22, 8


@dataclass(frozen=True)
class _IngestRules:
    shape: tuple[int, ...] | None
    threshold: float | None
    volumes: bool

    def stacked(self, shape: tuple[int, ...], label: str) -> tuple[int, ...]:
        """An array's shape as (n, *mask shape)."""
        axes = len(self.shape) if self.shape else 3 if self.volumes else None
        is_picture = len(shape) in (3, 4) and axes != 3 and min(shape[-3:-1]) >= _PICTURE_SIDE
        if is_picture and shape[-1] in (3, 4):
            raise SbcError(f"{label}: an array of shape {shape} is a colour picture; give one channel, or --volumes")
        kept = shape[:-1] if (is_picture or len(shape) == 4) and shape[-1] == 1 else shape  # one channel
        kept = kept[:1] + kept[2:] if len(kept) == 4 and kept[1] == 1 and axes != 3 else kept  # as PyTorch has it
        axes = axes or min(3, max(2, len(kept) - 1))
        if len(kept) - axes not in (0, 1) or 0 in shape:
            raise SbcError(f"{label}: an array of shape {shape} is neither a {axes}-D mask nor a stack of them")
        stacked = kept if len(kept) > axes else (1, *kept)
        if self.shape is None and math.prod(stacked[1:]) > MAX_GRID:
            raise SbcError(f"{label}: masks of {shape_text(stacked[1:])} are too large to model; pass --shape")
        return stacked

    def with_origins(self, masks: np.ndarray, name: str, first: int | None) -> MaskStream:
        """Yield each mask, resampled if a shape was asked for, with its origin. A stack is numbered from `first`."""
        for number, mask in enumerate(masks, first or 0):
            box = (0, 0, mask.shape[-1], mask.shape[-2])
            if self.shape is not None:
                *_, y, x = bounding_box(mask)
                mask, box = centre(mask, self.shape), (x.start, y.start, x.stop, y.stop)
            yield mask, MaskOrigin(name if first is None else f"{name}/{number}", name, number, *box)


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
    rules = _IngestRules(None if shape is None else check_shape(shape), threshold, volumes)
    entries = _entries(list(sources) if isinstance(sources, list | tuple) else [sources], root)
    inputs = Inputs()
    for entry in entries:
        is_array = entry.is_zarr or entry.suffix in (".npy", ".npz")
        inputs.sources.append(Source(entry.name, "array" if is_array else "image", entry.url, entry.revision))

    def readers(job: Job) -> Iterator[MaskReader]:
        for source in job.sources:
            try:
                yield from _readers(source, rules)
            except SbcError as error:
                job.fail(source, error)

    if_empty = f"{entries[0].url}: holds no masks; give arrays of shape (n, H, W) or (n, T, H, W)"
    request = MasksRequest("masks ingest", key_of(entries, rules), rules, inputs, readers, if_empty)
    return write_masks(request, Folder.at(output), overwrite)


def _entries(sources: list[Any], root: Location | None) -> list[FileEntry]:
    entries: list[FileEntry] = []
    root_url = None if root is None else absolute_url(root)
    for url in map(absolute_url, sources):
        for found in list_entries(url, root_url, _SUFFIXES, with_exports=True):
            if not found.is_zarr:
                entries.append(found)
            # Our own stores count only when named: the output often lies beside its sources.
            elif found.url == url or kind_of(Folder(found.url)) is None:
                entries += foreign_arrays(found)
    by_name: dict[str, FileEntry] = {}
    for entry in without_repeats(entries):
        if (other := by_name.setdefault(entry.name, entry)).url != entry.url:
            raise SbcError(f"{other.url} and {entry.url} are both named {entry.name}; tell them apart with --root")
    if not by_name:
        raise SbcError(f"{', '.join(map(str, sources))}: holds no masks; give images, or .npy, .npz or zarr arrays")
    return list(by_name.values())


def _readers(source: Source, rules: _IngestRules) -> Iterator[MaskReader]:
    """One reader for an image, one for each array of an .npz file, or one for each run of rows of another array."""
    key = partial(key_of, source, rules)
    if source.kind == "image":
        yield MaskReader(source, key(), partial(_read_image, source, rules), 1 / _IMAGES_PER_TASK)
    elif source.url.lower().endswith(".npz"):
        for member, shape in archive_shapes(source.url).items():
            if len(shape) > 1:  # arrays of one axis are labels and the like
                own = replace(source, name=f"{source.name}/{member}")
                yield MaskReader(own, key(member), partial(_read_array, own, rules, shape, member, range(shape[0])))
    else:
        shape = tuple(open_array(source.url).shape)
        rows, step = range(shape[0]), _READS_PER_TASK * _rows_per_read(shape, rules.stacked(shape, source.url))
        for start in rows[::step]:
            yield MaskReader(source, key(start), partial(_read_array, source, rules, shape, None, rows[start:][:step]))


def _rows_per_read(shape: tuple[int, ...], stacked: tuple[int, ...]) -> int:
    """How much of an array's first axis to read at once. That is all of it if the array is a single mask."""
    return shape[0] if stacked[0] == 1 else max(1, _READ_PIXELS // math.prod(stacked[1:]))


def _read_image(source: Source, rules: _IngestRules) -> MaskStream:
    pages = read_pages(source.url, rules.threshold)
    masks = pages.reshape(rules.stacked(pages.shape, source.url))
    return rules.with_origins(masks, source.name, None if len(masks) == 1 else 0)


def _read_array(
    source: Source, rules: _IngestRules, shape: tuple[int, ...], member: str | None, rows: range
) -> MaskStream:
    label = source.url if member is None else f"{source.url}: {member}"
    stacked = rules.stacked(shape, label)
    step = _rows_per_read(shape, stacked)
    batches = _array_rows(source.url, rows, step) if member is None else archive_rows(source.url, member, step)
    for number, values in enumerate(batches):
        masks = binary(values.reshape(-1, *stacked[1:]), label, rules.threshold)
        yield from rules.with_origins(masks, source.name, None if stacked[0] == 1 else rows[number * step])


def _array_rows(url: str, rows: range, step: int) -> Iterator[np.ndarray]:
    array = open_array(url)
    with blaming(url, "be read", *ARRAY_ERRORS):
        yield from (np.asarray(array[start : min(start + step, rows.stop)]) for start in rows[::step])
