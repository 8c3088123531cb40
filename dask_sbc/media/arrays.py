"""Reading zarr arrays and .npy files as images and clips, and finding which axis is time, height, width or colour."""

import math
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import zarr

from dask_sbc.errors import SbcError, blaming
from dask_sbc.imaging.resampling import resize
from dask_sbc.media.pixels import is_16_bit, range_warning, to_rgb
from dask_sbc.media.source import (
    Probe,
    Source,
    check_chunks,
    check_limits,
    is_local,
    local_path,
    numbered_marks,
    open_file,
    zarr_store,
)
from dask_sbc.process_state import ignoring_warnings

UNUSED = "-"
"""An axis of length 1 that has no meaning."""
_LETTERS = {
    **dict.fromkeys(["t", "time", "frame", "frames", "z"], "t"),
    **dict.fromkeys(["y", "row", "height"], "y"),
    **dict.fromkeys(["x", "col", "column", "width"], "x"),
    **dict.fromkeys(["c", "channel", "channels", "band", "rgb"], "c"),
}
ARRAY_ERRORS = (Exception,)  # each codec and each object store has errors of its own
_READ_BYTES = 32 * 2**20
_ZARR_WARNINGS = "Object at .* is not recognized|Numcodecs codecs are not in|Both zarr.json"


def named_axes(shape: Sequence[int], names: Sequence[object]) -> str | None:
    """Translate axis names to a string such as "tyxc", or None if they describe no image or video.

    The names may leave out the axes of length 1.
    """
    if len(names) == sum(length != 1 for length in shape):
        remaining = iter(names)
        names = [UNUSED if length == 1 else next(remaining) for length in shape]
    if len(names) != len(shape):
        return None
    letters = [_LETTERS.get(str(name).lower(), "?") for name in names]
    spare = "?t" if letters.count("t") > 1 else "?"  # given both time and depth, drop the one of length 1
    axes = "".join(UNUSED if length == 1 and a in spare else a for a, length in zip(letters, shape, strict=True))
    used = axes.replace(UNUSED, "")
    well_formed = {"y", "x"} <= set(used) <= set("tyxc") and len(set(used)) == len(used)
    return axes if well_formed and ("c" not in axes or 1 <= shape[axes.index("c")] <= 4) else None


def find_axes(shape: Sequence[int], given: str | None, names: Sequence[object], label: str) -> str:
    """The axes as a string such as "tyxc": those `given` by the user, else the array's `names`, else the default."""
    if given:
        axes = named_axes(shape, given)
    else:
        squeezed = [length for length in shape if length != 1]
        guesses = (names, _default_axes(shape), _default_axes(squeezed) if len(shape) > 3 else "")
        axes = next(filter(None, (named_axes(shape, guess) for guess in guesses)), None)
    if axes is None:
        raise SbcError(
            f"{label}: cannot read the shape {tuple(shape)} as {given or 'a picture'}; name its axes with "
            "--axes, from t, y, x and c (1 to 4 channels)"
        )
    return axes


def _default_axes(shape: Sequence[int]) -> str:
    ends_in_colour = len(shape) > 2 and shape[-1] <= 4
    usual = {3: "yxc", 4: "tyxc"} if ends_in_colour else {2: "yx", 3: "tyx", 5: "tczyx"}
    return usual.get(len(shape), "")


def open_array(url: str) -> Any:
    """Open a zarr array or .npy file. Only the slices taken are read, except that a remote .npy is read whole."""
    with blaming(url, "be read as an array", *ARRAY_ERRORS):
        if not url.lower().endswith(".npy"):
            return _open_zarr(url)
        if is_local(url):
            return np.lib.format.open_memmap(local_path(url), mode="r")
        with open_file(url) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def path_of(array: Any) -> str | None:
    """The absolute path of a zarr array on a local disk, else None. Workers may have another working directory."""
    if isinstance(array, zarr.Array) and isinstance(array.store, zarr.storage.LocalStore):
        return str((array.store.root / array.path).absolute())
    return None


def array_paths(url: str) -> list[str]:
    """The path below `url` of each image or clip in a zarr store. Of an OME-Zarr pyramid, only the finest level."""
    with ignoring_warnings(_ZARR_WARNINGS), blaming(url, "be read as zarr", *ARRAY_ERRORS):
        root = zarr.open(zarr_store(url), mode="r")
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
    warning, lacks_range = None, is_16_bit(array.dtype) and source.hints.value_range is None
    if frames == 3 and "c" not in axes and not (source.hints.axes or named_axes(array.shape, names)):
        warning = "read as three grey frames; for one colour image pass --axes cyx"
    elif "c" in axes and array.shape[axes.index("c")] == 2:
        warning = "its two channels are read as grey and opacity; if they are not, pass one of them alone"
    elif lacks_range:
        warning = range_warning(next(read_slices(array, axes, np.array([frames // 2]), source.url)))
    return Probe(size, "t" in axes, None, numbered_marks(frames), warning, lacks_range=lacks_range)


def checked_extent(shape: Sequence[int], axes: str, label: str) -> tuple[tuple[int, int], int]:
    """Return the size (y, x) and the number of frames. Raise if they are past the limits."""
    lengths = dict(zip(axes, shape, strict=True))
    size, frames = (lengths["y"], lengths["x"]), lengths.get("t", 1)
    check_limits(label, size, frames)
    return size, frames


def read(source: Source, marks: np.ndarray, size: tuple[int, int], background: float = 0) -> Iterator[np.ndarray]:
    """Yield the frames at these rows of `Probe.marks`, as RGB of this size. `background` is as in `to_rgb`."""
    array, label = open_array(source.url), _label(source)
    axes = find_axes(array.shape, source.hints.axes, _axis_names(array, source.url), label)
    for frame in read_slices(array, axes, marks[:, 0], source.url):
        yield resize(to_rgb(frame, source.hints.value_range, label, background), size)


def read_slices(array: Any, axes: str, frames: np.ndarray, url: str) -> Iterator[np.ndarray]:
    """Yield the ascending `frames` of an array as (y, x[, c]), reading a bounded number at a time."""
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
    with ignoring_warnings(_ZARR_WARNINGS):
        array = zarr.open_array(zarr_store(url), mode="r")
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in (*array.filters, *array.compressors)):
        raise SbcError(f"{url}: holds pickles, which could run code; save it with another codec")
    check_chunks(url, array.chunks, array.dtype.itemsize)
    return array


def _label(source: Source) -> str:
    return source.name if source.kind == "memory" else source.url


def _pyramids(node: Any) -> Any:
    """The OME-Zarr multiscale images that a group describes."""
    return node.attrs.get("ome", node.attrs).get("multiscales", ())


def _axis_names(array: Any, url: str) -> Sequence[object]:
    if not isinstance(array, zarr.Array):
        return ()
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    if not names:
        with ignoring_warnings(_ZARR_WARNINGS), suppress(*ARRAY_ERRORS):  # most arrays lie in no OME-Zarr group
            group = zarr.open_group(zarr_store(posixpath.dirname(url)), mode="r")
            axes = _pyramids(group)[0]["axes"]
            names = [axis["name"] if isinstance(axis, dict) else axis for axis in axes]
    return names if isinstance(names, list | tuple) else ()
