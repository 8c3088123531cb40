"""Exclusive write access to a store, by a lease that expires, so a writer that dies leaves no lock to clean up."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Generic

import msgspec
import psutil

from dask_sbc.config import check_settings, setting
from dask_sbc.errors import SbcError
from dask_sbc.media.source import is_local
from dask_sbc.store import migrate
from dask_sbc.store.folder import PARTIAL, Folder
from dask_sbc.store.manifest import (
    DamagedManifest,
    M,
    kind_of,
    manifest_bytes,
    read_manifest,
    write_checked,
    write_manifest,
)
from dask_sbc.store.rows import tables_of

logger = logging.getLogger(__name__)
LEASES = "leases"
_COMMIT_SECONDS, _PATIENCE_SECONDS = 5.0, 60.0
_COMMIT_SHARE = 0.05  # of the run's time


class _LeaseHolder(msgspec.Struct):
    """The content of a lease file: which process holds it, and until when. Others wait for one that `is_brief`."""

    host: str
    machine: str
    pid: int
    started: float
    expires: float
    token: str
    is_brief: bool = False

    @classmethod
    def this_process(cls, seconds: float = 0, token: str = "", is_brief: bool = False) -> "_LeaseHolder":
        # Containers may share a host name and not their processes.
        space = os.stat("/proc/self/ns/pid").st_ino if psutil.LINUX else 0
        host = socket.gethostname()
        process = f"{host} {space}", os.getpid(), psutil.Process().create_time()
        return cls(host, *process, time.time() + seconds, token, is_brief)

    def is_alive(self) -> bool:
        if self.machine == _LeaseHolder.this_process().machine:
            try:
                process = psutil.Process(self.pid)
                if process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - self.started) > 5:
                    return False
            except psutil.NoSuchProcess:
                return False
        return time.time() < self.expires


class Lease:
    """A lock on a store, which a thread renews until it is released.

    Lease files are numbered, and the highest is in force. Of two writers that race for a number, only one can create
    its file. Numbers start anew after a release, so a writer recognises its own lease by a token.
    """

    def __init__(self, store: Folder, is_brief: bool = False, patience: float = _PATIENCE_SECONDS) -> None:
        self._store, self._folder, self._is_brief = store, store / LEASES, is_brief
        self._seconds, began, is_said = setting("lease"), time.monotonic(), False
        self._token, self._released = uuid.uuid4().hex, threading.Event()
        self._heartbeat = threading.Thread(target=self._renew, name="sbc-lease", daemon=True)
        while True:
            latest = self._latest()
            if latest and (holder := self._holder(latest)) and holder.is_alive():
                if holder.is_brief and (waited := time.monotonic() - began) < patience:
                    if waited > _COMMIT_SECONDS and not is_said:
                        logger.info("%s: waits for process %d on %s", store, holder.pid, holder.host)
                        is_said = True
                    time.sleep(0.05)
                    continue
                raise SbcError(f"{store}: is being written by process {holder.pid} on {holder.host}; wait for it")
            self._number = latest + 1
            if self._folder.create(str(self._number), self._claim()) or self._is_held():  # a retry finds its own
                break
        # s3fs with an old botocore drops the condition silently, and some servers ignore it.
        if not is_local(store.url) and self._folder.create(str(self._number), self._claim()):
            self._folder.remove(str(self._number))
            raise SbcError(
                f"{store}: cannot be locked against a second writer, since a conditional write (If-None-Match) "
                "overwrote a file; upgrade s3fs and botocore, or use a server that supports such writes"
            )
        self._heartbeat.start()

    def check(self) -> None:
        if not self._is_held():
            raise SbcError(f"{self._store}: another writer took over after this one's lease ran out")

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(SbcError):  # it then runs out by itself
            if self._is_held():
                for name in self._folder.names():
                    self._folder.remove(name)

    def _is_held(self) -> bool:
        holder = self._holder(self._number) if self._latest() == self._number else None
        return holder is not None and holder.token == self._token

    def _latest(self) -> int:
        return max((int(name) for name in self._folder.names() if name.isdecimal()), default=0)

    def _holder(self, number: int) -> _LeaseHolder | None:
        for _ in range(3):  # a lease is empty for an instant after it is created
            try:
                return msgspec.json.decode(self._folder.read(str(number)), type=_LeaseHolder)
            except msgspec.DecodeError:
                time.sleep(0.2)
            except SbcError:
                if str(number) in self._folder.names():  # a lease that cannot be read may well be alive
                    raise
        return None

    def _claim(self) -> bytes:
        return msgspec.json.encode(_LeaseHolder.this_process(self._seconds, self._token, self._is_brief))

    def _renew(self) -> None:
        while not self._released.wait(self._seconds / 4):
            with suppress(SbcError):  # `check` finds out if the lease was lost meanwhile
                self.check()
                self._folder.write(str(self._number), self._claim())


class Writer(Generic[M]):
    """Write access to a store. Changes to `manifest` become visible to readers on `commit`."""

    def __init__(self, folder: Folder, manifest: M, lease: Lease) -> None:
        self.folder, self.manifest, self._lease = folder, manifest, lease
        self._committed = manifest_bytes(manifest)
        self._is_first_commit = True
        self._next_commit = time.monotonic() + _COMMIT_SECONDS

    def commit(self) -> None:
        """Write the manifest if it has changed. Raises if the lease was lost."""
        began = time.monotonic()
        for table in tables_of(self.manifest):
            table.flush()
        content = manifest_bytes(self.manifest)
        if content != self._committed:
            self._lease.check()
            if self._is_first_commit:
                migrate.prepare_commit(self.folder)
            write_checked(self.folder, content, type(self.manifest))
            self._committed, self._is_first_commit = content, False
        self._next_commit = time.monotonic() + max(_COMMIT_SECONDS, (time.monotonic() - began) / _COMMIT_SHARE)

    def commit_if_due(self) -> bool:
        """Commit if a few seconds have passed, or longer if commits are slow. Returns whether it did."""
        if is_due := time.monotonic() >= self._next_commit:
            self.commit()
        return is_due


@contextmanager
def writing(
    folder: Folder, empty: M, replace_damaged: bool = False, is_brief: bool = False, patience: float = _PATIENCE_SECONDS
) -> Iterator[Writer[M]]:
    """Take a store's lease and yield its `Writer`. A new store starts with the manifest `empty`.

    A store of another kind, or a folder that holds other files, is refused. So is a damaged manifest, unless
    `replace_damaged` lets the writer start from `empty`. Other writers wait for one that `is_brief`, each for
    its own `patience` in seconds.
    """

    def read() -> M:
        try:
            return read_manifest(folder, type(empty))
        except DamagedManifest:
            if replace_damaged:
                return empty
            raise

    check_settings()
    if kind_of(folder) is not None:
        read()  # refuses the store before a lease is written into it
    elif any(name not in (LEASES, "lost+found") and not name.endswith(PARTIAL) for name in folder.names()):
        raise SbcError(f"{folder}: already holds files that are no {empty.KIND} store; name a new or empty folder")
    lease = Lease(folder, is_brief, patience)
    try:
        if kind_of(folder) is None:
            write_manifest(folder, empty)
        yield Writer(folder, read(), lease)
    finally:
        lease.release()
