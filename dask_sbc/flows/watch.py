"""`watch`: score each camera's footage as it comes, in rounds of `score`, and say when anything stalls."""

import logging
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import islice, starmap
from typing import Any
from urllib.parse import urlsplit

from dask.utils import format_time

from dask_sbc.cluster.connect import connect, in_threads, prefer_processes, sharing_a_cluster
from dask_sbc.cluster.run import Run, running
from dask_sbc.cluster.runner import AllFailed
from dask_sbc.cluster.tasks import interruption, submit
from dask_sbc.config import AGE, MAX_SIZE, setting
from dask_sbc.engine.executor import Call
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.cameras import find_cameras
from dask_sbc.flows.feeds import SEGMENT_NAME_TIME, TIDY_SEGMENTS, Feed, FolderFeed, StreamFeed
from dask_sbc.flows.fit import learn_from
from dask_sbc.flows.inputs import Inputs, Reading, Sources, flatten_sources
from dask_sbc.flows.messages import Message, inert
from dask_sbc.flows.notify import notice
from dask_sbc.flows.scoring.score import Scorer, learning_reference, references_in
from dask_sbc.media.source import Location
from dask_sbc.media.streams import SCHEMES
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import safe_path
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.reference import FittedReference, Reference
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing

logger = logging.getLogger(__name__)
_ROUND_FILES, _TICK_SECONDS, _RETRY_SECONDS = 32, 0.2, 10.0
_SHORT_QUEUE, _BACKLOG_SECONDS, _LEARNING_SECONDS = 4, 120.0, 3600.0
_MOST_FAILED = 3  # after this many failed files in a row, the camera is reported as failing
_TASK_NAMES = "probe", "describe", "search", "gather", "pack", "events"


