"""An item's source: its URL, its metadata, the limits on its size, and hashes of its content."""

import hashlib
import math
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import fsspec
import numpy as np
from fsspec.core import split_protocol
from zarr.storage import FsspecStore, LocalStore

from dask_sbc.errors import SbcError, attempt, blaming

Location = str | os.PathLike[str]
MAX_PIXELS = 150_000_000
MAX_FRAMES = 20_000_000
MAX_NAME_LENGTH = 1024
MAX_CHUNK_BYTES = 2_000_000_000
_SAMPLE_BYTES = 2**18
_TAIL_BYTES, _TAIL_DISTINCT_BYTES = 2**16, 128
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


@dataclass(frozen=True)
class Hints:
    """The user's --axes, --value-range and --source-fps, for a source that does not record them."""

    axes: str | None = None
    value_range: tuple[float, float] | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.value_range is not None and not -np.inf < self.value_range[0] < self.value_range[1] < np.inf:
            raise SbcError(f"--value-range needs the value of black and then that of white, not {self.value_range}")
        if self.fps is not None and not 0 < self.fps < np.inf:
            raise SbcError(f"--source-fps must be above 0, not {self.fps}")


@dataclass(frozen=True)
class Source:
    """Where one item is read from. `revision` changes whenever its content may have.

    A folder of frames lists their URLs in `parts`. The kind "memory" is an array that was passed from Python and copied
    to `url`, and "volume" is an item of a corpus.
    """

    name: str
    kind: Literal["image", "video", "frames", "array", "memory", "volume"]
    url: str
    revision: str
    hints: Hints = Hints()
    parts: tuple[str, ...] = ()

    def read_like(self, earlier: "Source") -> "Source":
        """Fill in the hints that were not given from those with which the same file was read before."""
        if earlier.url != self.url or (given := self.hints) == (known := earlier.hints):
            return self
        hints = Hints(given.axes or known.axes, given.value_range or known.value_range, given.fps or known.fps)
        return replace(self, hints=hints)


class SeekTable:
    """`Probe.marks` in which only the first column changes between key frames. It is indexed by rows, like an array.

    A fit holds the marks of all its footage, which as an array would take over 700 MB for a week.
    """

    def __init__(self, marks: np.ndarray) -> None:
        self.key_frames = np.flatnonzero(np.r_[True, np.diff(marks[:, 1:], axis=0).any(axis=1)])
        self._first, self._rest = marks[:, 0].copy(), marks[self.key_frames, 1:]

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([self._first[rows], self._rest[self.key_frames.searchsorted(rows, "right") - 1]])


class Probe(NamedTuple):
    """A source's metadata, read before its pixels are.

    `size` is the (height, width) at which it is displayed.
    `times` holds each frame's start in seconds and then the end, or is None if the source has no timestamps.
    `marks` (frames, n) is the seek table: what the source's reader needs to find each frame.
    `warning` names a guess that may be wrong, and the option that overrides it.
    `reduced_side` is the shorter side at which a corpus holds the pixels.
    `loss` describes the frames that were lost to damage, if any.
    `start_time` is when it was recorded, if its metadata says so.
    It `lacks_range` if it has 16 bits, and neither its header nor the user has named black and white.
    """

    size: tuple[int, int]
    is_clip: bool
    times: np.ndarray | None
    marks: np.ndarray | SeekTable
    warning: str | None = None
    reduced_side: int | None = None
    loss: str = ""
    start_time: datetime | None = None
    lacks_range: bool = False

    @property
    def side(self) -> int:
        """The shorter side of the pixels that can be read."""
        return self.reduced_side or min(self.size)

    @property
    def frames(self) -> int:
        return len(self.marks)


def numbered_marks(frames: int) -> np.ndarray:
    """`Probe.marks` for a reader that finds frames by their number."""
    return np.repeat(np.arange(frames)[:, None], 2, axis=1)


def check_limits(url: str, size: tuple[int, int], frames: int) -> None:
    """Raise if a source is empty, or too large to be read."""
    if min(*size, frames) < 1:
        raise SbcError(f"{url}: holds no pixels ({frames} frames of {size[1]}x{size[0]})")
    if size[0] * size[1] > MAX_PIXELS:
        raise SbcError(f"{url}: {size[1]}x{size[0]} is past the limit of {MAX_PIXELS:,} pixels a frame")
    if frames > MAX_FRAMES:
        raise SbcError(f"{url}: {frames:,} frames is past the limit of {MAX_FRAMES:,}; split it")


