"""A page that opens from disk, and its folder of assets. Assets are named by their content, and kept between runs."""

import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Integral
from typing import Any
from urllib.parse import quote

import jinja2
import msgspec
import numpy as np
from distributed import Future

from dask_sbc import __version__
from dask_sbc.cluster.jobs import graph_of, map_items, submit
from dask_sbc.cluster.run import running
from dask_sbc.errors import SbcError
from dask_sbc.media.encoding import clip_bytes, picture_bytes
from dask_sbc.media.walking import ASSETS_MARKER
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of

Json = dict[str, Any]
_SIGNATURE = b'<meta name="generator" content="dask-sbc">'
_ASSET = re.compile(r"[0-9a-f]{24}\.(jpg|mp4|js)")
_USED = re.compile(r'"(?:picture|clip)": "([0-9a-f]{24}\.(?:jpg|mp4))"')
_DATA = re.compile(rb'<script id="data"[^>]*>(.*?)</script>')


class Assets:
    """Writes the pictures and clips of one detailed view, and collects `notes` on what could not be shown.

    `earlier` is the key of the last report's view of the same subject.
    """

    def __init__(self, folder: Folder, earlier: str | None = None) -> None:
        self._folder, self._earlier = folder, earlier
        self._written: set[str] = set()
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

    def earlier_view(self) -> Json | None:
        """The last report's view of the same subject, if it can be read. Its pictures may be used in the new view."""
        if self._earlier:
            with suppress(SbcError, ValueError):
                script = self._folder.read(f"{self._earlier}.js").decode()
                return dict(json.loads(script[script.index("{") : -2]))
        return None

    def finish(self, key: str, view: Json) -> list[str]:
        """Write the view as a script, since a page on disk may not fetch. Return its files."""
        text = json.dumps(view | {"notes": self.notes})
        self._folder.write(f"{key}.js", f'loaded("{key}", {text});'.encode())
        return sorted({*_USED.findall(text), f"{key}.js"})

    def _add(self, data: bytes, suffix: str) -> str:
        name = f"{hashlib.sha256(data).hexdigest()[:24]}.{suffix}"
        if name not in self._written and not self._folder.exists(name):
            self._folder.write(name, data)
        self._written.add(name)
        return name


Maker = Callable[[Assets], Json]


class _Made(msgspec.Struct):
    """The files of one view, and whether it was made without errors. Only a complete view is reused.

    `subject` is the key of the name of what it shows.
    """

    files: list[str]
    complete: bool
    subject: str = ""


def view_key(*facts: Any) -> str:
    """The name of a detailed view: a hash of the package's version and of everything that decides the view."""
    return key_of(__version__, *facts)


def check_top(top: int) -> None:
    if not isinstance(top, Integral) or top < 0:
        raise SbcError(f"--top must be a whole number, 0 or more, not {top}")


def link_to(name: str) -> str:
    """The relative URL of a file or folder beside a page."""
    return quote(name, errors="surrogateescape")


class Page:
    """An HTML page. It is not overwritten if another program wrote it."""

    def __init__(self, file: Folder) -> None:
        self._file = file
        if file.exists() and _SIGNATURE not in file.read("")[:512]:
            raise SbcError(f"{file}: was not written by dask-sbc, and is not overwritten; move it away")

    def rows(self) -> list[Json]:
        """The rows of the page as it was last written."""
        if self._file.exists() and (data := _DATA.search(self._file.read(""))):
            with suppress(ValueError):
                return list(json.loads(data[1])["rows"])
        return []

    def write(self, script: str, title: str, data: Json) -> str:
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "page"), autoescape=True)
        page = templates.get_template("page.html").render(script=script, title=title, data=data)
        self._file.write("", page.encode(errors="replace"))
        return self._file.url


