"""Running a reference's channels, and fusing their maps into one irregularity with a cause for each cell."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dask_sbc.detection.base import Channel, ChannelState
from dask_sbc.detection.channels import ChannelType, channel_types
from dask_sbc.detection.channels.appearance import Appearance
from dask_sbc.detection.channels.speed import Speed
from dask_sbc.detection.faults import FaultDetector, tolerating_other_scenes
from dask_sbc.detection.observation import Observation, sites_to_cells
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.schedule import TRACKED_FPS
from dask_sbc.detection.tails import ExponentialTail, TailPrior
from dask_sbc.imaging.filters import dilate, rounded_bits, soft_floor
from dask_sbc.imaging.resampling import resize, resize_nearest

VERSION = 10
"""Part of each result's key, for what the channels share: observation, registration, faults and fusion."""
FAULT_BITS = 100.0
TRAITS = Speed.name, Appearance.name
"""The channels that tell one passing thing from another, wherever and whenever it passes."""
_FADE_BITS, _IDLE_BITS = 3.0, 5.0
_FAULT_MARGIN = 1.5
_ALONE = 0.4
"""Adding a channel widens the sum's spread by this share. A defect that only the composition sees must not suffer."""
_SURE = 3.0
"""The excess, in scales of its tail, from which a channel of pictures is named whatever the later ones say."""


class VideoMaps(NamedTuple):
    """The raw `values` (t, maps, y, x) of the channels after the composition, in sites.

    `active` (t, y, x) says where anything may be happening, `moving` where something surely passes, and `speeds`
    how fast it travels. `faults` and `faults_nearby` (t, FAULTS) are severities.
    """

    values: np.ndarray
    active: np.ndarray
    moving: np.ndarray
    speeds: np.ndarray
    faults: np.ndarray
    faults_nearby: np.ndarray


class ChannelModels(NamedTuple):
    """A reference's channels as they were learned, the composition first, and for video its scene."""

    channels: list[Channel[Any]]
    scene: SceneModel | None

    @classmethod
    def of(
        cls,
        types: Sequence[ChannelType],
        states: Mapping[str, ChannelState],
        accepted: Sequence[tuple[np.ndarray, np.ndarray]] = (),
    ) -> "ChannelModels":
        scene = SceneModel(states[SceneModel.name], accepted) if SceneModel.name in states else None
        return cls([one(states.get(one.name, ChannelState({}, {}))) for one in types], scene)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    @property
    def priors(self) -> list[TailPrior]:
        """That of each map."""
        return [prior for channel in self.channels for prior in channel.priors]

    def first_map(self, name: str) -> int:
        """The position of a channel's first map among all."""
        return [channel.name for channel in self.channels for _ in channel.priors].index(name)

    def without(self, folds: tuple[int, ...]) -> "ChannelModels":
        return ChannelModels([one.without(folds) for one in self.channels], self.scene and self.scene.without(folds))

    def score(self, clip: Any) -> list[np.ndarray]:
        """The maps of the channels after the composition."""
        return [values for channel in self.channels[1:] for values in channel.score(clip)]

    def score_video(self, observation: Observation, runs: Sequence[range]) -> Iterator[VideoMaps]:
        """The maps of each of some consecutive runs of time steps. They are large, so runs should be short.

        Runs that are whole periods at rest share their `values`, as long as one snapshot stands for them.
        """
        assert self.scene is not None
        detector_of, held = lru_cache(2)(partial(FaultDetector, scene=self.scene)), None
        for clips in self.scene.clips(observation, runs):
            parts = []
            for clip in clips:
                if not (is_at_rest := clip.is_at_rest) or held != (clip.frames, len(clip.steps)):
                    maps, held = self._maps_of(clip), (clip.frames, len(clip.steps)) if is_at_rest else None
                parts.append((*maps, *detector_of(clip.frames).during(clip.steps)))
            yield VideoMaps(*(map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]))

    def _maps_of(self, clip: VideoClip) -> tuple[Any, ...]:
        """The fields of `VideoMaps` before the faults."""
        shape, active = clip.velocities[:, 0].shape, clip.velocities.any(axis=1)
        values = np.stack([np.broadcast_to(one, shape) for one in self.score(clip)], axis=1, dtype=np.float32)
        passing = np.float32(1) if clip.view is None else clip.from_view(clip.passing)
        # Leaves and changes of light also differ from the background, but do not travel.
        is_untracked = clip.frames.schedule.fps < TRACKED_FPS and clip.view is not None
        return values, active | (passing > 0), (active | is_untracked) & (passing > 0.5), Speed.pooled(clip)


