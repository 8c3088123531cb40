"""What the manifests of several stores hold."""

from typing import Annotated

import msgspec

from dask_sbc.composition.library import descriptor_for
from dask_sbc.media.source import Source

Positive = Annotated[int, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True):
    """The working scale: the shorter side in pixels, frames a second, and the block (t, y, x) in cells.

    `ignore` is a PNG file, white where items are left out.
    """

    temporal: bool
    side: Positive
    fps: Annotated[float, msgspec.Meta(gt=0)]
    mirror: bool
    block: tuple[Positive, Positive, Positive]
    ignore: bytes | None = None

    @property
    def step_seconds(self) -> float:
        """The length of a time step of cells."""
        return descriptor_for(self.temporal).frames_per_step / self.fps

    def working_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return scaled_size(size, self.side)


class Item(msgspec.Struct, frozen=True):
    """A source as it was found. `digest` recognises its content at another URL."""

    source: Source
    digest: str
    size: tuple[Positive, Positive]
    frames: Positive
    seconds: float

    @property
    def name(self) -> str:
        return self.source.name


def scaled_size(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The size (y, x) of the same aspect whose shorter side is `side`."""
    return round(size[0] * side / min(size)), round(size[1] * side / min(size))