class Site:
    """An HTML page and its folder of assets. Neither is overwritten if another program wrote it."""

    def __init__(self, page: Folder, assets: Folder) -> None:
        self._page, self._assets = Page(page), assets
        self._present = set(assets.names())
        if self._present and ASSETS_MARKER not in self._present:
            raise SbcError(f"{assets}: holds files that dask-sbc did not write, and is not overwritten; move it away")
        self._made: dict[str, _Made] = {}
        if self._present:
            with suppress(msgspec.DecodeError):  # everything is then made again
                self._made = msgspec.json.decode(assets.read(ASSETS_MARKER), type=dict[str, _Made])
        if not all(made.subject for made in self._made.values()):  # release 0.1 names them only in the page
            for row in self._page.rows():
                if row.get("key") in self._made:
                    self._made[row["key"]].subject = key_of(row["name"])
        self._earlier = {made.subject: key for key, made in self._made.items()}  # the latest of each comes last
        self._wanted: set[str] = set()

    def has_shown(self, name: str) -> bool:
        return key_of(name) in self._earlier

    def make(
        self, makers: Mapping[str, Maker], store: Folder | None = None, names: Mapping[str, str] | None = None
    ) -> None:
        """Make the views on the workers, except those that an earlier run has left complete.

        `names` says by key what a view shows, so that its maker can draw on the earlier view of the same. The run's
        record goes into `store`.
        """
        self._wanted = set(makers)
        subjects = {key: key_of((names or {}).get(key, key)) for key in makers}
        kept = {
            key
            for key, made in self._made.items()
            if key in makers and made.complete and self._present.issuperset(made.files)
        }
        self._write_marker()  # claims the folder before anything else is in it
        if due := [key for key in makers if key not in kept]:
            with running("report", output=store, settings={"views": len(makers)}) as run:
                run.metrics.items_skipped = len(kept)
                run.begin("Drawing", len(due))

                def start(key: str) -> Future:
                    assets = Assets(self._assets, self._earlier.get(subjects[key]))
                    return submit(run.client, "draw", _make, assets, key, makers[key])

                def record(key: str, made: _Made) -> None:
                    self._made.pop(key, None)
                    self._made[key] = msgspec.structs.replace(made, subject=subjects[key])
                    run.metrics.items_done += 1
                    run.advance()

                def crashed(key: str, crash: SbcError) -> None:
                    assets = Assets(self._assets, self._earlier.get(subjects[key]))
                    record(key, _make(assets, key, partial(_raise, crash)))

                try:
                    for key, made in map_items(run.client, graph_of(start), due, on_error=crashed):
                        record(key, made)
                finally:
                    self._write_marker()

    def publish(self, script: str, title: str, data: Json) -> str:
        """Write the page, remove the assets that it no longer uses, and return its path."""
        url = self._page.write(script, title, data | {"assets": link_to(posixpath.basename(self._assets.url))})
        self._made = {key: made for key, made in self._made.items() if key in self._wanted}
        self._write_marker()
        for name in self._present.difference(*(made.files for made in self._made.values())):
            if _ASSET.fullmatch(name):
                self._assets.remove(name)
        return url

    def _write_marker(self) -> None:
        self._assets.write(ASSETS_MARKER, msgspec.json.encode(self._made))


def remove_site(page: Folder, assets: Folder, with_assets: bool) -> None:
    """Remove a page that was published with these assets, and perhaps them. What others wrote there is left alone."""
    text = b""
    with suppress(SbcError):  # what is absent, a folder or unreadable is no page of ours
        text = page.read("")
    if _SIGNATURE in text[:512] and f'"assets": "{link_to(posixpath.basename(assets.url))}"'.encode() in text:
        page.remove()
    if with_assets and assets.exists(ASSETS_MARKER):
        for name in filter(_ASSET.fullmatch, assets.names()):
            assets.remove(name)
        # Beside others' files the marker stays, or the next page would be refused the folder.
        if assets.names() == [ASSETS_MARKER]:
            assets.remove()


def _make(assets: Assets, key: str, maker: Maker) -> _Made:
    """If the maker fails altogether, the earlier view stands in."""
    view = None
    with assets.showing("the details"):
        view = maker(assets)
    if view is None and (earlier := assets.earlier_view()):
        view = earlier | {"stands_in": True}
    return _Made(assets.finish(key, view or {}), complete=not assets.notes)


def _raise(error: SbcError, _: Assets) -> Json:
    raise error
