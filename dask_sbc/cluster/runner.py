"""The job runner, which every command that processes sources item by item is built on.

A *job* is one command's work on its sources. Each source is an *item*, which succeeds or fails as a whole. An item is
split into *subtasks*, which run on the cluster in any order. A command says how to split an item and what to do with
its results. The runner skips the items that are current, batches the subtasks, resumes from checkpoints, records
failures, reports progress and commits the store.

There is one way to resume: a subtask's last step writes one file atomically, its *checkpoint*, under a name that
depends on all its inputs. A subtask whose checkpoint can be read is not run again.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, tee
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from dask_sbc.cluster.connect import expect_work
from dask_sbc.cluster.metrics import Metrics
from dask_sbc.cluster.probing import changed_while_read, probe_all
from dask_sbc.cluster.run import ProgressReporter, Run, running
from dask_sbc.cluster.tasks import Work, map_items, one_by_one
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError, attempt, blaming
from dask_sbc.media.source import Source
from dask_sbc.store.folder import Folder
from dask_sbc.store.writer import Writer

logger = logging.getLogger(__name__)
T = TypeVar("T")
_CACHED_LISTINGS = 256


class AllFailed(SbcError):
    """No source of a command could be used."""


class JobInputs(Protocol):
    """A job's sources, as `find_inputs` gives them. The `unsettled` ones are still being written."""

    sources: list[Source]
    unsettled: list[Source]

    def samples(self) -> list[str]: ...

    def stage(self) -> None: ...


class Subtask(NamedTuple):
    """A part of an item's work.

    Attributes
    ----------
    argument
        What the stage's `Work` is called with.
    share
        Its fraction of the item, for the progress. An item's shares add up to 1.
    checkpoint
        The file that it writes last, if a later run may resume from it.
    progress
        What it calls on the worker to report progress before it ends.
    """

    argument: Any
    share: float = 1
    checkpoint: Folder | None = None
    progress: ProgressReporter | None = None


class ItemPlan(NamedTuple, Generic[T]):
    """How one source is processed. `Job.map` gives `item` back with the results, and counts the `frames`."""

    source: Source
    item: T
    subtasks: Iterable[Subtask]
    frames: int = 0


@dataclass
class _ActiveItem:
    """An item whose subtasks are running. `count` is their number, once all have been drawn."""

    plan: ItemPlan[Any]
    results: dict[int, Any] = field(default_factory=dict)
    running: dict[int, Subtask] = field(default_factory=dict)
    count: int | None = None
    share_done: float = 0


class _Submitted(NamedTuple):
    """A subtask with its item, and its position among that item's subtasks."""

    owner: _ActiveItem
    number: int
    subtask: Subtask


