"""What Pillow misreads in scientific images: TIFF hyperstacks, samples of 9 to 15 bits, and 16-bit colour."""

import json
import math
import re
from typing import Any, NamedTuple

import av
import numpy as np
import tifffile
from PIL import ExifTags

from dask_sbc.errors import SbcError
from dask_sbc.media.source import MAX_FRAMES

_COLOURS = 3


class TiffStack(NamedTuple):
    """The layout of a TIFF from ImageJ, OME or tifffile. `planes` (frame, channel, depth) holds plane numbers.

    If the file has a page for its first plane only, the planes are stored contiguously from the byte `offset` on.
    """

    planes: np.ndarray
    offset: int | None
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def warning(self) -> str | None:
        _, channels, depth = self.planes.shape
        warnings = [f"only the first {_COLOURS} of its {channels} channels are read"] * (channels > _COLOURS)
        warnings += [f"each frame is read as the brightest of its {depth} slices"] * (depth > 1)
        return f"{', and '.join(warnings)}; to choose otherwise, pass it as an array" if warnings else None

    def plane_at(self, image: Any, number: int) -> np.ndarray:
        """Read a plane of a contiguous stack."""
        size = math.prod(self.shape) * self.dtype.itemsize
        image.fp.seek((self.offset or 0) + number * size)
        return np.frombuffer(image.fp.read(size), self.dtype).reshape(self.shape).astype(self.dtype.newbyteorder("="))


def stack_of(image: Any, url: str) -> TiffStack | None:
    """The stack that an image's first page describes, or None if each page is simply a frame."""
    axes = _axes(_description(image), len(image.getbands())) if image.format == "TIFF" else {}
    count, pages = math.prod(axes.values()), getattr(image, "n_frames", 1) if axes else 1
    is_packed = pages == 1 < count and "OME" not in _description(image)  # OME's other planes lie in other files
    has_depth_and_time = min(axes.get("Z", 1), axes.get("T", 1)) > 1
    if not is_packed and (count != pages or not (axes.get("C", 1) > 1 or has_depth_and_time)):
        return None
    image.fp.seek(0)
    with tifffile.TiffFile(image.fp, is_ome=False) as tiff:
        page: Any = tiff.pages[0]
        if is_packed and (page.compression != tifffile.COMPRESSION.NONE or count > MAX_FRAMES):
            raise SbcError(f"{url}: describes {count:,} planes, and holds one")
        if is_packed and page.dataoffsets[0] + count * page.nbytes > tiff.filehandle.size:
            raise SbcError(f"{url}: is cut short: its {count:,} planes do not fit in it")
        offset, dtype = page.dataoffsets[0] if is_packed else None, page.dtype.newbyteorder(tiff.byteorder)
    order = [*(axis for axis in "TCZ" if axis not in axes), *axes]
    planes = np.arange(count).reshape([axes.get(axis, 1) for axis in order]).transpose([*map(order.index, "TCZ")])
    # Without time, the slices are the frames.
    return TiffStack(planes if has_depth_and_time or len(planes) > 1 else planes.T, offset, dtype, page.shape)


def channels_to_rgb(channels: list[np.ndarray]) -> np.ndarray:
    """Stack up to three channels (y, x) as red, green and blue. A single or an RGB channel is returned as it is."""
    if len(channels) == 1 or channels[0].ndim == 3:
        return channels[0]
    darkest = np.full_like(channels[0], np.iinfo(channels[0].dtype).min if channels[0].dtype.kind == "i" else 0)
    return np.dstack([*channels, darkest][:_COLOURS])


def _description(image: Any) -> str:
    return str(getattr(image, "tag_v2", {}).get(ExifTags.Base.ImageDescription, ""))


