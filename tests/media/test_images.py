"""Images and arrays of every type become the same RGB frames, under the right names."""

import os
import struct
import zlib

import av
import numcodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import zarr
from PIL import ExifTags, Image, ImageOps

from dask_sbc import SbcError
from dask_sbc.engine.sources import FrameSelection
from dask_sbc.media.listing import MEDIA_SUFFIXES, list_entries
from tests.support import synthetic
from tests.support.reading import footage_at, read

PICTURE = synthetic.image(0, 10, 14)
GREY = PICTURE[..., 0]
DEEP = np.random.default_rng(0).integers(2**16, size=(10, 14, 3), dtype=np.uint16)
CLIP = synthetic.clip(0, 5, 10, 14)


def write_deep(path, pixels, **options):
    """Pillow cannot write 16-bit colour."""
    encoder = av.CodecContext.create(path.suffix[1:], "w")
    encoder.height, encoder.width, encoder.options = *pixels.shape[:2], options
    encoder.pix_fmt = {3: "rgb48", 4: "rgba64"}[pixels.shape[2]] + ("le" if path.suffix == ".tiff" else "be")
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(pixels, encoder.pix_fmt)) + encoder.encode(None)
    path.write_bytes(bytes(packet))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("grey.png", GREY),
        ("deep.png", GREY * np.uint16(257)),
        ("deep.tif", GREY * np.uint16(257)),
        ("big-endian.tif", (GREY * np.uint16(257) ^ 1).astype(">u2")),
        ("deep.pgm", GREY * np.uint16(257)),
        ("float.tif", GREY / np.float32(255)),
        ("opaque.png", np.dstack([GREY, GREY, GREY, np.full_like(GREY, 255)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pixel_types(tmp_path, name, pixels):
    frames = read(synthetic.write_image(tmp_path / name, pixels))
    np.testing.assert_allclose(frames, [np.dstack([GREY] * 3) / 255], atol=1e-4)


@pytest.mark.parametrize(("mode", "name"), [("P", "a.png"), ("P", "a.gif"), ("1", "a.bmp"), ("CMYK", "a.tif")])
def test_colour_modes(tmp_path, mode, name):
    image = Image.fromarray(PICTURE).convert(mode)
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), [np.asarray(image.convert("RGB")) / 255])


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    "pixels",
    [GREY / np.float32(255), GREY.astype(np.int32), (GREY ^ 128).view(np.int8), DEEP[..., 0].view(np.int16)],
    ids=lambda pixels: pixels.dtype.name,
)
def test_a_tiff_of_signed_values_reads_as_its_array_does(tmp_path, pixels, order, compression):
    pages = np.stack([pixels, pixels[::-1]])
    tifffile.imwrite(tmp_path / "a.tif", pages, byteorder=order, compression=compression, photometric="minisblack")
    np.save(tmp_path / "a.npy", pages)
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), read(tmp_path / "a.npy"))


DEEP_WRITERS = {
    "a.png": write_deep,
    "a.ppm": write_deep,
    "lzw.tiff": lambda path, pixels: write_deep(path, pixels, compression_algo="lzw"),
    "opaque.png": lambda path, pixels: write_deep(
        path, np.pad(pixels, [(0, 0), (0, 0), (0, 1)], constant_values=65535)
    ),
    "big-endian.tif": lambda path, pixels: tifffile.imwrite(path, pixels, byteorder=">"),
    "tiles.tif": lambda path, pixels: tifffile.imwrite(path, pixels, tile=(16, 16), compression="zlib"),
    "planes.tif": lambda path, pixels: tifffile.imwrite(path, pixels.transpose(2, 0, 1), photometric="rgb"),
    "turned.tif": lambda path, pixels: tifffile.imwrite(path, np.rot90(pixels), extratags=[(274, "H", 1, 6)]),
    "a.npy": np.save,
}


@pytest.mark.parametrize("name", DEEP_WRITERS)
def test_sixteen_bit_colour_keeps_every_bit_and_twelve_bits_are_not_stretched_unasked(tmp_path, name):
    DEEP_WRITERS[name](path := tmp_path / name, DEEP)
    np.testing.assert_array_equal(read(path), [DEEP / 65535])
    assert footage_at(path).probe.warning is None

    DEEP_WRITERS[name](path, DEEP >> 4)
    np.testing.assert_array_equal(read(path), [(DEEP >> 4) / 65535])
    np.testing.assert_allclose(read(path, value_range=(0, 4095)), [(DEEP >> 4) / 4095], atol=1e-5)
    assert name == "opaque.png" or "--value-range" in footage_at(path).probe.warning