class VideoScores(NamedTuple):
    """For each cell (t, y, x), the highest surprise of any fault or channel but the composition, and its cause.

    The composition counts in full where `active`, and not at all in the time steps that are `muted`.
    `traits` (t, TRAITS, y, x) has the surprise of those channels, also where another's is higher. `speeds` are
    in shorter sides of the picture a second.
    """

    surprise: np.ndarray
    causes: np.ndarray
    active: np.ndarray
    moving: np.ndarray
    muted: np.ndarray
    traits: np.ndarray
    speeds: np.ndarray

    def during(self, rows: slice) -> "VideoScores":
        return VideoScores(*(values[rows] for values in self))


class PictureScores(NamedTuple):
    """The raw maps (y, x) of the channels after the composition, each on its own grid, and the `ignored` cells."""

    maps: list[np.ndarray]
    ignored: np.ndarray | None


ChannelScores = VideoScores | PictureScores


def _owners(channels: Iterable[Any]) -> np.ndarray:
    """The number of the channel that each map belongs to."""
    return np.array([number for number, channel in enumerate(channels) for _ in channel.priors], np.uint8)


class NormalFaults(NamedTuple):
    """The worst `severities` of FAULTS that are routine in a reference, and whether pictures of other scenes are."""

    severities: np.ndarray
    has_other_scenes: bool


