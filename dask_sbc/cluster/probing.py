"""Probing sources on the workers, and telling whether a file has changed since."""

import logging
from collections.abc import Iterable, Iterator
from operator import attrgetter

from dask_sbc.batching import up_to
from dask_sbc.cluster.run import Run
from dask_sbc.cluster.tasks import each, map_items
from dask_sbc.engine.sources import Fail, ProbedSource, probe
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import Source, revision_of

logger = logging.getLogger(__name__)
DEFERRED = "%s: is still being written, and is left for the next run"
_IMAGES_PER_PROBE = 64


def probe_all(run: Run, sources: Iterable[Source], fail: Fail) -> Iterator[ProbedSource]:
    """Read the sources' headers on the workers, lazily and in no fixed order, and log what they warn of."""
    logged: set[str | None] = {None}
    for source, probed in map_items(
        run.client,
        each("probe", _probe),
        sources,
        batches=up_to(_IMAGES_PER_PROBE, lambda source: _IMAGES_PER_PROBE if source.kind == "video" else 1),
        blame=attrgetter("url"),
        on_error=fail,
    ):
        if probed.probe.warning not in logged:  # once, however many sources share it
            logged.add(probed.probe.warning)
            logger.warning("%s: %s", source.name, probed.probe.warning)
        if probed.probe.loss:
            logger.warning("%s: %s", source.name, probed.probe.loss)
        yield probed


def _probe(source: Source) -> ProbedSource | SbcError:
    return attempt(probe, source)


def changed_while_read(source: Source) -> bool:
    """Whether a video has changed since it was listed, as when a recorder writes in bursts. If so, log it."""
    if changed := source.kind == "video" and has_changed(source.url, source.revision):
        logger.info(DEFERRED, source.url)
    return changed


def has_changed(url: str, revision: str) -> bool:
    """Whether a file has another revision now. A deleted file has not changed: what was read of it is still valid."""
    present = attempt(revision_of, url)
    return not isinstance(present, SbcError) and present != revision