def watch(
    sources: Sources,
    reference: Reference | Location | None,
    output: Location,
    *,
    per_folder: bool = False,
    max_age: str | None = None,
    max_size: int | str | None = None,
    max_silence: str | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> None:
    """Score new footage as it comes, until it is interrupted or `stop` is set.

    Results, events, learning and messages are those of `score`. A camera that stays silent, a backlog that grows and
    scoring that fails are logged and sent to the receivers, and so is their end.

    Parameters
    ----------
    sources
        A folder that a recorder fills, or a camera's rtsp:// or http:// address. Several cameras' addresses are given
        as a mapping from their names, or each as NAME=ADDRESS. A login in an address stays in this process.
    reference
        A fitted reference, or for several cameras the folder of theirs. With None, streams are only recorded.
    output
        The results, or for several cameras the folder of theirs. A stream is copied into `segments` there.
    per_folder
        Take each folder in `sources` as a camera, also one that appears later.
    max_age, max_size
        For how long each stream's segments are kept, and in how many bytes with their results. Those around events
        stay for as long as they fit. By default as in the last run into `output`, or else "24h" and "10GB".
    max_silence
        How long a camera may give nothing, such as "5m". By default a stream for a minute, and a folder for twice
        the longest time between its files.
    stop
        An event that another thread can set.
    **options
        Those of `score`, but for `again` and `frames`. Past results are never scored again, and of streams only the
        maps around events are kept until `keep` says otherwise.

    Examples
    --------
    >>> import threading
    >>> import dask_sbc as sbc
    >>> sbc.watch("rtsp:/gate", None, "recorded", stop=threading.Event())
    Traceback (most recent call last):
    dask_sbc.errors.SbcError: the source is neither a folder nor an rtsp:// or http:// address
    """
    reading = Reading(**{one.name: options.pop(one.name) for one in fields(Reading) if one.name in options})
    if reading.frames or options.get("again"):
        raise SbcError("watch takes neither --frames nor --again")
    top, stop = Folder.at(output), stop or threading.Event()
    limits = {} if max_age is None else {"seconds": AGE.apply("--max-age", max_age)}
    limits |= {} if max_size is None else {"nbytes": MAX_SIZE.apply("--max-size", max_size)}
    silence = None if max_silence is None else AGE.apply("--max-silence", max_silence)
    location = reference.url if isinstance(reference, Reference) else reference
    feeds: Mapping[str, Feed]
    if addresses := _addresses(sources, per_folder):
        feeds = {name: StreamFeed(url, top / name, limits, options.get("keep")) for name, url in addresses.items()}
        options["name_time"] = SEGMENT_NAME_TIME  # a recorder's pattern might match, and with another zone
    else:
        feeds = folders = _folder_feeds(sources, reading, top, location, per_folder)
    options["only_new"] = True
    scorer = Scorer(**options, reading=reading, cameras=[*filter(None, feeds)])
    references = None if location is None else Folder.at(location) if "" in feeds else references_in(location)
    listed: list[str] = []

    def camera_of(name: str, feed: Feed) -> _Camera:
        return _Camera(name, feed, references and references / name, top / name, scorer, silence, stop)

    def later_cameras() -> list[_Camera]:
        """Those whose folders have appeared since the last call."""
        nonlocal listed
        with suppress(SbcError):  # the cameras themselves report a folder that is unmounted
            if per_folder and not addresses and listed != (names := folders[scorer.cameras[0]].folder.parent.names()):
                found, listed = _folder_feeds(sources, reading, top, location, per_folder), names
                new = [name for name in found if name not in scorer.cameras]
                scorer.cameras = [*scorer.cameras, *new]
                return [camera_of(name, found[name]) for name in new]
        return []

    cameras = list(starmap(camera_of, feeds.items()))
    problems = [attempt(camera.check) for camera in cameras]
    if all(problems):  # if only some are wrong, their loops report it, and the others are watched
        raise SbcError(str(problems[0]))
    with sharing_a_cluster():
        prefer_processes(len(cameras))
        with connect() as client:
            # The scheduler keeps a record of each group of tasks that has ended, so these keep the groups from ending.
            anchors = [submit(client, Call(name, int)) for name in _TASK_NAMES]
            for _, future in in_threads(_Camera.watch, cameras, later_cameras):
                future.result()
            anchors.clear()


def _addresses(sources: Sources, per_folder: bool) -> dict[str, str]:
    """The addresses by camera, which is "" for a lone one without a name. Empty if the sources are no addresses."""
    given = []
    for name, value in flatten_sources(sources):
        named = re.fullmatch(r"([^:/=]+)=(\w+://.*)", str(value))
        given.append((named[1], named[2]) if named else (name, str(value)))
    if not any(address.lower().startswith(SCHEMES) for _, address in given):
        return {}
    addresses: dict[str, str] = {}
    for number, (name, address) in enumerate(given, 1):
        host = None
        with suppress(ValueError):
            host = address.lower().startswith(SCHEMES) and urlsplit(address).port != 0 and urlsplit(address).hostname
        if not host:
            raise SbcError(f"source {number} is no valid rtsp:// or http:// address; write signs in a login as %XX")
        if name is None and (per_folder or len(given) > 1):
            raise SbcError(f"source {number} needs a name for its camera, as in gate=rtsp://...")
        if name is not None and (name in addresses or name != safe_path(name) or "/" in name):
            raise SbcError(f"the camera's name {name!r} is taken, or cannot be that of a folder")
        addresses[name or ""] = address
    return addresses


def _folder_feeds(
    sources: Sources, reading: Reading, top: Folder, reference: Location | None, per_folder: bool
) -> dict[str, FolderFeed]:
    given = [value for _, value in flatten_sources(sources)]
    if len(given) != 1:
        raise SbcError("watch takes one folder, which with --per-folder holds a folder for each camera")
    # The message omits it, since it may be a mistyped address with a login.
    if not (isinstance(given[0], str) and attempt(lambda: Folder.at(given[0]).exists()) is True):
        raise SbcError("the source is neither a folder nor an rtsp:// or http:// address")
    if reference is None:
        raise SbcError("watching a folder needs --reference")
    references = Folder.at(reference)
    folders = find_cameras(sources, reading.root, top, references) if per_folder else {"": Folder.at(given[0])}
    return {name: FolderFeed(folder, reading, references / name) for name, folder in folders.items()}


@dataclass
class _Camera:
    """The loop that serves one camera. `_troubles` names the problems that were reported and are not yet over."""

    name: str
    feed: Feed
    reference: Folder | None
    results: Folder
    scorer: Scorer
    max_silence: float | None
    stop: threading.Event
    _troubles: set[str] = field(default_factory=set)
    _notices: list[Message] = field(default_factory=list)
    _failures: dict[str, SbcError] = field(default_factory=dict)
    _backlog: tuple[float, int] | None = None
    _learning: Future[None] | None = None

    def check(self) -> None:
        """Raise for a wrong reference, output or rule."""
        if self.reference:
            FittedReference.read(self.reference)
            if self.scorer.learn:
                learning_reference(self.reference.url)
            self.scorer.score(self.results, Inputs(), self.reference.url, self.name)

    def watch(self) -> None:
        """Look for new footage a few times a second, and score it, tidy up and learn as those fall due."""
        while error := attempt(self._open):
            self._report("failing", f"it cannot be scored: {error}", "")
            self._send_once()
            interruption.check()
            if self.stop.wait(_RETRY_SECONDS):
                return
        sees = [self.results.url, *([self.reference.url] if self.reference else [])]
        watching = running("watch", output=self.results, sees=sees)
        with self.feed.running(), watching as run, ThreadPoolExecutor(1) as learner:
            metrics, feed, now = run.metrics, self.feed, time.monotonic()
            metrics.is_endless = True
            next_retry = next_tidy = next_learning = now  # or frequent restarts would keep it from learning
            logger.info("%s: watching", self.results)
            while not self.stop.wait(_TICK_SECONDS):
                interruption.check()
                feed.poll()
                self._look_for_trouble(run)
                is_new = self._notices or (feed.waiting and "failing" not in self._troubles)
                is_left = feed.waiting or metrics.events_undelivered or not metrics.rounds
                if (now := time.monotonic()) >= next_retry or is_new:
                    if is_new or is_left or attempt(self._has_news):
                        self._round(run)
                        run.begin("Watching", 0)
                    next_retry = time.monotonic() + _RETRY_SECONDS
                if now >= next_tidy:
                    self._report("disk", attempt(feed.tidy), "its old footage is deleted again")
                    next_tidy = now + TIDY_SEGMENTS * setting("segment")
                if self._learning and self._learning.done():
                    self._report("learning", self._learning.exception(), "it learns again")
                    self._learning = None
                if self.scorer.learn and metrics.rounds and now >= next_learning and not self._learning:
                    with sharing_a_cluster() as call:
                        self._learning = learner.submit(call.in_thread, interruption.event, self._learn)
                    next_learning = now + _LEARNING_SECONDS

    def _open(self) -> None:
        with writing(self.results, ResultsManifest(), is_brief=True) as writer:
            self.feed.taken = {name: row.item.source.revision for name, row in writer.manifest.scored.items()}

    def _has_news(self) -> bool:
        """Whether another command, such as `accept --undo`, has raised events that are yet to be sent."""
        if not (self.reference and self.scorer.receivers):
            return False
        return any(status.has_news for status in read_manifest(self.results, ResultsManifest).status_counts())

    def _send_once(self) -> None:
        """Send the notices directly and without retries, for when the outbox in the results cannot be used."""
        while self._notices:
            message = {**self._notices.pop(0), "title": inert(self.name or "dask-sbc")}
            for receiver in self.scorer.receivers:
                attempt(receiver.send, message)

    def _round(self, run: Run) -> None:
        """Score the oldest of the waiting files, and deliver what there is."""
        sources, notices = list(islice(self.feed.waiting.values(), _ROUND_FILES)), list(self._notices)
        error, failed = None, []
        try:
            if self.reference:
                inputs = Inputs([*sources], queued=list(self.feed.waiting.values()))
                done = self.scorer.score(self.results, inputs, self.reference.url, self.name, run, notices)
                failed = [source for source in sources if source.name in done.failed]
            if sources:
                self._failures.clear()
        except AllFailed as raised:
            failed = sources
            self._failures |= {one.name: raised for one in sources if len(self._failures) < _MOST_FAILED}
        except SbcError as raised:
            if run.client.status != "running":
                raise
            error = raised
        if error or not self.reference:
            self._send_once()
        self._notices.clear()
        if not error:
            run.metrics.rounds += 1
            for source in sources:
                del self.feed.waiting[source.name]
            for source in failed:
                self.feed.retry(source)
        cause = error or (len(self._failures) >= _MOST_FAILED and [*self._failures.values()][-1])
        self._report("failing", cause and f"it cannot be scored: {cause}", "it is scored again")

    def _look_for_trouble(self, run: Run) -> None:
        feed, now = self.feed, time.monotonic()
        silent = run.metrics.silent_seconds = time.time() - feed.heard
        waiting = run.metrics.backlog = len(feed.waiting)
        silence = f"it has given no footage for {format_time(max(silent, 1))}" + f" ({feed.cause})" * bool(feed.cause)
        self._report("silent", silent > (self.max_silence or feed.usual_silence) and silence, "it gives footage again")
        if waiting <= _SHORT_QUEUE:
            self._backlog = None
            self._report("behind", None, "the scoring has caught up")
        elif self._backlog is None or now - self._backlog[0] > _BACKLOG_SECONDS:
            if self._backlog and waiting > self._backlog[1]:  # a long queue that shrinks is no trouble
                self._report("behind", f"the scoring falls behind, and {waiting} files wait", "")
            self._backlog = now, waiting

    def _report(self, trouble: str, cause: object, when_over: str) -> None:
        """Log and queue a notice when a problem begins or ends. `cause` describes it, and is false without one."""
        if bool(cause) != (trouble in self._troubles):
            self._troubles ^= {trouble}
            logger.log(logging.ERROR if cause else logging.INFO, "%s: %s", self.results, cause or when_over)
            words = ": ".join(map(inert, str(cause).split(": "))) if cause else when_over
            text = f"{inert(self.name or 'The camera')}: {words}."
            self._notices.append(notice(self.name, trouble if cause else "", text))

    def _learn(self) -> None:
        if self.reference:
            manifest = read_manifest(self.results, ResultsManifest)
            learn_from(self.reference, manifest, manifest.scored.values())