def check_chunks(url: str, chunks: Sequence[int], itemsize: int) -> None:
    """Raise if a chunk is too large. It is decoded whole, however little of it is wanted."""
    if math.prod(chunks) * itemsize > MAX_CHUNK_BYTES:
        raise SbcError(f"{url}: a chunk of {tuple(chunks)} is past the limit of {MAX_CHUNK_BYTES:,} bytes; rechunk it")


def is_named_by_path(name: str, url: str) -> bool:
    """Whether an item's name is the end of its URL, and not the key of a mapping."""
    return url.endswith(f"/{name}")


def escape_name(name: str) -> str:
    r"""Spell out the bytes of a file name that are not UTF-8, as in caf\udce9.png.

    Every name and URL that enters the package passes through this, so all other code may encode them as UTF-8.
    """
    return name.encode(errors="backslashreplace").decode()


def local_path(url: str) -> str:
    """The path that the operating system knows a local URL by: the inverse of `escape_name`."""
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), url)


def is_local(url: str) -> bool:
    return split_protocol(url)[0] in (None, "file", "local")


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it. Credentials come from this process's environment."""
    if is_local(url):
        return fsspec.filesystem("file"), local_path(url)
    try:
        # Other processes write here too, so a cached listing would go stale.
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise SbcError(f"{url}: {error}") from error


def open_file(url: str, **options: Any) -> Any:
    """Open a local or remote file for reading. The `options` are those of fsspec's `open`."""
    fs, path = filesystem(url)
    return fs.open(path, "rb", **options)


def zarr_store(url: str) -> Any:
    """A read-only zarr store that reaches a URL as `filesystem` does."""
    if is_local(url):
        return LocalStore(local_path(url), read_only=True)
    return FsspecStore.from_url(url, {"use_listings_cache": False}, read_only=True)


def absolute_url(location: Location) -> str:
    """Normalise a path or URL, so that it means the same on every worker."""
    if not isinstance(location, str | os.PathLike):
        raise SbcError(f"a path or URL is needed here, not {type(location).__name__}")
    text = os.fspath(location)
    if is_local(text):
        return escape_name(os.path.abspath(os.path.expanduser(split_protocol(text)[1])))
    if "@" in text.partition("://")[2].partition("/")[0]:
        raise SbcError("a URL holds a login, which would be stored; give it to each worker's environment instead")
    return text.rstrip("/")


def digest_of(lines: Iterable[str]) -> str:
    """A short hash of some lines of text."""
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:24]


def info_revision(info: dict[str, Any]) -> str:
    """The revision of a file, from its entry in fsspec's `ls(detail=True)`."""
    if info.get("islink") and os.path.exists(info["name"]):  # fsspec gives the link's own time
        target = os.stat(info["name"])
        return f"{target.st_size} {target.st_mtime}"
    return f"{info.get('size')} {info.get('ETag') or info.get('mtime') or info.get('LastModified')}"


def file_bytes(revision: str) -> int:
    """The size in an `info_revision`, or 0 for the revision of a folder."""
    size, _, stamp = revision.partition(" ")
    return int(size) if stamp and size.isdecimal() else 0


def revision_of(url: str) -> str:
    """A string that changes when a file, or any file of a zarr store, does: from sizes and times or ETags."""
    fs, path = filesystem(url)
    with blaming(url, "be read", OSError):
        info = fs.info(path)
        if info["type"] != "directory":
            return info_revision(info)
        files = sorted(fs.find(path, detail=True).items())
    return digest_of(f"{name.removeprefix(path)} {info_revision(info)}" for name, info in files)


def written_at(url: str) -> datetime | None:
    """A file's modification time, or None if it cannot be read."""
    fs, path = filesystem(url)
    with suppress(SbcError), blaming(url, "be read", OSError, NotImplementedError):
        return datetime.fromtimestamp(fs.modified(path).timestamp(), UTC)
    return None


class StoredContent(NamedTuple):
    """What a store recorded of a source: where it lay, and its revision and digest at that time."""

    url: str
    revision: str
    digest: str | None


