"""Learning the channels of a reference of pictures, and calibrating them. No source is read again for this."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.detection.base import Arrays, ChannelState, Picture, concatenate
from dask_sbc.detection.calibration import HeldOutScore
from dask_sbc.detection.channels import ChannelType
from dask_sbc.detection.folds import MAX_PICTURES, Sample, picture_samples
from dask_sbc.detection.fusion import PictureFusion
from dask_sbc.detection.tails import ExponentialTail
from dask_sbc.engine.executor import Call, Executor
from dask_sbc.engine.holdout import hold_out
from dask_sbc.engine.loading import channels_of
from dask_sbc.process_state import one_blas_thread
from dask_sbc.store.contents import Contents, PlacedSegment
from dask_sbc.store.reference import ReferenceManifest, calibration_of
from dask_sbc.store.reference_arrays import ReferenceStore

_TASK_CELLS = 500_000
_RELEARN_SHARE = 1 / 48
"""The channels are learned again once this share of the pictures is new."""


def calibrate(
    executor: Executor,
    store: ReferenceStore,
    key: str,
    contents: Contents,
    manifest: ReferenceManifest,
    first_item: int | None,
    rate: float,
) -> None:
    """Score enough held-out items of the state `key` for the false-alarm `rate`, and record them in the manifest.

    The items from `first_item` on are new, and the manifest still names the state without them. None means no new item.
    """
    earlier = {*manifest.held_out, *manifest.held_out_pretrained}
    manifest.held_out = hold_out(executor, store, key, contents, manifest.held_out, first_item, rate)
    known, manifest.held_out_pretrained = manifest.held_out_pretrained, []
    if pretrained := contents.pretrained:
        described = store.read_state(pretrained)
        manifest.held_out_pretrained = hold_out(executor, store, pretrained, described, known, first_item, rate)

    fit = _PictureFit(executor, store, key, contents, manifest)
    if not contents.settings.has_channels:
        manifest.fusion, manifest.combined, manifest.appended = None, [], 0
    elif first_item is None:
        fit.score_held_out()
    else:
        rescored = {window.item for window in {*manifest.held_out, *manifest.held_out_pretrained} - earlier}
        if not (first_item and fit.append(first_item, rescored, rate)):
            fit.learn_anew()


@dataclass
class _PictureFit:
    """The steps that fit the channels of the state `key`. They store its channels, and change the manifest."""

    executor: Executor
    store: ReferenceStore
    key: str
    contents: Contents
    manifest: ReferenceManifest

    def learn_anew(self) -> None:
        types, states = self.contents.settings.channel_types, {}
        samples = picture_samples(len(self.contents.items), len(self.contents.settings.poses))
        learned = list(self._map("Learning the channels", partial(_learn, types), samples))
        with one_blas_thread():
            for channel, parts in zip(types, zip(*learned, strict=True), strict=True):
                rows = concatenate(parts)
                states[channel.name] = ChannelState(rows, rows and channel.fit_parameters(rows))
        self.store.save_channels(self.key, states)
        self.manifest.fusion, self.manifest.appended = None, 0
        self.score_held_out()

    def score_held_out(self) -> None:
        """Score the manifest's held-out pictures by all channels. The fusion is fitted to them if there is none."""
        manifest = self.manifest
        windows, peaks = self._peaks(self.key, manifest.held_out)
        if manifest.fusion is None:
            with one_blas_thread():
                models = channels_of(self.store, self.key)
            tails = list(map(ExponentialTail.fit, peaks.T, models.priors))
            manifest.fusion = PictureFusion.fit(models, tails, bool(windows))
        manifest.combined = self._fused(windows, peaks)

    def append(self, first: int, rescored: Collection[int], rate: float) -> bool:
        """Keep the channels as they are for the items from `first` on, or return False if they must be learned anew.

        Learning reads much of the reference. So it waits until a share of that is new, or until a new item would be
        flagged. `rescored` are the items whose held-out peaks have changed.
        """
        manifest, settings, count = self.manifest, self.contents.settings, len(self.contents.items)
        appended = manifest.appended + count - first
        # Beyond MAX_PICTURES the channels learn from a sample, which a few new pictures would hardly change.
        can_wait = (count - appended) * len(settings.poses) > MAX_PICTURES and appended < _RELEARN_SHARE * count
        if not (manifest.state and manifest.fusion and can_wait):
            return False
        scored = self._fused(*self._peaks(manifest.state, [one for one in manifest.held_out if one.item in rescored]))
        threshold = calibration_of(manifest, settings).threshold(rate) or 0
        if any(one.peak > threshold for one in scored if one.item >= first):
            return False
        self.store.save_channels(self.key, self.store.load_channels(manifest.state))
        kept = {one.item for one in manifest.held_out} - {one.item for one in scored}
        manifest.combined = sorted([one for one in manifest.combined if one.item in kept] + scored)
        manifest.appended = appended
        return True

    def _peaks(self, key: str, windows: Sequence[HeldOutScore]) -> tuple[list[HeldOutScore], np.ndarray]:
        """The windows that every composition has held out, and their peaks (n, maps) in the channels of state `key`."""
        described = {one.item for one in self.manifest.held_out_pretrained}
        windows = [one for one in windows if one.item in described or not self.contents.pretrained]
        samples = [Sample(one.item, range(1), one.item) for one in windows]
        found = self._map("Calibrating the channels", partial(_score, self.store, key), samples)
        maps = sum(len(channel.priors) for channel in self.contents.settings.channel_types)
        return windows, np.reshape([[one.peak, *own] for one, own in zip(windows, found, strict=True)], (-1, maps))

    def _fused(self, windows: Sequence[HeldOutScore], peaks: np.ndarray) -> list[HeldOutScore]:
        fusion = self.manifest.fusion
        assert isinstance(fusion, PictureFusion)
        return [one._replace(peak=fusion.score(own)) for one, own in zip(windows, peaks, strict=True)]

    def _map(self, stage: str, function: Callable[[Picture, int], Any], samples: Sequence[Sample]) -> Iterator[Any]:
        """What `function` gives for each sample's picture and fold, in their order. Twins share a fold."""
        contents = self.contents
        pretrained = {one.item: np.full((1, 1), one.peak) for one in self.manifest.held_out_pretrained}
        grids = np.repeat(list(contents.grids), list(contents.grids.values()), axis=0)
        usual_grid = tuple(np.quantile(grids[:, 1:], 0.5, axis=0, method="higher").tolist())
        inputs = (
            (list(contents.placed([item]))[pose], pretrained.get(item), min([item, *contents.twins(item)]))
            for item, _, _, pose in samples
        )
        batches = batched_by_weight(inputs, lambda one: one[0].segment.cells, _TASK_CELLS)
        calls = (Call("channels", _each, function, self.store, usual_grid, one, work=len(one)) for one in batches)
        return chain.from_iterable(self.executor.run(stage, len(samples), calls))


@one_blas_thread()  # sums must not depend on the number of threads
def _each(
    function: Callable[[Picture, int], Any],
    store: ReferenceStore,
    usual_grid: Any,
    batch: Sequence[tuple[PlacedSegment, np.ndarray | None, int]],
) -> list[Any]:
    return [
        function(Picture(store.read_cells(placed, 0, 1)[0], pretrained, usual_grid), fold)
        for placed, pretrained, fold in batch
    ]


def _learn(types: Sequence[ChannelType], picture: Picture, fold: int) -> list[Arrays]:
    return [channel.in_fold(channel.learn(picture), fold) for channel in types]


def _score(store: ReferenceStore, key: str, picture: Picture, fold: int) -> list[float]:
    return [float(np.float32(values.max())) for values in channels_of(store, key).without((fold,)).score(picture)]
