"""A folder on disk or in object storage, and the few ways in which stores read and write it."""

import io
import os
import posixpath
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import count, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.source import absolute_url, escape_name, filesystem, is_local, local_path

METADATA = "zarr.json"
PARTIAL = ".partial"
"""The suffix of a file or folder that is being written or removed."""
_CONFLICT_TRIES = 6
_REQUESTS_AT_ONCE = 10


@dataclass(frozen=True)
class Folder:
    """The URL of a folder or a file. It holds no credentials, so it is safe to send to workers."""

    url: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        return cls(absolute_url(location))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> "Folder":
        return Folder(self.child(key))

    @property
    def parent(self) -> "Folder":
        return Folder(posixpath.dirname(self.url))

    def child(self, key: str) -> str:
        if key.startswith("/") or "\\" in local_path(key) or ".." in key.split("/"):
            raise SbcError(f"{self.url}: is damaged: the key {key!r} leads outside it")
        return f"{self.url}/{key}" if key else self.url

    def exists(self, key: str = "") -> bool:
        fs, path = filesystem(self.child(key))
        with self._blaming(key, "be read"), suppress(FileNotFoundError, NotADirectoryError):
            # fsspec reports any disk error as a missing file, and a store without a manifest would be started anew.
            return bool(os.stat(path) if is_local(self.url) else fs.exists(path))
        return False

    def names(self) -> list[str]:
        """The sorted names of the folder's direct children, or none if it does not exist."""
        fs, path = filesystem(self.url)
        with self._blaming("", "be listed"), suppress(FileNotFoundError):
            if fs.isfile(path):
                raise SbcError(f"{self.url}: is a file, and a folder is needed")
            paths = {name.rstrip("/") for name in fs.ls(path, detail=False)}
            paths.discard(path)  # S3's console stores a key for the folder itself
            return sorted(escape_name(posixpath.basename(name)) for name in paths)
        return []

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        fs, path = filesystem(self.child(key))
        with self._blaming(key, "be read"):
            return bytes(fs.cat_file(path, start=start, end=stop))

    def read_all(self, keys: Iterable[str]) -> Iterator[bytes]:
        """Read some files in order. From object storage, several are fetched at once."""
        if is_local(self.url):
            yield from map(self.read, keys)
            return
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            yield from pool.map(self.read, keys)

    def write(self, key: str, data: bytes) -> None:
        """Write a file atomically: a reader sees the old content or the new, never a part."""
        with self._blaming(key, "be written"):
            self._put(key, data, exclusive=False)

    @contextmanager
    def streaming(self, key: str) -> Iterator[BinaryIO]:
        """Open a file for writing it atomically, piece by piece. If the block raises, the old content stays."""
        fs, path = filesystem(self.child(key))
        with self._blaming(key, "be written"):
            if is_local(self.url):
                with _replacing(path) as file:
                    yield file
                return
            upload = fs.open(path, "wb")
            try:
                yield upload
            except BaseException:
                upload.discard()
                upload.closed = True
                raise
            upload.close()

    def reading(self, key: str) -> BinaryIO:
        """Open a file for reading it piece by piece."""
        fs, path = filesystem(self.child(key))
        with self._blaming(key, "be read"):
            file: BinaryIO = fs.open(path)
        return file

    def create(self, key: str, data: bytes) -> bool:
        """Write a file only if it does not exist, and return whether it was written."""
        with self._blaming(key, "be written"):
            for tries in count(1):
                try:
                    self._put(key, data, exclusive=True)
                    return True
                except OSError as error:
                    response = getattr(error.__cause__, "response", {})  # that of S3, if it caused the error
                    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
                    if isinstance(error, FileExistsError) or status == HTTPStatus.PRECONDITION_FAILED:
                        break
                    if status != HTTPStatus.CONFLICT or tries == _CONFLICT_TRIES:
                        raise
                time.sleep(0.05 * 2**tries)  # S3 answers 409 while another request for the key is under way
        return False

    def remove(self, key: str = "") -> None:
        """Remove a file or folder. If that is interrupted, what is left cannot be mistaken for complete data."""
        fs, path = filesystem(self.child(key))
        with self._blaming(key, "be removed"), suppress(FileNotFoundError):
            if not is_local(self.url):
                _remove_objects(fs, fs.find(path))
            elif os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(Path(path).rename(Path(path).with_name(uuid.uuid4().hex + PARTIAL)))
            else:
                os.remove(path)

    def write_tables(self, key: str, tables: Mapping[str, np.ndarray]) -> None:
        """Write small arrays as one .npz file, which carries its own checksums."""
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **tables)
        self.write(key, buffer.getvalue())

    def read_tables(self, key: str, *names: str) -> list[np.ndarray]:
        data = io.BytesIO(self.read(key))
        with blaming(self.child(key), "be read, it is damaged", Exception):  # the error depends on what is damaged
            # zipfile checks a member's CRC at its end, which NumPy never reaches if a damaged header shortens it.
            if (damaged := zipfile.ZipFile(data).testzip()) is not None:
                raise ValueError(f"{damaged} does not match its checksum")
            data.seek(0)
            tables = np.load(data, allow_pickle=False)
            return [tables[name] for name in names]

    def _blaming(self, key: str, action: str) -> AbstractContextManager[None]:
        # Each object store's client has errors of its own.
        return blaming(self.child(key), action, OSError if is_local(self.url) else Exception)

    def _put(self, key: str, data: bytes, exclusive: bool) -> None:
        fs, path = filesystem(self.child(key))
        if not is_local(self.url):
            fs.pipe_file(path, data, mode="create" if exclusive else "overwrite")
            return
        if exclusive:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") if exclusive else _replacing(path) as file:
            file.write(data)


@contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends."""
    if not os.path.isdir(parent := os.path.dirname(path)):
        os.makedirs(parent, exist_ok=True)
    partial = os.path.join(parent, uuid.uuid4().hex + PARTIAL)
    try:
        with open(partial, "wb") as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.remove(partial)
        raise


def _remove_objects(fs: Any, paths: Iterable[str]) -> None:
    """Delete objects one by one. `fs.rm` would treat [, * and ? in keys as patterns, and would ignore refusals."""

    def remove(path: str) -> None:
        with suppress(FileNotFoundError):
            fs.rm_file(path)

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for _, alike in groupby(sorted(paths, key=_removal_order), _removal_order):
            list(pool.map(remove, alike))


def _removal_order(path: str) -> tuple[int, bool]:
    """A sort key that removes markers and metadata before the data that they declare complete."""
    return path.count("/"), not path.endswith(f"/{METADATA}")
