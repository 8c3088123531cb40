"""Microscopes' TIFF stacks, and samples that are narrower than their container."""

import av
import numpy as np
import pytest
import tifffile

from dask_sbc import SbcError
from dask_sbc.media.masks import read_pages
from tests.support.reading import footage_at, read

PLANES = np.random.default_rng(0).integers(2**16, size=(5, 2, 4, 10, 14), dtype=np.uint16)  # t, z, c, y, x
TWELVE_BITS = np.linspace(0, 4095, 32 * 32).astype(np.uint16).reshape(32, 32)
WRITERS = {
    "ImageJ": {"imagej": True},
    "ImageJ, one page": {"imagej": True, "truncate": True, "byteorder": ">"},
    "OME": {"ome": True, "compression": "zlib"},
    "tifffile, one page": {"truncate": True},
}


def write_stack(path, planes, axes, writer):
    tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": axes}, **WRITERS[writer])
    return path


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_stack_is_a_clip_and_its_channels_are_colours(tmp_path, writer, dtype):
    planes, path = PLANES.astype(dtype), tmp_path / "a.tif"
    values = np.moveaxis(planes, 2, -1) / np.iinfo(dtype).max
    for axes in ("TYX", "ZYX"):
        np.testing.assert_array_equal(
            read(write_stack(path, planes[:, 0, 0], axes, writer))[..., 1], values[:, 0, ..., 0]
        )
    for axes in ("TCYX", "ZCYX"):
        np.testing.assert_array_equal(read(write_stack(path, planes[:, 0, :3], axes, writer)), values[:, 0, ..., :3])
    assert footage_at(path).probe.warning is None

    np.testing.assert_array_equal(
        read(write_stack(path, planes[0, 0, :2], "CYX", writer)), values[:1, 0, ..., :3] * [1, 1, 0]
    )
    assert not footage_at(path).probe.is_clip

    np.testing.assert_array_equal(read(write_stack(path, planes, "TZCYX", writer)), values.max(axis=1)[..., :3])
    assert "3 of its 4 channels" in footage_at(path).probe.warning
    assert "2 slices" in footage_at(path).probe.warning


def test_channels_that_are_stored_one_after_another(tmp_path):
    path = write_stack(tmp_path / "a.tif", PLANES[:, 0, :3].swapaxes(0, 1), "CTYX", "OME")
    np.testing.assert_array_equal(read(path), np.moveaxis(PLANES[:, 0, :3], 1, -1) / 65535)


def test_a_stack_of_one_page_as_masks_and_cut_short(tmp_path):
    masks = PLANES[:, 0, 0] > 30_000
    path = write_stack(tmp_path / "a.tif", masks * np.uint8(255), "TYX", "ImageJ, one page")
    np.testing.assert_array_equal(read_pages(str(path), None), masks)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(SbcError, match="cut short"):
        footage_at(path)


def write_packed(path, values):
    """Two samples in three bytes."""
    left, right = values[:, ::2], values[:, 1::2]
    packed = np.stack([left >> 4, left << 4 | right >> 8, right], axis=-1).astype(np.uint8).reshape(len(values), -1)
    tifffile.imwrite(path, packed, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite(12)
        tiff.pages[0].tags["ImageWidth"].overwrite(values.shape[1])


def write_jpeg_2000(path, values):
    encoder = av.CodecContext.create("jpeg2000", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *values.shape, "gray12le"
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(values, "gray12le")) + encoder.encode(None)
    path.write_bytes(bytes(packet))


NARROW = {
    "packed.tif": write_packed,
    "ome.tif": lambda path, values: tifffile.imwrite(path, values, ome=True, metadata={"SignificantBits": 12}),
    "stated.tif": lambda path, values: tifffile.imwrite(path, values, extratags=[(281, "H", 1, 4095)]),
    "a.pgm": lambda path, values: path.write_bytes(b"P5 32 32 4095\n" + values.astype(">u2").tobytes()),
    "a.ppm": lambda path, values: path.write_bytes(b"P6 32 32 4095\n" + values.repeat(3).astype(">u2").tobytes()),
    "a.jp2": write_jpeg_2000,
}


@pytest.mark.parametrize("name", NARROW)
def test_narrow_samples_span_the_depth_that_the_header_states(tmp_path, name):
    NARROW[name](path := tmp_path / name, TWELVE_BITS // 2)
    expected = TWELVE_BITS // 2 / 4095
    np.testing.assert_allclose(read(path)[0, ..., 1], expected, atol=2e-3)
    np.testing.assert_allclose(read(path, value_range=(0, 4095))[0, ..., 1], expected, atol=2e-3)
    assert footage_at(path).probe.warning is None


def test_samples_that_were_widened_before_they_were_stored_are_not_clipped(tmp_path):
    NARROW["ome.tif"](path := tmp_path / "a.tif", TWELVE_BITS << 4)
    np.testing.assert_array_equal(read(path)[0, ..., 1], (TWELVE_BITS << 4) / 65535)
