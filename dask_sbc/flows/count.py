"""`count`: bringing a folder of counts up to date with its sources.

Each batch of items goes through three stages: backgrounds, detection and tracking. If there is no model of the
camera's usual figure yet, it is learned after the first backgrounds. The tasks are in `engine.counting`.
"""

import hashlib
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.cluster.runner import AllFailed, ItemPlan, Job, Subtask, raise_if_all_failed, run_job
from dask_sbc.cluster.tasks import each
from dask_sbc.counting.figures import FigureModel, fit_perspective, single_figures, trim_columns
from dask_sbc.counting.zones import FRAME
from dask_sbc.engine.counting import (
    BLOB,
    DetectionSpan,
    PeriodFrames,
    read_background,
    sample_blobs,
    spread_evenly,
    write_background,
    write_detections,
    write_tracks,
)
from dask_sbc.engine.ignoring import has_other_aspect
from dask_sbc.engine.options import check_size
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError, attempt, counted
from dask_sbc.flows.areas import check_areas, with_resolutions
from dask_sbc.flows.inputs import Inputs
from dask_sbc.flows.mixture.em import EMOptions, Partitions, fit_mixture
from dask_sbc.imaging.background import is_other_view
from dask_sbc.media.source import Location, Source
from dask_sbc.media.timeline import frame_rate
from dask_sbc.store.counts import (
    MODEL,
    MOT,
    CountedItem,
    CountingModel,
    CountingModelManifest,
    CountsManifest,
    DetectedItem,
    ZonesAndLines,
    work_folder,
    write_count_tables,
)
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import casefold_path, name_without_suffix, safe_path
from dask_sbc.store.manifest import key_of
from dask_sbc.store.reclaim import remove_unused
from dask_sbc.store.records import scaled_size
from dask_sbc.store.writer import Writer, writing

logger = logging.getLogger(__name__)
COMPONENTS, PIXEL_WEIGHTS = 6, "variance"
SPAN_FRAMES = 400  # sampled frames
_SIDE, _WORKING_FPS, _ASSUMED_FPS = 360, 12.5, 25.0
_BATCH = 32  # items whose frame times are in memory at once
_PERIOD_SECONDS, _PERIOD_FRAMES = 300, (200, 4000)  # a period's length, within these limits of sampled frames
_BACKGROUND_FRAMES, _MIN_FRAMES = 41, 8
_FIRST_PASS_PERIODS, _FIRST_PASS_FRAMES, _BLOB_TASK_FRAMES, _MAX_BLOBS = 24, 160, 80, 20_000
_ENOUGH_LONE, _MIN_LONE, _LONE_PER_COMPONENT = 200, 30, 25  # blobs of a lone figure
_STRAY_BLOBS = 8  # so many may show in an empty scene


class _Period(NamedTuple):
    """The source `frames` that share the background in `file`."""

    file: Folder
    frames: range


