"""Giving scored items the start times in their names. It reads no source."""

import logging
from collections.abc import Sequence

from dask_sbc.errors import counted
from dask_sbc.media.source import Source
from dask_sbc.media.start_times import NameTime
from dask_sbc.store.results_manifest import ResultsManifest

logger = logging.getLogger(__name__)


def date_by_name(manifest: ResultsManifest, sources: Sequence[Source], pattern: NameTime) -> None:
    """A name wins over the metadata, which recorders often stamp when they close the file."""
    undated = []
    for name in (source.name for source in sources if source.name in manifest.scored):
        if (time := pattern.read(name)) is None:
            undated.append(name)
        elif time != manifest.scored[name].start_time:
            manifest.set_start_time(name, time)
    if undated:
        logger.warning("--name-time gives no clear time for %s, such as %s", counted(len(undated), "name"), undated[0])
