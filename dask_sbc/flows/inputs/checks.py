"""Checks on a call that several flows share."""

from collections.abc import Mapping, Sequence

from dask_sbc.errors import SbcError
from dask_sbc.media.source import Source


def nothing_usable(sources: Sequence[Source], failed: Mapping[str, str]) -> None:
    """Raise if every source has failed."""
    if sources and all(source.name in failed for source in sources):
        first = failed[sources[0].name]
        raise SbcError(first if len(sources) == 1 else f"none of the {len(sources)} sources could be used: {first}")
