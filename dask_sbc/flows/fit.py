"""`fit`: describe, index and calibrate normal material, so that queries can be composed from it."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from statistics import median_high
from typing import Any, Literal, Unpack, overload

from dask.utils import format_bytes

from dask_sbc.cluster.connect import expect_work, sharing_a_cluster
from dask_sbc.cluster.executor import ClusterExecutor
from dask_sbc.cluster.probing import probe_all
from dask_sbc.cluster.run import Run, record_idle_run, running
from dask_sbc.cluster.runner import raise_if_all_failed
from dask_sbc.cluster.tasks import WorkerCrash
from dask_sbc.composition.learning import is_outgrown
from dask_sbc.config import setting
from dask_sbc.detection.fusion import VideoFusion
from dask_sbc.engine.channel_fit import calibrate
from dask_sbc.engine.fit import DEFAULT_MAX_SIZE, fit_reference
from dask_sbc.engine.grid import CellGrid, Unreadable
from dask_sbc.engine.holdout import windows_to_hold_out
from dask_sbc.engine.options import FitOptions, check_rate
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError, counted, listed
from dask_sbc.flows.cameras import Cameras, camera_mask, find_cameras, for_each_camera
from dask_sbc.flows.damage import find_unreadable, unmark_damaged
from dask_sbc.flows.fit_sources import (
    check_one_stream,
    difference_from,
    follow_moves,
    is_of_recorder,
    sources_to_append,
    sources_to_learn,
)
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.media.source import Location, Source
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.contents import Contents, ReferenceState
from dask_sbc.store.folder import Folder
from dask_sbc.store.reclaim import remove_unused, size_of
from dask_sbc.store.reference import FittedReference, Reference, ReferenceManifest, calibration_of, is_of_video
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)
_Mode = Literal["keep", "append", "overwrite", "refresh", "learn"]
"""What to do with a reference that exists. "refresh" replaces it only if the call differs."""
_Times = Mapping[str, datetime | None]
_MOST_NAMED, _LATEST = 10, 256
_SMALLEST_DEFECT, _WORTH_SAYING, _MOSTLY_BLIND = 3, 1.25, 0.5


@overload
def fit(sources: Sources, output: Location, *, per_folder: Literal[True], **options: Any) -> Cameras[Reference]: ...
@overload
def fit(sources: Sources, output: Location, *, per_folder: Literal[False] = False, **options: Any) -> Reference: ...
def fit(  # type: ignore[misc]
    sources: Sources,
    output: Location,
    *,
    mirror: bool = False,
    size: int | None = None,
    fps: float | None = None,
    ignore: Location | None = None,
    features: Location | None = None,
    turn: int | None = None,
    false_alarm_rate: float | None = None,
    max_size: int | str | None = None,
    name_time: str | None = None,
    time_zone: str | None = None,
    append: bool = False,
    overwrite: bool = False,
    per_folder: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Reference | Cameras[Reference]:
    """Fit a reference to normal videos, or to normal images.

    Run again with the same sources, it does only what an interrupted fit left undone. That is also how to change
    `false_alarm_rate`.

    Parameters
    ----------
    sources
        Files, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    output
        The reference to write.
    mirror
        Let pieces come from the items' left-right mirror images too.
    size
        The cap on the shorter side in pixels. Queries are brought to the reference's scale.
    fps
        The cap on frames a second. Queries are brought to the reference's rate.
    ignore
        A picture that is white where the reference and its queries are to be left out.
    features
        For images, a pretrained network that adds a channel: "dinov2-small", a folder with its weights, or an ONNX
        file. It needs the extra `pretrained`. The default is "builtin", which adds none.
    turn
        For images, let parts lie turned by up to so many degrees either way.
    false_alarm_rate
        The share of normal images, or of normal minutes of video, that may be flagged.
    max_size
        For video, the bound on the reference's bytes, by default "1GB". With "none" the composition keeps all footage,
        in time steps of two frames, as searches of an archive need. Scoring is then slower, and until the fit ends it
        also stores the decoded footage, which can take more space than the reference.
    name_time, time_zone
        As in `score`. With clock times and days of footage, the hour of the day counts.
    append
        Add the sources to an existing reference, under its model and settings.
    overwrite
        Fit anew, and replace whatever reference is there, with its settings and false-alarm rate, damaged or not.
    per_folder
        Take each folder in the folder `sources` as a camera, and write its reference to `output`/CAMERA. `ignore` may
        then be a folder of CAMERA.png. A camera that fails is logged as an error, and the others are done.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    reference
        With `items`, `threshold`, `false_alarm_rate`, `state`, `failed`, `outliers` and `url`.
        With `per_folder`, a dict of these by camera, whose `failed` gives the cause for each camera that is not in it.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> gravel = data.gravel()
    >>> sbc.fit({"left": gravel[:64, :64], "right": gravel[:64, 64:128]}, "gravel.zarr").items
    ['left', 'right']
    """
    if output is None:
        raise SbcError("output must be a path or URL, not None; to work in memory, use Detector.fit")
    check_rate(false_alarm_rate)
    if append and overwrite:
        raise SbcError("--append adds to a reference and --overwrite replaces it; choose one")
    NameTime.of(name_time, time_zone)  # a mistake in them is the call's, and no camera's
    top, how = Folder.at(output), Reading(**reading)
    mode: _Mode = "append" if append else "overwrite" if overwrite else "keep"

    def fit_one(sources: Sources, folder: Folder, mask: Location | None) -> Reference:
        options = FitOptions.of(size, fps, mirror, mask, features, turn, max_size)
        options = replace(options, name_time=(name_time, time_zone) if name_time else None)
        inputs = find_inputs(sources, how, folder)
        if (is_camera := is_of_video(folder)) or (is_camera is None and is_of_recorder(inputs.sources, per_folder)):
            inputs.drop_thumbnails(folder)
        with writing(folder, ReferenceManifest(), replace_damaged=overwrite) as writer, sharing_a_cluster():
            _fit(writer, inputs, options, mode, false_alarm_rate)
            if false_alarm_rate not in (None, writer.manifest.false_alarm_rate):
                _change_rate(writer, setting("false-alarm-rate", false_alarm_rate))
        fitted = FittedReference.read(folder)
        _report_fit(fitted)
        reference = Reference(fitted)
        if not append:  # so that the names outlive the store. An append must not cost as much as reading them all.
            reference.items = fitted.contents.names()
        return reference

    if not per_folder:
        return fit_one(sources, top, ignore)
    cameras = find_cameras(sources, how.root, top)
    return for_each_camera(cameras, lambda name: fit_one(cameras[name].url, top / name, camera_mask(name, ignore)))


def learn_from(folder: Folder, results: ResultsManifest, scored: Iterable[ResultRow]) -> None:
    """Add scored videos that a reference lacks to it, as unsorted footage of their days.

    The reference lists what it has learned, in the commit that learns it, so nothing is learned twice. Footage from
    before it was fitted anew is left out, or it would bring back what that fit was to be rid of.
    """
    with writing(folder, ReferenceManifest(), is_brief=True) as writer:  # `accept` waits for it
        before = FittedReference.read(folder)
        own = (row for row in scored if results.is_of_fit(row, before.contents.model))
        sources, times, held = sources_to_learn(before.contents, own)
        follow_moves(before.state, before.contents, held)
        if not sources:
            return
        _fit(writer, Inputs(sources), FitOptions(), "learn", None, times)
        after = FittedReference.read(folder)
    # Where large things change every day, learning raises the tails until a further one is no surprise.
    if before.blind_share() <= _MOSTLY_BLIND < after.blind_share() and (catches := after.catches()):
        advice = "a rule with a lower threshold can watch an area"
        logger.warning("%s: what it has learned changes so much that %s; %s", folder, catches[1], advice)


def refresh(folder: Folder, inputs: Inputs, options: FitOptions, reset: bool = False) -> FittedReference:
    """A reference that another command fits on the way, and fits anew whenever its sources change.

    Its items are read as they were last time, unless that is `reset`.
    """
    with writing(folder, ReferenceManifest()) as writer:
        if writer.manifest.state and not reset:
            held = ReferenceState(folder, writer.manifest.state).read().named(one.name for one in inputs.sources)
            inputs.sources = [s.read_like(held[s.name].source) if s.name in held else s for s in inputs.sources]
        _fit(writer, inputs, options, "refresh")
    return FittedReference.read(folder)


def _fit(
    writer: Writer[ReferenceManifest],
    inputs: Inputs,
    options: FitOptions,
    mode: _Mode,
    rate: float | None = None,
    times: _Times | None = None,
) -> None:
    """`times` says when the sources began, by name. By default their names do, or else their metadata."""
    folder, manifest = writer.folder, writer.manifest
    if mode == "overwrite":
        if manifest.accepted:
            logger.warning("%s: loses its %s", folder, counted(len(manifest.accepted_ids), "accepted event"))
        if manifest.name_time and not options.name_time:
            logger.warning("%s: loses its --name-time %s, which `score` took from it", folder, manifest.name_time[0])
        manifest = writer.manifest = ReferenceManifest()  # readers see the old one until this is committed
    old = None if manifest.state is None else ReferenceState(folder, manifest.state).read()
    sources, base, rate = inputs.sources, None, setting("false-alarm-rate", rate or manifest.false_alarm_rate)
    if old is not None and mode != "learn":
        old = follow_moves(ReferenceState(folder, manifest.state or ""), old, sources)
    if old is not None and mode == "learn":
        base = old
        remove_unused(folder, manifest)  # so that only the present state and the next lie on disk
    elif old is not None and mode == "append":
        sources, renamed = sources_to_append(sources, old, options, writer)
        old = base = follow_moves(ReferenceState(folder, manifest.state or ""), old, renamed)
    elif not sources:
        raise SbcError(f"{folder}: every source is still being written")
    elif old is not None and (difference := difference_from(sources, old, options, manifest)) is None:
        missing = [source for source in sources if source.name not in old.numbers]  # they failed, or were unsettled
        if not missing or any(one.day for one in old.members.values()):  # to start over would lose the learned days
            sources, base = missing, old
    elif old is not None and mode == "keep":
        raise SbcError(f"{folder}: {difference}")
    elif old is not None:
        old, manifest.failed, manifest.failed_urls, manifest.unsettled = None, {}, {}, []
        manifest.accepted = {}
    if old is not None and old.settings.is_observed and old.channels is None:  # only now, as a refusal changes nothing
        old, manifest = _relearned(writer, old, rate), writer.manifest
        base = base and old
    manifest.max_size = manifest.max_size if options.max_size is None else options.max_size
    if not sources:
        _note_omissions(manifest, inputs, {})
        writer.commit()
        record_idle_run("fit", folder, options.record(), len(inputs.sources))
        return

    manifest.name_time = options.name_time or manifest.name_time
    if times is None and manifest.name_time:
        times = NameTime(*manifest.name_time).read_all(sources)
    inputs.stage()
    expect_work(sources)
    with running("fit", output=folder, settings=options.record(), sees=inputs.samples()) as run:
        executor, store = ClusterExecutor(run, folder), WorkerStore(folder)
        if mode == "overwrite":
            unmark_damaged(run, folder)
            store.remove_decoded()
        failed: dict[str, str] = {}
        probed = _probed(run, sources, times or {}, failed)
        wanted_rate = rate if options.alarms else None
        while True:  # an item that fails on the way is left out, and the fit starts over
            raise_if_all_failed(inputs.sources, failed)
            if lost := list(old.named(failed) if old else ()):
                raise SbcError(f"{folder}: is left as it was, since it would lose an item: {failed[lost[0]]}")
            if not (probed := [one for one in probed if one.source.name not in failed]):
                break
            settings = base.settings if base else options.settings_for(probed, store)
            if settings.is_observed:
                check_one_stream(probed)
            # An item of the wrong kind or aspect stops the fit: it is a mistake in the call, not a broken file.
            largest = max(grids := [CellGrid(one, settings) for one in probed], key=CellGrid.task_bytes)
            run.require_memory(largest.probed.source.url, largest.task_bytes())
            starts = (one.probe.start_time or datetime.now(UTC) for one in probed)
            days = [start.toordinal() for start in starts] if mode == "learn" else None
            try:
                contents, writer.manifest = fit_reference(
                    probed, settings, executor, store, rate=wanted_rate, manifest=manifest, base=base, days=days
                )
            except (Unreadable, WorkerCrash):
                store.remove_decoded()  # it may be the cause, and the next try has another model
                if not (broken := find_unreadable(run, grids)):
                    raise
                failed.update({name: str(error) for name, error in broken.items()})
                continue
            if base is None:
                writer.manifest.caps, writer.manifest.learned_items = options.caps, len(contents.items)
            elif mode == "append":
                _report_append(folder, contents, manifest, writer.manifest, rate)
            break
        for name in sorted(failed):
            run.fail(failed[name])
        run.metrics.items_done = len(sources) - len(failed)
        run.metrics.items_skipped = len(inputs.sources) - len(sources)
        _note_omissions(writer.manifest, inputs, failed)
        writer.commit()
    if manifest.state is None and mode != "overwrite":  # no reader has an earlier state, and a draft's shards may go
        remove_unused(folder, writer.manifest)
    is_camera = isinstance(writer.manifest.fusion, VideoFusion)
    bound = DEFAULT_MAX_SIZE * is_camera if manifest.max_size is None else manifest.max_size
    if bound and (size := size_of(folder)) > bound:
        advice = "raise --max-size or lower --size, or `reclaim` its earlier states"
        logger.warning("%s: takes %s, which is over its bound; %s", folder, format_bytes(size), advice)


def _relearned(writer: Writer[ReferenceManifest], old: Contents, rate: float) -> Contents:
    """Give a camera of format 2 the present channels, learned from what it holds. Its observations are then freed."""
    with running("fit", output=writer.folder, sees=[writer.folder.url]) as run:
        executor, store = ClusterExecutor(run, writer.folder), WorkerStore(writer.folder)
        contents, writer.manifest = fit_reference(
            [], old.settings, executor, store, rate=rate, manifest=writer.manifest, base=old
        )
    writer.commit()
    remove_unused(writer.folder, writer.manifest)
    return contents


def _report_append(
    folder: Folder, contents: Contents, before: ReferenceManifest, after: ReferenceManifest, rate: float
) -> None:
    thresholds = (calibration_of(one, contents.settings).threshold(rate) for one in (before, after))
    logger.info("%s: the threshold was %s, and is now %s", folder, *(f"{t:.2f}" if t else "none" for t in thresholds))
    if is_outgrown(lambda number: contents.member(number).grid, len(contents.items), after.learned_items):
        logger.warning(
            "%s: its model was learned from too little of what it now holds, and may miss defects; "
            "fit all the sources again with --overwrite",
            folder,
        )


def _report_fit(fitted: FittedReference) -> None:
    """Say what a reference catches, and warn if it is too small, has outliers, or scales its pictures down much."""
    folder, settings = fitted.state.folder, fitted.contents.settings
    if catches := fitted.catches():
        logger.info("%s: %s", folder, catches[1])
    fitted.warn_if_too_small()
    if named := list(map(str, fitted.rare_moments())):
        advice = "A defect in the reference hides its like, so look at them, and fit again without any that is not good"
        if settings.temporal:
            advice = "A reference of under ten minutes takes all that it shows for normal, and a longer one what recurs"
        logger.warning(
            "%s: against a threshold of %.0f, these stand out from the rest: %s. %s",
            *(folder, fitted.threshold(), listed(named, _MOST_NAMED), advice),
        )
    side = median_high(min(item.size) for item in fitted.contents.items[-_LATEST:])
    if not settings.temporal and (factor := side / settings.side) >= _WORTH_SAYING:
        logger.warning(
            "%s: its pictures are scaled from %d to %d pixels on the shorter side, so a defect under about %d pixels "
            "across may pass; --size %d keeps them whole, at %.0f times the time and storage",
            *(folder, side, settings.side, math.ceil(_SMALLEST_DEFECT * factor), side, factor**2),
        )


def _note_omissions(manifest: ReferenceManifest, inputs: Inputs, failed: dict[str, str]) -> None:
    """Enter the sources that this fit has left out, beside those of earlier fits that are still to be taken."""
    manifest.forget_past_failures(inputs.sources)
    for source in inputs.sources:
        manifest.forget_failure(source.name)
        if source.name in failed:
            manifest.add_failure(source, failed[source.name])
    waiting = {*manifest.unsettled, *(source.name for source in inputs.unsettled)}
    manifest.unsettled = sorted(waiting - {source.name for source in inputs.sources})


def _change_rate(writer: Writer[ReferenceManifest], rate: float) -> None:
    """A lower rate may need more of a large reference to be held out."""
    folder, manifest = writer.folder, writer.manifest
    state, contents, _ = FittedReference.read(folder)
    is_short = calibration_of(manifest, contents.settings).shortfall(rate) is not None
    needs_more = is_short and not contents.settings.is_observed
    if needs_more and any(windows_to_hold_out(contents, manifest.held_out, None, rate)):
        with running("fit", output=folder, settings={"false-alarm-rate": rate}, sees=[folder.url]) as run:
            calibrate(ClusterExecutor(run, folder), WorkerStore(folder), state.key, contents, manifest, None, rate)
    manifest.false_alarm_rate = rate
    writer.commit()


def _probed(run: Run, sources: list[Source], times: _Times, failed: dict[str, str]) -> list[ProbedSource]:
    """The sources that can be opened, by name and starting at their `times`. The others' causes go into `failed`."""
    run.begin("Reading headers", len(sources))
    usable = []
    for probed in probe_all(run, sources, lambda source, error: failed.update({source.name: str(error)})):
        usable.append(probed.starting_at(times.get(probed.source.name)))
        run.advance()
    return sorted(usable, key=lambda probed: probed.source.name)
