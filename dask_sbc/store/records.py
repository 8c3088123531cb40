"""What the manifests of several stores hold."""

from typing import Annotated

import msgspec

from dask_sbc.composition.features import DESCRIPTORS
from dask_sbc.composition.features.descriptor import Descriptor
from dask_sbc.detection.channels import CHANNELS
from dask_sbc.media.source import MAX_FRAMES, MAX_PIXELS, Source
from dask_sbc.media.timeline import Pause

Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Frames = Annotated[int, msgspec.Meta(gt=0, le=MAX_FRAMES)]
Side = Annotated[int, msgspec.Meta(gt=0, le=MAX_PIXELS)]
Measure = Annotated[float, msgspec.Meta(ge=1e-9, le=1e12)]
"""A rate or a length of time, by which it is safe to divide."""
Key = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{24}\Z")]
"""What `key_of` gives. Files are named by keys, never by items' names."""


class Settings(msgspec.Struct, frozen=True):
    """The working scale: the shorter side in pixels, frames a second, and the block (t, y, x) in cells.

    `ignore` is a PNG file, white where items are left out. `features` names the descriptor. Stores that lack the
    name were made with the built-in one. With composition as the only one of `channels`, the score is its raw one.
    """

    temporal: bool
    side: Side
    fps: Measure
    mirror: bool
    block: tuple[Positive, Positive, Positive]
    ignore: bytes | None = None
    features: str | None = None
    channels: tuple[str, ...] = CHANNELS[:1]

    def __post_init__(self) -> None:
        if self.features is not None and self.features not in DESCRIPTORS:
            raise ValueError(f"it needs the descriptor {self.features!r}, which this release lacks")
        if self.channels not in (CHANNELS[:1], CHANNELS):
            raise ValueError(f"it needs the channels {', '.join(self.channels)}, which this release lacks")

    @property
    def has_channels(self) -> bool:
        return len(self.channels) > 1

    @property
    def descriptor(self) -> Descriptor:
        return DESCRIPTORS[self.features or built_in_features(self.temporal)]

    @property
    def step_seconds(self) -> float:
        """The length of a time step of cells."""
        return self.descriptor.frames_per_step / self.fps

    def working_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return scaled_size(size, self.side)


class Item(msgspec.Struct, frozen=True, omit_defaults=True):
    """A source as it was found. `digest` recognises its content at another URL.

    It lasts `seconds` with its `pauses`, which its time steps leave out. `loss` says what damage has cost.
    """

    source: Source
    digest: str
    size: tuple[Side, Side]
    frames: Frames
    seconds: Measure
    pauses: tuple[Pause, ...] = ()
    loss: str = ""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def footage_seconds(self) -> float:
        return self.seconds - sum(pause.seconds for pause in self.pauses)


def built_in_features(temporal: bool) -> str:
    return "video" if temporal else "image"


def scaled_size(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The size (y, x) of the same aspect whose shorter side is `side`."""
    return round(size[0] * side / min(size)), round(size[1] * side / min(size))
