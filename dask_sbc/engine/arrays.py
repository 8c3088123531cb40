"""Arrays in the caller's memory as sources."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from dask_sbc.config import FPS, Rule
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.media.arrays import checked_extent
from dask_sbc.media.axes import UNUSED, find_axes
from dask_sbc.media.digests import array_digest
from dask_sbc.media.source import Hints, Probe, Source, numbered

Arrays = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]
"""One image or clip, a list of them, or a mapping from names to them."""


class ArrayOptions(TypedDict, total=False):
    """How arrays are read, as the keyword arguments of a public function."""

    axes: str | None
    value_range: tuple[float, float] | None
    source_fps: float | None


def hints_of(
    axes: str | None = None, value_range: tuple[float, float] | None = None, source_fps: float | None = None
) -> Hints:
    """Check the options that say how sources are read."""
    if axes is not None and not isinstance(axes, str):
        raise SbcError(f"--axes must be letters such as cyx, not {axes!r}")
    limits = None if value_range is None else _VALUE_RANGE.apply("--value-range", value_range)
    return Hints(axes, limits, None if source_fps is None else float(FPS.apply("--source-fps", source_fps)))


def _two_numbers(values: Any) -> tuple[float, float]:
    black, white = map(float, values)
    return black, white


_VALUE_RANGE = Rule("two numbers, the values of black and white", _two_numbers)


def probe_array(given: Any, name: str, hints: Hints) -> ProbedSource:
    """An image or a clip. Its pixels are not copied, and their values are checked only as they are read."""
    if not hasattr(given, "__array__") and not hasattr(given, "__array_interface__"):
        raise SbcError(f"{name}: must be an array, not {type(given).__name__}")
    array = np.asarray(given)
    if array.dtype.kind not in "buif" or array.ndim < 2 or not array.size:
        raise SbcError(f"{name}: an array of {array.dtype} and shape {array.shape} holds no picture")
    axes = find_axes(array.shape, hints.axes, given.dims if hasattr(given, "coords") else (), name)
    size, count = checked_extent(array.shape, axes, name)
    used = axes.replace(UNUSED, "")
    frames = array[tuple(0 if axis == UNUSED else slice(None) for axis in axes)]
    frames = frames.transpose([used.index(axis) for axis in "tyxc" if axis in used])
    times = np.arange(count + 1) / hints.fps if hints.fps and "t" in used else None
    probe = Probe(size, "t" in used, times, numbered(count))
    return ProbedSource(Source(name, "memory", name, "", hints), probe, "", frames if "t" in used else frames[None])


def probe_arrays(given: Arrays, hints: Hints) -> list[ProbedSource]:
    """The items of a reference. A mapping's are sorted by name, as `fit` sorts them; a list's are named by position."""
    named: list[tuple[str, Any]]
    if isinstance(given, Mapping):
        named = sorted(((str(name), array) for name, array in given.items()), key=lambda pair: pair[0])
    elif isinstance(given, list | tuple):
        named = [(str(number), array) for number, array in enumerate(given)]
    else:
        named = [("reference", given)]
    if not named:
        raise SbcError("no reference arrays were given")
    probed = [probe_array(array, name, hints) for name, array in named]
    return [one._replace(digest=array_digest(np.asarray(one.pixels))) for one in probed]
