"""Where `watch` gets a camera's new footage: a folder that a recorder fills, or a stream that is cut into segments."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from dask_sbc.config import setting
from dask_sbc.engine.sources import probe
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.inputs import Reading
from dask_sbc.media.listing import MEDIA_SUFFIXES, FileEntry, list_entries, media_source, without_thumbnails
from dask_sbc.media.source import Source, absolute_url, revision_of
from dask_sbc.media.streams import recordings
from dask_sbc.store.failures import has_gone
from dask_sbc.store.folder import PARTIAL, Folder
from dask_sbc.store.packs import ITEMS
from dask_sbc.store.reclaim import remove_unused, size_of
from dask_sbc.store.reference import is_of_video
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results_manifest import SEGMENTS, Keep, ResultsManifest
from dask_sbc.store.writer import Lease, writing

logger = logging.getLogger(__name__)
TIDY_SEGMENTS = 4
_NAME = "%Y%m%dT%H%M%S.%fZ.mkv"
SEGMENT_NAME_TIME = _NAME.replace("Z.mkv", "%z")
_RECLAIM_SECONDS = 600.0
_POLL_SECONDS, _UNFINISHED_SECONDS, _LONGEST_BACK_OFF_SECONDS = 2.0, 300.0, 10.0


class Feed:
    """One camera's incoming files. `waiting` has those to be scored, by name and oldest first.

    `taken` has the revisions that are not to be queued again. `heard` is the POSIX time at which footage last arrived,
    and `cause` the latest error since then.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, Source] = {}
        self.taken: dict[str, str] = {}
        self.heard, self.cause = time.time(), ""

    @property
    def usual_silence(self) -> float:
        """The default for --max-silence, in seconds."""
        return 60.0

    @contextmanager
    def running(self) -> Iterator[None]:
        yield

    def retry(self, source: Source) -> None:
        """Called for a file that could not be scored."""

    def poll(self) -> None:
        """Bring `waiting` and `heard` up to date."""

    def tidy(self) -> None:
        """Delete footage that is past its retention."""


class FolderFeed(Feed):
    """Polls a folder. A file is queued once it is unchanged between two listings."""

    def __init__(self, folder: Folder, reading: Reading, reference: Folder) -> None:
        super().__init__()
        self.folder, self._hints, self._reference, self._retried = folder, reading.hints, reference, set[str]()
        self._root = absolute_url(reading.root) if reading.root else None
        self._listed, self._next_look, self._longest_gap = dict[str, FileEntry](), 0.0, 0.0

    @property
    def usual_silence(self) -> float:
        """A recorder may write a file an hour, or only when something moves."""
        return max(600.0, 2 * self._longest_gap) if len(self._listed) > 2 else 7200.0

    def retry(self, source: Source) -> None:
        """Queue it again when it is next listed, since a share may drop out. One that is broken gets one more try."""
        if source.name not in self._retried or has_gone(source.url):
            self.taken.pop(source.name, None)
            self._retried.add(source.name)

    def poll(self) -> None:
        if (began := time.monotonic()) < self._next_look:
            return
        try:
            found, self.cause = list_entries(self.folder.url, self._root, MEDIA_SUFFIXES, is_quiet=True), ""
        except SbcError as error:  # empty, or unmounted
            found, self.cause = [], str(error)
        if len(videos := without_thumbnails(found)) < len(found) and is_of_video(self._reference):
            found = videos
        self._next_look = time.monotonic() + max(_POLL_SECONDS, 10 * (time.monotonic() - began))
        entries = sorted((entry for entry in found if not entry.is_zarr), key=lambda entry: entry.modified or 0)
        for entry in entries:
            age = abs(time.time() - (entry.modified or 0))
            if entry != self._listed.get(entry.name):
                self.heard = time.time()
            elif self.taken.get(entry.name) != entry.revision and age >= setting("settle"):
                source = media_source(entry, self._hints)
                # A recorder writes in bursts, and its latest file may be unreadable until it is closed.
                may_be_open = entry is entries[-1] and age <= _UNFINISHED_SECONDS
                if not (may_be_open and isinstance(attempt(probe, source), SbcError)):
                    self.taken[entry.name], self.waiting[entry.name] = entry.revision, source
        if entries:
            self._listed = {entry.name: entry for entry in entries}
            self.taken = {name: revision for name, revision in self.taken.items() if name in self._listed}
            self._retried &= self._listed.keys()
            self._longest_gap = np.diff([entry.modified or 0 for entry in entries[-1000:]]).max(initial=0)


class Retention(NamedTuple):
    """For how many `seconds` a stream's segments are kept, and in how many bytes together with their results."""

    seconds: float = 24 * 3600
    nbytes: float = 10**10


