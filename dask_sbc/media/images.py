"""Images, files of several pages and folders of frames, through Pillow."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.pixels import resize, to_rgb
from dask_sbc.media.source import Probe, Source, check_limits, filesystem, numbered

# Some of Pillow's other formats start outside programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")
_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, ArithmeticError, RuntimeError),
    *(struct.error, Image.DecompressionBombError),
)
_TURNED = (5, 6, 7, 8)  # EXIF orientations that swap the sides


@contextmanager
def open_image(url: str) -> Iterator[Image.Image]:
    fs, path = filesystem(url)
    Image.init()
    with blaming(url, "be read as an image", *_ERRORS), fs.open(path, "rb") as file:
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # check_limits decides
        try:
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.UnidentifiedImageError:
            raise SbcError(f"{url}: is not an image, or is damaged") from None
        check_limits(url, image.size[::-1], 1)
        yield image


def page_numbers(image: Image.Image) -> list[int]:
    """The pages that are frames: not the previews that cameras and scanners add."""
    if image.format == "MPO":
        return [0]
    pages = range(getattr(image, "n_frames", 1))
    if image.format != "TIFF":
        return list(pages)
    full = []
    for page in pages:
        image.seek(page)
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
            full.append(page)
    return full or [0]


def probe(source: Source) -> Probe:
    with open_image(source.parts[0] if source.parts else source.url) as image:
        pages = page_numbers(image)
        image.seek(pages[0])
        # Pillow turns a TIFF itself. The base method reads the tag without decoding a PNG.
        turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TURNED
        size = image.size if turned else image.size[::-1]
        check_limits(source.url, size, len(source.parts or pages))
        if source.kind == "frames":
            return Probe(size, True, None, numbered(len(source.parts)))
        return Probe(size, len(pages) > 1, _animation_times(image, pages), numbered(pages[-1] + 1)[pages])


def read(source: Source, marks: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
    if source.kind == "frames":
        for url in source.parts:
            with open_image(url) as image:
                yield resize(_rgb(image, source, url), size)
        return
    with open_image(source.url) as image:
        for page in marks[:, 0]:
            image.seek(int(page))
            check_limits(source.url, image.size[::-1], 1)
            yield resize(_rgb(image, source, source.url), size)


def _animation_times(image: Image.Image, pages: list[int]) -> np.ndarray | None:
    if len(pages) == 1 or image.format == "TIFF":
        return None
    milliseconds = []
    for page in pages:
        image.seek(page)
        image.load()
        milliseconds.append(image.info.get("duration", 0))
    return np.append(0, np.cumsum(milliseconds)) / 1000 if min(milliseconds) > 0 else None


def _rgb(image: Image.Image, source: Source, url: str) -> np.ndarray:
    sixteen_bit_pnm = image.format == "PPM" and image.mode == "I"
    image = ImageOps.exif_transpose(image)
    if not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(image)
    return to_rgb(pixels.astype(np.uint16) if sixteen_bit_pnm else pixels, source.hints.value_range, url)
