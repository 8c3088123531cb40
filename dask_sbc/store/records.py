"""The records that several stores share: items, settings, and the bounded types of their fields."""

import math
from typing import Annotated, NamedTuple

import msgspec

from dask_sbc.composition.features import DESCRIPTORS
from dask_sbc.composition.features.descriptor import Descriptor
from dask_sbc.composition.features.network import FEWEST_DIMENSIONS, NetworkDescriptor
from dask_sbc.composition.features.video import VideoDescriptor
from dask_sbc.detection.channels import ChannelType, channel_types
from dask_sbc.detection.events import MOVEMENT
from dask_sbc.detection.faults import FAULTS
from dask_sbc.errors import SbcError
from dask_sbc.media.source import MAX_FRAMES, MAX_PIXELS, Probe, Source, StoredContent, has_grown_from
from dask_sbc.media.timeline import Pause

Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Frames = Annotated[int, msgspec.Meta(gt=0, le=MAX_FRAMES)]
Side = Annotated[int, msgspec.Meta(gt=0, le=MAX_PIXELS)]
Measure = Annotated[float, msgspec.Meta(ge=1e-9, le=1e12)]
"""A rate or a length of time, by which it is safe to divide."""
Key = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{24}\Z")]
"""What `key_of` gives. Files are named by keys, never by items' names."""


class NetworkRecord(NamedTuple):
    """A pretrained network that is stored under `key`. Pictures are brought to `size` (y, x) for it.

    `extent` and `dimensions` are those of its `NetworkDescriptor`.
    """

    name: str
    key: Key
    size: tuple[Side, Side]
    stride: Positive
    extent: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    dimensions: Positive = FEWEST_DIMENSIONS


PRETRAINED = "pretrained"
SHORTEST_STEP = 2  # frames
FULL_RANGE = 0.0, 65535.0
_TURN_STEP, _FINE_TURN_STEP = 10, 5


class Settings(msgspec.Struct, frozen=True):
    """How a reference and its queries are described and searched.

    Attributes
    ----------
    temporal, side, fps, step_frames
        Whether it is video, and the working scale: the shorter side in pixels, frames a second, and frames a time step.
    mirror, turn
        Whether pieces may come from mirror images, and from pictures turned by up to so many degrees either way.
    block
        The cells (t, y, x) that are searched together.
    features, channels
        The names of the descriptor and of the channels. With the composition alone, the score is its raw one.
    ignore
        A PNG file, white where items are left out.
    value_range
        The --value-range with which the reference was read. If it has 16 bits, that is FULL_RANGE by default.
    """

    temporal: bool
    side: Side
    fps: Measure
    mirror: bool
    block: tuple[Positive, Positive, Positive]
    features: str
    channels: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    ignore: bytes | None = None
    network: NetworkRecord | None = None
    turn: Annotated[int, msgspec.Meta(ge=0, le=180)] = 0
    step_frames: Annotated[int, msgspec.Meta(ge=SHORTEST_STEP, le=MAX_FRAMES)] = SHORTEST_STEP
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.features not in DESCRIPTORS and not (self.network and self.features == PRETRAINED):
            raise ValueError(f"it needs the descriptor {self.features!r}, which this release lacks")

    @property
    def has_channels(self) -> bool:
        return len(self.channels) > 1

    @property
    def channel_types(self) -> list[ChannelType]:
        return channel_types(self.channels, self.temporal)

    @property
    def causes(self) -> tuple[str, ...]:
        """The names that the numbers in a map of causes stand for. Empty if composition is the only channel."""
        of_video = (*FAULTS, MOVEMENT.name) if self.temporal else ()
        return (*self.channels, *of_video) if self.has_channels else ()

    @property
    def is_observed(self) -> bool:
        """Whether it is video whose other channels need an observation of each item."""
        return self.temporal and self.has_channels

    @property
    def pretrained(self) -> "Settings":
        """The settings of the pretrained channel, which is a second composition, on a network's features."""
        return msgspec.structs.replace(self, features=PRETRAINED, channels=self.channels[:1])

    @property
    def poses(self) -> list[tuple[bool, int]]:
        """(mirrored, degrees) for each pose in which an item is indexed. The unchanged pose is first."""
        steps = math.ceil(self.turn / (_TURN_STEP if self.turn > 4 * _FINE_TURN_STEP else _FINE_TURN_STEP))
        turns = sorted({round(self.turn * n / (steps or 1)) for n in range(-steps, steps + 1)} - {-180}, key=abs)
        return [(mirrored, turn) for turn in turns for mirrored in (False, True)[: 1 + self.mirror]]

    @property
    def descriptor(self) -> Descriptor:
        if self.network and self.features == PRETRAINED:
            return NetworkDescriptor(self.network.stride, self.network.extent, self.network.dimensions)
        return VideoDescriptor(self.step_frames) if self.features == "video" else DESCRIPTORS[self.features]

    @property
    def step_seconds(self) -> float:
        """The length of a time step of cells."""
        return self.descriptor.frames_per_step / self.fps

    def check_range(self, source: Source, probe: Probe, label: str) -> None:
        """Refuse an item that would be read with another contrast than the reference was."""
        if self.value_range and self.value_range != FULL_RANGE and probe.lacks_range:
            option = "--value-range {:g} {:g}".format(*self.value_range)
            advice = "ingest it with that" if source.kind == "volume" else "give that here too"
            raise SbcError(f"{label}: has 16 bits, and the reference was fitted with {option}; {advice}")
        if self.value_range == FULL_RANGE and source.hints.value_range not in (None, FULL_RANGE):
            raise SbcError(f"{label}: has a --value-range, and the reference was read in all 16 bits; fit with it too")

    def working_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return self.network.size if self.network and self.features == PRETRAINED else scaled_size(size, self.side)


class Item(msgspec.Struct, frozen=True, omit_defaults=True):
    """A source with the metadata that was read from it. `digest` is a hash of its content.

    An item from an older store may have a `sampled_digest` as its `digest`. Newer items hold that in `sampled`.
    `seconds` includes its `pauses`, and its time steps do not. `loss` describes the frames lost to damage.
    `tail` is a hash of a video's last bytes, which it keeps in their place if it grows.
    """

    source: Source
    digest: str
    size: tuple[Side, Side]
    frames: Frames
    seconds: Measure
    pauses: tuple[Pause, ...] = ()
    loss: str = ""
    sampled: str = ""
    tail: str = ""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def digests(self) -> tuple[str, str]:
        """The keys under which a store may list this content."""
        return self.digest, self.sampled

    @property
    def content(self) -> StoredContent:
        return StoredContent(self.source.url, self.source.revision, self.digest)

    @property
    def footage_seconds(self) -> float:
        return self.seconds - sum(pause.seconds for pause in self.pauses)

    def is_start_of(self, source: Source) -> bool:
        """Whether a source is this video with more appended."""
        return has_grown_from(source, self.source.revision, self.tail)


def built_in_features(temporal: bool) -> str:
    return "video" if temporal else "image"


def scaled_size(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The size (y, x) of the same aspect whose shorter side is `side`."""
    return round(size[0] * side / min(size)), round(size[1] * side / min(size))
