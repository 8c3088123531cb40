"""`score`: compose queries from a reference, and write what explains them and what is left over."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, Unpack, get_args, overload

import msgspec

from dask_sbc.batching import up_to
from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.runner import AllFailed, Job, run_job
from dask_sbc.cluster.tasks import Work, map_items, submit
from dask_sbc.engine.options import FitOptions, check_rate
from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.flows.cameras import Cameras, camera_mask, find_cameras, for_each_camera
from dask_sbc.flows.fit import open_or_fit
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, check_names, find_inputs, renamed_items
from dask_sbc.flows.notify import Webhook, announce, send_events
from dask_sbc.flows.scoring.composing import compose_sources, result_key
from dask_sbc.flows.scoring.providers import FromItself, FromReference, ReferenceProvider, StoredShapePrior
from dask_sbc.media.source import Location, Source, content_digest, names_by_path
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.contents import settings_by_state
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.parts import PARTS
from dask_sbc.store.reference import Reference
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results
from dask_sbc.store.results_manifest import OWN_REFERENCES, Keep, ResultRow, ResultsManifest, RowStatus, Tombstone
from dask_sbc.store.writer import Writer, writing

_TASK_STEPS = 64


def set_threshold(writer: Writer[ResultsManifest], scoring: str, threshold: float | None) -> None:
    """Give the items of a scoring this threshold, or the higher one for which --keep events stored their maps."""

    def possible(status: RowStatus) -> float | None:
        return threshold if status.serves(threshold) else status.kept_above

    for scored in writer.manifest.scored_with(lambda s: s.scoring == scoring and s.threshold != possible(s)):
        writer.manifest.enter(msgspec.structs.replace(scored, threshold=possible(scored.tag), events=None))
        writer.commit_if_due()


def add_events(job: Job, writer: Writer[ResultsManifest], announcing: bool) -> None:
    """Find the events of every flagged item that lacks them, and with `announcing` put them into the outbox."""
    waiting = list(writer.manifest.scored_with(lambda status: status.awaits_events))
    if not waiting:
        return
    run = job.run
    run.begin("Finding events", len(waiting))
    for scored, events in map_items(
        run.client,
        Work(lambda client, batch: submit(client, "events", _events, writer.folder, batch)),
        waiting,
        batches=up_to(_TASK_STEPS, lambda scored: scored.grid[0]),
        on_error=lambda scored, error: run.fail(f"{scored.item.name}: {error}; score it with --again"),
    ):
        writer.manifest.set_events(scored.item.name, events)
        if announcing:  # in the same commit as the events, so that a kill loses no notification
            announce(writer.manifest, [scored.item.name])
        run.advance()
        writer.commit_if_due()


def _events(results: Folder, batch: Sequence[ResultRow]) -> list[list[Event] | SbcError]:
    settings = settings_by_state(results, (scored.state for scored in batch))
    # One item's damaged map must not stop every later run.
    return [attempt(one.find_events, one.files(results, settings[one.state]), settings[one.state]) for one in batch]


logger = logging.getLogger(__name__)


class _UpdateOptions(NamedTuple):
    """The options that say which items are scored again, how they are dated, and where their events are sent."""

    again: bool
    only_new: bool
    name_time: NameTime | None
    webhook: Webhook | None


@overload
def score(
    sources: Sources, reference: Location | None, output: Location, *, per_folder: Literal[True], **options: Any
) -> Cameras[Results]: ...
@overload
def score(
    sources: Sources,
    reference: Reference | Sources | None,
    output: Location,
    *,
    per_folder: Literal[False] = False,
    **options: Any,
) -> Results: ...
def score(  # type: ignore[misc]
    sources: Sources,
    reference: Reference | Sources | None,
    output: Location,
    *,
    shape_prior: Location | None = None,
    false_alarm_rate: float | None = None,
    threshold: float | None = None,
    again: bool = False,
    mirror: bool = False,
    size: int | None = None,
    fps: float | None = None,
    ignore: Location | None = None,
    only_new: bool = False,
    name_time: str | None = None,
    time_zone: str | None = None,
    notify: str | None = None,
    keep: Keep | None = None,
    per_folder: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Results | Cameras[Results]:
    """Compose each source from the reference.

    Run again, it does only the items that are new, changed, failed, or scored against something else.

    Parameters
    ----------
    sources
        Files, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    reference
        A fitted reference or its path. Any other source is fitted first. With None, each part of an item is
        composed from the rest of that item.
    output
        The results to make or extend.
    shape_prior
        A model from `dask-sbc shapes fit`, under which the code lengths of the regions' shapes are computed.
    false_alarm_rate
        The share of normal images or minutes that may be flagged, if not the reference's. Changing it composes
        nothing again.
    threshold
        The score above which items are flagged, in place of the one that a false-alarm rate gives.
    again
        Discard these sources' results and score them anew, for instance after a file of theirs was lost, or after
        `forget`.
    mirror, size, fps, ignore
        As in `fit`, for a reference that is not fitted yet, or is None.
    only_new
        Leave alone the items that were scored against an earlier state of the reference, or against another.
    name_time, time_zone
        A pattern for the start time in the items' names, such as "%Y%m%d-%H%M%S", and the zone of that clock, such
        as "UTC" or "Europe/Berlin". Without it, times come from the files' metadata.
    notify
        A URL to which each event is posted as JSON, at least once. What cannot be delivered is logged as an error,
        and goes out with the next run.
    keep
        With "events", maps and regions are stored only around events, and scores and bounds for everything. With
        "all", items that lack some are scored again. By default as in the last run into `output`, or else "all".
    per_folder
        Take each folder in the folder `sources` as a camera, with the reference `reference`/CAMERA and the results
        `output`/CAMERA. A camera that fails is logged as an error, and the others are done.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    results
        A mapping from item name to result, with `summary`, `events`, `failed`, `undelivered` and `url`.
        With `per_folder`, a dict of these by camera, whose `failed` gives the cause for each camera that is not in it.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> gravel = data.gravel()
    >>> good = {"left": gravel[:64, :64], "right": gravel[:64, 64:128]}
    >>> results = sbc.score({"copy": gravel[:64, :64], "brick": data.brick()[:64, :64]}, good, "scored")
    >>> results["copy"].ges_lower > results["brick"].ges_lower
    True
    """
    if output is None:
        raise SbcError("output must be a path or URL, not None; to work in memory, use compose or Detector.predict")
    check_rate(false_alarm_rate)
    if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold < math.inf):
        raise SbcError(f"--threshold must be a number above 0, not {threshold}")
    if None not in (threshold, false_alarm_rate):
        raise SbcError("--threshold sets the threshold and --false-alarm-rate derives it; choose one")
    threshold = None if threshold is None else float(threshold)
    if reference is None and false_alarm_rate is not None:
        raise SbcError("--false-alarm-rate needs a reference of normal material; with --self, give --threshold")
    if keep not in (None, *get_args(Keep)):
        raise SbcError(f"--keep must be all or events, not {keep!r}")
    if again and only_new:
        raise SbcError("--again scores everything anew and --only-new nothing; choose one")
    if time_zone is not None and name_time is None:
        raise SbcError("--time-zone is the zone of the times in names, and needs --name-time")
    pattern = None if name_time is None else NameTime(name_time, time_zone)
    update = _UpdateOptions(again, only_new, pattern, None if notify is None else Webhook(notify))
    read_as, top = Reading(**reading), Folder.at(output)

    def score_into(
        folder: Folder, sources: Sources, reference: Reference | Sources | None, camera: str = ""
    ) -> Results:
        options = FitOptions.of(size, fps, mirror, camera_mask(camera, ignore) if camera else ignore)
        inputs = find_inputs(sources, read_as, folder)
        prior = None if shape_prior is None else StoredShapePrior.read(Folder.at(shape_prior))
        fitted = None if reference is None else open_or_fit(reference, read_as, options, folder / "reference")
        with writing(folder, ResultsManifest()) as writer, sharing_a_cluster():
            check_names(inputs.sources, writer.manifest.scored, folder)
            provider: ReferenceProvider = FromItself(folder, options, threshold, prior)
            if fitted is not None:
                snapshot = fitted()
                if threshold is None:
                    snapshot.warn_if_too_small(false_alarm_rate)
                provider = FromReference(folder, snapshot, threshold or snapshot.threshold(false_alarm_rate), prior)
            writer.manifest.keep = keep or writer.manifest.keep
            if writer.manifest.keep == "events" and provider.threshold is None:
                raise SbcError(f"{folder}: --keep events needs a threshold; give --threshold, or --keep all")
            writer.manifest.camera = camera or writer.manifest.camera
            _update(writer, inputs, provider, update)
        return Results(folder.url)

    if not per_folder:
        return score_into(top, sources, reference)
    if not isinstance(reference, str | os.PathLike | None):
        raise SbcError("--per-folder needs the path of a folder that holds a reference for each camera")
    references = None if reference is None else Folder.at(reference)
    if references is not None and not references.exists():
        raise SbcError(f"{references}: no such file or folder")
    cameras = find_cameras(sources, read_as.root, top, *filter(None, [references]))
    return for_each_camera(
        cameras,
        lambda name: score_into(top / name, cameras[name].url, references.child(name) if references else None, name),
    )


def _update(
    writer: Writer[ResultsManifest], inputs: Inputs, provider: ReferenceProvider, options: _UpdateOptions
) -> None:
    """Bring the results up to date, and write their tables however the run ends."""
    manifest = writer.manifest
    _warn_of_another_reference(writer, provider)
    if options.again:  # a result stays until a new one replaces it
        for source in inputs.sources:
            manifest.forgotten.pop(_forgotten_name(manifest, source), None)
        _remove_parts(writer, inputs.sources, provider)
    try:
        _run(writer, inputs, provider, options)
    except AllFailed:  # the call is at fault, so the results of unchanged sources are not marked as failed
        for source in inputs.sources:
            if source.name in manifest.scored and manifest.scored[source.name].item.source == source:
                manifest.forget_failure(source.name)
        raise
    finally:
        writer.commit()
        write_tables(writer.folder, manifest)
    _remove_parts(writer, (source for source in inputs.sources if source.name not in manifest.failed), provider)
    _warn_of_higher_thresholds(writer, provider)


def _run(writer: Writer[ResultsManifest], inputs: Inputs, provider: ReferenceProvider, options: _UpdateOptions) -> None:
    """The stages of `score`: compose the sources that are not current, find events, and notify."""
    manifest, scoring = writer.manifest, provider.scoring
    used = {status.scoring for status in manifest.status_counts()}
    manifest.scorings = {key: manifest.scorings[key] for key in used} | {provider.key: scoring}
    set_threshold(writer, provider.key, provider.threshold)
    against = {"reference": scoring.reference, "shape_prior": scoring.shape_prior}
    with run_job(
        "score",
        inputs,
        writer,
        is_current=lambda source: not options.again and _is_current(manifest, source, provider, options.only_new),
        settings=against | {"scoring": provider.key, "threshold": provider.threshold},
        sees=[scoring.reference] if scoring.reference else [],
    ) as job:
        try:
            if job.sources:
                compose_sources(job, writer, provider)
        finally:
            for old, new in renamed_items(inputs.sources, manifest.scored).items():
                manifest.rename(old, new)
        if options.name_time:
            _set_start_times(manifest, inputs.sources, options.name_time)
        add_events(job, writer, announcing=options.webhook is not None)
        if options.webhook:
            send_events(job, writer, options.webhook)
    writer.folder.remove(OWN_REFERENCES)


def _is_current(manifest: ResultsManifest, source: Source, provider: ReferenceProvider, only_new: bool) -> bool:
    """Whether a source is forgotten, or has a result of this scoring with all the maps that are to be kept.

    With `only_new`, any result of the unchanged file will do.
    """
    if _is_forgotten(manifest, source):
        return True
    if (scored := manifest.scored.get(source.name)) is None:
        return False
    if only_new:
        return scored.key == result_key(source, scored.scoring)
    kept_above = provider.threshold if manifest.keep == "events" else None
    return scored.key == result_key(source, provider.key) and scored.tag.serves(kept_above)


def _is_forgotten(manifest: ResultsManifest, source: Source) -> bool:
    """Whether `forget` has marked this file. The mark follows a moved or touched file, until its content changes."""
    name = _forgotten_name(manifest, source)
    if (mark := manifest.forgotten.get(name)) is None:
        return False
    if (mark.url, mark.revision) == (source.url, source.revision):
        return True
    if mark.digest == attempt(content_digest, source):
        manifest.forgotten[name] = Tombstone(source.url, source.revision, mark.digest)
        return True
    if mark.url == source.url:
        del manifest.forgotten[name]
    return False


def _forgotten_name(manifest: ResultsManifest, source: Source) -> str:
    """The name under which the source's file was forgotten, perhaps with another --root, or else its present name."""
    for name in names_by_path(source.url) if manifest.forgotten else ():
        if name in manifest.forgotten and manifest.forgotten[name].url == source.url:
            return name
    return source.name


