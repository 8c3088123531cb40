"""Learning a reference's channels, and calibrating them on held-out material. No source is read again for this."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.detection import folds
from dask_sbc.detection.base import Arrays, ChannelState, Learner, Picture
from dask_sbc.detection.calibration import UNIT_SECONDS, HeldOutScore
from dask_sbc.detection.faults import FAULTS, severities_between_views
from dask_sbc.detection.folds import Appended, Sample
from dask_sbc.detection.fusion import Fusion, PictureFusion, VideoFusion, fit_tails
from dask_sbc.detection.observation import Observation
from dask_sbc.detection.scene import SceneModel
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.holdout import hold_out
from dask_sbc.engine.loading import channels_of
from dask_sbc.errors import SbcError
from dask_sbc.process_state import one_blas_thread
from dask_sbc.store.contents import Contents, PlacedSegment
from dask_sbc.store.reference import ReferenceManifest, calibration_of
from dask_sbc.store.reference_arrays import ReferenceStore

_TASK_CELLS = 500_000
_Learners = Sequence[type[Learner[Any]]]


def calibrate(
    executor: Executor,
    store: ReferenceStore,
    key: str,
    contents: Contents,
    manifest: ReferenceManifest,
    first_item: int | None,
    rate: float,
) -> None:
    """Enter in the manifest how held-out material of the state `key` scores, as much as the `rate` needs.

    The items from `first_item` on are new, and the manifest still names the state without them. With None, none is.
    """
    earlier = {*manifest.held_out, *manifest.held_out_pretrained}
    manifest.held_out = hold_out(executor, store, key, contents, manifest.held_out, first_item, rate)
    known, manifest.held_out_pretrained = manifest.held_out_pretrained, []
    if contents.pretrained:
        described = store.read_state(contents.pretrained)
        manifest.held_out_pretrained = hold_out(
            executor, store, contents.pretrained, described, known, first_item, rate
        )

    fit = _ChannelFit(executor, store, key, contents, manifest)
    if not contents.settings.has_channels:
        manifest.fusion, manifest.combined, manifest.appended = None, [], Appended()
    elif first_item is None:
        fit.score_held_out()
    else:
        rescored = {window.item for window in {*manifest.held_out, *manifest.held_out_pretrained} - earlier}
        if not (first_item and fit.append(first_item, rescored, rate)):
            fit.learn_anew()


class _Input(NamedTuple):
    """A sample, what loads its Observation or Picture, its number of cells, and the folds that it is scored without."""

    sample: Sample
    load: Callable[[], Any]
    cells: int
    without: tuple[int, ...]


class _HeldOutPeaks(NamedTuple):
    """The peaks of the maps after the composition's: `by_item` (time steps, maps), and `by_unit` (units, maps).

    They cover so many `units`, whose worst severities are `faults`.
    """

    by_item: Mapping[int, np.ndarray]
    by_unit: np.ndarray
    units: float
    faults: np.ndarray

    def fused(self, windows: Sequence[HeldOutScore], fusion: Fusion) -> list[HeldOutScore]:
        """The windows with the score of all channels, in place of the composition's peak."""
        peaks = (self.by_item[one.item][one.start : one.start + one.steps] for one in windows)
        return [one._replace(peak=fusion.score(one.peak, own)) for one, own in zip(windows, peaks, strict=True)]


