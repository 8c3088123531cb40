"""Expanding files, folders and globs into named sources, leaving out this package's own outputs."""

import glob
import json
import logging
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from dask_sbc.errors import SbcError, blaming, counted
from dask_sbc.media.images import is_image
from dask_sbc.media.source import (
    Hints,
    Source,
    digest_of,
    escape_name,
    filesystem,
    info_revision,
    is_local,
    is_named_by_path,
)

logger = logging.getLogger(__name__)
IMAGE_SUFFIXES = frozenset(
    ".png .apng .jpg .jpeg .jpe .jfif .tif .tiff .bmp .gif .webp .avif .jp2 .pgm .ppm .pbm .pnm .tga"
    " .heic .heif .hif".split()
)
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .vob .wmv .asf .flv .ogv .3gp .mxf .y4m .h264 .264"
    " .h265 .hevc .dav .dv .mjpeg .mjpg .265 .avc .m1v .m2v .mpv .mpe .m2p .m2t .tp .trp .tod .3g2 .f4v .qt .divx"
    " .ogm .ivf .obu .nut .dif .mj2".split()
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".npy"}
_THUMBNAIL_SUFFIXES, _SUFFIXES_NAMED = (".jpg", ".jpeg", ".png"), 10
ASSETS_MARKER = "dask-sbc-assets.json"
"""The file that marks a folder as a report's assets."""
EXPORT_MARKERS = ".dask-sbc-export"
"""The subfolder that has a marker for each file that `export` wrote into a folder."""
EXPORT_RECORD = "dask-sbc-export.json"
"""Older exports have no markers, and list all files below their folder in this one."""
STORE_ATTRIBUTE = "dask_sbc"
"""The attribute of a zarr group that makes it one of this package's stores."""
_ZARR_FILES = frozenset({"zarr.json", ".zarray", ".zgroup"})
Info = dict[str, Any]
"""An entry of fsspec's `ls(detail=True)`."""


def export_marker(name: str) -> str:
    """The name of an exported file's marker. Names that Windows or macOS would confuse have the same one."""
    return unicodedata.normalize("NFC", name).casefold() + ".key"


