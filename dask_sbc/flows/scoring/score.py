"""`score`: compose queries from a reference, and write what explains them and what is left over."""

import dataclasses
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, Unpack, get_args, overload

import msgspec
from msgspec.structs import asdict

from dask_sbc.batching import up_to
from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.runner import AllFailed, Job, run_job
from dask_sbc.cluster.tasks import Work, map_items, submit
from dask_sbc.config import setting
from dask_sbc.engine.options import FitOptions, check_rate, check_size
from dask_sbc.engine.sources import check_unchanged
from dask_sbc.errors import SbcError, attempt, counted, listed
from dask_sbc.flows.cameras import Cameras, camera_mask, find_cameras, for_each_camera
from dask_sbc.flows.fit import fitted_reference, learn_from, open_or_fit
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.notify import Webhook, announce, send_events
from dask_sbc.flows.scoring.composing import compose_sources, result_key
from dask_sbc.flows.scoring.providers import FromItself, FromReference, ReferenceProvider, StoredShapePrior
from dask_sbc.media.source import Hints, Location, Source, absolute_url
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.contents import settings_by_state
from dask_sbc.store.continuations import join_events
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.parts import PARTS
from dask_sbc.store.reference import FittedReference, Reference
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results
from dask_sbc.store.results_manifest import (
    OWN_REFERENCES,
    Keep,
    RememberedOptions,
    ResultRow,
    ResultsManifest,
    RowStatus,
)
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)
_TASK_STEPS = 64


