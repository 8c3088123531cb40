"""Colour pictures of 16 bits a channel, of which Pillow would keep only the upper 8."""

from typing import Any

import av
import numpy as np
import tifffile
from PIL import ExifTags


def is_deep_colour(image: Any) -> bool:
    """Whether the current page of a Pillow image has 16-bit colour. Call it before the page is loaded."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "PPM":
        return bool(image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255)
    return image.format == "PNG" and not image.is_animated and ";16" in image.tile[0].args


def decode_deep_colour(image: Any) -> np.ndarray:
    """The page as it is stored, (y, x, 3 or 4) of uint16."""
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
