"""Checks on a call that several flows share."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from dask_sbc.composition.descriptors import CELL
from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.media.source import Source


def check_size(size: int) -> int:
    if not isinstance(size, Integral) or size < CELL:
        raise SbcError(f"--size must be a whole number of at least {CELL} pixels, not {size}")
    return int(size)


def check_rate(rate: float | None) -> None:
    if not 0 < setting("false-alarm-rate", rate) < 1:
        raise SbcError(f"--false-alarm-rate must lie between 0 and 1, such as 0.02 for 2%, not {rate}")


def nothing_usable(sources: Sequence[Source], failed: Mapping[str, str]) -> None:
    """Raise if every source has failed."""
    if sources and all(source.name in failed for source in sources):
        first = failed[sources[0].name]
        raise SbcError(first if len(sources) == 1 else f"none of the {len(sources)} sources could be used: {first}")