@pytest.mark.parametrize("pages", [CLIP, CLIP[..., 0] * np.uint16(200), CLIP * np.uint16(200)], ids=lambda a: a.ndim)
def test_the_pages_of_a_tiff_are_a_clip(tmp_path, pages):
    tifffile.imwrite(tmp_path / "stack.tif", pages)
    np.save(tmp_path / "twin.npy", pages)
    np.testing.assert_array_equal(read(tmp_path / "stack.tif"), read(tmp_path / "twin.npy"))


def test_a_deep_tiff_in_which_white_is_zero(tmp_path):
    tifffile.imwrite(tmp_path / "scan.tif", 65535 - DEEP[..., 0], photometric="miniswhite")
    np.testing.assert_array_equal(read(tmp_path / "scan.tif")[0, ..., 0], DEEP[..., 0] / 65535)


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_a_turned_photograph_is_shown_upright(tmp_path, suffix, tag):
    image = Image.fromarray(PICTURE)
    (exif := image.getexif())[ExifTags.Base.Orientation] = tag
    image.save(tmp_path / f"turned.{suffix}", exif=exif, lossless=True, quality=100, subsampling=0)
    upright = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_allclose(read(tmp_path / f"turned.{suffix}"), [upright / 255], atol=0.03)


@pytest.mark.parametrize("first", [0, 1])
def test_frames_of_mixed_depths_and_sizes_come_in_order_and_like_the_first(tmp_path, first):
    levels = np.arange(12) * 20
    for number, level in enumerate(levels):
        flat = np.full((10, 14) if number % 3 == 0 else (20, 28), level, np.uint8)
        synthetic.write_image(tmp_path / f"f{number}.png", flat * np.uint16(257) if number % 2 == first else flat)
    expected = np.broadcast_to(levels[:, None, None, None] / 255, (12, 10, 14, 3))
    np.testing.assert_allclose(read(tmp_path, frames=True), expected)

    synthetic.write_image(tmp_path / "logo.png", GREY.T)
    with pytest.raises(SbcError, match=r"logo\.png: .* another shape"):
        read(tmp_path, frames=True)


def test_a_tiled_heic_is_read_whole(tmp_path):
    picture = synthetic.image(0, 128, 192)
    pillow_heif.from_pillow(Image.fromarray(picture)).save(tmp_path / "a.heic", quality=95, chroma=444, tile_size=64)
    assert b"grid" in (tmp_path / "a.heic").read_bytes()
    assert np.abs(read(tmp_path / "a.heic")[0] - picture / 255).mean() < 0.02


def test_a_file_without_a_suffix_is_known_by_its_content(tmp_path):
    for twin in synthetic.write_image(tmp_path / "a.jpg", PICTURE), synthetic.write_video(tmp_path / "b.mp4", CLIP):
        twin.with_suffix("").write_bytes(twin.read_bytes())
        np.testing.assert_array_equal(read(twin.with_suffix("")), read(twin))


@pytest.mark.parametrize(
    ("array", "hints"),
    [
        (PICTURE / 255, {}),
        (PICTURE[None], {}),
        (PICTURE.astype(np.int64), {}),
        ((PICTURE * np.uint16(257)).astype(">u2"), {}),
        (PICTURE.transpose(2, 0, 1), {"axes": "cyx"}),
        (PICTURE.transpose(2, 0, 1)[None, :, None], {}),
        (PICTURE.T[None], {"axes": "cxy"}),
        (PICTURE * 2.0 - 10, {"value_range": (-10, 500)}),
    ],
)
def test_arrays(tmp_path, array, hints):
    np.save(tmp_path / "array.npy", array)
    np.testing.assert_allclose(read(tmp_path / "array.npy", **hints), [PICTURE / 255], atol=1e-4)


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (CLIP, {"zarr_format": 2}),
        (CLIP, {"chunks": (1, 5, 7, 3), "shards": (2, 10, 14, 3)}),
        ((CLIP * np.uint16(257) ^ 1).astype(">u2"), {"zarr_format": 2, "order": "F"}),
        (CLIP / np.float32(255), {}),
        (CLIP.transpose(0, 3, 1, 2)[:, :, None], {}),
        (CLIP.transpose(3, 0, 1, 2)[None], {"dimension_names": list("tczyx")}),
        (CLIP.T, {"zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": ["band", "x", "y", "time"]}}),
    ],
)
def test_zarr_arrays_of_other_tools(tmp_path, array, options):
    zarr.create_array(tmp_path / "a [1].zarr", data=array, **options)
    np.testing.assert_allclose(read(tmp_path / "a [1].zarr"), CLIP / 255, atol=1e-4)