class StreamFeed(Feed):
    """Records a stream into the folder SEGMENTS of its results, in a thread that reconnects whenever it has to.

    `limits` has the fields of `Retention` that the user has given. The others, and `keep`, default to the last run's.
    """

    def __init__(self, address: str, results: Folder, limits: dict[str, float], keep: Keep | None) -> None:
        super().__init__()
        self._address, self._results, self._folder, self._limits = address, results, results / SEGMENTS, limits
        self._new, self._sizes, self._result_sizes = list[str](), dict[str, int](), dict[str, int]()
        self._keep, self._next_reclaim = keep, 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        with writing(self._results, ResultsManifest(), is_brief=True) as writer:
            # The lease comes first, so that a call that is refused changes no limit.
            lease, stop, manifest = Lease(self._folder), threading.Event(), writer.manifest
            manifest.keep = self._keep or (manifest.keep if manifest.retention else "events")
            manifest.retention = Retention(*manifest.retention or ())._replace(**self._limits)
            writer.commit()
        for name in self._folder.names():
            if name.endswith(PARTIAL):
                self._folder.remove(name)
            elif name.endswith(".mkv"):
                self._new.append(name)
        recorder = threading.Thread(target=self._record, args=(stop,), name="sbc-recorder", daemon=True)
        recorder.start()
        try:
            yield
        finally:
            stop.set()
            recorder.join()
            lease.release()

    def _record(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause):
            try:
                for recording in recordings(self._address, setting("segment")):
                    if recording:
                        self._folder.write(name := f"{recording.start:{_NAME}}", recording.data)
                        self._new.append(name)
                        self.heard, self.cause, pause = time.time(), "", 0.0
                    if stop.is_set():
                        return
            except Exception as error:  # only our own messages are known not to hold the address
                cause = str(error) if isinstance(error, SbcError) else type(error).__name__
                if cause != self.cause:
                    logger.info("%s: cannot record, and keeps trying: %s", self._results, cause)
                self.cause, pause = cause, min(max(1.0, 2 * pause), _LONGEST_BACK_OFF_SECONDS)

    def poll(self) -> None:
        while self._new:
            url = self._folder.child(name := self._new.pop(0))
            with suppress(SbcError):  # somebody has deleted it
                if (revision := revision_of(url)) != self.taken.pop(name, None):
                    self.waiting[name] = Source(name, "video", url, revision)
                self._sizes[name] = size_of(self._folder, name)

    def tidy(self) -> None:
        """Delete the segments that are too old or too many, with their results."""
        with writing(self._results, ResultsManifest(), is_brief=True) as writer:
            manifest = writer.manifest
            if expired := self._expire(manifest):
                packs = [f"{ITEMS}/{row.folder_key}" for row in manifest.scored.among(expired).values()]
                for name in expired:
                    manifest.discard(name)
                    if self.waiting.pop(name, None) and manifest.scorings:
                        logger.error("%s: is deleted unscored, to stay within --max-size", self._folder.child(name))
                writer.commit()
                for key in [f"{SEGMENTS}/{name}" for name in expired] + packs:
                    self._results.remove(key)
                write_tables(self._results, manifest)
            if time.monotonic() > self._next_reclaim:  # it reads every row
                self._next_reclaim = time.monotonic() + _RECLAIM_SECONDS
                remove_unused(self._results, manifest)

    def _expire(self, manifest: ResultsManifest) -> list[str]:
        """Choose the segments to delete, oldest first and those around events last, and drop their recorded sizes."""
        for name, row in manifest.scored.among(self._sizes.keys() - self._result_sizes.keys()).items():
            self._result_sizes[name] = size_of(self._results / ITEMS, row.folder_key)
        flagged, names, expired = set(manifest.with_events()), sorted(self._sizes), []
        is_near = {name: not flagged.isdisjoint(names[max(0, n - 1) : n + 2]) for n, name in enumerate(names)}
        retention = Retention(*manifest.retention or ())
        oldest = time.strftime(_NAME.partition(".")[0], time.gmtime(max(0, time.time() - retention.seconds)))
        headroom = 2 * TIDY_SEGMENTS * max(self._sizes.values(), default=0)  # for segments before the next tidying
        excess = sum(self._sizes.values()) + sum(self._result_sizes.values()) + headroom - retention.nbytes
        for name in sorted(names[:-1], key=lambda name: (is_near[name], name)):
            if excess > 0 or (name < oldest and not is_near[name] and name not in self.waiting):
                excess -= self._sizes.pop(name) + self._result_sizes.pop(name, 0)
                expired.append(name)
        return expired
