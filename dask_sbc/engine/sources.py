"""Sources of every kind behind one way to probe them and one way to read them."""

import logging
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from dask_sbc.config import FPS, Validator
from dask_sbc.errors import SbcError, attempt
from dask_sbc.imaging.resampling import resize
from dask_sbc.media import arrays, images, videos
from dask_sbc.media.arrays import UNUSED, checked_extent, find_axes
from dask_sbc.media.pixels import is_16_bit, range_warning, to_rgb
from dask_sbc.media.source import (
    Hints,
    Probe,
    Source,
    array_digest,
    digest_of,
    escape_name,
    holds_content,
    numbered_marks,
    revision_of,
    source_digests,
    tail_digest,
)
from dask_sbc.media.timeline import Pause, Timeline, find_pauses
from dask_sbc.store.corpus import probe_volume, read_volume
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

logger = logging.getLogger(__name__)
_MODULES = {"image": images, "frames": images, "video": videos, "array": arrays, "memory": arrays}
_SEEK_FRAMES = 16  # a shorter gap is decoded faster than a file is opened
Fail = Callable[[Source, SbcError], None]
"""A callback for each source that has to be left out."""


class ProbedSource(NamedTuple):
    """A source whose size and frames are known. `digest`, `sampled` and `tail` are those of its `Item`.

    One that lies in memory has its frames (y, x[, c]) in `pixels`. Of a stream only the frames from number `first`
    on are held, and `probe` lists those. `pauses` are found in its times, unless they are given.
    """

    source: Source
    probe: Probe
    digest: str
    pixels: Sequence[np.ndarray] | np.ndarray | None = None
    first: int = 0
    pauses: tuple[Pause, ...] | None = None
    sampled: str = ""
    tail: str = ""

    @property
    def digests(self) -> tuple[str, str]:
        return self.digest, self.sampled

    def starting_at(self, time: datetime | None) -> "ProbedSource":
        """Replace the start time from its metadata, unless `time` is None."""
        return self._replace(probe=self.probe._replace(start_time=time)) if time else self

    def times(self, fps: float) -> np.ndarray:
        """The frames' times, at `fps` if the source has no clock."""
        return np.arange(self.probe.frames + 1) / fps if self.probe.times is None else self.probe.times

    def timeline(self, fps: float) -> Timeline:
        times = self.times(fps)
        return Timeline(times, fps, self.first, find_pauses(times, fps) if self.pauses is None else self.pauses)

    def item(self, fps: float) -> Item:
        probe, times = self.probe, (float(self.times(fps)[-1]), self.timeline(fps).pauses)
        return Item(self.source, self.digest, probe.size, probe.frames, *times, probe.loss, self.sampled, self.tail)


class FrameSelection(NamedTuple):
    """Some frames of a source, to be read at `size`. The frame of each row of `marks` is yielded `repeats` times.

    If it `is_keys_only`, a video's other frames are not decoded. With some codecs the pixels are then not exact.
    """

    source: Source
    marks: np.ndarray
    repeats: np.ndarray
    size: tuple[int, int]
    pixels: Sequence[np.ndarray] | None = None
    is_keys_only: bool = False

    @classmethod
    def of(cls, probed: ProbedSource, frames: np.ndarray, size: tuple[int, int]) -> "FrameSelection":
        return _selection(probed.source, probed.probe.marks, size, probed.pixels, frames - probed.first)

    @classmethod
    def apart(cls, probed: ProbedSource, frames: np.ndarray, size: tuple[int, int]) -> list["FrameSelection"]:
        """Ascending frames in several selections, split wherever seeking is quicker than decoding what lies between."""
        stamps, keys = probed.probe.marks[frames][:, :2].T
        worth_seeking = (keys[1:] > stamps[:-1]) & (np.diff(frames) > _SEEK_FRAMES)
        return [cls.of(probed, run, size) for run in np.split(frames, np.flatnonzero(worth_seeking) + 1)]

    @property
    def key_frames(self) -> np.ndarray:
        """A mask over the frames that `read` yields, of those at which a read could start with no extra decoding."""
        is_first = np.diff(self.marks[:, 1], prepend=-1) != 0
        return np.repeat(is_first | (self.source.kind != "video"), self.repeats)

    def part(self, rows: np.ndarray) -> "FrameSelection":
        """The frames at these ascending positions among those that `read` yields."""
        marks = np.repeat(np.arange(len(self.marks)), self.repeats)[rows]
        return _selection(self.source, self.marks, self.size, self.pixels, marks)

    def read(self, background: float = 0) -> Iterator[np.ndarray]:
        """The frames in order, as RGB (y, x, 3) of uint8 or uint16. `background` is as in `to_rgb`."""
        source, marks, size = self.source, self.marks, self.size
        frames: Iterator[np.ndarray]
        if self.pixels is not None:
            rgb = (to_rgb(one, source.hints.value_range, source.name, background) for one in self.pixels)
            frames = (resize(one, size) for one in rgb)
        elif source.kind == "video":  # it is opaque, like a volume
            frames = videos.read(source, marks, size, self.is_keys_only)
        elif source.kind == "volume":
            frames = read_volume(source, marks, size)
        else:
            frames = _MODULES[source.kind].read(source, marks, size, background)
        for frame, repeats in zip(frames, self.repeats, strict=True):
            yield from [frame] * repeats


