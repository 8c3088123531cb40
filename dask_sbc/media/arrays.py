"""Zarr arrays and .npy files as images and clips."""

import math
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import zarr

from dask_sbc.errors import SbcError, blaming
from dask_sbc.imaging.resampling import resize
from dask_sbc.media.axes import UNUSED, find_axes, named_axes
from dask_sbc.media.pixels import range_doubt, to_rgb
from dask_sbc.media.source import (
    Probe,
    Source,
    check_chunks,
    check_limits,
    filesystem,
    is_local,
    numbered,
    zarr_options,
)
from dask_sbc.process_state import ignoring_warnings

ARRAY_ERRORS = (Exception,)  # each codec and each object store has errors of its own
_READ_BYTES = 32 * 2**20
_ZARR_REMARKS = "Object at .* is not recognized|Numcodecs codecs are not in|Both zarr.json"


def open_array(url: str) -> Any:
    """Open a zarr array or .npy file. Only the slices taken are read, except that a remote .npy is read whole."""
    with blaming(url, "be read as an array", *ARRAY_ERRORS):
        if not url.lower().endswith(".npy"):
            return _open_zarr(url)
        if is_local(url):
            return np.lib.format.open_memmap(url, mode="r")
        fs, path = filesystem(url)
        with fs.open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def path_of(array: Any) -> str | None:
    """Where a zarr array lies on disk. The array itself may know that only relative to this process's folder."""
    if isinstance(array, zarr.Array) and isinstance(array.store, zarr.storage.LocalStore):
        return str((array.store.root / array.path).absolute())
    return None


def array_paths(url: str) -> list[str]:
    """The path below `url` of each image or clip in a zarr store. Of an OME-Zarr pyramid, only the finest level."""
    with ignoring_warnings(_ZARR_REMARKS), blaming(url, "be read as zarr", *ARRAY_ERRORS):
        root = zarr.open(url, mode="r", storage_options=zarr_options(url))
        if isinstance(root, zarr.Array):
            return [""]
        nodes = {"": root, **{f"/{path}": node for path, node in root.members(max_depth=None)}}
        coarser = {
            f"{path}/{level['path']}"
            for path, node in nodes.items()
            for pyramid in _pyramids(node)
            for level in pyramid["datasets"][1:]
        }
        return sorted({path for path, node in nodes.items() if getattr(node, "ndim", 0) > 1} - coarser)


def probe(source: Source) -> Probe:
    array, label = open_array(source.url), _label(source)
    names = _axis_names(array, source.url)
    axes = find_axes(array.shape, source.hints.axes, names, label)
    size, frames = checked_extent(array.shape, axes, label)
    doubt = None
    if frames == 3 and "c" not in axes and not (source.hints.axes or named_axes(array.shape, names)):
        doubt = "read as three grey frames; for one colour image pass --axes cyx"
    elif "c" in axes and array.shape[axes.index("c")] == 2:
        doubt = "its two channels are read as grey and opacity; if they are not, pass one of them alone"
    elif array.dtype.itemsize == 2 and source.hints.value_range is None:
        doubt = range_doubt(next(read_slices(array, axes, np.array([frames // 2]), source.url)))
    return Probe(size, "t" in axes, None, numbered(frames), doubt)


def checked_extent(shape: Sequence[int], axes: str, label: str) -> tuple[tuple[int, int], int]:
    """The size (y, x) and the count of frames, if they are within the limits."""
    lengths = dict(zip(axes, shape, strict=True))
    size, frames = (lengths["y"], lengths["x"]), lengths.get("t", 1)
    check_limits(label, size, frames)
    return size, frames


def read(source: Source, marks: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
    array, label = open_array(source.url), _label(source)
    axes = find_axes(array.shape, source.hints.axes, _axis_names(array, source.url), label)
    for frame in read_slices(array, axes, marks[:, 0], source.url):
        yield resize(to_rgb(frame, source.hints.value_range, label), size)


def read_slices(array: Any, axes: str, frames: np.ndarray, url: str) -> Iterator[np.ndarray]:
    """The ascending `frames` of an array as (y, x[, c]), a bounded number at a time."""
    order = [axes.replace(UNUSED, "").index(axis) for axis in "tyxc" if axis in axes]

    def sliced(times: slice) -> np.ndarray:
        selection = tuple({"t": times, UNUSED: 0}.get(axis, slice(None)) for axis in axes)
        return np.asarray(array[selection]).transpose(order)

    with blaming(url, "be read", *ARRAY_ERRORS):
        if "t" not in axes:
            yield sliced(slice(None))
            return
        step = max(1, _READ_BYTES * array.shape[axes.index("t")] // (math.prod(array.shape) * array.dtype.itemsize))
        for run in np.split(frames, np.flatnonzero(np.diff(frames // step)) + 1):
            batch = sliced(slice(int(run[0]), int(run[-1]) + 1))
            yield from (batch[frame - run[0]] for frame in run)


def _open_zarr(url: str) -> zarr.Array:
    with ignoring_warnings(_ZARR_REMARKS):
        array = zarr.open_array(url, mode="r", storage_options=zarr_options(url))
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in (*array.filters, *array.compressors)):
        raise SbcError(f"{url}: holds pickles, which could run code; save it with another codec")
    check_chunks(url, array.chunks, array.dtype.itemsize)
    return array


def _label(source: Source) -> str:
    return source.name if source.kind == "memory" else source.url


def _pyramids(node: Any) -> Any:
    """The OME-Zarr images of a group."""
    return node.attrs.get("ome", node.attrs).get("multiscales", ())


def _axis_names(array: Any, url: str) -> Sequence[object]:
    if not isinstance(array, zarr.Array):
        return ()
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    if not names:
        with ignoring_warnings(_ZARR_REMARKS), suppress(*ARRAY_ERRORS):  # most arrays lie in no OME-Zarr group
            group = zarr.open_group(posixpath.dirname(url), mode="r", storage_options=zarr_options(url))
            axes = _pyramids(group)[0]["axes"]
            names = [axis["name"] if isinstance(axis, dict) else axis for axis in axes]
    return names if isinstance(names, list | tuple) else ()