class FolderWalker:
    """One traversal of a file system, which skips exported files unless it is `with_exports`.

    `ancestors` identifies the folders on the way down, to detect loops.
    """

    def __init__(self, fs: Any, with_exports: bool = False) -> None:
        self._fs, self._with_exports, self._exported = fs, with_exports, set[str]()

    def walk(self, info: Info, ancestors: tuple[str, ...] = ()) -> Iterator[Info]:
        """Yield a file or zarr store itself, or all of those below a folder."""
        if info["type"] != "directory":
            if info["type"] != "other":  # a pipe would block
                yield info
            return
        try:
            children = self._children(info, ancestors)
        except PermissionError:
            if not ancestors:
                raise
            yield info  # it becomes a failed item, and the walk goes on
            return
        if ASSETS_MARKER in children:
            return
        if not _ZARR_FILES.isdisjoint(children):
            yield info
            return
        ancestors = (*ancestors, _identity(info))
        for child in _visible(children):
            yield from self.walk(child, ancestors)

    def first_level(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of a folder's subfolders, but for those with nothing but exports, and of its files.

        A broken link counts as a folder.
        """
        children = _visible(self._children(self._fs.info(folder), ()))
        folders = [child for child in children if child["type"] == "directory" or "size" not in child]
        files = [escape_name(_name(child)) for child in children if child not in folders]
        return [escape_name(_name(child)) for child in folders if not self._holds_only_exports(child)], files

    def _holds_only_exports(self, folder: Info) -> bool:
        with suppress(OSError):
            is_empty = not any(self.walk(folder))
            return is_empty and any(path.startswith(folder["name"].rstrip("/") + "/") for path in self._exported)
        return False

    def glob(self, base: str, pattern: str) -> list[Info]:
        """Walk all that matches a pattern below the folder `base`.

        Fsspec's glob would enter our stores, skip broken links, and give up on a folder with a link that loops.
        """
        if not self._fs.isdir(base):
            return []
        parts = [part for part in pattern.split("/") if part]
        found = {info["name"]: info for info in self._matches(self._fs.info(base), parts, ())}
        return [found[name] for name in sorted(found)]

    def _matches(self, info: Info, parts: Sequence[str], ancestors: tuple[str, ...]) -> Iterator[Info]:
        if not parts or parts == ["**"]:
            yield from self.walk(info, ancestors)
            return
        if info["type"] != "directory":
            return
        if parts[0] == "**":
            yield from self._matches(info, parts[1:], ancestors)
        with suppress(*[PermissionError] * bool(ancestors)):
            children = self._children(info, ancestors)
            if ancestors and (ASSETS_MARKER in children or self._is_our_store(children)):
                return
            for child in _visible(children):
                if fnmatchcase(_name(child), parts[0]):
                    yield from self._matches(child, parts[parts[0] != "**" :], (*ancestors, _identity(info)))

    def _children(self, folder: Info, ancestors: tuple[str, ...]) -> dict[str, Info]:
        if _identity(folder) in ancestors:  # a symbolic link that loops
            return {}
        path = folder["name"].rstrip("/") or "/"
        children = {_name(child): child for child in self._list(path)}
        if self._with_exports:
            return children
        if EXPORT_RECORD in children:
            self._exported.update(f"{path}/{name}" for name in [EXPORT_RECORD, *self._json(children[EXPORT_RECORD])])
        if children.get(EXPORT_MARKERS, {}).get("type") == "directory":
            markers = set(map(_name, self._list(f"{path}/{EXPORT_MARKERS}")))
            self._exported.update(child["name"] for name, child in children.items() if export_marker(name) in markers)
        return {name: child for name, child in children.items() if child["name"] not in self._exported}

    def _list(self, folder: str) -> list[Info]:
        if "file" not in self._fs.protocol:
            return [child for child in self._fs.ls(folder, detail=True) if child["name"].rstrip("/") != folder]
        # fsspec silently skips a broken link, and gives up on the folder at one that loops.
        return [local_info(self._fs, posixpath.join(folder, name)) for name in os.listdir(folder)]

    def _is_our_store(self, children: dict[str, Info]) -> bool:
        metadata = self._json(children["zarr.json"]) if "zarr.json" in children else {}
        return STORE_ATTRIBUTE in (metadata.get("attributes") or ())

    def _json(self, file: Info) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError, RecursionError):  # then this package did not write it
            return dict(json.loads(self._fs.cat_file(file["name"])))
        return {}


def local_info(fs: Any, path: str) -> Info:
    """Like `fs.info`, but a broken link counts as a file, which then fails as an item."""
    info = {"name": path, "type": "file"}
    with suppress(OSError):
        info.update(fs.info(path))
    return info


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts 2.png before 10.png."""
    return [int(part) if i % 2 else part.lower() for i, part in enumerate(re.split(r"([0-9]+)", name))], name


def _name(info: Info) -> str:
    return posixpath.basename(info["name"].rstrip("/"))


def _identity(folder: Info) -> str:
    """A folder's path without links. Inode numbers would not do: they repeat between devices and on network shares."""
    return os.path.realpath(folder["name"]) if "ino" in folder else folder["name"]


def _visible(children: dict[str, Info]) -> list[Info]:
    hidden = ".", "__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN"
    return [children[name] for name in sorted(children, key=natural_order) if not name.startswith(hidden)]


class FileEntry(NamedTuple):
    """A file or zarr store that was found. `name` is the name that it would have as an item."""

    name: str
    url: str
    revision: str
    is_zarr: bool
    modified: float | None = None

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.url)[1].lower()


Found = TypeVar("Found", FileEntry, Source)


