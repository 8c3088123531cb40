"""Learning a camera from its footage, and calibrating its channels on the same footage, held out fold by fold.

Of long footage, only what is not at rest and a sample of the remainder is read: to learn from, and again to be held
out, from a cache as far as there is room. Adding footage reads no old.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.search import Exclusion
from dask_sbc.detection.base import Arrays, ChannelState, Learner
from dask_sbc.detection.calibration import held_out_reach
from dask_sbc.detection.channels.appearance import Appearance
from dask_sbc.detection.folds import UNIT_SECONDS, Folds, Sample, moment
from dask_sbc.detection.fusion import ChannelModels, VideoFusion
from dask_sbc.detection.peaks import Activity, CameraCalibration, Peaks
from dask_sbc.detection.rest import Rest
from dask_sbc.detection.restless import area_peaks
from dask_sbc.detection.scene import SceneModel, stretched, without_stale_views
from dask_sbc.detection.schedule import PERIOD_STEPS, STRETCH_STEPS
from dask_sbc.detection.sensitivity import Sensitivity
from dask_sbc.engine.cache import remembered
from dask_sbc.engine.composer import Composer, runs_to_score
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.grid import CellGrid, Chunk, decoding
from dask_sbc.engine.holdout import enough_steps
from dask_sbc.engine.loading import channels_of, index_of
from dask_sbc.engine.stored_footage import CachedChunk, StoredChunk, StoredFootage, cached_chunks
from dask_sbc.engine.survey import changing_periods, changing_runs, runs_to_read
from dask_sbc.process_state import one_blas_thread
from dask_sbc.store.contents import Contents
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.reference_arrays import ReferenceStore

_JOINED_TASKS = 4
_VIEW_SAMPLE, _TRIALS = 48, 3  # snapshots
_Learners = Sequence[type[Learner[Any]]]


class _Span(NamedTuple):
    """Time steps of an item that are read at once.

    Each of its `samples` has its keyframes, the folds that it is scored without, and those to score it `alone` without.
    With an `exclusion`, it is composed too. Its last period also stands for so many `skipped` time steps after it.
    """

    chunk: Chunk | CachedChunk | StoredChunk
    size: tuple[int, int]
    samples: list[Sample]
    keyframes: list[int]
    without: list[tuple[int, ...]]
    alone: tuple[int, ...]
    exclusion: Exclusion | None
    skipped: int

    @property
    def steps(self) -> range:
        return range(self.samples[0].steps.start, self.samples[-1].steps.stop)


@dataclass
class CameraFit:
    """Adds `footage`, by the numbers of its items, to the channels and peaks of the state `before`, if there is one.

    With `days`, the footage is unsorted: each item goes into the fold of its day, and the oldest folds fade.
    Of a file that has grown, so many time steps are `known` already, and are left out.
    """

    executor: Executor
    store: ReferenceStore
    settings: Settings
    footage: dict[int, CellGrid | StoredFootage]
    before: str | None
    known: Mapping[int, int]
    days: dict[int, int] | None = None

    def __post_init__(self) -> None:
        self._states = without_stale_views(self.store.channel_states(self.before)) if self.before else {}
        folds = SceneModel(self._states[SceneModel.name]).folds if self._states else Folds()
        steps = {item: range(one.schedule.steps)[self.known.get(item, 0) :] for item, one in self.footage.items()}
        self.folds, self._numbers, samples = folds.extended(steps, self.settings.step_seconds, self.days)
        self._samples = defaultdict[int, list[Sample]](list)
        for sample in samples:
            self._samples[sample.item].append(sample)
        self._changing: dict[int, np.ndarray] = {}
        self._cached: dict[int, dict[range, CachedChunk]] = {}

    def learn(self, key: str, room: float) -> int:
        """Store the channels under this key, unless an interrupted fit has.

        Returns how many of the bytes of `room` are kept for the cache, until the fit ends.
        """
        untrusted = (item for item, own in self._samples.items() if not self.folds.trusted[own[-1].fold])
        grids = {item: one for item in untrusted if isinstance(one := self.footage[item], CellGrid)}
        self._changing = changing_periods(self.executor, grids)
        runs = {item: changing_runs(self._samples[item], self.folds, self._changing.get(item)) for item in grids}
        self._cached, cached_bytes = cached_chunks(self.store, key, grids, runs, room)
        if not self.store.has(f"channels/{key}"):
            known, reads = self._states.get(SceneModel.name), self._snapshots(_VIEW_SAMPLE)[0]
            call = Call("views", partial(_choose_views, known), reads)
            (views,) = self.executor.run("Finding the views", 1, [call])
            scene = ChannelState({}, views | self.folds._asdict())
            spans = self._spans(self._changing)
            learners: _Learners = [SceneModel, Activity, *self.settings.channel_types]
            learned = self._reduce("Learning the camera", learners, self._states, spans, _learn, learners, scene)
            states = {one.name: ChannelState(rows, {}) for one, rows in zip(learners, learned, strict=True)}
            self.store.save_channels(key, states | {SceneModel.name: scene._replace(rows=learned[0])})
        self._states = self.store.load_channels(key)
        return cached_bytes

    @property
    def state_bytes(self) -> int:
        return sum(array.nbytes for state in self._states.values() for part in state for array in part.values())

    @cached_property
    def gains(self) -> tuple[np.ndarray, int]:
        """The sorted `moment` at which each normal exemplar was added, and the number of places."""
        index = Appearance(self._states[Appearance.name]).index(SceneModel(self._states[SceneModel.name]))
        # What a trusted fold shows was normal already. To count it when it recurs would favour any clip at all.
        is_gained = index.is_supported & (~index.is_trusted | self.folds.trusted.all())
        return np.sort(self._states[Appearance.name].rows["origin"][is_gained]), len(index.starts) - 1

    def novelty(self, pieces: Sequence[tuple[int, int, int]]) -> np.ndarray:
        """For each (item, start, stop), the normal exemplars that these time steps have added for each place."""
        (moments, places), (items, starts, stops) = self.gains, np.transpose(pieces)
        counts = np.searchsorted(moments, moment(items, np.array([starts, stops])))
        return np.asarray((counts[1] - counts[0]) / places)

    def calibrate(self, key: str, contents: Contents, manifest: ReferenceManifest, rate: float) -> np.ndarray:
        """Store the held-out peaks of the state `key`, and enter what follows from them in the manifest.

        Returns the `CameraCalibration.unique` moments.
        """
        known = self.store.load_channels(self.before) if self.before else {}
        starts = self._states[Activity.name].rows["start"] if Activity.name in self._states else np.zeros(0, np.int64)
        items, steps = np.divmod(np.sort(starts), 2**32)
        active = {item: steps[slice(*items.searchsorted([item, item + 1]))] // PERIOD_STEPS for item in self._samples}
        active |= {item: periods for item, periods in self._changing.items() if item in self._cached}  # the same runs
        spans = self._spans(active, contents, enough_steps(self.settings, rate))
        (rows,) = self._reduce("Calibrating", [Peaks], known, spans, _hold_out, self.store, key, self.settings)
        self.store.save_channels(key, {Peaks.name: ChannelState(rows, {})})
        models = ChannelModels.of(self.settings.channel_types, self._states)
        hours = self.folds.steps.sum() * self.settings.step_seconds / 3600
        fitted = CameraCalibration.fit(rows, models, self.folds, hours)
        fusion, manifest.combined, manifest.rare, unique, manifest.empty_share = fitted
        manifest.fusion, manifest.held_out, manifest.sensitivity = fusion, [], None
        if manifest.combined:
            reads, samples = self._snapshots(_TRIALS)
            without = [self.folds.held_out_with(sample, self._samples[sample.item]) for sample in samples]
            call = Call("plant", partial(_plant, self.store, key, fusion, without), reads)
            (manifest.sensitivity,) = self.executor.run("Planting test objects", 1, [call])
        return unique

    def _snapshots(self, count: int) -> tuple[list[Call], list[Sample]]:
        """Calls that read about so many snapshots, spread evenly over the footage, and the sample of each."""
        samples = [sample for of_item in self._samples.values() for sample in of_item]
        ends = np.cumsum([len(sample.steps) for sample in samples])
        chosen = defaultdict[int, dict[int, Sample]](dict)  # by item and snapshot
        for at in ((np.arange(count) + 0.5) * ends[-1] / count).astype(np.int64):
            number = np.searchsorted(ends, at, side="right")
            sample, step = samples[number], samples[number].steps[at - ends[number]]
            chosen[sample.item][self.footage[sample.item].schedule.snapshot_at(step)] = sample
        reads = [Call("observe", _read, self.footage[n].snapshot_reader([*some])) for n, some in chosen.items()]
        return reads, [sample for some in chosen.values() for sample in some.values()]

    def _spans(
        self, active: Mapping[int, np.ndarray], contents: Contents | None = None, composed_steps: float = 0
    ) -> Iterator[_Span]:
        """The spans around each item's `active` periods. Of their time steps, about so many are composed."""
        credit = 0.0  # so that the spans which are composed lie evenly
        runs = {item: list(runs_to_read(own, self.folds, active.get(item))) for item, own in self._samples.items()}
        share = composed_steps / sum(len(one.steps) for own in runs.values() for parts, _ in own for one in parts)
        for item, samples in self._samples.items():
            footage, own = self.footage[item], sorted({sample.fold for sample in samples})
            is_minor = self.folds.trusted[own].all() and 2 * self.folds.steps[own].sum() < self.folds.steps.sum()
            keyframes = [step for one in samples for step in self.folds.keyframes(one, self.settings.step_seconds)]
            exclusion = self._exclusion(contents, item) if contents else None
            for parts, skipped in runs[item]:
                start, stop, is_composed = parts[0].steps.start, parts[-1].steps.stop, exclusion and credit >= 0
                credit += (stop - start) * (min(1, share) - bool(is_composed))
                without = [self.folds.held_out_with(part, samples) for part in parts]
                chunk = self._cached.get(item, {}).get(range(start, stop)) or footage.chunk_to_fit(start, stop)
                alone, composed = tuple(own) * bool(is_minor), exclusion if is_composed else None
                shown = [min(step, stop - 1) for step in keyframes if start <= step < stop + skipped]
                yield _Span(chunk, footage.size, parts, shown, without, alone, composed, skipped)

    def _exclusion(self, contents: Contents, item: int) -> Exclusion | None:
        """What an item may not be composed from. It may be the only one of its weather, so its distant parts stay."""
        steps, seconds = self.footage[item].shape[0], min(self.settings.step_seconds, UNIT_SECONDS)
        is_alone = len(contents.items) == 1 + len(twins := contents.twins(item))
        reach = held_out_reach(steps, seconds, alone=True) or held_out_reach(steps, seconds, is_alone)
        return reach and Exclusion(item, reach, twins)

    def _reduce(
        self,
        stage: str,
        learners: _Learners,
        known: Mapping[str, ChannelState],
        spans: Iterable[_Span],
        function: Callable[..., Iterator[list[Arrays]]],
        *arguments: Any,
    ) -> list[Arrays]:
        """Each learner's known rows, joined in order with those that `function` gives for the spans."""

        def task(batch: list[_Span]) -> Call:
            work = sum(len(span.steps) + span.skipped for span in batch)
            return Call("channels", _of_spans, learners, function, arguments, batch, work=work)

        tasks = map(task, batched_by_weight(spans, lambda span: len(span.steps), STRETCH_STEPS))
        groups = batched_by_weight(tasks, lambda _: 1, _JOINED_TASKS)
        calls = (Call("merge", partial(_join, learners), some, work=sum(one.work for one in some)) for some in groups)
        total = sum(len(sample.steps) for own in self._samples.values() for sample in own)
        old = [known[one.name].rows if one.name in known else {} for one in learners]
        first = [rows and one.renumber(rows, self._numbers) for one, rows in zip(learners, old, strict=True)]
        return _join(learners, self.executor.run(stage, total, calls), first)


