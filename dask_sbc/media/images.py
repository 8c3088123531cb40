"""Reading images, files of several pages and folders of frames with Pillow.

A row of `Probe.marks` is (page or frame number, bit depth). The depth is the first frame's, and all are read at it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from dask_sbc.errors import SbcError, blaming, needs_extra
from dask_sbc.imaging.resampling import resize
from dask_sbc.media.pixels import Orientation, at_depth, is_16_bit, range_warning, to_rgb
from dask_sbc.media.scientific import (
    TiffStack,
    WhiteLevel,
    channels_to_rgb,
    decode_deep_colour,
    is_deep_colour,
    stack_of,
    white_level,
)
from dask_sbc.media.source import MAX_PIXELS, Probe, Source, check_limits, open_file
from dask_sbc.media.start_times import image_start
from dask_sbc.process_state import ignoring_warnings

# Some of Pillow's other formats start outside programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")
HEIF_BRANDS = ("heic", "heix", "heim", "heis", "mif1")
"""The major brands that mark a file of MP4's structure as a picture."""
_ASPECT_SLACK = 0.05
_NATIVE = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}
"""Raw modes to override: libtiff returns native byte order, and for these Pillow would swap the bytes again."""


@contextmanager
def open_image(url: str) -> Iterator[Image.Image]:
    """Open an image lazily. Any error inside the block becomes an SbcError that names the file."""
    Image.init()
    with (
        ignoring_warnings(category=UserWarning, module=r"PIL\."),  # damaged tags; real damage still raises
        blaming(url, "be read as an image", Exception),  # each decoder has errors of its own
        open_file(url) as file,
    ):
        if file.read(12)[4:] in [f"ftyp{brand}".encode() for brand in HEIF_BRANDS]:
            _register_heif(url)
        try:
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.UnidentifiedImageError:
            raise SbcError(f"{url}: is not an image of a kind that can be read, or is damaged") from None
        except Image.DecompressionBombError:
            limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
            raise SbcError(f"{url}: is past the limit of {limit:,} pixels a frame") from None
        check_limits(url, image.size[::-1], 1)
        yield image


def _register_heif(url: str) -> None:
    try:
        import pillow_heif
    except ImportError:
        raise SbcError(f"{url}: {needs_extra('heic')}") from None
    pillow_heif.register_heif_opener()


def is_image(url: str) -> bool:
    """Whether the file is an image, judged by its content. TGA has no signature, so other files can pass for it."""
    with suppress(SbcError), open_image(url) as image:
        return image.format != "TGA"
    return False


def page_numbers(image: Image.Image) -> list[int]:
    """The pages that are frames, leaving out the previews that cameras and scanners add."""
    if image.format in ("MPO", "HEIF"):  # these open at their primary picture
        return [image.tell()]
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
        white, stack = white_level(image), stack_of(image, source.url)
        pages = page_numbers(image) if stack is None else list(range(len(stack.planes)))
        image.seek(pages[0])
        orientation, start_time = _orientation(image), image_start(image)
        size = image.size[::-1] if image.format == "TIFF" else orientation.size(image.size[::-1])
        numbers = range(len(source.parts)) if source.parts else pages
        check_limits(source.url, size, len(numbers))
        is_deep, is_ranged = _is_deep(image), source.hints.value_range is not None
        lacks_range = is_deep and not (is_ranged or white) and is_16_bit((pixels := _pixels(image, orientation)).dtype)
        warning = (stack and stack.warning) or (range_warning(pixels) if lacks_range else None)
        marks = np.column_stack([numbers, np.full(len(numbers), 16 if is_deep or is_ranged else 8)])
        times = None if source.parts else _animation_times(image, pages)
        is_clip = bool(source.parts) or len(pages) > 1
        return Probe(size, is_clip, times, marks, warning, start_time=start_time, lacks_range=lacks_range)


