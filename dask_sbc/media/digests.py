"""Hashes of sources' content, to recognise a moved source and to tell apart files of equal size and time."""

import hashlib

import numpy as np

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.listing import digest_of
from dask_sbc.media.source import Source, filesystem

_SAMPLE_BYTES = 2**18


def content_digest(source: Source) -> str:
    """A hash of a source's content.

    An image or .npy file is read whole, and a video in samples. For a folder, its revision and samples of three of its
    files are hashed.
    """
    if source.kind in ("memory", "volume"):  # these are named by their content
        return source.revision
    fs, path = filesystem(source.url)
    with blaming(source.url, "be read", OSError):
        if source.kind == "video":
            return _sampled(source.url)
        if fs.isfile(path):
            with fs.open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:24]
        files = source.parts or [source.url + name.removeprefix(path) for name in sorted(fs.find(path))]
        if not files:
            raise SbcError(f"{source.url}: cannot be read: no such file")
        return digest_of([source.revision, *(_sampled(files[len(files) * share // 4]) for share in (0, 2, 3))])


def _sampled(url: str) -> str:
    """A hash of a file's size, start, middle and end. In compressed video, any edit changes these."""
    fs, path = filesystem(url)
    size = fs.size(path)
    starts = range(0, size, _SAMPLE_BYTES) if size <= 3 * _SAMPLE_BYTES else (0, size // 2, size - _SAMPLE_BYTES)
    parts = [fs.cat_file(path, start=at, end=min(size, at + _SAMPLE_BYTES)) for at in starts]
    return hashlib.sha256(b"".join([str(size).encode(), *parts])).hexdigest()[:24]


def array_digest(frames: np.ndarray) -> str:
    """Recognises the values of an array in memory."""
    digest = hashlib.sha256(f"{frames.shape} {frames.dtype}".encode())
    for frame in frames:
        digest.update(np.ascontiguousarray(frame).data)
    return digest.hexdigest()