class _UpdateOptions(NamedTuple):
    """The options that say which items are scored again, how they are dated, and where their events are sent."""

    again: bool = False
    only_new: bool = False
    reset: bool = False
    name_time: NameTime | None = None
    webhook: Webhook | None = None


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
    learn: bool = False,
    name_time: str | None = None,
    time_zone: str | None = None,
    notify: str | None = None,
    keep: Keep | None = None,
    reset: bool = False,
    per_folder: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Results | Cameras[Results]:
    """Compose each source from the reference.

    Run again, it does only the items that are new, changed, failed, or scored against something else. A file
    that was moved or renamed keeps its result and its events. The output remembers `threshold`, `false_alarm_rate`,
    `shape_prior`, `keep` and the options of a fit, and each item how it was read, so later runs may omit them.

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
        Leave alone the items that were scored against an earlier state of the reference, or against another, unless
        an acceptance that applied to them has been undone.
    learn
        Afterwards add the sources to the reference, which must be a fitted one of video. What recurs on several days
        becomes normal, and what is no longer seen fades. It implies `only_new`.
    name_time, time_zone
        A pattern for the start time in the items' names, such as "%Y%m%d-%H%M%S", and the zone of that clock, such
        as "UTC" or "Europe/Berlin". Without it, times come from the files' metadata.
    notify
        A URL to which each event is posted as JSON, at least once. What cannot be delivered is logged as an error,
        and goes out with the next run.
    keep
        With "events", maps and regions are stored only around events, and scores and bounds for everything. With
        "all", items that lack some are scored again. By default as in the last run into `output`, or else "all".
    reset
        Drop the options that the output remembers, other than `keep`.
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
    pattern = NameTime.of(name_time, time_zone)
    update = _UpdateOptions(again, only_new or learn, reset, pattern, None if notify is None else Webhook(notify))
    asked = RememberedOptions(
        threshold=threshold,
        false_alarm_rate=None if false_alarm_rate is None else float(false_alarm_rate),
        shape_prior=_url(shape_prior),
        size=None if size is None else check_size(size),
        fps=None if fps is None else float(setting("fps", fps)),
        mirror=bool(mirror) or None,
    )
    read_as, top = Reading(**reading), Folder.at(output)

    def score_into(
        folder: Folder, sources: Sources, reference: Reference | Sources | None, camera: str = ""
    ) -> Results:
        given = msgspec.structs.replace(asked, ignore=_url(camera_mask(camera, ignore) if camera else ignore))
        chosen = given if reset else _with_remembered(given, folder, reference)
        options = FitOptions.of(chosen.size, chosen.fps, bool(chosen.mirror), chosen.ignore)
        learner = _learning_reference(reference) if learn else None
        inputs, prior = find_inputs(sources, read_as, folder), _read_prior(chosen)
        reference = learner.url if learner else reference  # an object would stay in its old state
        fitted = None if reference is None else open_or_fit(reference, read_as, options, folder / "reference")
        with writing(folder, ResultsManifest()) as writer, sharing_a_cluster():
            manifest = writer.manifest
            skipped = manifest.recognise(inputs.sources, folder, again)
            provider: ReferenceProvider = FromItself(folder, options, chosen.threshold, prior)
            if fitted is not None:
                snapshot = fitted()
                if chosen.threshold is None:
                    snapshot.warn_if_too_small(chosen.false_alarm_rate)
                provider = FromReference(folder, snapshot, _threshold(chosen, snapshot), prior)
            manifest.options, manifest.keep, manifest.camera = chosen, keep or manifest.keep, camera or manifest.camera
            if manifest.keep == "events" and provider.threshold is None:
                raise SbcError(f"{folder}: --keep events needs a threshold; give --threshold, or --keep all")
            _update(writer, inputs, skipped, provider, update)
            if learner:
                rows = ((source, manifest.scored.get(source.name)) for source in inputs.sources)
                learn_from(learner, (row for source, row in rows if row and row.item.source == source))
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


def score_after_undo(writer: Writer[ResultsManifest], reference: FittedReference) -> None:
    """Score again the items that were scored under an acceptance which the reference no longer holds."""
    options = writer.manifest.options
    provider = FromReference(writer.folder, reference, _threshold(options, reference), _read_prior(options))
    if _outdated_by_undo(writer.manifest, provider):
        _update(writer, Inputs(), set(), provider, _UpdateOptions(only_new=True))


def _learning_reference(reference: Reference | Sources | None) -> Folder:
    fitted = None if reference is None else fitted_reference(reference)
    if fitted is None or not fitted.contents.settings.is_observed:
        raise SbcError("--learn needs a reference of video from `fit`; for one of format 1, fit with --overwrite")
    return fitted.state.folder


def _with_remembered(
    given: RememberedOptions, folder: Folder, reference: Reference | Sources | None
) -> RememberedOptions:
    """Fill in the options that were not given from those of the output's last run, as far as they apply."""
    if kind_of(folder) != ResultsManifest.KIND:
        return given
    unused = {name for name, value in asdict(given).items() if value is not None}
    if given.threshold or given.false_alarm_rate:
        unused |= {"threshold", "false_alarm_rate"}
    if reference is None:
        unused.add("false_alarm_rate")
    elif fitted_reference(reference):
        unused |= {"size", "fps", "mirror", "ignore"}
    stored = asdict(read_manifest(folder, ResultsManifest).options)
    inherited = {name: value for name, value in stored.items() if value is not None and name not in unused}
    if inherited:
        words = (f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in inherited.items())
        logger.info("%s: keeps %s from an earlier run; --reset drops that", folder, " ".join(words))
    return msgspec.structs.replace(given, **inherited)


def _with_stored_hints(source: Source, manifest: ResultsManifest) -> Source:
    """Fill in the reading options that were not given from those with which this file was last scored."""
    row = manifest.scored.get(source.name)
    if row is None or row.item.source.url != source.url or row.item.source.hints == source.hints:
        return source
    given, stored = source.hints, row.item.source.hints
    hints = Hints(given.axes or stored.axes, given.value_range or stored.value_range, given.fps or stored.fps)
    return dataclasses.replace(source, hints=hints)


def _url(location: Location | None) -> str | None:
    return None if location is None else absolute_url(location)


def _read_prior(options: RememberedOptions) -> StoredShapePrior | None:
    return None if options.shape_prior is None else StoredShapePrior.read(Folder(options.shape_prior))


def _threshold(options: RememberedOptions, reference: FittedReference) -> float | None:
    return options.threshold or reference.threshold(options.false_alarm_rate)


