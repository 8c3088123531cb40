"""From files, folders and globs to named sources."""

import glob
import hashlib
import logging
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from dask_sbc.errors import SbcError, blaming, counted
from dask_sbc.media.images import is_image
from dask_sbc.media.source import Hints, Source, filesystem, is_local, is_named_by_path
from dask_sbc.media.walking import Info, Walker, local_info, natural_order

logger = logging.getLogger(__name__)
IMAGE_SUFFIXES = frozenset(
    ".png .apng .jpg .jpeg .jpe .jfif .tif .tiff .bmp .gif .webp .avif .jp2 .pgm .ppm .pbm .pnm .tga".split()
)
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .vob .wmv .asf .flv .ogv .3gp .mxf .y4m .h264 .264"
    " .h265 .hevc .dav .dv .mjpeg .mjpg .265 .avc .m1v .m2v .mpv .mpe .m2p .m2t .tp .trp .tod .3g2 .f4v .qt .divx"
    " .ogm .ivf .obu .nut .dif .mj2".split()
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".npy"}
_SUFFIXES_NAMED = 10


class Entry(NamedTuple):
    """A file, or a zarr store, with the name that it would have as an item."""

    name: str
    url: str
    revision: str
    is_zarr: bool
    modified: float | None = None

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.url)[1].lower()


Found = TypeVar("Found", Entry, Source)


def list_entries(url: str, root: str | None, suffixes: frozenset[str]) -> list[Entry]:
    """The file at `url`, or those with one of `suffixes` in the folder or glob that it names."""
    fs, path = filesystem(url)
    with blaming(url, "be listed", OSError):
        if os.path.lexists(path) if is_local(url) else fs.exists(path):
            top = local_info(fs, path) if is_local(url) else fs.info(path)
            found = _usable(Walker(fs).walk(top), suffixes, url) if top["type"] == "directory" else [top]
            base = posixpath.dirname(path) if found == [top] else path
        elif glob.has_magic(path):
            base = _fixed_part(fs, path)
            found = _usable(Walker(fs).glob(base, path.removeprefix(base)), suffixes, url)
        else:
            raise SbcError(f"{url}: no such file or folder")
        if not found:
            raise SbcError(f"{url}: holds no file that can be used ({', '.join(sorted(suffixes)[:6])}, ...)")
        if root is not None:
            base = filesystem(root)[1]
        return [_entry(fs, info, base, is_local(url)) for info in found]


def media_source(entry: Entry, hints: Hints) -> Source:
    """The source for an entry. Its suffix chooses the reader; for an unknown one, Pillow is tried before FFmpeg."""
    if entry.is_zarr or entry.suffix == ".npy":
        return Source(entry.name, "array", entry.url, entry.revision, hints)
    for_pillow = entry.suffix in IMAGE_SUFFIXES or (entry.suffix not in VIDEO_SUFFIXES and is_image(entry.url))
    return Source(entry.name, "image" if for_pillow else "video", entry.url, entry.revision, hints)


def join_frames(sources: Iterable[Source]) -> list[Source]:
    """Make one clip of each folder's images."""
    folders: dict[str, list[Source]] = {}
    clips = []
    for source in sources:
        if source.kind == "image":
            folders.setdefault(posixpath.dirname(source.url), []).append(source)
        else:
            clips.append(source)
    for url, frames in folders.items():
        name = posixpath.dirname(frames[0].name) or posixpath.basename(url)
        frames.sort(key=lambda frame: natural_order(frame.url))
        revision = digest_of(f"{posixpath.basename(frame.url)} {frame.revision}" for frame in frames)
        clips.append(Source(name, "frames", url, revision, frames[0].hints, tuple(frame.url for frame in frames)))
    return clips


def once_each(found: Sequence[Found]) -> list[Found]:
    """Of the paths by which overlapping folders and globs name one file, keep the longest."""
    by_path = sorted((one for one in found if is_named_by_path(one.name, one.url)), key=lambda one: len(one.name))
    longest = {one.url: one.name for one in by_path}
    return [one for one in found if not is_named_by_path(one.name, one.url) or one.name == longest[one.url]]


def digest_of(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:24]


def _usable(found: Iterable[Info], suffixes: frozenset[str], url: str) -> list[Info]:
    """The stores, and the files with one of the suffixes. The other files are counted in the log."""
    usable, others = [], Counter[str]()
    for info in found:
        if info["type"] == "directory" or (suffix := posixpath.splitext(info["name"])[1].lower()) in suffixes:
            usable.append(info)
        else:
            others[suffix or "without a suffix"] += 1
    if others:
        commonest = [f"{count} {suffix}" for suffix, count in others.most_common(_SUFFIXES_NAMED)]
        listed = ", ".join(commonest + ["..."] * (len(others) > len(commonest)))
        logger.info("%s: passed over %s: %s", url, counted(others.total(), "file"), listed)
    return usable


def _fixed_part(fs: Any, pattern: str) -> str:
    """The folder that a glob starts from. Brackets in the name of a folder that exists are no pattern."""
    base = posixpath.dirname(pattern)
    while glob.has_magic(base) and not fs.isdir(base):
        base = posixpath.dirname(base)
    return base


def _entry(fs: Any, info: dict[str, Any], base: str, local: bool) -> Entry:
    path = info["name"].rstrip("/")
    url = path if local else fs.unstrip_protocol(path)
    if not path.startswith(base.rstrip("/") + "/"):
        raise SbcError(f"{url}: is not below the root {base}")
    modified = info.get("mtime") if info["type"] != "directory" else None  # an object appears whole or not at all
    is_zarr = info["type"] == "directory"
    return Entry(posixpath.relpath(path, base), url, "" if is_zarr else _revision(info), is_zarr, modified)


def _revision(info: dict[str, Any]) -> str:
    if info.get("islink") and os.path.exists(info["name"]):  # fsspec gives the link's own time
        target = os.stat(info["name"])
        return f"{target.st_size} {target.st_mtime}"
    return f"{info.get('size')} {info.get('ETag') or info.get('mtime') or info.get('LastModified')}"


def revision_of(url: str) -> str:
    """A string that changes when a file, or any file of a zarr store, does: from sizes and times or ETags."""
    fs, path = filesystem(url)
    with blaming(url, "be read", OSError):
        info = fs.info(path)
        if info["type"] != "directory":
            return _revision(info)
        files = sorted(fs.find(path, detail=True).items())
    return digest_of(f"{name.removeprefix(path)} {_revision(info)}" for name, info in files)
