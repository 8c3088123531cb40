"""From the settings that were asked for to those that the footage allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from statistics import median_high

import msgspec

from dask_sbc.composition.features.network import Network
from dask_sbc.config import check_settings, setting
from dask_sbc.detection.channels import CHANNELS
from dask_sbc.detection.events import PICTURE_CHANNELS
from dask_sbc.engine.ignoring import read_mask
from dask_sbc.engine.networks import BUILT_IN, Features
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.media.source import Location, absolute_url
from dask_sbc.media.timeline import frame_rate
from dask_sbc.store.records import Settings, built_in_features


def check_size(size: int | None) -> int:
    return int(setting("size", size))


def check_rate(rate: float | None) -> None:
    setting("false-alarm-rate", rate)


@dataclass(frozen=True)
class FitOptions:
    """The settings that were asked for. None leaves one open. A reference that raises no `alarms` needs no channels."""

    size: int | None = None
    fps: float | None = None
    mirror: bool = False
    ignore: bytes | None = None
    alarms: bool = True
    channels: tuple[str, ...] | None = None
    features: Features | None = None
    turn: int | None = None

    def __post_init__(self) -> None:
        check_settings()
        setting("size", self.size)
        setting("fps", self.fps)
        if self.turn is not None and not (isinstance(self.turn, Integral) and 0 <= self.turn <= 180):
            raise SbcError(f"--turn must be a whole number of degrees from 0 to 180, not {self.turn}")

    @classmethod
    def of(
        cls,
        size: int | None,
        fps: float | None,
        mirror: bool,
        ignore: Location | None,
        features: Location | None = None,
        turn: int | None = None,
    ) -> "FitOptions":
        mask = None if ignore is None else read_mask(absolute_url(ignore))
        return cls(size, fps, mirror, mask, features=None if features is None else Features.named(features), turn=turn)

    def conflicts(self, settings: Settings, caps: tuple[int, float]) -> list[str]:
        """The options that a reference of these settings, fitted under these caps, does not meet."""
        unmet = {
            "--size": self.size not in (None, settings.side, caps[0]),
            "--fps": self.fps not in (None, settings.fps, caps[1]),
            "--mirror": self.mirror and not settings.mirror,
            "--ignore": self.ignore not in (None, settings.ignore),
            "--features": self.features is not None and self.features.name != _network_name(settings),
            "--turn": self.turn not in (None, settings.turn),
        }
        return [option for option, is_unmet in unmet.items() if is_unmet]

    def would_give(self, settings: Settings, caps: tuple[int, float]) -> bool:
        """Whether these very options made a reference of these settings, under these caps."""
        ours = self.caps, self.mirror, self.ignore, self.features.name if self.features else BUILT_IN, self.turn or 0
        return ours == (caps, settings.mirror, settings.ignore, _network_name(settings), settings.turn)

    @property
    def caps(self) -> tuple[int, float]:
        return int(setting("size", self.size)), float(setting("fps", self.fps))

    def record(self) -> dict[str, object]:
        """For a run's record."""
        return {"size": self.caps[0], "fps": self.caps[1], "mirror": self.mirror, "ignore": self.ignore is not None}

    def settings_for(self, probed: Sequence[ProbedSource]) -> Settings:
        """The scale and rate of the median item, within the caps."""
        clips = [f for f in probed if f.probe.frames > 1]
        stills = [f for f in probed if not f.probe.is_clip]
        if clips and stills:
            raise SbcError(
                f"{stills[0].source.name} is an image and {clips[0].source.name} a clip, and a reference holds one "
                "kind; choose with a glob such as '*.mp4', or read folders of images as clips with --frames"
            )
        side = min(setting("size", self.size), median_high(f.probe.side for f in probed))
        cap = float(setting("fps", self.fps))
        rates = [frame_rate(f.probe.times) for f in probed if f.probe.times is not None]
        depth, height, width = setting("block")
        fps = min(cap, median_high(rates or [cap]))
        block, features = (depth, height, width), built_in_features(temporal=not stills)
        channels = (self.channels or (PICTURE_CHANNELS[::2] if stills else CHANNELS)) if self.alarms else CHANNELS[:1]
        if not stills and (self.turn or self._is_pretrained):
            raise SbcError(
                f"{'--turn' if self.turn else '--features'} is for images, and {probed[0].source.name} is a clip"
            )
        turn, shortcuts = int(self.turn or 0), channels == CHANNELS
        return Settings(
            not stills, int(side), fps, bool(self.mirror), block, self.ignore, features, channels, None, turn, shortcuts
        )

    @property
    def _is_pretrained(self) -> bool:
        return self.features is not None and self.features.name != BUILT_IN

    def settings_and_network(self, probed: Sequence[ProbedSource]) -> tuple[Settings, Network | None]:
        """With the pretrained network that was asked for, made for pictures of the median aspect."""
        settings = self.settings_for(probed)
        if self.features is None or not self._is_pretrained:
            return settings, None
        sizes = sorted((one.probe.size for one in probed), key=lambda size: size[0] / size[1])
        record, network = self.features.network_for(settings.working_size(sizes[len(sizes) // 2]))
        return msgspec.structs.replace(settings, channels=PICTURE_CHANNELS, network=record), network


def _network_name(settings: Settings) -> str:
    return settings.network.name if settings.network else BUILT_IN
