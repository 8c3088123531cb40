"""A fitted reference: which state it is in, and the threshold that its held-out scores give."""

import logging
import math
from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple

import msgspec

from dask_sbc.config import LOWEST_RATE, setting
from dask_sbc.detection.balance import Balance
from dask_sbc.detection.calibration import Calibration, HeldOut
from dask_sbc.detection.channels import CHANNELS
from dask_sbc.detection.faults import FAULTS
from dask_sbc.detection.lessons import Later
from dask_sbc.detection.surprise import Scales
from dask_sbc.errors import SbcError
from dask_sbc.media.source import MAX_FRAMES
from dask_sbc.store.contents import Contents
from dask_sbc.store.display import items_table
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.records import Count, Key, Settings
from dask_sbc.store.state import State

logger = logging.getLogger(__name__)


class Alarms(NamedTuple):
    """What decides scores beside a reference's state: how its channels are weighed, and its accepted excerpts' keys."""

    weighing: Scales | Balance | None = None
    accepted: tuple[str, ...] = ()


class ReferenceManifest(WithFailures, msgspec.Struct):
    """`held_out` has the composition's raw peaks, and `held_out_pretrained` those of a pretrained channel.

    With several channels, `combined` has the same windows' scores, under the `scales` of video or the `balance` of
    pictures. `unsettled` names the sources that were still being written, and that a later fit is to take.
    `accepted` has the key of the excerpt for each id of an accepted event. `later` counts the last items, which were
    added without learning the other channels anew.
    """

    KIND: ClassVar[str] = "reference"
    FORMAT_VERSION: ClassVar[int] = 2

    state: Key | None = None
    unsettled: list[str] = []
    caps: tuple[int, float] = (0, 0.0)
    learned_items: Count = 0
    held_out: list[HeldOut] = []
    false_alarm_rate: Annotated[float, msgspec.Meta(ge=LOWEST_RATE, lt=1)] | None = None
    scales: Scales | None = None
    combined: list[HeldOut] = []
    balance: Balance | None = None
    held_out_pretrained: list[HeldOut] = []
    accepted: dict[str, Key] = {}
    later: Later = Later()

    @property
    def alarms(self) -> Alarms:
        return Alarms(self.scales or self.balance, tuple(sorted(self.accepted.values())))

    def __post_init__(self) -> None:
        if not all(
            0 < window.steps <= MAX_FRAMES and math.isfinite(window.peak) for window in self.held_out + self.combined
        ):
            raise ValueError("a held-out window has no length or no score")
        if self.balance is not None and not all(spread.slope > 0 for spread in self.balance.spreads):
            raise ValueError("a channel has no slope")
        if self.scales is not None:
            tails, limits = self.scales
            if (len(tails), len(limits)) != (len(CHANNELS), len(FAULTS)) or not all(tail.per_bit > 0 for tail in tails):
                raise ValueError("its scales do not fit its channels")


def calibration_of(manifest: ReferenceManifest, settings: Settings) -> Calibration:
    windows = manifest.combined if settings.has_channels else manifest.held_out
    return Calibration(windows, settings.step_seconds if settings.temporal else None, settings.has_channels)


class Snapshot(NamedTuple):
    """A reference in the state that it had when it was read."""

    state: State
    contents: Contents
    manifest: ReferenceManifest

    @classmethod
    def read(cls, folder: Folder) -> "Snapshot":
        manifest = read_manifest(folder, ReferenceManifest)
        if manifest.state is None:
            raise SbcError(f"{folder}: its fit did not finish; run the fit again")
        state = State(folder, manifest.state)
        contents = state.read()
        if contents.settings.has_channels != bool(manifest.scales if contents.settings.temporal else manifest.balance):
            raise SbcError(f"{folder}: is damaged: its scales do not fit its channels")
        return cls(state, contents, manifest)

    @property
    def false_alarm_rate(self) -> float:
        return float(setting("false-alarm-rate", self.manifest.false_alarm_rate))

    @property
    def calibration(self) -> Calibration:
        return calibration_of(self.manifest, self.contents.settings)

    def threshold(self, rate: float | None = None) -> float | None:
        return self.calibration.threshold(rate or self.false_alarm_rate)

    def outliers(self) -> dict[str, float]:
        """The held-out score of each picture that stands out from the rest of the reference, the highest first."""
        return {self.contents.items[window.item].name: window.peak for window in self.calibration.outliers()}

    def warn_if_too_small(self, rate: float | None = None) -> None:
        if shortfall := self.calibration.shortfall(rate or self.false_alarm_rate):
            logger.warning("%s: %s", self.state.folder, shortfall)


class Reference:
    """What `fit` returns. It stays in this `state` when the store is appended to.

    `items` lists the names that it holds, and `failed` gives the cause for each source that was left out.
    `threshold` is the score above which items are flagged, or None if nothing could be held out. `outliers` gives
    the score of each picture that stands out from the others, and may be a defect. `accepted` lists the ids of
    the events that were accepted as normal.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.url, self.state = snapshot.state.folder.url, snapshot.state.key
        self.failed = dict(snapshot.manifest.failed)
        self.false_alarm_rate, self.threshold = snapshot.false_alarm_rate, snapshot.threshold()
        self.outliers, self.accepted = snapshot.outliers(), sorted(snapshot.manifest.accepted)

    @cached_property
    def items(self) -> list[str]:
        return self._snapshot.contents.names()

    def __repr__(self) -> str:
        return f"<Reference of {len(self._snapshot.contents.items)} items at {self.url}>"

    def _repr_html_(self) -> str:
        threshold = "no threshold" if self.threshold is None else f"threshold {self.threshold:.2f} bits"
        return items_table(f"{repr(self)[1:-1]}, {threshold}", self._snapshot.contents.items, self.failed)


def snapshot_of(reference: Reference) -> Snapshot:
    """What the package works with. It is no attribute, since users would come to rely on it."""
    return reference._snapshot
