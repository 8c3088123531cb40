"""File stability: detecting files that are still being written, so that they are left for the next run."""

import logging
import time
from collections.abc import Sequence

from dask_sbc.config import setting
from dask_sbc.errors import SbcError
from dask_sbc.media.listing import Entry, revision_of
from dask_sbc.media.source import Source

logger = logging.getLogger(__name__)
_LONGEST_WAIT = 5.0


def unsettled(entries: Sequence[Entry]) -> set[str]:
    """The URLs of files that were modified within the last `sbc.settle`.

    If that time is short, wait for it to pass and return only the files that changed meanwhile.
    """
    settle, now = setting("settle"), time.time()
    fresh = [entry for entry in entries if entry.modified is not None and abs(now - entry.modified) < settle]
    if fresh and settle <= _LONGEST_WAIT:
        time.sleep(min(settle, max(entry.modified or 0 for entry in fresh) + settle - now))
        fresh = [entry for entry in fresh if _has_changed(entry.url, entry.revision)]
    for entry in fresh:
        _leave(entry.url)
    return {entry.url for entry in fresh}


def changed_while_read(source: Source) -> bool:
    """Whether a video has changed since it was listed, as when a recorder writes in bursts. If so, log it."""
    if changed := source.kind == "video" and _has_changed(source.url, source.revision):
        _leave(source.url)
    return changed


def _has_changed(url: str, revision: str) -> bool:
    try:
        return revision_of(url) != revision
    except SbcError:  # it has gone; whatever was read of it stands
        return False


def _leave(url: str) -> None:
    logger.info("%s: is still being written, and is left for the next run", url)
