"""`score`: compose queries from a reference, and write what explains them and what is left over."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, Unpack, get_args, overload

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.metrics import Metrics
from dask_sbc.cluster.record import record_in, recording
from dask_sbc.cluster.run import record_idle_run, running
from dask_sbc.cluster.webhook import Webhook
from dask_sbc.engine.options import FitOptions, check_rate
from dask_sbc.errors import SbcError, counted
from dask_sbc.flows.cameras import Cameras, find_cameras, for_each_camera, mask_of
from dask_sbc.flows.inputs.checks import nothing_usable
from dask_sbc.flows.inputs.finding import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.inputs.probing import check_names, renamed
from dask_sbc.flows.reference.fit import open_or_fit
from dask_sbc.flows.scoring.batch import Batch, item_key
from dask_sbc.flows.scoring.choosing import due_sources, forgotten_name
from dask_sbc.flows.scoring.dating import date_by_name
from dask_sbc.flows.scoring.notifying import deliver, has_news
from dask_sbc.flows.scoring.providers import FromItself, FromReference, Prior, ReferenceProvider
from dask_sbc.flows.scoring.thresholding import add_events, awaits_events, set_threshold
from dask_sbc.media.source import Location, Source
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.folder import Folder
from dask_sbc.store.parts import PARTS
from dask_sbc.store.reference import Reference
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results import Results
from dask_sbc.store.results_manifest import OWN_REFERENCES, Keep, ResultsManifest
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)


class _Routine(NamedTuple):
    """The options that say what a run does with the results that are there already, and with its events."""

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
        A fitted reference or its path. Any other source is fitted on the way. With None, each part of an item is
        composed from the rest of that item.
    output
        The results to make or extend.
    shape_prior
        A model from `dask-sbc shapes fit`, which prices the regions' shapes.
    false_alarm_rate
        The share of normal images or minutes that may be flagged, if not the reference's. Changing it searches
        nothing again.
    threshold
        The score above which items are flagged, in place of the one that a false-alarm rate gives.
    again
        Discard these sources' results and score them anew, for instance after a file of theirs was lost, or after
        `forget`.
    mirror, size, fps, ignore
        As in `fit`, for a reference that is fitted on the way and for None.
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
    routine = _Routine(again, only_new, pattern, None if notify is None else Webhook(notify))
    how, top = Reading(**reading), Folder.at(output)

    def score_into(
        folder: Folder, sources: Sources, reference: Reference | Sources | None, camera: str = ""
    ) -> Results:
        options = FitOptions.of(size, fps, mirror, mask_of(camera, ignore) if camera else ignore)
        inputs = find_inputs(sources, how, folder)
        prior = None if shape_prior is None else Prior.read(Folder.at(shape_prior))
        fitted = None if reference is None else open_or_fit(reference, how, options, folder / "reference")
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
            _update(writer, inputs, provider, routine)
        return Results(folder.url)

    if not per_folder:
        return score_into(top, sources, reference)
    if not isinstance(reference, str | os.PathLike | None):
        raise SbcError("--per-folder needs the path of a folder that holds a reference for each camera")
    references = None if reference is None else Folder.at(reference)
    if references is not None and not references.exists():
        raise SbcError(f"{references}: no such file or folder")
    cameras = find_cameras(sources, how.root, top, *filter(None, [references]))
    return for_each_camera(
        cameras,
        lambda name: score_into(top / name, cameras[name].url, references.child(name) if references else None, name),
    )


def _update(writer: Writer[ResultsManifest], inputs: Inputs, provider: ReferenceProvider, routine: _Routine) -> None:
    """Bring the results up to date, and commit what was done however the run ends."""
    _warn_of_another_reference(writer, provider)
    if routine.again:
        _discard(writer, inputs, provider)
    writer.manifest.forget_past_failures(inputs.sources)
    try:
        _score(writer, inputs, provider, routine)
        writer.folder.remove(OWN_REFERENCES)
        _refuse_if_all_failed(writer.manifest, inputs)
    finally:
        _settle_names(writer.manifest, inputs.sources, None)
        writer.commit()
        write_tables(writer.folder, writer.manifest)
    _remove_parts(writer, (source for source in inputs.sources if source.name not in writer.manifest.failed), provider)
    _warn_of_higher_thresholds(writer, provider)


def _remove_parts(writer: Writer[ResultsManifest], sources: Iterable[Source], provider: ReferenceProvider) -> None:
    if held := set((writer.folder / PARTS).names()):
        for source in sources:
            if (key := item_key(source, provider.key)) in held:
                writer.folder.remove(f"{PARTS}/{key}")


def _warn_of_higher_thresholds(writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
    standings = writer.manifest.standings().items()
    if left := sum(n for s, n in standings if s.scoring == provider.key and s.threshold != provider.threshold):
        logger.warning(
            "%s: a higher threshold stays for %s, of which only the events were kept; to lower it, score their sources "
            "without --only-new",
            *(writer.folder, counted(left, "item")),
        )


def _warn_of_another_reference(writer: Writer[ResultsManifest], provider: ReferenceProvider) -> None:
    """An earlier state of this reference is no other, nor is this state at another place."""
    manifest, ours = writer.manifest, provider.scoring.reference
    others: Counter[str] = Counter()
    for standing, count in manifest.standings().items():
        if standing.scoring != provider.key and (url := manifest.scorings[standing.scoring].reference) != ours:
            others[url or "themselves"] += count
    if others:
        logger.warning(
            "%s: holds %s scored against %s, and this run scores against %s; give each camera results of its own",
            *(writer.folder, counted(others.total(), "item"), min(others), ours or "the items themselves"),
        )


def _refuse_if_all_failed(manifest: ResultsManifest, inputs: Inputs) -> None:
    """The fault then lies with the call, so it is not held against the results of sources that have not changed."""
    try:
        nothing_usable(inputs.sources, manifest.failed)
    except SbcError:
        for source in inputs.sources:
            if source.name in manifest.scored and manifest.scored[source.name].item.source == source:
                manifest.forget_failure(source.name)
        raise


def _discard(writer: Writer[ResultsManifest], inputs: Inputs, provider: ReferenceProvider) -> None:
    """Remove what this run would resume from or pass over. A result stays until a new one takes its place."""
    for source in inputs.sources:
        writer.manifest.forgotten.pop(forgotten_name(writer.manifest, source), None)
    _remove_parts(writer, inputs.sources, provider)


def _score(writer: Writer[ResultsManifest], inputs: Inputs, provider: ReferenceProvider, routine: _Routine) -> None:
    manifest = writer.manifest
    used = {standing.scoring for standing in manifest.standings()}
    manifest.scorings = {key: manifest.scorings[key] for key in used} | {provider.key: provider.scoring}
    set_threshold(writer, provider.key, provider.threshold)
    due = list(inputs.sources)
    if not routine.again:
        due = due_sources(manifest, due, provider.key, provider.threshold, routine.only_new)
    against = {"reference": provider.scoring.reference, "shape_prior": provider.scoring.shape_prior}
    settings = {**against, "scoring": provider.key, "threshold": provider.threshold}
    if not due and not awaits_events(manifest):
        _settle_names(manifest, inputs.sources, routine.name_time)
        if routine.webhook is None or not has_news(manifest):
            record_idle_run("score", writer.folder, settings, len(inputs.sources))
            return
        metrics = Metrics("score", str(writer.folder), items_skipped=len(inputs.sources))
        with recording(metrics, record_in(writer.folder, metrics), settings):  # this needs no cluster
            deliver(writer, routine.webhook, metrics)
        return
    inputs.stage()
    sees = [*inputs.samples(), *filter(None, [provider.scoring.reference])]
    with running("score", output=writer.folder, settings=settings, sees=sees) as run:
        run.metrics.items_skipped = len(inputs.sources) - len(due)
        Batch(run, writer, provider).score(due)
        _settle_names(manifest, inputs.sources, routine.name_time)
        add_events(run, writer, announcing=routine.webhook is not None)
        if routine.webhook is not None and has_news(manifest):
            run.begin("Notifying", 1)
            deliver(writer, routine.webhook, run.metrics)
            run.advance()


def _settle_names(manifest: ResultsManifest, sources: Sequence[Source], pattern: NameTime | None) -> None:
    """Drop the earlier names of files that have a new one, and read the times in the names."""
    for old, new in renamed(sources, manifest.scored).items():
        manifest.rename(old, new)
    if pattern is not None:
        date_by_name(manifest, sources, pattern)