def _axes(text: str, samples: int) -> dict[str, int]:
    """Parse a TIFF description into the lengths of T, Z and C, slowest first. `samples` is per pixel of a page."""
    if text.startswith("ImageJ="):
        fields = {key: int(value) for key, value in re.findall(r"^(\w+)=(\d+)$", text, re.MULTILINE)}
        axes = {"T": fields.get("frames", 1), "Z": fields.get("slices", 1), "C": fields.get("channels", 1)}
        return axes if math.prod(axes.values()) == fields.get("images", 1) else {"T": fields.get("images", 1)}
    if "OME" in text and (order := re.search(r'DimensionOrder="XY([ZCT]{3})"', text)):
        sizes = {axis: int(size) for axis, size in re.findall(r'\bSize([ZCT])="(\d+)"', text)[:3]}
        return {axis: sizes.get(axis, 1) // (samples if axis == "C" else 1) for axis in order[1][::-1]}
    if text.startswith("{") and (shape := re.search(r'"shape": (\[[\d, ]+\])', text)):  # its keys are in any order
        lengths, names = json.loads(shape[1])[: -2 - (samples > 1)], re.search(r'"axes": "([TZC]*)YXS?"', text)
        if names and len(set(names[1])) == len(lengths):
            return dict(zip(names[1], lengths, strict=False))
        return {"T": math.prod(lengths)} if '"truncated": true' in text else {}
    return {}


_JPEG2000_SIZES, _JPEG2000_DEPTH_AT, _JPEG2000_HEADER_BYTES = b"\xff\x4f\xff\x51", 42, 2**16


class WhiteLevel(NamedTuple):
    """The value of white in the file, and after Pillow has decoded it. Pillow rescales some formats."""

    stored: int
    decoded: int

    def range_of(self, pixels: np.ndarray, given: tuple[float, float] | None) -> tuple[float, float] | None:
        """The values of black and white in decoded pixels. The user's range is `given` in the file's values."""
        if given is not None:
            return given[0] * self.decoded / self.stored, given[1] * self.decoded / self.stored
        # Samples above white show that they were rescaled before they were stored.
        return (0, self.stored) if self.stored == self.decoded and pixels.max() <= self.stored else None


def white_level(image: Any) -> WhiteLevel | None:
    """The white level that a header states, or None if it is the type's maximum. Call it before loading a page."""
    if image.format == "PPM" and image.mode in ("L", "I", "RGB") and image.tile[0].codec_name in ("ppm", "ppm_plain"):
        white = image.tile[0].args[-1]
        decoded = 65535 if white > 255 and (image.mode == "I" or image.tile[0].codec_name == "ppm") else 255
        return None if white == decoded else WhiteLevel(white, decoded)
    if image.format == "JPEG2000":
        image.fp.seek(0)
        _, found, sizes = image.fp.read(_JPEG2000_HEADER_BYTES).partition(_JPEG2000_SIZES)
        bits = (sizes[_JPEG2000_DEPTH_AT - len(found)] & 127) + 1 if found else 8
        held = 16 if image.mode == "I;16" else 8
        return None if bits == held else WhiteLevel(2**bits - 1, int((2**bits - 1) * 2.0 ** (held - bits)))
    if image.format != "TIFF" or image.tag_v2.get(ExifTags.Base.SampleFormat, (1,))[0] != 1:
        return None
    bits = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0]
    significant = re.search(r'\bSignificantBits="(\d\d?)"', _description(image))
    whites = {2**bits - 1, 2 ** int(significant[1]) - 1 if significant else 0}
    whites.update(np.ravel(image.tag_v2.get(ExifTags.Base.MaxSampleValue, 0)).tolist())
    # A MaxSampleValue other than 2^n - 1 is only the brightest pixel.
    white = min(whites & {2**depth - 1 for depth in range(9, 16)}, default=None)
    is_inverted = image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0
    return WhiteLevel(white, white) if white and 8 < bits <= 16 and not is_inverted else None


def is_deep_colour(image: Any) -> bool:
    """Whether the current page has 16-bit colour, which Pillow would cut to 8. Call it before loading the page."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "PPM":
        return bool(image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255)
    return image.format == "PNG" and not image.is_animated and ";16" in image.tile[0].args


def decode_deep_colour(image: Any) -> np.ndarray:
    """Decode the current page to (y, x, 3 or 4) of uint16, without applying its orientation."""
    image.fp.seek(0)
    if image.format == "TIFF":
        with tifffile.TiffFile(image.fp) as tiff:
            page: Any = tiff.pages[image.tell()]
            if page.compression in tifffile.TIFF.DECOMPRESSORS or image.tell():
                return np.moveaxis(page.asarray(maxworkers=1), page.axes.index("S"), -1)[..., : len(image.mode)]
        image.fp.seek(0)  # tifffile lacks LZW, and FFmpeg reads no page but the first
    decoder: Any = av.CodecContext.create(image.format.lower(), "r")
    decoder.thread_count = 1
    frame = decoder.decode(av.Packet(image.fp.read()))[0]
    return np.asarray(frame.to_ndarray(format="rgba64le" if image.mode == "RGBA" else "rgb48le"))
