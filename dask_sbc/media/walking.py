"""Finding the files and zarr stores in a folder or glob, without those that this package wrote there."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

ASSETS_MARKER = "dask-sbc-assets.json"
"""Marks a folder of a page's pictures."""
EXPORT_RECORD = "dask-sbc-export.json"
"""Lists the files that `export` wrote below its folder."""
STORE_ATTRIBUTE = "dask_sbc"
"""The attribute of a zarr group that makes it one of this package's stores."""
_ZARR_FILES = frozenset({"zarr.json", ".zarray", ".zgroup"})
Info = dict[str, Any]
"""What fsspec knows of a file or folder."""


class Walker:
    """One search of a file system. `above` holds the identities of the folders through which it came."""

    def __init__(self, fs: Any) -> None:
        self._fs, self._exported = fs, set[str]()

    def walk(self, info: Info, above: tuple[Any, ...] = ()) -> Iterator[Info]:
        """A file or zarr store itself, or all of those in a folder."""
        if info["type"] != "directory":
            if info["type"] != "other":  # a pipe would block
                yield info
            return
        try:
            children = self._children(info, above)
        except PermissionError:
            if not above:
                raise
            yield info  # it fails as an item, and the rest are done
            return
        if ASSETS_MARKER in children:
            return
        if not _ZARR_FILES.isdisjoint(children):
            yield info
            return
        for child in _visible(children):
            yield from self.walk(child, (*above, _identity(info)))

    def first_level(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of a folder's visible folders, and of its files. A link that leads nowhere counts as a folder."""
        children = _visible(self._children(self._fs.info(folder), ()))
        folders = [_name(child) for child in children if child["type"] == "directory" or "size" not in child]
        return folders, [_name(child) for child in children if _name(child) not in folders]

    def glob(self, base: str, pattern: str) -> list[Info]:
        """Walk all that matches a pattern below the folder `base`.

        Fsspec's glob would enter our stores, pass over a broken link, and give up on a folder with one that loops.
        """
        if not self._fs.isdir(base):
            return []
        parts = [part for part in pattern.split("/") if part]
        found = {info["name"]: info for info in self._matches(self._fs.info(base), parts, ())}
        return [found[name] for name in sorted(found)]

    def _matches(self, info: Info, parts: Sequence[str], above: tuple[Any, ...]) -> Iterator[Info]:
        if not parts or parts == ["**"]:
            yield from self.walk(info, above)
            return
        if info["type"] != "directory":
            return
        if parts[0] == "**":
            yield from self._matches(info, parts[1:], above)
        with suppress(*[PermissionError] * bool(above)):
            children = self._children(info, above)
            if above and (ASSETS_MARKER in children or self._is_our_store(children)):
                return
            for child in _visible(children):
                if fnmatchcase(_name(child), parts[0]):
                    yield from self._matches(child, parts[parts[0] != "**" :], (*above, _identity(info)))

    def _children(self, folder: Info, above: tuple[Any, ...]) -> dict[str, Info]:
        if _identity(folder) in above:  # a link back to a folder above
            return {}
        path = folder["name"].rstrip("/") or "/"
        children = {_name(child): child for child in self._list(path)}
        if above and EXPORT_RECORD in children:  # an export that is named outright is wanted
            self._exported.update(f"{path}/{name}" for name in self._json(children[EXPORT_RECORD]))
        return {name: child for name, child in children.items() if child["name"] not in self._exported}

    def _list(self, folder: str) -> list[Info]:
        if "file" not in self._fs.protocol:
            return [child for child in self._fs.ls(folder, detail=True) if child["name"].rstrip("/") != folder]
        # fsspec passes over a broken link in silence, and gives up on the folder at one that loops.
        return [local_info(self._fs, posixpath.join(folder, name)) for name in os.listdir(folder)]

    def _is_our_store(self, children: dict[str, Info]) -> bool:
        return "zarr.json" in children and STORE_ATTRIBUTE in (
            self._json(children["zarr.json"]).get("attributes") or ()
        )

    def _json(self, file: Info) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError, RecursionError):  # it is then no file of ours
            return dict(json.loads(self._fs.cat_file(file["name"])))
        return {}


def local_info(fs: Any, path: str) -> Info:
    """A link that leads nowhere counts as a file, which then fails as an item."""
    info = {"name": path, "type": "file"}
    with suppress(OSError):
        info.update(fs.info(path))
    return info


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts 2.png before 10.png."""
    return [int(part) if i % 2 else part.lower() for i, part in enumerate(re.split(r"([0-9]+)", name))], name


def _name(info: Info) -> str:
    return str(posixpath.basename(info["name"].rstrip("/")))


def _identity(folder: Info) -> Any:
    return folder.get("ino") or folder["name"]


def _visible(children: dict[str, Info]) -> list[Info]:
    hidden = ".", "__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN"
    return [children[name] for name in sorted(children, key=natural_order) if not name.startswith(hidden)]
