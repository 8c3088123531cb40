"""Images and arrays of every type become the same RGB frames, under the right names."""

import os

import numpy as np
import pytest
from PIL import ExifTags, Image

from dask_sbc import SbcError
from dask_sbc.flows.footage import Excerpt, probe
from dask_sbc.media.listing import MEDIA_SUFFIXES, list_entries, media_source
from dask_sbc.media.source import Hints
from tests import synthetic

PICTURE = synthetic.image(0, 10, 14)
GREY = PICTURE[..., 0]


def read(path, **hints):
    (entry,) = list_entries(str(path), None, MEDIA_SUFFIXES)
    footage = probe(media_source(entry, Hints(**hints)))
    frames = np.stack(list(Excerpt.of(footage, np.arange(footage.probe.frames), footage.probe.size).read()))
    return frames / np.iinfo(frames.dtype).max


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("grey.png", GREY),
        ("deep.png", GREY * np.uint16(257)),
        ("deep.tif", GREY * np.uint16(257)),
        ("deep.pgm", GREY * np.uint16(257)),
        ("float.tif", GREY / np.float32(255)),
        ("opaque.png", np.dstack([GREY, GREY, GREY, np.full_like(GREY, 255)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pixel_types(tmp_path, name, pixels):
    frames = read(synthetic.write_image(tmp_path / name, pixels))
    np.testing.assert_allclose(frames, [np.dstack([GREY] * 3) / 255], atol=1e-4)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_a_turned_photograph_is_shown_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PICTURE).save(tmp_path / f"turned.{suffix}", exif=exif, lossless=True, quality=100, subsampling=0)
    np.testing.assert_allclose(read(tmp_path / f"turned.{suffix}"), [np.rot90(PICTURE, -1) / 255], atol=0.03)


@pytest.mark.parametrize(
    ("array", "hints"),
    [
        (PICTURE / 255, {}),
        (PICTURE[None], {}),
        (PICTURE.astype(np.int64), {}),
        ((PICTURE * np.uint16(257)).astype(">u2"), {}),
        (PICTURE.transpose(2, 0, 1), {"axes": "cyx"}),
        (PICTURE * 2.0 - 10, {"value_range": (-10, 500)}),
    ],
)
def test_arrays(tmp_path, array, hints):
    np.save(tmp_path / "array.npy", array)
    np.testing.assert_allclose(read(tmp_path / "array.npy", **hints), [PICTURE / 255], atol=1e-4)


@pytest.mark.parametrize(
    "array",
    [np.full((8, 8), np.nan), np.full((8, 8), 900.0), np.zeros(8), np.zeros((0, 8)), np.full((8, 8), "a")],
)
def test_arrays_that_hold_no_picture_are_refused(tmp_path, array):
    np.save(tmp_path / "array.npy", array)
    with pytest.raises(SbcError, match=r"array\.npy: "):
        read(tmp_path / "array.npy")


def test_names_are_paths_below_the_folder_the_globs_fixed_part_or_the_root(tmp_path):
    for name in "set/good/10.png", "set/good/2.png", "set/bad/2.PNG", "set/.hidden/1.png":
        synthetic.write_image(tmp_path / name, PICTURE)
    (tmp_path / "set/notes.txt").touch()
    (tmp_path / "set/good/loop").symlink_to(tmp_path / "set")

    def names(pattern, root=None):
        return [entry.name for entry in list_entries(str(tmp_path / pattern), root, MEDIA_SUFFIXES)]

    assert names("set") == ["bad/2.PNG", "good/2.png", "good/10.png"]
    assert names("set/g*/2.png") == ["good/2.png"]
    assert names("set/good/2.png") == ["2.png"]
    assert names("set/good/2.png", str(tmp_path)) == ["set/good/2.png"]


@pytest.mark.parametrize("suffix", ["png", "gif", "tif", "npy"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_cut_anywhere_is_read_or_refused_by_name(tmp_path, suffix):
    path, frames = tmp_path / f"cut.{suffix}", synthetic.clip(0, 2, 2, 3)
    if suffix == "npy":
        np.save(path, frames)
    else:
        Image.fromarray(frames[0]).save(path, save_all=True, append_images=[Image.fromarray(frames[1])], duration=40)
    whole, refusals = path.read_bytes(), []
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        try:
            read(path)
        except SbcError as error:
            refusals.append(str(error))
    assert refusals
    assert all(path.name in refusal for refusal in refusals)


@pytest.mark.parametrize("damage", ["archive", "header"])
def test_a_false_npy_file_is_refused(tmp_path, damage):
    path = tmp_path / "false.npy"
    with path.open("wb") as file:
        (np.savez if damage == "archive" else np.save)(file, PICTURE)
    path.write_bytes(path.read_bytes().replace(b"}", b" "))
    with pytest.raises(SbcError, match=r"false\.npy: cannot be read"):
        read(path)


def test_a_links_revision_follows_its_target(tmp_path):
    target = synthetic.write_image(tmp_path / "target.png", PICTURE)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/link.png").symlink_to(target)
    (before,) = list_entries(str(tmp_path / "links"), None, MEDIA_SUFFIXES)
    os.utime(target, (0, 0))
    (after,) = list_entries(str(tmp_path / "links"), None, MEDIA_SUFFIXES)
    assert before.revision != after.revision