class Job:
    """The state of one job, which `run_job` makes.

    Attributes
    ----------
    sources : list of Source
        Those that are not current.
    failed : dict
        The cause for each item that has failed in this run.
    metrics : Metrics
    """

    def __init__(
        self, sources: list[Source], metrics: Metrics, writer: Writer[Any] | None, start: Callable[[], Run]
    ) -> None:
        self.sources, self.metrics, self._writer, self._start = sources, metrics, writer, start
        self.failed: dict[str, str] = {}
        self._due = {source.name: source for source in sources}
        self._active: dict[str, _ActiveItem] = {}
        self._obsolete: list[Folder] = []
        self._run: Run | None = None
        self._is_quiet = False

    @property
    def run(self) -> Run:
        """The cluster and the progress display. They start on first use, so a job with nothing to do needs neither."""
        self._run = self._run or self._start()
        return self._run

    @property
    def has_started(self) -> bool:
        return self._run is not None

    def subjob(self, sources: list[Source]) -> "Job":
        """A job on other sources that shares this run. Its failures go into its own `failed`, and nowhere else."""
        job = Job(sources, self.metrics, None, lambda: self.run)
        job._is_quiet = True
        return job

    def probe(self, sources: Iterable[Source] | None = None) -> Iterator[ProbedSource]:
        """Read the headers of these sources, by default the job's own. Those that cannot be read fail."""
        yield from probe_all(self.run, self.sources if sources is None else sources, self.fail)

    def map(
        self,
        stage: str,
        work: Work,
        plans: Iterable[ItemPlan[T]],
        *,
        total: int | None = None,
        batches: Callable[[Iterable[Any]], Iterable[list[Any]]] = one_by_one,
        restore: Callable[[Subtask], Any] = lambda subtask: None,
        poll: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[T, list[Any]]]:
        """Run one stage, and yield each item as it finishes, with the results of its subtasks in their order.

        A subtask fails its item by returning an `SbcError` or by crashing its worker. That item is not yielded.

        Parameters
        ----------
        stage
            The label of the progress bar.
        work
            What runs on the subtasks' arguments.
        plans
            The items. They and their subtasks are drawn only as the cluster has room.
        total
            The number of items: by default the length of `plans`, or else of `sources`. With 0, nothing is started.
        batches
            Groups consecutive arguments into the lists that are submitted together.
        restore
            Reads a subtask's result from its checkpoint. If it raises `SbcError`, the subtask is run again.
        poll
            Called after each subtask, for work that goes on beside the stage.
        """
        if total is None:
            total = len(plans if isinstance(plans, Sized) else self.sources)
        if not total:
            return
        self.run.begin(stage, total)
        finished: deque[_ActiveItem] = deque()

        def batched(submitted: Iterable[_Submitted]) -> Iterator[list[_Submitted]]:
            ahead, behind = tee(submitted)
            return (list(islice(behind, len(batch))) for batch in batches(one.subtask.argument for one in ahead))

        def collect() -> Iterator[tuple[T, list[Any]]]:
            while finished:
                item = finished.popleft()
                if self._active.pop(item.plan.source.name, None) and not self._is_deferred(item.plan.source):
                    yield item.plan.item, [result for _, result in sorted(item.results.items())]

        for (item, number, subtask), result in map_items(
            self.run.client,
            work._replace(call=lambda batch: work.call([one.subtask.argument for one in batch])),
            self._subtasks_to_run(plans, restore, finished),
            batches=batched,
            blame=lambda one: one.owner.plan.source.url,
            on_error=lambda one, error: self.fail(one.owner.plan.source, error),
            wanted=lambda one: self._is_active(one.owner),
        ):
            self.run.untrack(item.running.pop(number).progress)
            self.metrics.frames += round(subtask.share * item.plan.frames)
            self._add_result(item, number, subtask, result)
            if len(item.results) == item.count:
                finished.append(item)
            yield from collect()
            poll()
            if self._writer and self._writer.commit_if_due():
                self._remove_obsolete()
        yield from collect()

    def _subtasks_to_run(
        self, plans: Iterable[ItemPlan[Any]], restore: Callable[[Subtask], Any], finished: deque[_ActiveItem]
    ) -> Iterator[_Submitted]:
        """Yield the subtasks that have no usable checkpoint, and take the others' results from theirs."""

        @lru_cache(_CACHED_LISTINGS)  # one listing costs less than a request for each file
        def files_in(folder: Folder) -> set[Folder]:
            return {folder / name for name in folder.names()}

        for plan in plans:
            item = self._active[plan.source.name] = _ActiveItem(plan)
            for number, subtask in enumerate(plan.subtasks):
                if not self._is_active(item):
                    break
                has_checkpoint = subtask.checkpoint and subtask.checkpoint in files_in(subtask.checkpoint.parent)
                if has_checkpoint and not isinstance(result := attempt(restore, subtask), SbcError):
                    self._add_result(item, number, subtask, result)
                else:
                    item.running[number] = subtask
                    self.run.track(subtask.progress)
                    yield _Submitted(item, number, subtask)
            item.count = len(item.results) + len(item.running)
            if not item.running:
                finished.append(item)

    def _is_active(self, item: _ActiveItem) -> bool:
        return self._active.get(item.plan.source.name) is item

    def _add_result(self, item: _ActiveItem, number: int, subtask: Subtask, result: Any) -> None:
        item.results[number] = result
        item.share_done += subtask.share
        self.run.advance(subtask.share)

    def done(self, source: Source, obsolete: Folder | None = None) -> None:
        """Count an item as done. Its `obsolete` checkpoints are removed after the commit that holds its row."""
        self.metrics.items_done += 1
        if self._writer and source.name not in self.failed:
            self._writer.manifest.forget_failure(source.name)
        if obsolete:
            self._obsolete.append(obsolete)

    def fail(self, source: Source, error: SbcError) -> None:
        """Drop an item's remaining subtasks, and record its first failure unless its file is still growing."""
        item = self._active.pop(source.name, None)
        for subtask in item.running.values() if item else ():
            self.run.untrack(subtask.progress)
        if source.name in self.failed:
            return
        self.run.advance(1 - item.share_done if item else 1)
        if not self._is_deferred(source):
            self.failed[source.name] = str(error)
            if not self._is_quiet:
                self.run.fail(str(error))
            if self._writer:
                self._writer.manifest.add_failure(source, str(error))

    def _is_deferred(self, source: Source) -> bool:
        """Whether to leave a source for the next run into the store, because it has grown while it was read."""
        return self._writer is not None and self._due.get(source.name) == source and changed_while_read(source)

    def commit(self) -> None:
        """Commit the store now. `map` does so every few seconds, and `run_job` at the end."""
        if self._writer:
            self._writer.commit()
        self._remove_obsolete()

    def _remove_obsolete(self) -> None:
        while self._obsolete:
            self._obsolete.pop().remove()