class VideoFusion(msgspec.Struct, frozen=True, tag="video"):
    """A cell's score is the highest surprise of any map, in bits.

    There is one of `tails` for each map of the `channels`. `fault_limits` are the severities beyond which each of
    FAULTS is one for this camera. `gains` are its `restless.area_gains`, unless they are all 1.
    If it `may_see_other_scenes`, as in a pan or routine fog, those count only as small shifts.
    """

    channels: tuple[str, ...]
    tails: tuple[ExponentialTail, ...]
    fault_limits: tuple[float, float, float, float]
    gains: tuple[tuple[tuple[float, ...], ...], ...] = ()
    may_see_other_scenes: bool = True

    @classmethod
    def fit(
        cls, models: ChannelModels, tails: Sequence[ExponentialTail], faults: NormalFaults, gains: np.ndarray
    ) -> "VideoFusion":
        limits = np.maximum(1.0, _FAULT_MARGIN * faults.severities).tolist()
        damping = tuple(tuple(map(tuple, one)) for one in gains.tolist()) if gains.min() < 1 else ()
        return cls(models.names, tuple(tails), tuple(limits), damping, faults.has_other_scenes)

    def are_faults(self, severities: np.ndarray) -> np.ndarray:
        """Which severities (..., FAULTS) are beyond what is normal for this camera."""
        return (tolerating_other_scenes(severities) if self.may_see_other_scenes else severities) > self.fault_limits

    def damped(self, maps: np.ndarray) -> np.ndarray:
        """The raw maps (..., 2, y, x) of `Appearance` under the gains."""
        return maps * resize_nearest(np.array(self.gains, np.float32), maps.shape[-2:]) if self.gains else maps

    def surprise(self, values: np.ndarray) -> np.ndarray:
        """That of raw values (n, maps), the composition's included."""
        return self._surprise(values.T, slice(None)).T

    def converted(self, bits: Any, earlier: "VideoFusion", channel: str) -> Any:
        """Convert an `earlier` fusion's scores in a channel to this one's, by the tails of its first map."""
        if earlier.channels != self.channels or channel not in self.channels:
            return bits
        first = _owners(channel_types(self.channels, True)).searchsorted(self.channels.index(channel))
        return self.tails[first].surprise(np.vectorize(earlier.tails[first].value, otypes=[np.float32])(bits))

    def prepare(
        self, runs: Iterable[VideoMaps], cells: Sequence[int], ignored: np.ndarray | None
    ) -> Iterator[tuple[VideoScores, bool]]:
        """Fuse all but the composition, on a grid of `cells` (y, x). Also whether each run repeats the one before."""
        values, faults = None, np.zeros(0, np.bool_)
        for maps in runs:
            before, faults = faults, self.are_faults(np.array([maps.faults, maps.faults_nearby]))
            if not (repeats := maps.values is values and np.array_equal(faults, before)):
                values, scores = maps.values, self._fused(maps, faults[0], faults[1], cells, ignored)
            yield scores, repeats

    def _fused(
        self, maps: VideoMaps, faults: np.ndarray, nearby: np.ndarray, cells: Sequence[int], ignored: np.ndarray | None
    ) -> VideoScores:
        """A fault hides all else, also just around it."""
        values, owners = maps.values, _owners(channel_types(self.channels, True))
        own = np.count_nonzero(owners == 0)  # the composition's maps
        if self.gains:
            values, is_damped = values.copy(), owners[own:] == self.channels.index(Appearance.name)
            values[:, is_damped] = self.damped(values[:, is_damped])
        values = sites_to_cells(values, cells)
        surprise, causes = np.zeros_like(values[:, 0]), np.ones(values[:, 0].shape, np.uint8)
        # Few cells have any surprise, and only those are worked out.
        quiet = np.array(list(map(ExponentialTail.value, self.tails, self._min_bits))[own:], np.float32)
        t, y, x = np.nonzero((values > quiet[:, None, None].clip(0)).any(axis=1))
        bits = self._surprise(values[t, :, y, x].T, slice(own, None)).T
        surprise[t, y, x], causes[t, y, x] = bits.max(axis=1), owners[own + bits.argmax(axis=1)]
        traits = np.zeros((len(values), len(TRAITS), *cells), np.float32)
        for number, name in enumerate(TRAITS):
            traits[t, number, y, x] = bits[:, np.take(self.channels, owners[own:]) == name].max(axis=1, initial=0)
        muted = np.asarray(nearby.any(axis=1))
        surprise[muted] = 0
        for step in np.flatnonzero(faults.any(axis=1)):
            surprise[step], causes[step] = FAULT_BITS, len(self.channels) + faults[step].argmax()
        moving = sites_to_cells(maps.moving, cells) & ~muted[:, None, None]
        if ignored is not None:
            surprise[:, ignored], moving[:, ignored] = 0, False
        active, speeds = dilate(sites_to_cells(maps.active, cells), 2), sites_to_cells(maps.speeds, cells)
        return VideoScores(surprise, causes, active, moving, muted, traits, speeds)

    def combine(self, composition: Any, others: Any, is_counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The irregularity (t, y, x) and its causes, from the composition's maps and the `VideoScores`."""
        bits = self._surprise(composition, slice(len(composition))).max(axis=0)
        # Where nothing happens, it is only the light that is new to the composition.
        bits = np.where(others.active, bits, np.minimum(bits, np.float32(_IDLE_BITS)))
        bits *= ~others.muted[:, None, None] & is_counted
        causes = np.where(bits > others.surprise, np.uint8(0), others.causes)
        return rounded_bits(np.maximum(bits, others.surprise)), causes

    @property
    def _min_bits(self) -> list[float]:
        return [prior.min_bits for channel in channel_types(self.channels, True) for prior in channel.priors]

    def _surprise(self, values: Any, maps: slice) -> np.ndarray:
        """Of the raw values of some maps. What is commonplace fades to 0, and the first map orders ordinary frames."""
        found = []
        for raw, tail, start in zip(values, self.tails[maps], self._min_bits[maps], strict=True):
            bits = tail.surprise(raw)
            faded = np.minimum(bits, (bits - start) * (1 + start / _FADE_BITS)).clip(0) * (raw > 0)
            found.append(faded if start else soft_floor(bits, 1))
        return np.array(found, np.float32)


class PictureFusion(msgspec.Struct, frozen=True, tag="pictures"):
    """A picture's score is a weighted sum of the peaks of each channel's first map, in the composition's bits.

    Each peak is scaled by its tail. A channel's further maps can only raise that sum, each on its own. There is one of
    `tails` for each map of the `channels`, and one of `weights` for each channel.
    """

    channels: tuple[str, ...]
    tails: tuple[ExponentialTail, ...]
    weights: tuple[float, ...]

    @classmethod
    def fit(cls, models: ChannelModels, tails: Sequence[ExponentialTail], has_peaks: bool) -> "PictureFusion":
        """Without held-out peaks nothing tells how far a part may lie from its like, so only appearance counts."""
        fitted, weights, weighed = iter(tails), [], []
        for channel in models.channels:
            weight, own = channel.weigh(list(islice(fitted, len(channel.priors))))
            counts = has_peaks or channel.is_appearance
            weights.append(weight * counts)
            weighed += own if counts else [tail._replace(scale=1e12) for tail in own]
        return cls(models.names, tuple(weighed), tuple(one / max(weights) for one in weights))

    def score(self, peaks: np.ndarray) -> float:
        """The score of a picture, from the peak of each map."""
        return round(self._candidates(peaks).max() * 64) / 64

    def combine(self, composition: Any, others: Any, is_counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The irregularity (1, y, x), whose peak is the score, and its causes, from the `PictureScores`."""
        raw, (owners, firsts, gains) = [composition := composition[0], *others.maps], self._gains()
        candidates = self._candidates(np.array([values.max() for values in raw], np.float64))
        counted = np.ones(composition.shape, np.bool_) if others.ignored is None else ~others.ignored
        maps = np.stack([resize(values, composition.shape) for values in raw]) * counted
        # The map of a channel of little weight would only blur that of a defect. The composition's is the sharpest.
        weights = np.array(self.weights)
        shares = np.square(np.minimum(1, weights / weights[0])) / np.maximum(weights, weights[0])
        mixed = np.tensordot(gains * shares, maps[firsts], 1) + 1e-3 * counted
        mixed *= min(1, max(candidates[0], 1e-3) / mixed.max())  # or its flanks would rise above the score
        irregularity = mixed + (candidates[0] - mixed.max()) * (mixed / mixed.max()) ** 8
        if best := candidates.argmax():
            # A further map says how much. Its channel's second map and the sum say where.
            focus = maps[firsts[owners[best]] + 1] * (mixed + self.tails[0].scale) + 1e-3 * counted
            irregularity = np.maximum(irregularity, candidates[best] * (focus / focus.max()) ** 4)
        # What looks new is also new to its place, so the earlier channel is named wherever it is sure by itself.
        excess = [np.minimum(tail.excess(values), _SURE) for tail, values in zip(self.tails, maps, strict=True)]
        return rounded_bits(irregularity).astype(np.float32)[None], owners[np.argmax(excess, axis=0)][None]

    def converted(self, bits: np.ndarray, earlier: "PictureFusion") -> np.ndarray:
        """About the most that an `earlier` fusion's scores would be in this one, whichever map has raised them."""
        rise = (bits - earlier._usual) / earlier.tails[0].scale
        pairs = zip(earlier.tails, self.tails, strict=False)
        excess = np.max([now.excess(then.level + then.scale * rise) for then, now in pairs], axis=0)
        return np.asarray(self._usual + self.tails[0].scale * excess)

    @property
    def _usual(self) -> float:
        """The score where each channel lies at its tail's level."""
        _, firsts, gains = self._gains()
        return float(gains @ [self.tails[first].level for first in firsts])

    def _gains(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each map's channel, each channel's first map, and that map's factor in the sum."""
        channels = channel_types(self.channels, False)
        firsts = np.searchsorted(owners := _owners(channels), range(len(channels)))
        weights = np.array(self.weights) / sum(channel.is_appearance for channel in channels)
        return owners, firsts, weights * self.tails[0].scale / [self.tails[first].scale for first in firsts]

    def _candidates(self, peaks: np.ndarray) -> np.ndarray:
        """For each map, the score that it gives on its own. The first is the sum, and other first maps give none."""
        (_, firsts, gains), usual = self._gains(), self._usual
        is_appearance = np.array([channel.is_appearance for channel in channel_types(self.channels, False)])
        excess = np.array(list(map(ExponentialTail.excess, self.tails, peaks)))
        scores = usual + self.tails[0].scale * excess / is_appearance.sum()  # as the gains of the sum are divided
        added = np.dot(self.weights, ~is_appearance)
        alone = gains[0] * (1 + _ALONE * added) * (peaks[0] - self.tails[0].level)
        scores[firsts] = -np.inf
        scores[0] = max(gains @ peaks[firsts], (usual + alone) * (alone > 0))
        return np.asarray(scores)


Fusion = VideoFusion | PictureFusion