def _set_start_times(manifest: ResultsManifest, sources: Iterable[Source], pattern: NameTime) -> None:
    """Take start times from the items' names. They override the metadata, which often has the time of closing."""
    undated = []
    for name in (source.name for source in sources if source.name in manifest.scored):
        if (time := pattern.read(name)) is None:
            undated.append(name)
        elif time != manifest.scored[name].start_time:
            manifest.set_start_time(name, time)
    if undated:
        logger.warning("--name-time gives no clear time for %s, such as %s", counted(len(undated), "name"), undated[0])


def _remove_parts(writer: Writer[ResultsManifest], sources: Iterable[Source], provider: ReferenceProvider) -> None:
    if present := set((writer.folder / PARTS).names()):
        for key in present.intersection(result_key(source, provider.key) for source in sources):
            writer.folder.remove(f"{PARTS}/{key}")


def _warn_of_higher_thresholds(writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
    counts = writer.manifest.status_counts().items()
    if left := sum(n for s, n in counts if s.scoring == provider.key and s.threshold != provider.threshold):
        logger.warning(
            "%s: a higher threshold stays for %s, of which only the events were kept; to lower it, score their sources "
            "without --only-new",
            *(writer.folder, counted(left, "item")),
        )


def _warn_of_another_reference(writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
    """Warn of items that were scored against a reference with both another URL and another state."""
    manifest, ours = writer.manifest, provider.scoring.reference
    others: Counter[str] = Counter()
    for status, count in manifest.status_counts().items():
        if status.scoring != provider.key and (url := manifest.scorings[status.scoring].reference) != ours:
            others[url or "themselves"] += count
    if others:
        logger.warning(
            "%s: holds %s scored against %s, and this run scores against %s; give each camera results of its own",
            *(writer.folder, counted(others.total(), "item"), min(others), ours or "the items themselves"),
        )
