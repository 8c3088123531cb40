"""Paths for the few files that people look for by their item's name."""

import posixpath
import re
import unicodedata

from dask_sbc.media.source import Source

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"\\|?*\ud800-\udfff]|^[. ]|[. ]$')
_NAME_BYTES = 180  # of the 255 that file systems allow; the rest is for what a caller adds


def bare_name(source: Source) -> str:
    """An item's name without the ending of its file."""
    return posixpath.splitext(source.name)[0] if source.kind in ("image", "video", "array") else source.name


def safe_path(name: str) -> str:
    """A relative path that is as like the name as every file system allows."""
    parts = [_UNSAFE.sub("_", part).encode()[:_NAME_BYTES].decode(errors="ignore") for part in name.split("/") if part]
    return "/".join(parts) or "_"


def folded(path: str) -> str:
    """Paths that differ only in case or in how accents are encoded are one file on Windows and macOS."""
    return unicodedata.normalize("NFC", path).casefold()