@dataclass
class _ChannelFit:
    """The steps that fit the channels of the state `key`. They store its channels, and change the manifest."""

    executor: Executor
    store: ReferenceStore
    key: str
    contents: Contents
    manifest: ReferenceManifest

    def learn_anew(self) -> None:
        settings, states = self.contents.settings, {}
        if settings.temporal:
            states[SceneModel.name], samples = self._choose_views(), folds.video_samples(self._schedules())
        else:
            samples = folds.picture_samples(len(self.contents.items), len(settings.poses))
        states = self._learn(states, self._inputs(samples))
        with one_blas_thread():
            for channel in settings.channel_types:
                if rows := states[channel.name].rows:
                    states[channel.name] = ChannelState(rows, channel.fit_parameters(rows))
        self.store.save_channels(self.key, states)
        self.manifest.fusion, self.manifest.appended = None, Appended()
        self.score_held_out()

    def score_held_out(self) -> None:
        """Score the manifest's held-out windows by all channels. The fusion is fitted to them if there is none."""
        manifest, settings = self.manifest, self.contents.settings
        samples = folds.video_samples(self._schedules(), manifest.appended.items) if settings.temporal else None
        windows = self._usable(manifest.held_out)
        peaks = self._peaks(self.key, windows, samples)
        if manifest.fusion is None:
            with one_blas_thread():
                models = channels_of(self.store, self.key)
            units = [sum(one.steps for one in windows) / self._unit_steps, *[peaks.units] * peaks.by_unit.shape[1]]
            tails = fit_tails(models, [[one.peak for one in windows], *peaks.by_unit.T], units)
            if models.scene is None:
                manifest.fusion = PictureFusion.fit(models, tails, bool(windows))
            else:
                faults = np.maximum(peaks.faults, severities_between_views(models.scene))
                manifest.fusion = VideoFusion.fit(models, tails, faults)
        manifest.combined = peaks.fused(windows, manifest.fusion)

    def append(self, first: int, rescored: Collection[int], rate: float) -> bool:
        """Add the items from `first` on at a cost that does not grow with the reference, or return False.

        Learning anew reads much of the reference. So it waits until a share of that is new, or until a new item would
        raise an alarm, and so has more to teach. `rescored` are the items whose held-out peaks have changed.
        """
        manifest, contents, settings = self.manifest, self.contents, self.contents.settings
        before, fusion, earlier = manifest.state, manifest.fusion, manifest.appended
        steps = [contents.member(number).grid[0] for number in range(first, len(contents.items))]
        appended = Appended(earlier.items + len(steps), earlier.steps + sum(steps))
        # Pictures wait only once the channels learn from a sample of them, which so few would hardly enter.
        can_wait = settings.temporal or (first - earlier.items) * len(settings.poses) > folds.MAX_PICTURES
        if not (before and fusion and can_wait and appended.are_few_of(contents.steps)):
            return False

        states, samples = self.store.load_channels(before, settings), None
        if settings.temporal:
            fold = int(states[SceneModel.name].rows["fold"].max()) + (not earlier.items)
            done = contents.steps - sum(steps)
            samples = folds.appended_samples(self._schedules(first), first, fold, done, done - earlier.steps)
            rescored = range(first, len(contents.items))
        windows = self._usable([one for one in manifest.held_out if one.item in rescored])
        peaks = self._peaks(before, windows, samples)
        scored, threshold = peaks.fused(windows, fusion), calibration_of(manifest, settings).threshold(rate) or 0
        is_faulty = isinstance(fusion, VideoFusion) and (peaks.faults > fusion.fault_limits).any()
        if is_faulty or any(one.peak > threshold for one in scored if one.item >= first):
            return False

        self.store.save_channels(self.key, self._learn(states, self._inputs(samples)) if samples else states)
        kept = {one[:2] for one in manifest.held_out} - {one[:2] for one in scored}
        manifest.combined = sorted([one for one in manifest.combined if one[:2] in kept] + scored)
        manifest.appended = appended
        return True

    @property
    def _unit_steps(self) -> float:
        return UNIT_SECONDS / self.contents.settings.step_seconds if self.contents.settings.temporal else 1

    def _usable(self, windows: Sequence[HeldOutScore]) -> list[HeldOutScore]:
        """Those that were held out of the pretrained composition too, if there is one."""
        described = {one.item for one in self.manifest.held_out_pretrained}
        return [one for one in windows if one.item in described or not self.contents.pretrained]

    def _observation(self, item: int) -> Observation:
        member = self.contents.member(item)
        if member.observation is None:
            raise SbcError(f"{self.store.folder}: is damaged: it lacks the observation of {member.item.name}")
        return self.store.observation(member.observation, member.item.size, self.contents.settings)

    def _schedules(self, first: int = 0) -> list[Any]:
        return [self._observation(item).schedule for item in range(first, len(self.contents.items))]

    def _choose_views(self) -> ChannelState:
        """Among the items of the commonest size."""
        by_size = defaultdict(list)
        for observation in map(self._observation, range(len(self.contents.items))):
            by_size[observation.snapshots.shape[1:]].append(observation)
        alike = max(by_size.values(), key=lambda some: sum(one.schedule.steps for one in some))
        chosen = [(alike[item].snapshots, n) for item, n in folds.view_sample([one.schedule for one in alike])]
        call = Call("channels", partial(_choose_views, chosen, self.contents.settings.mirror))
        (scene,) = self.executor.run("Finding the views", 1, [call])
        return ChannelState(*scene)

    def _inputs(self, samples: Sequence[Sample]) -> list[_Input]:
        contents, inputs = self.contents, []
        pretrained = {one.item: np.full((1, 1), one.peak) for one in self.manifest.held_out_pretrained}
        grids = np.repeat(list(contents.grids), list(contents.grids.values()), axis=0)
        usual_grid = tuple(np.quantile(grids[:, 1:], 0.5, axis=0, method="higher").tolist())
        for item, group in groupby(samples, attrgetter("item")):
            own, area = list(group), math.prod(contents.member(item).grid[1:])
            for sample in own:
                if contents.settings.temporal:
                    load: Callable[[], Any] = partial(_load_steps, self._observation(item), sample.steps)
                else:
                    placed = list(contents.placed([item]))[sample.pose]
                    load = partial(_load_picture, self.store, placed, pretrained.get(item), usual_grid)
                inputs.append(_Input(sample, load, area * len(sample.steps), folds.folds_to_hold_out(sample, own)))
        return inputs

    def _map(self, stage: str, function: Callable[..., Any], inputs: Sequence[_Input]) -> Iterator[tuple[Sample, Any]]:
        """Each sample with what `function` gives for its input, in their order."""
        batches = batched_by_weight(inputs, attrgetter("cells"), _TASK_CELLS)
        calls = (Call("channels", partial(_call_on_each, function, batch), len(batch)) for batch in batches)
        results = chain.from_iterable(self.executor.run(stage, len(inputs), calls))
        return zip((one.sample for one in inputs), results, strict=True)

    def _learn(self, states: Mapping[str, ChannelState], inputs: Sequence[_Input]) -> dict[str, ChannelState]:
        """The states with what these inputs add to their folds."""
        scene, types = states.get(SceneModel.name), self.contents.settings.channel_types
        learners: _Learners = [SceneModel, *types] if scene else types
        known = {one.name: states.get(one.name, ChannelState({}, {})) for one in learners}
        by_fold = {name: state.by_fold() for name, state in known.items()}
        learn = partial(_learn_sample, learners, scene and scene._replace(rows={}))
        for sample, learned in self._map("Learning the channels", learn, inputs):
            for learner, rows in zip(learners, learned, strict=True):
                own = by_fold[learner.name]
                own[sample.fold] = learner.merge(own[sample.fold], rows) if sample.fold in own else rows
        return {name: ChannelState.of_folds(by_fold[name], state.parameters) for name, state in known.items()}

    def _peaks(self, key: str, windows: Sequence[HeldOutScore], samples: Sequence[Sample] | None) -> _HeldOutPeaks:
        """Score the samples that overlap the windows by the channels of state `key`. Pictures are their own samples."""
        of_item = defaultdict(list)
        for window in windows:
            of_item[window.item].append(range(window.start, window.start + window.steps))
        if samples is None:
            inputs = self._inputs([Sample(item, range(1), item) for item in of_item])
        else:
            inputs = self._inputs([sample for sample in samples if sample.item in of_item])
            inputs = [one for one in inputs if any(_overlap(own, one.sample.steps) for own in of_item[one.sample.item])]
            inputs = [one for one in inputs if len(one.without) <= samples[-1].fold]  # or no fold would be left
        maps = sum(len(channel.priors) for channel in self.contents.settings.channel_types[1:])
        by_item = {item: np.zeros((self.contents.member(item).grid[0], maps), np.float32) for item in of_item}
        by_unit, worst = [], np.zeros(len(FAULTS), np.float32)
        score = partial(_score_sample, self.store, key)
        for sample, (peaks, faults) in self._map("Calibrating the channels", score, inputs):
            by_item[sample.item][sample.steps.start : sample.steps.stop], worst = peaks, np.maximum(worst, faults)
            units = np.clip(round(len(peaks) / self._unit_steps), 1, len(peaks))
            by_unit += [unit.max(axis=0) for unit in np.array_split(peaks, units)]
        steps = sum(len(one.sample.steps) for one in inputs)
        return _HeldOutPeaks(by_item, np.reshape(by_unit, (-1, maps)), steps / self._unit_steps, worst)


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _load_steps(observation: Observation, steps: range) -> Observation:
    return observation.part(*observation.schedule.needs(steps.start, steps.stop))