class _CameraClip(NamedTuple):
    """A source, its working `size`, the `stride` between its sampled frames, and its periods.

    `scene` names the work folder of its backgrounds.
    """

    probed: ProbedSource
    size: tuple[int, int]
    stride: int
    scene: str
    periods: list[_Period]

    @classmethod
    def of(cls, probed: ProbedSource, size: tuple[int, int], folder: Folder) -> "_CameraClip":
        if probed.probe.times is None:
            logger.warning("without a clock, seconds are reckoned at %g frames/s; give --source-fps", _ASSUMED_FPS)
        frames, rate = probed.probe.frames, frame_rate(probed.times(_ASSUMED_FPS))
        stride = 1 if probed.probe.times is None else max(1, round(rate / _WORKING_FPS))
        sampled = len(range(0, frames, stride))
        count = max(1, round(sampled / np.clip(_PERIOD_SECONDS * rate / stride, *_PERIOD_FRAMES)))
        edges = [stride * (sampled * number // count) for number in range(count)] + [frames]
        source = probed.source
        scene = key_of("scene", source.name, source.url, source.revision, source.hints, size)
        periods = [_Period(work_folder(folder, scene) / f"{n}.npz", range(*edges[n : n + 2])) for n in range(count)]
        return cls(probed, size, stride, scene, periods)

    @property
    def source(self) -> Source:
        return self.probed.source

    def select(self, period: _Period, frames: range | np.ndarray) -> PeriodFrames:
        return PeriodFrames(period.file, FrameSelection.apart(self.probed, np.array(frames), self.size))


@contextmanager
def updated_counts(
    inputs: Inputs,
    folder: Folder,
    model: Location | None,
    drawn: dict[str, Any],
    size: int | None,
    reset: bool,
    again: bool,
) -> Iterator[CountsManifest]:
    """Count the new and changed sources, and yield the committed manifest while the lease and the cluster are held.

    What `read_areas` has found to be `drawn` replaces the store's zones or lines, and `reset` drops the others.
    With `again`, forgotten files are counted too.
    If every source has failed, that is raised after the block, so that a page can still list the causes.
    """
    given = None if model is None else CountingModel.read(Folder.at(model))
    with writing(folder, CountsManifest()) as writer, sharing_a_cluster():
        manifest = writer.manifest
        inputs.drop_thumbnails(folder)
        areas = with_resolutions(ZonesAndLines() if reset else manifest.areas, drawn, manifest, inputs)
        for name, row in manifest.counted.items():
            check_areas(areas, row.item.size, name)
        with suppress(AllFailed):
            _update(writer, inputs, _choose_model(folder, given, size), areas, size, again)
        if areas.lines and len({row.item.size for row in manifest.counted.values()}) > 1:
            logger.warning("%s: its videos differ in size, so its lines are scaled; its report shows them", folder)
        yield manifest
        raise_if_all_failed(inputs.sources, manifest.failed)


def publish_counts(writer: Writer[CountsManifest]) -> None:
    """Commit the manifest, make the tables agree with it, and free what it no longer refers to."""
    folder, manifest = writer.folder, writer.manifest
    outdated = _outdated(folder, manifest, manifest.areas)  # only a killed run leaves any
    for target in _with_mot_paths(outdated, manifest):
        model = CountingModel.of_counts(folder)
        row = write_tracks(target, folder, manifest.areas, model and model.figures)
        manifest.counted[row.item.name] = row
    write_count_tables(writer)
    remove_unused(folder, manifest)


def _outdated(folder: Folder, manifest: CountsManifest, areas: ZonesAndLines) -> list[DetectedItem]:
    """The items that were tracked under another name or with other areas, or whose MOTChallenge file is missing."""

    def is_current(row: CountedItem) -> bool:
        return row.key == row.detected.counted_key(areas) and bool(row.mot) and (folder / MOT).exists(row.mot)

    return [row.detected for row in manifest.counted.values() if not is_current(row)]


def _choose_model(folder: Folder, given: CountingModel | None, size: int | None) -> CountingModel | None:
    stored = CountingModel.of_counts(folder)
    if stored and given and stored.manifest.key != given.manifest.key:
        raise SbcError(f"{folder}: was counted with another model; leave out --model, or name another output")
    model = stored or given
    if size is not None and check_size(size) and model and size < min(model.manifest.size):
        raise SbcError(f"the model works at a --size of {min(model.manifest.size)}; for {size}, learn a new one")
    if given and not stored:
        given.write(folder / MODEL)
    return model


def _detections_key(scene: str, model: CountingModel | None) -> str:
    return key_of("placed", scene, model and model.manifest.key)


def _update(
    writer: Writer[CountsManifest],
    inputs: Inputs,
    model: CountingModel | None,
    areas: ZonesAndLines,
    side: int | None,
    again: bool,
) -> None:
    """Run the job, and write the tables. Items are also tracked again if the zones or lines have changed."""
    folder, manifest, size = writer.folder, writer.manifest, model.manifest.size if model else None
    skipped = manifest.recognise(inputs.sources, folder, again)

    def is_current(source: Source) -> bool:
        if (row := manifest.counted.get(source.name)) is None or row.item.source != source:
            return source.name in skipped
        return row.detected.key == _detections_key(row.detected.scene, model)

    @lru_cache(1)  # learning seldom needs more than the first batch, which is then not probed twice
    def batch(number: int) -> list[_CameraClip]:
        """Find the backgrounds of a batch. It is spread over all sources, so the first is a fair sample of them."""
        nonlocal size
        probed = list(_probe_videos(job, job.sources[number::batches], areas, bool(manifest.counted)))
        sizes = sorted(scaled_size(one.probe.size, min(side or _SIDE, one.probe.side)) for one in probed)
        size = size or max(sizes, key=sizes.count, default=None)
        return _find_backgrounds(job, probed, size, folder) if size else []

    def track(items: list[DetectedItem]) -> None:
        targets = _with_mot_paths(items, manifest)
        plans = [ItemPlan(one.item.source, one.item.source, [Subtask((one, path))]) for one, path in targets]
        work = each("track", write_tracks, folder, areas, model and model.figures)
        for source, [result] in job.map("Tracking", work, plans):
            if source.name not in manifest.counted or manifest.counted[source.name].item != result.item:
                manifest.admit(result.item)
            manifest.counted[source.name] = result
            job.done(source)

    settings = {"zones": areas.zone_names, "lines": areas.lines, "size": side}
    with run_job("count", inputs, writer, is_current=is_current, settings=settings, sees=[folder.url]) as job:
        batches = math.ceil(len(job.sources) / _BATCH)
        if model is None and (model := _learn(job, map(batch, range(batches)))):
            model.write(folder / MODEL)
        for clips in map(batch, range(batches)):
            track(_detect(job, clips, model, folder))
        track(_outdated(folder, manifest, areas))
        manifest.areas = areas
        publish_counts(writer)


def _probe_videos(job: Job, sources: Sequence[Source], areas: ZonesAndLines, has_rows: bool) -> Iterator[ProbedSource]:
    """Yield the usable videos. One that the areas do not fit fails alone if the store `has_rows`, or else raises."""
    for probed in job.probe(source for source in sources if source.name not in job.failed):
        source = probed.source
        if probed.probe.frames < _MIN_FRAMES:
            advice = "; read folders of frames with --frames" if source.kind == "image" else ""
            job.fail(source, SbcError(f"{source.url}: has too few frames to show a background{advice}"))
        elif isinstance(error := attempt(check_areas, areas, probed.probe.size, source.url), SbcError):
            if not has_rows:
                raise error
            job.fail(source, error)
        else:
            yield probed


def _find_backgrounds(
    job: Job, sources: list[ProbedSource], size: tuple[int, int], folder: Folder
) -> list[_CameraClip]:
    """Store each period's background, and return the sources that show a fixed camera, by name."""

    def subtasks(clip: _CameraClip) -> Iterator[Subtask]:
        for period in clip.periods:
            frames = period.frames.start + spread_evenly(len(period.frames), _BACKGROUND_FRAMES)
            yield Subtask(clip.select(period, frames), 1 / len(clip.periods), period.file)

    def restore(subtask: Subtask) -> bool:
        return read_background(subtask.argument.background_file) is None

    plans, clips = [], []
    for probed in sources:
        if has_other_aspect(probed.probe.size, size):
            found, needed = ("{1}x{0}".format(*one) for one in (probed.probe.size, size))
            cause = f"is {found}, and the camera's model is for the aspect of {needed}; give each camera its own output"
            job.fail(probed.source, SbcError(f"{probed.source.url}: {cause}"))
        else:
            plans.append(ItemPlan(probed.source, clip := _CameraClip.of(probed, size, folder), subtasks(clip)))
    for clip, moved in job.map("Finding backgrounds", each("background", write_background), plans, restore=restore):
        if 2 * sum(moved) > len(moved):
            cause = "the camera moves or the view changes; counting needs a fixed camera"
            job.fail(clip.source, SbcError(f"{clip.source.url}: {cause}"))
        else:
            clips.append(clip)
    return sorted(clips, key=lambda clip: clip.source.name)


def _background_pictures(periods: Sequence[_Period], most: int) -> list[np.ndarray]:
    """The backgrounds of up to `most` of these periods, except where the camera moved."""
    backgrounds = (read_background(periods[number].file) for number in spread_evenly(len(periods), most))
    return [background.picture for background in backgrounds if background]


def _learn(job: Job, batches: Iterable[list[_CameraClip]]) -> CountingModel | None:
    """Learn the usual figure of the commonest view in the first batch. Returns None if nothing moves in any batch.

    A first pass over a few frames usually finds enough lone figures. If not, all are searched, batch after batch.
    """
    blobs, view = np.zeros(0, BLOB), None
    for clips in batches:
        periods = [period for clip in clips for period in clip.periods]
        if view is None:
            views = _background_pictures(periods, _FIRST_PASS_PERIODS)
            if not views:
                continue
            view = views[np.argmin([sum(is_other_view(one, other) for other in views[::3]) for one in views])]
        few, earlier = {periods[number] for number in spread_evenly(len(periods), _FIRST_PASS_PERIODS)}, blobs
        for chosen, most in (few, _FIRST_PASS_FRAMES), (set(periods), None):
            due = (clip for clip in clips if clip.source.name not in job.failed and chosen.intersection(clip.periods))
            plans = [ItemPlan(clip.source, clip.source.name, _blob_subtasks(clip, chosen, most)) for clip in due]
            work = each("blobs", partial(attempt, sample_blobs), view)
            found = dict(job.map("Looking for lone figures", work, plans))
            blobs = np.concatenate([earlier, *(part for name in sorted(found) for part in found[name])])
            blobs = blobs[spread_evenly(len(blobs), _MAX_BLOBS)]
            if len(blobs) and fit_perspective(blobs["measures"])[1].sum() >= _ENOUGH_LONE:
                return _fit_model(job, blobs, view)
    return None if view is None or len(blobs) <= _STRAY_BLOBS else _fit_model(job, blobs, view)


def _blob_subtasks(clip: _CameraClip, chosen: set[_Period], most: int | None) -> Iterator[Subtask]:
    """The search of the clip's `chosen` periods, in up to `most` sampled frames of each."""
    periods = [period for period in clip.periods if period in chosen]
    for period in periods:
        frames = np.array(period.frames[:: clip.stride])
        frames = frames[spread_evenly(len(frames), most or len(frames))]
        for part in np.split(frames, range(_BLOB_TASK_FRAMES, len(frames), _BLOB_TASK_FRAMES)):
            yield Subtask(clip.select(period, part), len(part) / len(frames) / len(periods))


def _fit_model(job: Job, blobs: np.ndarray, view: np.ndarray) -> CountingModel:
    """Fit the perspective to the BLOBs, and the mixture to the masks of its inliers."""
    perspective, is_lone = fit_perspective(blobs["measures"])
    if (lone := int(is_lone.sum())) < _MIN_LONE:
        label = job.sources[0].url if len(job.sources) == 1 else f"the footage of {len(job.sources)} sources"
        raise SbcError(
            f"{label}: shows a figure on its own only {counted(lone, 'time')}, and {_MIN_LONE} are needed to learn "
            "from; add footage of this camera, or pass the --model of an earlier run"
        )
    job.run.begin("Learning shapes", 1)
    packed = blobs["mask"][is_lone]
    masks = trim_columns(np.unpackbits(packed, axis=-1).view(bool))
    components = min(COMPONENTS, max(1, len(np.unique(packed, axis=0)) // _LONE_PER_COMPONENT))
    options = EMOptions(components, PIXEL_WEIGHTS, n_init=1, max_iter=30, tol=1e-2, seed=0)
    mixture = fit_mixture(Partitions.of(masks).persisted(), options, warn_redundant=False).mixture
    job.run.advance()
    means = mixture.means.reshape(-1, *masks.shape[1:])
    single = single_figures(mixture.weights, means)
    weights, size = mixture.weights[single] / mixture.weights[single].sum(), (view.shape[0], view.shape[1])
    key = key_of(size, perspective, hashlib.sha256(weights.tobytes() + means[single].tobytes()).hexdigest())
    manifest = CountingModelManifest(key, size, perspective, lone)
    return CountingModel(manifest, FigureModel(size, perspective, weights, means[single]), view)


def _detect(job: Job, clips: list[_CameraClip], model: CountingModel | None, folder: Folder) -> list[DetectedItem]:
    """Store the detections of each span."""
    plans = []
    for clip in (clip for clip in clips if clip.source.name not in job.failed):
        if model and all(is_other_view(picture, model.view) for picture in _background_pictures(clip.periods, 4)):
            logger.warning("%s: shows another view than the model's, so its counts may be wrong", clip.source.name)
        item, key, step = clip.probed.item(_ASSUMED_FPS), _detections_key(clip.scene, model), SPAN_FRAMES * clip.stride
        spans = [(one, one.frames[at : at + step]) for one in clip.periods for at in range(0, len(one.frames), step)]
        detected = DetectedItem(item, clip.scene, key, clip.size, clip.stride, len(spans))
        plans.append(
            ItemPlan(clip.source, detected, _span_subtasks(clip, spans, work_folder(folder, key)), item.frames)
        )
    work = each("detect", write_detections, model and model.figures)
    return [detected for detected, _ in job.map("Detecting figures", work, plans)]


def _span_subtasks(clip: _CameraClip, spans: list[tuple[_Period, range]], work: Folder) -> Iterator[Subtask]:
    timeline = clip.probed.timeline(_ASSUMED_FPS)
    for number, (period, frames) in enumerate(spans):
        table = np.ones(len(frames), FRAME)
        table["frame"] = frames
        table["start"], table["end"] = timeline.seconds(table["frame"], table["frame"])
        span = DetectionSpan(work / f"{number}.npz", table, clip.stride, clip.select(period, frames[:: clip.stride]))
        yield Subtask(span, len(frames) / clip.probed.probe.frames, span.file)


def _with_mot_paths(items: list[DetectedItem], manifest: CountsManifest) -> Iterator[tuple[DetectedItem, str]]:
    """Yield the items by name, each with its MOTChallenge file: that of its row, or else one that no other has."""
    taken = {casefold_path(row.mot) for row in manifest.counted.values()}
    for detected in sorted(items, key=lambda one: one.item.name):
        if (row := manifest.counted.get(detected.item.name)) and row.mot:
            yield detected, row.mot
            continue
        stem = safe_path(name_without_suffix(detected.item.source))
        path, number = f"{stem}.txt", 2
        while casefold_path(path) in taken:
            path, number = f"{stem}~{number}.txt", number + 1
        taken.add(casefold_path(path))
        yield detected, path
