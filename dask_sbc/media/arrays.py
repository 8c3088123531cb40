"""Zarr arrays and .npy files as images and clips."""

import logging
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any

import numpy as np
import zarr

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.pixels import resize, to_rgb
from dask_sbc.media.source import Probe, Source, check_limits, filesystem, is_local, numbered

logger = logging.getLogger(__name__)
ARRAY_ERRORS = (OSError, ValueError, LookupError, TypeError, RuntimeError, EOFError, SyntaxError, TokenError)
_READ_BYTES = 32 * 2**20
_AXIS_NAMES = {"t": "t", "time": "t", "frame": "t", "z": "t", "y": "y", "x": "x", "c": "c", "channel": "c"}


def open_array(url: str) -> Any:
    """An array that reads only what is sliced from it, but for a remote .npy file."""
    with blaming(url, "be read as an array", *ARRAY_ERRORS):
        if not url.lower().endswith(".npy"):
            return zarr.open_array(url, mode="r")
        if is_local(url):
            return np.lib.format.open_memmap(url, mode="r")
        fs, path = filesystem(url)
        with fs.open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def probe(source: Source) -> Probe:
    array = open_array(source.url)
    axes = _axes(array, source)
    if axes == "tyx" and array.shape[0] == 3 and not (source.hints.axes or _named_axes(array)):
        logger.warning("%s: read as three grey frames; for one colour image pass --axes cyx", source.name)
    lengths = dict(zip(axes, array.shape, strict=True))
    size, frames = (lengths["y"], lengths["x"]), lengths.get("t", 1)
    check_limits(_label(source), size, frames)
    return Probe(size, "t" in axes, None, numbered(frames))


def read(source: Source, marks: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
    array = open_array(source.url)
    for frame in read_slices(array, _axes(array, source), marks[:, 0], source.url):
        yield resize(to_rgb(frame, source.hints.value_range, _label(source)), size)


def read_slices(array: Any, axes: str, frames: np.ndarray, url: str) -> Iterator[np.ndarray]:
    """The ascending `frames` of an array as (y, x[, c]), a bounded number at a time."""
    order = [axes.index(axis) for axis in "tyxc" if axis in axes]
    with blaming(url, "be read", *ARRAY_ERRORS):
        if "t" not in axes:
            yield np.asarray(array[...]).transpose(order)
            return
        step = max(1, _READ_BYTES * array.shape[order[0]] // array.nbytes)
        for run in np.split(frames, np.flatnonzero(np.diff(frames // step)) + 1):
            selection = (slice(None),) * order[0] + (slice(int(run[0]), int(run[-1]) + 1),)
            batch = np.asarray(array[selection]).transpose(order)
            yield from (batch[frame - run[0]] for frame in run)


def _label(source: Source) -> str:
    return source.name if source.kind == "memory" else source.url


def _named_axes(array: Any) -> str | None:
    if not isinstance(array, zarr.Array):
        return None
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS") or ()
    axes = "".join(_AXIS_NAMES.get(str(name).lower(), "") for name in names)
    return axes if len(axes) == array.ndim else None


def _axes(array: Any, source: Source) -> str:
    usual = {2: "yx", 3: "yxc" if array.shape[-1:] <= (4,) else "tyx", 4: "tyxc"}
    axes = source.hints.axes or _named_axes(array) or usual.get(array.ndim, "")
    well_formed = {"y", "x"} <= set(axes) <= set("tyxc") and len(set(axes)) == len(axes) == array.ndim
    if not well_formed or ("c" in axes and not 1 <= array.shape[axes.index("c")] <= 4):
        raise SbcError(
            f"{_label(source)}: cannot read the shape {array.shape} as {axes or 'a picture'}; name its axes with "
            "--axes, from t, y, x and c (1 to 4 channels)"
        )
    return axes
