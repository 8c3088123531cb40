"""A page that opens from disk, and its folder of assets. Assets are named by their content, and kept between runs."""

import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any
from urllib.parse import quote

import jinja2
import msgspec
import numpy as np

from dask_sbc import __version__
from dask_sbc.cluster.jobs import graph_of, map_items, submit
from dask_sbc.errors import SbcError
from dask_sbc.media.encoding import clip_bytes, picture_bytes
from dask_sbc.media.walking import ASSETS_MARKER
from dask_sbc.monitoring.run import running
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of

Json = dict[str, Any]
_SIGNATURE = b'<meta name="generator" content="dask-sbc">'
_ASSET = re.compile(r"[0-9a-f]{24}\.(jpg|mp4|js)")


class Assets:
    """Writes the pictures and clips of one detailed view, and collects `notes` on what could not be shown."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.files: set[str] = set()
        self.notes: list[str] = []

    def picture(self, rgb: np.ndarray) -> str:
        return self._add(picture_bytes(rgb, "JPEG"), "jpg")

    def clip(self, frames: Iterable[np.ndarray], fps: float) -> str:
        return self._add(clip_bytes(frames, fps), "mp4")

    @contextmanager
    def showing(self, what: str) -> Iterator[None]:
        """Turn a failure into a note, so that the rest of the view is still made."""
        try:
            yield
        except SbcError as error:
            self.note(f"Cannot show {what}. {error}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def finish(self, key: str, view: Json) -> list[str]:
        """Write the view as a script, since a page on disk may not fetch. Return its files."""
        self._folder.write(f"{key}.js", f'loaded("{key}", {json.dumps(view | {"notes": self.notes})});'.encode())
        return sorted({*self.files, f"{key}.js"})

    def _add(self, data: bytes, suffix: str) -> str:
        name = f"{hashlib.sha256(data).hexdigest()[:24]}.{suffix}"
        if name not in self.files and not self._folder.exists(name):
            self._folder.write(name, data)
        self.files.add(name)
        return name


Maker = Callable[[Assets], Json]


class _Made(msgspec.Struct):
    """The files of one view, and whether it was made without errors. Only a complete view is reused."""

    files: list[str]
    complete: bool


def view_key(*facts: Any) -> str:
    """The name of a detailed view: a hash of the package's version and of everything that decides the view."""
    return key_of(__version__, *facts)


def check_top(top: int) -> None:
    if not isinstance(top, Integral) or top < 0:
        raise SbcError(f"--top must be a whole number, 0 or more, not {top}")


class Site:
    """An HTML page and its folder of assets. Neither is overwritten if another program wrote it."""

    def __init__(self, page: Folder, assets: Folder) -> None:
        self._page, self._assets = page, assets
        if page.exists() and _SIGNATURE not in page.read("")[:512]:
            raise SbcError(f"{page}: was not written by dask-sbc, and is not overwritten; move it away")
        self._present = set(assets.names())
        if self._present and ASSETS_MARKER not in self._present:
            raise SbcError(f"{assets}: holds files that dask-sbc did not write, and is not overwritten; move it away")
        self._made: dict[str, _Made] = {}
        if self._present:
            with suppress(msgspec.DecodeError):  # everything is then made again
                self._made = msgspec.json.decode(assets.read(ASSETS_MARKER), type=dict[str, _Made])

    def make(self, makers: Mapping[str, Maker], store: Folder | None = None) -> set[str]:
        """Make the views on the workers, and return the keys of those that were kept from an earlier run.

        The run's record goes into `store`.
        """
        self._made = {
            key: made
            for key, made in self._made.items()
            if key in makers and made.complete and self._present.issuperset(made.files)
        }
        kept = set(self._made)
        self._write_marker()  # claims the folder before anything else is in it
        if due := [key for key in makers if key not in kept]:
            with running("report", output=store, settings={"views": len(makers)}) as run:
                run.metrics.items_skipped = len(kept)
                run.begin("Drawing", len(due))

                def record(key: str, made: _Made) -> None:
                    self._made[key] = made
                    run.metrics.items_done += 1
                    run.advance()

                try:
                    for key, made in map_items(
                        run.client,
                        graph_of(lambda key: submit(run.client, "draw", _make, self._assets, key, makers[key])),
                        due,
                        on_error=lambda key, crash: record(key, _crash_view(self._assets, key, crash)),
                    ):
                        record(key, made)
                finally:
                    self._write_marker()
        return kept

    def publish(self, script: str, title: str, data: Json) -> str:
        """Write the page, remove the assets that it no longer uses, and return its path."""
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "page"), autoescape=True)
        base = quote(posixpath.basename(self._assets.url), errors="surrogateescape")
        page = templates.get_template("page.html").render(script=script, title=title, data=data | {"assets": base})
        self._page.write("", page.encode(errors="replace"))
        for name in self._present.difference(*(made.files for made in self._made.values())):
            if _ASSET.fullmatch(name):
                self._assets.remove(name)
        return self._page.url

    def _write_marker(self) -> None:
        self._assets.write(ASSETS_MARKER, msgspec.json.encode(self._made))


def _make(folder: Folder, key: str, maker: Maker) -> _Made:
    assets, view = Assets(folder), {}
    with assets.showing("the details"):
        view = maker(assets)
    return _Made(assets.finish(key, view), complete=not assets.notes)


def _crash_view(folder: Folder, key: str, crash: SbcError) -> _Made:
    """A view that only says that making it crashed."""
    assets = Assets(folder)
    assets.note(f"Cannot show the details: {crash}")
    return _Made(assets.finish(key, {}), complete=False)