@contextmanager
def run_job(
    command: str,
    inputs: JobInputs,
    output: Writer[Any] | Folder | None,
    *,
    is_current: Callable[[Source], bool] = lambda source: False,
    settings: Mapping[str, Any] | None = None,
    sees: Sequence[str] = (),
    within: Run | None = None,
) -> Iterator[Job]:
    """Yield the `Job` of a command, and write the record of its run. Raises `SbcError` if every source fails.

    Parameters
    ----------
    command
        The name in the record and on the dashboard.
    inputs
        The sources. Arrays in memory are staged when the cluster starts.
    output
        The writer of a store whose manifest is a `WithFailures`: it is committed however the block ends, and files
        that are still being written are left for its next run. For a command without a store, the CSV file that it
        will write, or None: such files then fail, since a table without their rows would read as "no match".
    is_current
        Whether the store holds a source's result already.
    settings
        What the record says about the run.
    sees
        URLs besides the sources' that workers must be able to read.
    within
        A longer run of which this job is one round, and whose metrics and record it shares.
    """
    writer, table = (output, None) if isinstance(output, Writer) else (None, output)
    due = []
    if writer:
        writer.manifest.forget_past_failures(inputs.sources)
    for source in inputs.sources:
        if not is_current(source):
            due.append(source)
        elif writer:
            writer.manifest.forget_failure(source.name)
    skipped = len(inputs.sources) - len(due)

    def start() -> Run:
        inputs.stage()
        if not run.has_started:
            expect_work(due)
            run.start([*inputs.samples(), *sees])
        return run

    with ExitStack() as stack:
        if within:
            run = within
            run.metrics.items_skipped += skipped
        else:
            store = writer.folder if writer else None
            own = running(command, output=store, table=table, settings=settings, sees=None, skipped=skipped)
            run = stack.enter_context(own)
        job, unsettled = Job(due, run.metrics, writer, start), [] if writer else inputs.unsettled
        try:
            for source in unsettled:
                job.fail(source, SbcError(f"{source.url}: is still being written"))
            yield job
        finally:
            job.commit()  # before the cluster closes, which waits for running tasks
    raise_if_all_failed([*inputs.sources, *unsettled], job.failed)


def raise_if_all_failed(sources: Sequence[Source], failed: Mapping[str, str]) -> None:
    """Raise `AllFailed` with the first source's cause, if `failed` has a cause for every source."""
    if sources and all(source.name in failed for source in sources):
        first = failed[sources[0].name]
        raise AllFailed(first if len(sources) == 1 else f"none of the {len(sources)} sources could be used: {first}")


def write_checkpoint(file: Folder, result: T) -> T:
    """Store a subtask's result as JSON, and return it."""
    file.write("", msgspec.json.encode(result))
    return result


def read_checkpoint(kind: type[T], subtask: Subtask) -> T:
    """Read what `write_checkpoint` stored. `partial(read_checkpoint, kind)` is a `restore` for `Job.map`."""
    assert subtask.checkpoint is not None
    with blaming(subtask.checkpoint, "be read, it is damaged", msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(subtask.checkpoint.read(""), type=kind)
