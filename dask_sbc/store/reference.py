"""A fitted reference: which state it is in, and the threshold that its held-out scores give."""

import logging
import math
from datetime import timedelta
from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple

import msgspec

from dask_sbc.config import LOWEST_RATE, setting
from dask_sbc.detection.calibration import Calibration, HeldOutScore
from dask_sbc.detection.fusion import Fusion, VideoFusion
from dask_sbc.detection.sensitivity import Sensitivity
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import MAX_FRAMES
from dask_sbc.media.timeline import source_seconds
from dask_sbc.store.contents import Contents, ReferenceState
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import items_table
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.records import Count, Key, Settings

logger = logging.getLogger(__name__)


class AcceptedRecord(NamedTuple):
    """The key of an accepted event's excerpt, and the names of the channels that it raised.

    `known_items` is how many items the reference had before it could learn the event, or 0 if that is not known.
    `parts` are the ids of its parts in later files, and `traits` its peaks in each of `fusion.TRAITS`, if known. Those
    and a picture's peaks are in the bits of the `fusion` of that time.
    """

    key: Key
    causes: tuple[str, ...]
    known_items: Count = 0
    fusion: Fusion | None = None
    parts: tuple[str, ...] = ()
    traits: tuple[float, ...] = ()


class AlarmModel(NamedTuple):
    """The inputs of scoring that are not in a reference's state: the fusion of its channels, and accepted events."""

    fusion: Fusion | None = None
    accepted: tuple[AcceptedRecord, ...] = ()


class ReferenceManifest(WithFailures, msgspec.Struct):
    """A reference's present state, and its calibration.

    Attributes
    ----------
    unsettled
        The sources that were still being written, and that a later fit is to take.
    caps, learned_items
        The --size and --fps that it was fitted under, and how many items its model was learned from.
    held_out, held_out_pretrained
        The raw peaks of the composition, and of the pretrained one.
    combined
        With several channels, the held-out scores under the `fusion`.
    accepted
        The record of each accepted event, by its id. That of a part in a later file has a second word.
    appended
        How many pictures were added since the channels were learned.
    max_size
        The bound on a camera's bytes, with None for the default and 0 for no bound.
    name_time
        The latest --name-time and --time-zone of a fit. They also date what is added or scored without them.
    rare, sensitivity, empty_share
        A camera's held-out moments with the highest scores, the scores of test objects, and its share of empty minutes.
    """

    KIND: ClassVar[str] = "reference"
    FORMAT_VERSION: ClassVar[int] = 3

    state: Key | None = None
    unsettled: list[str] = []
    caps: tuple[int, float] = (0, 0.0)
    learned_items: Count = 0
    false_alarm_rate: Annotated[float, msgspec.Meta(ge=LOWEST_RATE, lt=1)] | None = None
    held_out: list[HeldOutScore] = []
    held_out_pretrained: list[HeldOutScore] = []
    fusion: Fusion | None = None
    combined: list[HeldOutScore] = []
    accepted: dict[str, AcceptedRecord] = {}
    appended: Count = 0
    max_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    name_time: tuple[str, str | None] | None = None
    rare: list[HeldOutScore] = []
    sensitivity: Sensitivity | None = None
    empty_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0

    @property
    def alarms(self) -> AlarmModel:
        return AlarmModel(self.fusion, tuple(sorted(self.accepted.values())))

    @property
    def accepted_ids(self) -> list[str]:
        return sorted(name for name in self.accepted if " " not in name)

    def __post_init__(self) -> None:
        if not all(0 < one.steps <= MAX_FRAMES and math.isfinite(one.peak) for one in self.held_out + self.combined):
            raise ValueError("a held-out window has no length or no score")
        if self.fusion and not all(tail.scale > 0 and tail.share > 0 for tail in self.fusion.tails):
            raise ValueError("a channel's tail does not fall")


def is_of_video(folder: Folder) -> bool | None:
    """Whether the reference in this folder is of video, or None if no fitted one can be read there."""
    fitted = attempt(FittedReference.read, folder)
    return None if isinstance(fitted, SbcError) else fitted.contents.settings.temporal


def calibration_of(manifest: ReferenceManifest, settings: Settings) -> Calibration:
    windows = manifest.combined if settings.has_channels else manifest.held_out
    tails = len(manifest.fusion.tails) if manifest.fusion else 0
    return Calibration(windows, settings.step_seconds if settings.temporal else None, tails, manifest.empty_share)


