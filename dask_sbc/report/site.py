"""Static pages that open from disk.

A page holds a list of rows. The details of a row are a *view*: a script with its data, and its pictures and clips.
Views are made on the workers, lie in the page's folder of assets, and are reused by later runs.
"""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import jinja2
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from dask_sbc import __version__
from dask_sbc.cluster.run import running
from dask_sbc.cluster.tasks import each
from dask_sbc.errors import SbcError
from dask_sbc.media.drawing import clip_bytes, picture_bytes
from dask_sbc.media.listing import ASSETS_MARKER
from dask_sbc.media.source import local_path
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of

Json = dict[str, Any]
ViewMaker = Callable[["Assets"], Json]
_SIGNATURE = b'<meta name="generator" content="dask-sbc">'
_ASSET_NAME = re.compile(r"[0-9a-f]{24}\.(jpg|mp4|js)")
_ASSET_LINK = re.compile(r'"(?:picture|clip)": "([0-9a-f]{24}\.(?:jpg|mp4))"')
_PAGE_DATA = re.compile(rb'<script id="data"[^>]*>(.*?)</script>')


class _ViewRecord(msgspec.Struct):
    """A view's entry in the index of assets. Only a `complete` view, made without errors, is reused.

    `subject` is a hash of the name of the item that it shows, and `digest` that of its content.
    """

    files: list[str]
    complete: bool
    subject: str = ""
    digest: str = ""


