"""A digest covers every byte, and the sampled digests of older stores are still recognised."""

import os
import shutil

import numpy as np
import pytest
import zarr

from dask_sbc.media.source import (
    Source,
    StoredContent,
    content_digest,
    holds_content,
    revision_of,
    sampled_digest,
)


def video(path):
    return Source(path.name, "video", str(path), revision_of(str(path)))


@pytest.fixture
def lookalikes(tmp_path):
    """Two files that differ only between the three samples."""
    content = bytearray(4_000_000)
    (tmp_path / "a.avi").write_bytes(content)
    content[1_000_000] = 1
    (tmp_path / "b.avi").write_bytes(content)
    os.utime(tmp_path / "b.avi", (1, 1))
    return tmp_path / "a.avi", tmp_path / "b.avi"


@pytest.mark.parametrize("digest", [content_digest, sampled_digest])
def test_a_stored_video_is_found_after_a_copy_or_move_and_its_lookalike_is_not(lookalikes, tmp_path, digest):
    original, other = lookalikes
    assert sampled_digest(video(original)) == sampled_digest(video(other))
    stored = StoredContent(str(original), video(original).revision, digest(video(original)))
    assert holds_content(video(shutil.copy(original, tmp_path / "copy.avi")), stored)
    assert not holds_content(video(other), stored)
    assert holds_content(video(original.rename(tmp_path / "moved.avi")), stored)
    assert not holds_content(video(other), stored)


def test_the_digest_of_a_folder_covers_every_file_and_no_date(tmp_path):
    digests = []
    for name, value in ("a", 1), ("copy", 1), ("edited", 2):
        store = tmp_path / name
        zarr.create_array(store, data=np.array([1, value] + [1] * 8, np.uint8), chunks=(1,))
        parts = tuple(sorted(map(str, (store / "c").iterdir())))
        sources = Source(name, "array", str(store), name), Source(name, "frames", str(store), name, parts=parts)
        digests.append([content_digest(source) for source in sources])
    for original, copy, edited in zip(*digests, strict=True):
        assert original == copy != edited