def content_digest(source: Source) -> str:
    """Hash all bytes of a source. Equal digests prove equal content, whatever the sources' names and dates."""
    if source.kind in ("memory", "volume"):  # their revision is a hash of their content
        return source.revision
    with blaming(source.url, "be read", OSError):
        if source.parts:
            return digest_of(map(_file_digest, source.parts))
        if files := _files_below(source):
            return digest_of(f"{url.removeprefix(source.url)} {_file_digest(url)}" for url in files)
        return _file_digest(source.url)


def sampled_digest(source: Source) -> str:
    """The digest that older stores hold of a video or folder, or "" if they hold its `content_digest`.

    It covers only three samples, so it serves to find candidates for `holds_content`, and proves nothing.
    """
    with blaming(source.url, "be read", OSError):
        if source.kind == "video":
            return _file_samples_digest(source.url)
        if files := source.parts or _files_below(source):
            samples = [_file_samples_digest(files[len(files) * share // 4]) for share in (0, 2, 3)]
            return digest_of([source.revision, *samples])
    return ""


def source_digests(source: Source) -> tuple[str, str]:
    """The `content_digest` and the `sampled_digest`: the keys under which a store may list this content."""
    return content_digest(source), sampled_digest(source)


def tail_digest(source: Source, revision: str) -> str:
    """A hash of a video's bytes where this revision of it ended, or "" if they cannot tell files apart."""
    if source.kind == "video" and (size := file_bytes(revision)):
        fs, path = filesystem(source.url)
        with suppress(OSError):
            data = fs.cat_file(path, start=max(size // 2, size - _TAIL_BYTES), end=size)
            return hashlib.sha256(data).hexdigest()[:24] if len(set(data)) >= _TAIL_DISTINCT_BYTES else ""
    return ""


def has_grown_from(source: Source, revision: str, tail: str) -> bool:
    """Whether a source is the video of this revision and tail, with more appended. Closing it may change its header."""
    return bool(tail) and file_bytes(source.revision) > file_bytes(revision) and tail_digest(source, revision) == tail


def holds_content(source: Source, stored: StoredContent, digests: tuple[str, str] | None = None) -> bool:
    """Whether a source holds the stored content, even if it was moved, copied or touched.

    Nothing is read if URL and revision are unchanged. Pass the source's `digests` if they are known.
    """
    if (source.url, source.revision) == (stored.url, stored.revision):
        return True
    whole, sampled = digests or source_digests(source)
    if not sampled or stored.digest != sampled:
        return stored.digest == whole
    if source.kind != "video":  # a folder's sampled digest covers the name, size and time of every file
        return True
    # Samples can agree between different videos, so compare with the original while it exists. Once it has gone,
    # the file must also have kept its name, or its size and time.
    if attempt(revision_of, stored.url) == stored.revision:
        return content_digest(replace(source, url=stored.url)) == whole
    return source.revision == stored.revision or posixpath.basename(source.url) == posixpath.basename(stored.url)


def _files_below(source: Source) -> list[str]:
    """The URLs of the files of a zarr store. Any other source has none."""
    fs, path = filesystem(source.url)
    is_store = source.kind == "array" and not fs.isfile(path)
    return [source.url + name.removeprefix(path) for name in sorted(fs.find(path))] if is_store else []


def _file_digest(url: str) -> str:
    with open_file(url) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def _file_samples_digest(url: str) -> str:
    """A hash of a file's size, start, middle and end."""
    fs, path = filesystem(url)
    size = fs.size(path)
    starts = range(0, size, _SAMPLE_BYTES) if size <= 3 * _SAMPLE_BYTES else (0, size // 2, size - _SAMPLE_BYTES)
    parts = [fs.cat_file(path, start=at, end=min(size, at + _SAMPLE_BYTES)) for at in starts]
    return hashlib.sha256(b"".join([str(size).encode(), *parts])).hexdigest()[:24]


def array_digest(frames: np.ndarray) -> str:
    """Hash an array's shape, type and values."""
    digest = hashlib.sha256(f"{frames.shape} {frames.dtype}".encode())
    for frame in frames:
        digest.update(np.ascontiguousarray(frame).data)
    return digest.hexdigest()