class Assets:
    """Writes the files of the view `key` for its `maker`, and collects `notes` on what could not be shown.

    Pictures and clips are named by their content. `previous` is the key of the last run's view of the same subject.
    """

    def __init__(
        self, folder: Folder, key: str, maker: ViewMaker, subject: str, digest: str, previous: str | None
    ) -> None:
        self._folder, self.key, self._maker = folder, key, maker
        self._subject, self._digest, self._previous = subject, digest, previous
        self.notes: list[str] = []

    def picture(self, rgb: np.ndarray) -> str:
        return self._add(picture_bytes(rgb, "JPEG"), "jpg")

    def video(self, frames: Iterable[np.ndarray], fps: float, poster: int) -> Json:
        """Write a "clip", and frame number `poster` as its "picture". Frames are streamed, so any length fits."""
        files = {}

        def with_poster() -> Iterator[np.ndarray]:
            for number, frame in enumerate(frames):
                if number == poster:
                    files["picture"] = self.picture(frame)
                yield frame

        files["clip"] = self._add(clip_bytes(with_poster(), fps), "mp4")
        return files

    @contextmanager
    def showing(self, what: str) -> Iterator[None]:
        """Turn an SbcError into a note, so that the rest of the view is still made."""
        try:
            yield
        except SbcError as error:
            self.note(f"Cannot show {what}. {error}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def previous_view(self) -> Json | None:
        """The last run's view of the same subject, if it can be read. The new view may use its files."""
        if self._previous:
            with suppress(SbcError, ValueError):
                script = self._folder.read(f"{self._previous}.js").decode()
                return dict(json.loads(script[script.index("{") : -2]))
        return None

    def make_view(self) -> _ViewRecord:
        view = None
        with self.showing("the details"):
            view = self._maker(self)
        return self.write_view(view)

    def write_view(self, view: Json | None) -> _ViewRecord:
        """Write a view as a script, since a page on disk cannot fetch. For None, the previous view is used."""
        if view is None and (previous := self.previous_view()):
            view = previous | {"stands_in": True}
        text = json.dumps((view or {}) | {"notes": self.notes})
        self._folder.write(f"{self.key}.js", f'loaded("{self.key}", {text});'.encode())
        files = sorted({*_ASSET_LINK.findall(text), f"{self.key}.js"})
        return _ViewRecord(files, not self.notes, self._subject, self._digest)

    def _add(self, data: bytes, suffix: str) -> str:
        name = f"{hashlib.sha256(data).hexdigest()[:24]}.{suffix}"
        if not self._folder.exists(name):
            self._folder.write(name, data)
        return name


class Site:
    """A page and its folder of assets, by default NAME_files. Raises if another program wrote either."""

    def __init__(self, page: Folder, assets: Folder | None = None) -> None:
        check_own_page(page)
        self.page, self._assets = page, assets or _default_assets(page)
        self._files = set(self._assets.names())
        self._views: dict[str, _ViewRecord] = {}
        if self._files:
            if ASSETS_MARKER not in self._files:
                cause = "holds files that dask-sbc did not write, and is not overwritten; move it away"
                raise SbcError(f"{self._assets}: {cause}")
            with suppress(msgspec.DecodeError):  # every view is then made again
                self._views = msgspec.json.decode(self._assets.read(ASSETS_MARKER), type=dict[str, _ViewRecord])
        if not all(view.subject for view in self._views.values()):  # release 0.1 has the names only in the page
            for row in read_rows(page):
                if row.get("key") in self._views:
                    self._views[row["key"]].subject = key_of(row["name"])
        self._previous = {view.subject: key for key, view in self._views.items()}  # the latest of each comes last
        self._previous |= {view.digest: key for key, view in self._views.items() if view.digest}
        self._wanted: dict[str, Assets] = {}

    def has_view_of(self, name: str, digest: str) -> bool:
        """Whether an earlier run made a view of this item, under any name."""
        return digest in self._previous or key_of(name) in self._previous

    def add_view(self, maker: ViewMaker, inputs: Iterable[Any], name: str = "", digest: str = "") -> str:
        """Add a view to make, and return its key: a hash of the package's version and of all its `inputs`.

        `name` and `digest` are those of its item, for `Assets.previous_view`. Either may have changed since.
        """
        key = key_of(__version__, *inputs)
        subject = key_of(name or key)
        if key in self._views:  # an earlier release did not record it
            self._views[key].digest = digest
        previous = self._previous.get(digest) or self._previous.get(subject)
        self._wanted[key] = Assets(self._assets, key, maker, subject, digest, previous)
        return key

    def publish(
        self, script: str, title: str, data: Json, store: Folder | None = None, pinned: Collection[str] = ()
    ) -> str:
        """Make the views, write the page, and return its path or URL. The run's record goes into `store`.

        Views that are neither the page's own nor `pinned` are removed.
        """
        complete = {key for key, view in self._views.items() if view.complete and self._files.issuperset(view.files)}
        self._write_index()  # marks the folder as ours before anything else is in it
        if due := [assets for key, assets in self._wanted.items() if key not in complete]:
            self._make_views(due, store)
        write_page(self.page, script, title, data | {"assets": relative_url(posixpath.basename(self._assets.url))})
        self._views = {key: view for key, view in self._views.items() if key in self._wanted or key in pinned}
        self._write_index()
        for name in filter(_ASSET_NAME.fullmatch, self._files.difference(*(v.files for v in self._views.values()))):
            self._assets.remove(name)
        return self.page.url

    def _make_views(self, due: list[Assets], store: Folder | None) -> None:
        def record(assets: Assets, view: _ViewRecord) -> None:
            self._views.pop(assets.key, None)
            self._views[assets.key] = view
            run.metrics.items_done += 1

        def record_crash(assets: Assets, crash: SbcError) -> None:
            assets.note(f"Cannot show the details. {crash}")
            record(assets, assets.write_view(None))

        with running("report", output=store, settings={"views": len(self._wanted)}) as run:
            run.metrics.items_skipped = len(self._wanted) - len(due)
            try:
                for assets, view in run.map("Drawing", each("draw", Assets.make_view), due, on_error=record_crash):
                    record(assets, view)
            finally:
                self._write_index()

    def _write_index(self) -> None:
        self._assets.write(ASSETS_MARKER, msgspec.json.encode(self._views))


def check_own_page(page: Folder) -> None:
    if page.exists() and _SIGNATURE not in page.read("")[:512]:
        raise SbcError(f"{page}: was not written by dask-sbc, and is not overwritten; move it away")


def write_page(page: Folder, script: str, title: str, data: Json) -> None:
    """Write the HTML file in which `script`, a file of the folder page/, displays `data`."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "page"), autoescape=True)
    text = templates.get_template("page.html").render(script=script, title=title, data=data)
    page.write("", text.encode(errors="replace"))


def remove_page(page: Folder, with_assets: bool) -> None:
    """Remove what `Site(page)` has published, with or without its assets. Other programs' files are left alone."""
    assets, text = _default_assets(page), b""
    with suppress(SbcError):  # absent, a folder or unreadable
        text = page.read("")
    if _SIGNATURE in text[:512] and f'"assets": "{relative_url(posixpath.basename(assets.url))}"'.encode() in text:
        page.remove()
    if with_assets and assets.exists(ASSETS_MARKER):
        for name in filter(_ASSET_NAME.fullmatch, assets.names()):
            assets.remove(name)
        # If other files remain, so does the index, or the next run would refuse the folder.
        if assets.names() == [ASSETS_MARKER]:
            assets.remove()


def _default_assets(page: Folder) -> Folder:
    return Folder(posixpath.splitext(page.url)[0] + "_files")


def read_rows(page: Folder) -> list[Json]:
    """The rows of an existing page, or none if it is missing or damaged."""
    if page.exists() and (data := _PAGE_DATA.search(page.read(""))):
        with suppress(ValueError):
            return list(json.loads(data[1])["rows"])
    return []


def relative_url(name: str) -> str:
    """The link to a file or folder beside a page."""
    return quote(os.fsencode(local_path(name)))


def relative_box(box: ArrayLike, size: tuple[int, int]) -> list[float]:
    """A box (x0, y0, x1, y1) in pixels, as fractions of a picture of `size` (y, x)."""
    return list(np.clip(np.divide(box, np.tile(size[::-1], 2)), 0, 1).round(4).tolist())