def _selection(source: Source, marks: Any, size: tuple[int, int], pixels: Any, rows: np.ndarray) -> FrameSelection:
    """The frames of some rows of `marks`. It refers to no others, so it is small enough to send to a worker."""
    distinct, repeats = np.unique(rows, return_counts=True)
    parts = tuple(source.parts[row] for row in distinct) if source.parts else ()
    held = None if pixels is None else [pixels[row] for row in distinct]
    return FrameSelection(replace(source, parts=parts), marks[distinct], repeats, size, held)


def probe(source: Source) -> ProbedSource:
    """Read a source's metadata, and hash its content."""
    found, (digest, sampled) = _read_metadata(source), source_digests(source)
    return ProbedSource(source, found, digest, sampled=sampled, tail=tail_digest(source, source.revision))


def probe_item(item: Item) -> ProbedSource:
    """Open the source of a stored item, without hashing it again."""
    found = _read_metadata(item.source)
    return ProbedSource(item.source, found, item.digest, pauses=item.pauses, sampled=item.sampled, tail=item.tail)


def _read_metadata(source: Source) -> Probe:
    found = probe_volume(Folder(source.url)) if source.kind == "volume" else _MODULES[source.kind].probe(source)
    if found.times is None and found.is_clip and source.hints.fps:
        return found._replace(times=np.arange(found.frames + 1) / source.hints.fps)
    return found


def check_unchanged(item: Item) -> None:
    """Raise if the source has gone, or no longer holds what was composed. A file that was only touched is fine."""
    source = item.source
    if not Folder(source.url).exists():
        raise SbcError(f"{source.url}: has gone")
    if source.kind in ("memory", "volume"):  # these are named by their content
        return
    if source.kind == "frames":
        revision = digest_of(f"{posixpath.basename(url)} {revision_of(url)}" for url in source.parts)
    else:
        revision = revision_of(source.url)
    if not holds_content(replace(source, revision=revision), item.content):
        raise SbcError(f"{source.url}: has changed since it was composed")


def check_readable(item: Item) -> None:
    """Like `check_unchanged`, but a video may have grown, since the item's frames are still there."""
    if error := attempt(check_unchanged, item):
        revision = attempt(revision_of, item.source.url)
        if isinstance(revision, SbcError) or not item.is_start_of(replace(item.source, revision=revision)):
            raise error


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


_VALUE_RANGE = Validator("two numbers, the values of black and white", _two_numbers)


def probe_array(given: Any, name: str, hints: Hints, warn: bool = True) -> ProbedSource:
    """An image or a clip. Its pixels are not copied, and their values are checked only as they are read.

    With `warn`, a first frame that looks like 12-bit data is warned of.
    """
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
    lacks_range = is_16_bit(array.dtype) and hints.value_range is None
    probe = Probe(size, "t" in used, times, numbered_marks(count), lacks_range=lacks_range)
    frames = frames if "t" in used else frames[None]
    if warn and lacks_range and (warning := range_warning(frames[0])):
        logger.warning("%s: %s", name, warning)
    return ProbedSource(Source(name, "memory", name, "", hints), probe, "", frames)


def probe_arrays(given: Arrays, hints: Hints) -> list[ProbedSource]:
    """The items of a reference. A mapping's are sorted by name, as `fit` sorts them; a list's are named by position."""
    named: list[tuple[str, Any]]
    if isinstance(given, Mapping):
        named = sorted(((escape_name(str(name)), array) for name, array in given.items()), key=lambda pair: pair[0])
    elif isinstance(given, list | tuple):
        named = [(str(number), array) for number, array in enumerate(given)]
    else:
        named = [("reference", given)]
    if not named:
        raise SbcError("no reference arrays were given")
    probed = [probe_array(array, name, hints, warn=not number) for number, (name, array) in enumerate(named)]
    if all(one.probe.frames == 1 for one in probed):  # as a corpus gives its pictures
        probed = [one._replace(probe=one.probe._replace(is_clip=False, times=None)) for one in probed]
    return [one._replace(digest=array_digest(np.asarray(one.pixels))) for one in probed]