@pytest.mark.parametrize("version", [2, 3])
def test_an_ome_pyramid_is_one_item_at_its_finest_level(tmp_path, version):
    pyramid = {"multiscales": [{"axes": [{"name": a} for a in "cyx"], "datasets": [{"path": "0"}, {"path": "1"}]}]}
    group = zarr.create_group(tmp_path, zarr_format=version, attributes=pyramid if version == 2 else {"ome": pyramid})
    for level in 0, 1:
        group.create_array(str(level), data=(PICTURE > 128).transpose(2, 0, 1)[:, :: level + 1, :: level + 1])
    (tmp_path / "notes.txt").touch()
    np.testing.assert_array_equal(read(tmp_path), [PICTURE > 128])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (10**6, 10**6), "chunks": (10, 10)}, "pixels a frame"),
        ({"shape": (10**12, 8, 8), "chunks": (1, 8, 8)}, "frames is past"),
        ({"shape": (8, 8), "chunks": (10**6, 10**6)}, "a chunk of"),
        ({"shape": (8, 8), "dtype": str, "zarr_format": 2, "compressors": numcodecs.Pickle()}, "holds pickles"),
    ],
)
def test_what_a_tiny_zarr_array_declares_is_refused_unread(tmp_path, options, cause):
    zarr.create_array(tmp_path, **{"dtype": "u1"} | options)
    with pytest.raises(SbcError, match=cause):
        footage_at(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 100_000], ids=["our limit", "Pillow's limit"])
def test_an_outsized_image_is_refused_by_its_header(tmp_path, side):
    data = (path := synthetic.write_image(tmp_path / "huge.png", GREY)).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(SbcError, match=r"huge\.png: .*past the limit of 150,000,000 pixels"):
        footage_at(path)


@pytest.mark.parametrize(
    "array",
    [np.full((8, 8), np.nan), np.full((8, 8), 900.0), np.zeros(8), np.zeros((0, 8)), np.full((8, 8), "a")],
)
def test_arrays_that_hold_no_picture_are_refused(tmp_path, array):
    np.save(tmp_path / "array.npy", array)
    with pytest.raises(SbcError, match=r"array\.npy: "):
        read(tmp_path / "array.npy")


def test_names_are_paths_below_the_folder_the_globs_fixed_part_or_the_root(tmp_path):
    for name in "set/good/10.png", "set/good/2.png", "set/bad/2.PNG", "set/.hidden/1.png", "old [1]/a/b.png":
        synthetic.write_image(tmp_path / name, PICTURE)
    (tmp_path / "set/notes.txt").touch()
    (tmp_path / "set/good/loop").symlink_to(tmp_path / "set")

    def names(pattern, root=None):
        return [entry.name for entry in list_entries(str(tmp_path / pattern), root, MEDIA_SUFFIXES)]

    assert names("set") == ["bad/2.PNG", "good/2.png", "good/10.png"]
    assert names("set/g*/2.png") == ["good/2.png"]
    assert names("set/*/*.png") == ["good/10.png", "good/2.png"]
    assert names("old [1]") == names("old [1]/*/*.png") == ["a/b.png"]
    assert names("set/good/2.png") == ["2.png"]
    assert names("set/good/2.png", str(tmp_path)) == ["set/good/2.png"]


@pytest.mark.parametrize("suffix", ["png", "gif", "tif", "npy"])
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


@pytest.mark.parametrize(("background", "shade"), [(0, 0), (0.5, 128), (1, 255)])
def test_transparency_is_composited_over_the_background(tmp_path, background, shade):
    Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8)).save(path := tmp_path / "a.png")
    selection = FrameSelection.of(footage_at(path), np.array([0]), (1, 2))
    assert next(selection.read(background))[0, :, 0].tolist() == [shade, 9]