def read(source: Source, marks: np.ndarray, size: tuple[int, int], background: float = 0) -> Iterator[np.ndarray]:
    """Yield the frames at these rows of `Probe.marks`, as RGB of this size. `background` is as in `to_rgb`."""
    for url, pixels, white in _pages(source, marks[:, 0].tolist()):
        height, width = pixels.shape[:2]
        is_stretched = abs(height * size[1] - width * size[0]) > _ASPECT_SLACK * width * size[0] + max(height, width)
        if is_stretched and (source.parts or marks[-1, 0]):  # a network takes every picture at one size
            raise SbcError(f"{url}: a frame of {width}x{height} has another shape than the first of its clip")
        value_range = source.hints.value_range if white is None else white.range_of(pixels, source.hints.value_range)
        yield resize(at_depth(to_rgb(pixels, value_range, url, background), marks[0, 1]), size)


def _pages(source: Source, pages: list[int]) -> Iterator[tuple[str, np.ndarray, WhiteLevel | None]]:
    for url in source.parts or [source.url]:
        with open_image(url) as image:
            white, stack = white_level(image), stack_of(image, url)
            for page in [image.tell()] if source.parts else pages:
                yield url, _page(image, page, url) if stack is None else _stacked(image, stack, page, url), white


def _page(image: Image.Image, page: int, url: str) -> np.ndarray:
    image.seek(page)
    check_limits(url, image.size[::-1], 1)
    return _pixels(image, _orientation(image))


def _stacked(image: Any, stack: TiffStack, frame: int, url: str) -> np.ndarray:
    """One frame of a stack: each channel's maximum over depth."""

    def plane(number: int) -> np.ndarray:
        if stack.offset is not None:
            return stack.plane_at(image, number)
        pixels = _page(image, number, url)
        return np.asarray(image) if image.mode in ("L", "P") and pixels.ndim == 3 else pixels

    return channels_to_rgb([reduce(np.maximum, map(plane, slices)) for slices in stack.planes[frame, :3].tolist()])


def _animation_times(image: Image.Image, pages: list[int]) -> np.ndarray | None:
    if len(pages) == 1 or image.format == "TIFF":
        return None
    milliseconds = []
    for page in pages:
        image.seek(page)
        image.load()
        milliseconds.append(image.info.get("duration", 0))
    return np.append(0, np.cumsum(milliseconds)) / 1000 if min(milliseconds) > 0 else None


def _orientation(image: Image.Image) -> Orientation:
    """The EXIF orientation in the header, as browsers read it. PNG's own `getexif` would decode all the pixels."""
    return Orientation.of_exif(Image.Image.getexif(image).get(ExifTags.Base.Orientation))


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or is_deep_colour(image) or _signed_type(image) is not None


def _signed_type(image: Image.Image) -> str | None:
    """The data type of a signed TIFF, or None. Pillow reads signed bytes as unsigned, and widens signed 16 bits."""
    tags = getattr(image, "tag_v2", {})
    is_signed = image.mode in ("L", "I") and tags.get(ExifTags.Base.SampleFormat) == (2,)
    return f"int{tags[ExifTags.Base.BitsPerSample][0]}" if is_signed else None


def grey_values(image: Any) -> np.ndarray:
    """The pixels of a one-channel image's current page, in the data type that the file has."""
    if image.tile and (tile := image.tile[0]).codec_name == "libtiff" and tile.args[0] in _NATIVE:
        image.tile = [tile._replace(args=(_NATIVE[tile.args[0]], *tile.args[1:]))]
    stored = "uint16" if (image.format, image.mode) == ("PPM", "I") else _signed_type(image)
    return np.asarray(image) if stored is None else np.asarray(image).astype(stored)


def _pixels(image: Image.Image, orientation: Orientation) -> np.ndarray:
    if is_deep_colour(image):
        return orientation.apply(decode_deep_colour(image))
    if not _is_deep(image):
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    else:
        pixels = grey_values(image)
    if image.mode.startswith("I;16") and getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        pixels = ~pixels  # white is zero, which Pillow heeds only up to 8 bits
    return pixels if image.format == "TIFF" else orientation.apply(pixels)  # Pillow turns a TIFF itself