class RareMoment(NamedTuple):
    """A picture of the reference, or the seconds from `start` to `end` of a video, with its held-out score."""

    item: str
    score: float
    start: float | None = None
    end: float | None = None

    @property
    def place(self) -> str:
        return self.item if self.start is None else f"{self.item} at {timedelta(seconds=round(self.start))}"

    def __str__(self) -> str:
        return f"{self.place} ({self.score:.0f})"


class FittedReference(NamedTuple):
    """A reference in the state that it had when it was read."""

    state: ReferenceState
    contents: Contents
    manifest: ReferenceManifest

    @classmethod
    def read(cls, folder: Folder) -> "FittedReference":
        manifest = read_manifest(folder, ReferenceManifest)
        if manifest.state is None:
            raise SbcError(f"{folder}: its fit did not finish; run the fit again")
        state = ReferenceState(folder, manifest.state)
        contents = state.read()
        settings, fusion = contents.settings, manifest.fusion
        fused = fusion.channels if fusion else settings.channels[:1]
        if fused != settings.channels or isinstance(fusion, VideoFusion) != settings.is_observed:
            raise SbcError(f"{folder}: is damaged: its tails do not fit its channels")
        return cls(state, contents, manifest)

    @property
    def false_alarm_rate(self) -> float:
        return float(setting("false-alarm-rate", self.manifest.false_alarm_rate))

    @property
    def calibration(self) -> Calibration:
        return calibration_of(self.manifest, self.contents.settings)

    def threshold(self, rate: float | None = None) -> float | None:
        return self.calibration.threshold(rate or self.false_alarm_rate)

    def rare_moments(self) -> list[RareMoment]:
        """The pictures or the moments of video that stand out from the rest of the reference, the highest first."""
        found, threshold, step = [], self.threshold() or math.inf, self.contents.settings.step_seconds
        for one in self.calibration.outliers() or [one for one in self.manifest.rare if one.peak > threshold]:
            item = self.contents.items[one.item]
            start = float(source_seconds(one.start * step, item.pauses))
            end = float(source_seconds((one.start + one.steps) * step, item.pauses, is_end=True))
            seconds = (start, min(end, item.seconds)) if item.frames > 1 else ()
            found.append(RareMoment(item.name, one.peak, *seconds))
        return found

    def catches(self, threshold: float | None = None) -> tuple[list[list[float]], str] | None:
        """The `Sensitivity.smallest` objects at this threshold or the camera's own, and a sentence on them."""
        threshold, sensitivity = threshold or self.threshold(), self.manifest.sensitivity
        return (sensitivity.smallest(threshold), sensitivity.summary(threshold)) if sensitivity and threshold else None

    def blind_share(self) -> float:
        """`Sensitivity.blind_share` at the camera's threshold, or 0 if no test object was planted."""
        threshold, sensitivity = self.threshold(), self.manifest.sensitivity
        return sensitivity.blind_share(threshold) if sensitivity and threshold else 0

    def warn_if_too_small(self, rate: float | None = None) -> None:
        if shortfall := self.calibration.shortfall(rate or self.false_alarm_rate):
            logger.warning("%s: %s", self.state.folder, shortfall)


class Reference:
    """What `fit` returns. It stays in this `state` when the store is appended to.

    `items` lists the names that it holds, and `failed` gives the cause for each source that was left out.
    `threshold` is the score above which items are flagged, or None if nothing could be held out. `outliers` gives
    the score of each picture that stands out from the others, or of each video's rarest moment. `accepted` lists the
    ids of the events that were accepted as normal.
    """

    def __init__(self, fitted: FittedReference) -> None:
        self._fitted = fitted
        self.url, self.state = fitted.state.folder.url, fitted.state.key
        self.failed = dict(fitted.manifest.failed)
        self.false_alarm_rate, self.threshold = fitted.false_alarm_rate, fitted.threshold()
        self.accepted, rare = fitted.manifest.accepted_ids, fitted.rare_moments()
        self.outliers = {name: max(one.score for one in rare if one.item == name) for name, *_ in rare}

    @cached_property
    def items(self) -> list[str]:
        return self._fitted.contents.names()

    def __repr__(self) -> str:
        return f"<Reference of {len(self._fitted.contents.items)} items at {self.url}>"

    def _repr_html_(self) -> str:
        threshold = "no threshold" if self.threshold is None else f"threshold {self.threshold:.2f} bits"
        return items_table(f"{repr(self)[1:-1]}, {threshold}", self._fitted.contents.items, self.failed)


def fitted_of(reference: Reference) -> FittedReference:
    """The package's own view of a reference. It is no attribute, since users would come to rely on it."""
    return reference._fitted