def list_entries(
    url: str, root: str | None, suffixes: frozenset[str], with_exports: bool = False, is_quiet: bool = False
) -> list[FileEntry]:
    """The file at `url`, or those with one of `suffixes` in that folder or glob. Names are relative to `root`.

    A folder or glob gives the files that `export` wrote only `with_exports`. Unless it `is_quiet`, files of other kinds
    are counted in the log.
    """
    fs, path = filesystem(url)
    walker = FolderWalker(fs, with_exports)
    with blaming(url, "be listed", OSError):
        if os.path.lexists(path) if is_local(url) else fs.exists(path):
            top = local_info(fs, path) if is_local(url) else fs.info(path)
            found = _usable(walker.walk(top), suffixes, url, is_quiet) if top["type"] == "directory" else [top]
            base = posixpath.dirname(path) if found == [top] else path
        elif glob.has_magic(path):
            base = _glob_base(fs, path)
            found = _usable(walker.glob(base, path.removeprefix(base)), suffixes, url, is_quiet)
        else:
            raise SbcError(f"{url}: no such file or folder")
        if not found:
            raise SbcError(f"{url}: holds no file that can be used ({', '.join(sorted(suffixes)[:6])}, ...)")
        if root is not None:
            base = filesystem(root)[1]
        return [_entry(fs, info, base, is_local(url)) for info in found]


def media_source(entry: FileEntry, hints: Hints) -> Source:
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


def without_thumbnails(found: Sequence[Found]) -> list[Found]:
    """A camera's files, without the pictures that many recorders write beside their videos."""
    has_video = any(one.url.lower().endswith(tuple(VIDEO_SUFFIXES)) for one in found)
    return [one for one in found if not (has_video and one.url.lower().endswith(_THUMBNAIL_SUFFIXES))]


def without_repeats(found: Sequence[Found]) -> list[Found]:
    """Where overlapping folders or globs give one file several names, keep only the longest."""
    by_path = sorted((one for one in found if is_named_by_path(one.name, one.url)), key=lambda one: len(one.name))
    longest = {one.url: one.name for one in by_path}
    return [one for one in found if not is_named_by_path(one.name, one.url) or one.name == longest[one.url]]


def _usable(found: Iterable[Info], suffixes: frozenset[str], url: str, is_quiet: bool) -> list[Info]:
    """Keep zarr stores and files with one of the suffixes, and log a count of the others."""
    usable, others = [], Counter[str]()
    for info in found:
        if info["type"] == "directory" or (suffix := posixpath.splitext(info["name"])[1].lower()) in suffixes:
            usable.append(info)
        else:
            others[suffix or "without a suffix"] += 1
    if others and not is_quiet:
        commonest = [f"{count} {suffix}" for suffix, count in others.most_common(_SUFFIXES_NAMED)]
        listed = ", ".join(commonest + ["..."] * (len(others) > len(commonest)))
        logger.info("%s: passed over %s: %s", url, counted(others.total(), "file"), listed)
    return usable


def _glob_base(fs: Any, pattern: str) -> str:
    """The folder that a glob starts from. Brackets in the name of an existing folder are taken literally."""
    base = posixpath.dirname(pattern)
    while glob.has_magic(base) and not fs.isdir(base):
        base = posixpath.dirname(base)
    return base


def _entry(fs: Any, info: Info, base: str, local: bool) -> FileEntry:
    path = info["name"].rstrip("/")
    url = escape_name(path) if local else fs.unstrip_protocol(path)
    if not path.startswith(base.rstrip("/") + "/"):
        raise SbcError(f"{url}: is not below the root {escape_name(base)}")
    name = escape_name(posixpath.relpath(path, base))
    if info["type"] == "directory":
        return FileEntry(name, url, "", True)
    return FileEntry(name, url, info_revision(info), False, info.get("mtime"))  # none on S3, where objects appear whole