def _update(
    writer: Writer[ResultsManifest],
    inputs: Inputs,
    skipped: set[str],
    provider: ReferenceProvider,
    options: _UpdateOptions,
) -> None:
    """Compose the sources that are not current, find events and notify. The tables are written however that ends."""
    manifest, scoring = writer.manifest, provider.scoring
    _warn_of_another_reference(writer, provider)
    if not options.reset:
        inputs.sources = [_with_stored_hints(source, manifest) for source in inputs.sources]
    outdated = _outdated_by_undo(manifest, provider)
    inputs.sources += _unlisted_sources(writer, outdated, inputs)
    if options.again:  # a result stays until a new one replaces it
        _remove_parts(writer, inputs.sources, provider)

    def is_current(source: Source) -> bool:
        row = manifest.scored.get(source.name)
        if source.name in skipped or row is None or options.again or row.item.source != source:
            return source.name in skipped
        if options.only_new:
            return row.scoring not in outdated
        return row.scoring == provider.key and row.tag.serves(provider.threshold if manifest.keep == "events" else None)

    used = {status.scoring for status in manifest.status_counts()}
    manifest.scorings = {key: manifest.scorings[key] for key in used} | {provider.key: scoring}
    settings: dict[str, object] = {"reference": scoring.reference, "shape_prior": scoring.shape_prior}
    settings |= {"scoring": provider.key, "threshold": provider.threshold}
    sees = [scoring.reference] if scoring.reference else []
    try:
        _set_threshold(writer, provider)
        with run_job("score", inputs, writer, is_current=is_current, settings=settings, sees=sees) as job:
            if job.sources:
                compose_sources(job, writer, provider, options.name_time)
            if options.name_time:
                _set_start_times(manifest, inputs.sources, options.name_time)
            add_events(job, writer, announcing=options.webhook is not None)
            join_events(manifest)
            if options.webhook:
                send_events(job, writer, options.webhook)
    except AllFailed:  # the call is at fault, so the results of unchanged sources are not marked as failed
        for source in inputs.sources:
            if source.name in manifest.scored and manifest.scored[source.name].item.source == source:
                manifest.forget_failure(source.name)
        raise
    finally:
        writer.commit()
        write_tables(writer.folder, manifest)
    writer.folder.remove(OWN_REFERENCES)
    _remove_parts(writer, (source for source in inputs.sources if source.name not in manifest.failed), provider)
    _warn_of_higher_thresholds(writer, provider)


def _outdated_by_undo(manifest: ResultsManifest, provider: ReferenceProvider) -> set[str]:
    """The keys of the scorings in use that depend on an acceptance which has been undone."""
    used = {status.scoring for status in manifest.status_counts()} - {provider.key}
    return {key for key in used if manifest.scorings[key].hides_more_than(provider.scoring)}


def _unlisted_sources(writer: Writer[ResultsManifest], scorings: set[str], inputs: Inputs) -> list[Source]:
    """The sources of these scorings' items that the run does not name. Warns of those that have gone or changed."""
    named = {source.name for source in (*inputs.sources, *inputs.unsettled)}
    rows = writer.manifest.scored_with(lambda status: status.scoring in scorings)
    items = {row.item.name: row.item for row in rows if row.item.name not in named}
    if lost := sorted(name for name, item in items.items() if attempt(check_unchanged, item)):
        logger.warning(
            "%s: an acceptance that was undone may still hide events in %s, whose sources have gone or changed: %s",
            *(writer.folder, counted(len(lost), "item"), listed(lost)),
        )
    return [items[name].source for name in sorted(items.keys() - lost)]


def _set_threshold(writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
    """Give the items of this family of scorings its threshold, or the higher one for which their maps were kept."""
    manifest = writer.manifest
    family = {key for key, scoring in manifest.scorings.items() if scoring.family == provider.scoring.family}

    def possible(status: RowStatus) -> float | None:
        return provider.threshold if status.serves(provider.threshold) else status.kept_above

    for row in manifest.scored_with(lambda status: status.scoring in family and status.threshold != possible(status)):
        manifest.enter(msgspec.structs.replace(row, threshold=possible(row.tag), events=None))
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
        # In the same commit as the events, so that a kill loses no notification. Those with a time are joined first.
        if announcing and not scored.start_time:
            announce(writer.manifest, [scored.item.name])
        run.advance()
        writer.commit_if_due()


def _events(results: Folder, batch: Sequence[ResultRow]) -> list[list[Event] | SbcError]:
    settings = settings_by_state(results, (scored.state for scored in batch))
    # One item's damaged map must not stop every later run.
    return [attempt(one.find_events, one.files(results, settings[one.state]), settings[one.state]) for one in batch]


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
