"""The names of exported files, and the record of which files in a folder `export` wrote."""

import json
import posixpath
import re
from typing import NamedTuple

import msgspec

from dask_sbc.errors import blaming
from dask_sbc.media.walking import EXPORT_RECORD
from dask_sbc.store.extents import Event
from dask_sbc.store.file_names import bare_name, folded, safe_path
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item

_ENDINGS = {"mask": "_mask.png", "overlay": "_overlay.png", "clip": ".mp4", "still": ".png"}


def file_stem(item: Item, event: Event | None, camera: str) -> str:
    """The path, without its ending, of a picture's files or an event's: `gate_20260301T221507Z_speed_e2ujb3umnf`.

    The item's name stands in for a camera that is not known, and with the seconds into it for a clock time.
    """
    name = camera if camera and event and event.start_time else f"{camera}/{bare_name(item.source)}"
    stem = safe_path(name)
    if event is None:
        return stem
    time = re.sub(r"\.\d+|[^\dTZ]", "", event.start_time) or f"{event.start_seconds:08.2f}s"
    return f"{stem}_{time}_{safe_path(event.kind)}_{event.id}"


class Entry(msgspec.Struct):
    """Whose a file is, and a hash of what it was made from, which is None until it is whole."""

    item: str
    owner: str
    made: str | None = None


class Export(NamedTuple):
    """A flagged picture or an event. `files` has the paths of its "mask" and "overlay", or "clip" and "still"."""

    event: Event | None
    files: dict[str, str]
    key: str


class Record:
    """Hands out paths in a folder so that no two things share one, and no file of another program is overwritten."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._claimed = folder, set[str]()
        self._entries: dict[str, Entry] = {}
        if EXPORT_RECORD in folder.names():
            with blaming(folder / EXPORT_RECORD, "be read, it is damaged", ValueError, RecursionError):
                self._entries = msgspec.convert(json.loads(folder.read(EXPORT_RECORD)), dict[str, Entry])
        self._owners = {folded(path): entry.owner for path, entry in self._entries.items()}

    def claim(self, camera: str, item: Item, event: Event | None, key: str) -> Export:
        """The plain paths if they are free or already this thing's, and otherwise numbered ones."""
        stem, owner, number = file_stem(item, event, camera), key_of(item.name, item.source.url), 1
        roles = ("mask", "overlay") if event is None else ("clip", "still")
        files = {role: stem + _ENDINGS[role] for role in roles}
        while not all(self._is_free(path, owner) for path in files.values()):
            number += 1
            files = {role: f"{stem}~{number}{_ENDINGS[role]}" for role in roles}
        for path in files.values():
            self._entries.setdefault(path, Entry(posixpath.join(camera, item.name), owner))
            self._owners[folded(path)] = owner
            self._claimed.add(path)
        return Export(event, files, key)

    def is_made(self, export: Export) -> bool:
        return all(self._entries[p].made == export.key and self._folder.exists(p) for p in export.files.values())

    def mark_made(self, export: Export) -> None:
        for path in export.files.values():
            self._entries[path].made = export.key

    def left_over(self, items: set[str]) -> list[str]:
        """These items' files from earlier runs that this run has not asked for."""
        earlier = (path for path, entry in self._entries.items() if entry.item in items and path not in self._claimed)
        return sorted(filter(self._folder.exists, earlier))

    def write(self, final: bool) -> None:
        """The `final` record gives up the paths at which nothing was written."""
        kept = {p: entry for p, entry in self._entries.items() if not final or entry.made or self._folder.exists(p)}
        self._folder.write(EXPORT_RECORD, json.dumps(msgspec.to_builtins(kept), indent=1, sort_keys=True).encode())

    def _is_free(self, path: str, owner: str) -> bool:
        if folded(path) in self._owners:
            return self._owners[folded(path)] == owner and path not in self._claimed
        return not self._folder.exists(path)