def _join(learners: _Learners, parts: Iterable[list[Arrays]], first: list[Arrays] | None = None) -> list[Arrays]:
    joined = first or [{} for _ in learners]
    for part in parts:
        joined = [learner.join(ours, theirs) for learner, ours, theirs in zip(learners, joined, part, strict=True)]
    return joined


@one_blas_thread()  # sums must not depend on the number of threads
def _of_spans(
    learners: _Learners, function: Callable[..., Any], arguments: Sequence[Any], spans: Sequence[_Span]
) -> list[Arrays]:
    return _join(learners, (rows for span in spans for rows in function(span, *arguments)))


@decoding()
def _read(reader: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    return reader()


@one_blas_thread()
def _choose_views(known: ChannelState | None, batches: Sequence[list[np.ndarray]]) -> Arrays:
    return SceneModel.choose([snapshot for batch in batches for snapshot in batch], known and known.parameters)


def _learn(span: _Span, learners: _Learners, scene: ChannelState) -> Iterator[list[Arrays]]:
    """Each learner's rows for each sample."""
    with decoding():
        _, observation = span.chunk.observe()
    runs = SceneModel(scene).clips(
        observation, [one.steps for one in span.samples], span.keyframes, span.samples[0].item
    )
    for sample, clips in zip(span.samples, runs, strict=True):
        merged: list[Arrays] = [{} for _ in learners]
        for clip in (replace(one, skipped=span.skipped) if one.steps.stop == span.steps.stop else one for one in clips):
            for number, learner in enumerate(learners):
                if rows := learner.learn(clip):
                    merged[number] = learner.merge(merged[number], rows) if merged[number] else rows
        yield [learner.in_fold(rows, sample.fold) for learner, rows in zip(learners, merged, strict=True)]


@partial(remembered, most=2)  # consecutive tasks hold out the same folds
def _models_without(store: ReferenceStore, key: str, folds: tuple[int, ...]) -> ChannelModels:
    return channels_of(store, key).without(folds)


def _hold_out(span: _Span, store: ReferenceStore, key: str, settings: Settings) -> Iterator[list[Arrays]]:
    """The rows of `Peaks` for each sample."""
    models, composer = channels_of(store, key), Composer(index_of(store, key), settings, outlines=False)
    with decoding():
        described, observation = span.chunk.observe(span.exclusion and composer.index.model.encoder.encode)
    composed = np.full((len(span.steps), len(models.channels[0].priors)), np.nan, np.float32)
    if span.exclusion:
        windows = composer.compose_run(described, span.size, span.exclusion)
        composed = np.hstack([np.max(models.channels[0].score((one.irregularity, True)), (2, 3)) for one in windows]).T

    appearance = models.first_map(Appearance.name) - composed.shape[1] + np.arange(len(Appearance.priors))

    def peaks(sample: Sample, without: tuple[int, ...]) -> list[np.ndarray]:
        parts = _models_without(store, key, without).score_video(observation, runs_to_score(sample.steps, observation))
        found = ((one.values.max(axis=(2, 3)), area_peaks(one.values[:, appearance]), one.faults) for one in parts)
        return list(map(np.concatenate, zip(*found, strict=True)))

    assert models.scene is not None
    holder = Rest(observation).holder
    for sample, without in zip(span.samples, span.without, strict=True):
        own = composed[sample.steps.start - span.steps.start :][: len(sample.steps)]
        values, areas, faults = peaks(sample, without if len(without) < len(models.scene.folds.steps) else ())
        alone = np.hstack([np.zeros_like(own), peaks(sample, span.alone)[0] if span.alone else 0 * values])
        steps = range(sample.steps.start, sample.steps.stop + span.skipped * (sample is span.samples[-1]))
        read = np.arange(len(values))
        read = np.append(read, np.resize(read[-PERIOD_STEPS:], len(steps) - len(read)))
        empty = np.array([holder(observation.schedule.period_at(step)) is not None for step in sample.steps])
        by_step = {"values": np.hstack([own, values]), "alone": alone, "areas": areas, "faults": faults, "empty": empty}
        rows = Peaks.of(sample._replace(steps=steps), settings.step_seconds, {n: v[read] for n, v in by_step.items()})
        yield [Peaks.in_fold(rows, sample.fold)]


@one_blas_thread()
def _plant(
    store: ReferenceStore, key: str, fusion: VideoFusion, without: Sequence[tuple[int, ...]], batches: Sequence[Any]
) -> Sensitivity | None:
    models, snapshots = channels_of(store, key), [snapshot for batch in batches for snapshot in batch]
    assert models.scene is not None
    trials = [
        (stretched(snapshot, models.scene.size), models.without(folds))
        for snapshot, folds in zip(snapshots, without, strict=True)
        if len(folds) < len(models.scene.folds.steps)
    ]
    return Sensitivity.measure(trials, fusion) if trials else None
