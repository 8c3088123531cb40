"""Noticing that a video was cut short. Most such files decode without an error."""

from typing import Any

import av

from dask_sbc.errors import SbcError
from dask_sbc.media.source import filesystem

_SLACK_SECONDS = 0.25
_UNKNOWN_SIZES = (0, 2**32 - 1)
_INDEX_ENTRY_BYTES = 16


def check_whole(container: Any, stream: Any, end: float, period: float, url: str) -> None:
    """Raise if the packets `end` before the time that the header promises. A frame lasts `period` seconds."""
    name, slack = container.format.name, max(_SLACK_SECONDS, 3 * period)
    if name == "avi":
        promised, slack = stream.frames * float(stream.time_base), 1.5 * period
    elif name.startswith("mov"):
        entries = stream.index_entries
        if len(entries) and (last := entries[len(entries) - 1]).pos + last.size > container.size > 0:
            raise SbcError(f"{url}: is cut short: its header lists frames that lie past its end")
        promised = float((stream.duration or 0) * stream.time_base)
    elif name.startswith(("matroska", "flv")):
        promised = (container.duration or 0) / av.time_base
    else:
        return
    if end < promised - slack and not (name == "avi" and _has_all_its_bytes(url)):
        raise SbcError(f"{url}: is cut short: it ends at {end:.2f} s, and its header promises {promised:.2f} s")


def _has_all_its_bytes(url: str) -> bool:
    """Whether an AVI is as long as its RIFF chunks say.

    Its count of frames includes the empty ones that hold the last picture. Written to a pipe, it promises nothing.
    """
    fs, path = filesystem(url)
    size, end = fs.size(path), 0
    while (header := fs.cat_file(path, start=end, end=end + 8) if end < size else b"").startswith(b"RIFF"):
        if (length := int.from_bytes(header[4:], "little")) in _UNKNOWN_SIZES:
            return end == 0
        end += 8 + length
    # An interrupted download may have its full length, and end in zeros.
    return 0 < end <= size and any(fs.cat_file(path, start=end - _INDEX_ENTRY_BYTES, end=end))