def _load_picture(store: ReferenceStore, placed: PlacedSegment, *context: Any) -> Picture:
    return Picture(store.read_cells(placed, 0, 1)[0], *context)


def _choose_views(chosen: Sequence[tuple[Any, int]], mirror: bool) -> ChannelState:
    return SceneModel.choose([snapshots[number] for snapshots, number in chosen], mirror)


@one_blas_thread()  # sums must not depend on the number of threads
def _call_on_each(function: Callable[[_Input], Any], batch: Sequence[_Input]) -> list[Any]:
    return list(map(function, batch))


def _learn_sample(learners: _Learners, scene: ChannelState | None, one: _Input) -> list[Arrays]:
    """Each learner's rows."""
    sample, merged = one.sample, list[Arrays]()
    clips = next(SceneModel(scene).clips(one.load(), [sample.steps], sample.keyframes)) if scene else [one.load()]
    for clip in clips:
        rows = [learner.learn(clip) for learner in learners]
        merged = [l.merge(a, b) for l, a, b in zip(learners, merged, rows, strict=True)] if merged else rows
    return merged


def _score_sample(store: ReferenceStore, key: str, one: _Input) -> tuple[np.ndarray, np.ndarray | float]:
    """The peaks (time steps, maps), and the worst severity of each fault."""
    models = channels_of(store, key).without(one.without)
    if models.scene is None:
        return np.array([[values.max() for values in models.score(one.load())]], np.float32), 0.0
    (maps,) = models.score_video(one.load(), [one.sample.steps])
    return maps.values.max(axis=(2, 3)), maps.faults.max(axis=0)
