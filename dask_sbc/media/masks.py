"""Reading images and arrays as binary masks."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image, ImageOps

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.arrays import ARRAY_ERRORS
from dask_sbc.media.images import grey_values, open_image, page_numbers
from dask_sbc.media.scientific import stack_of
from dask_sbc.media.source import check_limits, open_file

_WHITES = (0, 1, 255, 65535)
_REMEDY = "say where foreground starts with --threshold"


def binary(values: np.ndarray, label: str, threshold: float | None = None, remedy: str = _REMEDY) -> np.ndarray:
    """Convert masks (n, ...) to booleans. Without a threshold, each may hold only 0 and one of 1, 255 and 65535."""
    if values.dtype.kind not in "buif":
        raise SbcError(f"{label}: holds {values.dtype}, which is no mask; give booleans or numbers")
    if values.dtype == np.bool_ or not values.size:
        return values.astype(np.bool_, copy=False)
    axes = tuple(range(1, values.ndim))
    whites = values.max(axis=axes, keepdims=True)
    if np.isnan(whites).any():
        raise SbcError(f"{label}: holds NaN; replace it with 0 or 1")
    if threshold is not None:
        return values > threshold
    on = values != 0
    is_zero_one = values.dtype.kind == "u" and whites.max() <= 1
    if not is_zero_one and not (np.isin(whites, _WHITES).all() and np.array_equal(on, (values == whites) & on)):
        raise SbcError(
            f"{label}: is no mask: it has values from {values.min():g} to {values.max():g} that are not just "
            f"0 and 1, or 0 and 255; {remedy}"
        )
    return on


def read_pages(url: str, threshold: float | None) -> np.ndarray:
    """The masks (pages, y, x) of an image file."""
    pages = []
    with open_image(url) as image:
        if (stack := stack_of(image, url)) is not None and stack.offset is not None:
            planes = (stack.plane_at(image, number) for number in range(stack.planes.size))
            greys = (plane if plane.ndim == 2 else plane.max(axis=2) for plane in planes)
            return np.stack([_of_grey(grey, url, threshold) for grey in greys])
        for page in page_numbers(image):
            image.seek(page)
            check_limits(url, image.size[::-1], 1)
            pages.append(_foreground(image, url, threshold))
    if len({page.shape for page in pages}) > 1:
        raise SbcError(f"{url}: has pages of several sizes; save each as a file of its own")
    return np.stack(pages)


def _foreground(image: Image.Image, url: str, threshold: float | None) -> np.ndarray:
    if image.format == "TIFF" and image.mode in ("L", "I", "F"):  # Pillow turns a TIFF itself
        return _of_grey(grey_values(image), url, threshold)
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA"))[..., 3]
        if alpha.min() < 255:
            return alpha > (127 if threshold is None else threshold)
    if image.mode.startswith(("I", "F")) or image.mode == "L":
        return _of_grey(np.asarray(image), url, threshold)
    rgb = np.asarray(image.convert("RGB"))
    if image.mode == "P" and not threshold and (np.ptp(rgb, axis=2).any() or not np.asarray(image).any()):
        colours = {tuple(colour) for colour in np.reshape(image.getpalette() or (), (-1, 3)).tolist()} - {(0, 0, 0)}
        if len(colours) > 1 and np.ptp([*colours], axis=1).any():  # a label image, whose first colour is the background
            return np.asarray(image) != 0
    brightest = rgb.max(axis=2)
    if threshold is None and (brightest != rgb.min(axis=2)).any():
        if not np.ptp(rgb[brightest > 0], axis=0).any():  # one colour on black
            return brightest > 0
        raise SbcError(f"{url}: is no mask: it has several colours; {_REMEDY}")
    return _of_grey(brightest, url, threshold)


def _of_grey(values: np.ndarray, url: str, threshold: float | None) -> np.ndarray:
    """Binarise a grey image. One of only 0 and 1 ignores the threshold, which is meant for others in its folder."""
    is_zero_one = values.dtype.kind == "u" and values.max() <= 1
    return binary(values[None], url, None if is_zero_one else threshold)[0]


@contextmanager
def _open_npz(url: str) -> Iterator[zipfile.ZipFile]:
    with blaming(url, "be read as .npz", *ARRAY_ERRORS), open_file(url) as file, zipfile.ZipFile(file) as archive:
        yield archive


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


def archive_shapes(url: str) -> dict[str, tuple[int, ...]]:
    """The shape of each array in an .npz file."""
    with _open_npz(url) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return {key: _header(archive.open(f"{key}.npy"))[0] for key in keys}


def archive_rows(url: str, key: str, rows: int) -> Iterator[np.ndarray]:
    """Yield an array of an .npz file `rows` at a time, since the whole may not fit in memory."""
    with _open_npz(url) as archive, archive.open(f"{key}.npy") as file:
        shape, by_column, dtype = _header(file)
        if dtype.kind not in "buif":
            raise SbcError(f"{url}: {key} holds {dtype}, which is no mask; give booleans or numbers")
        if by_column:
            yield np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return
        for start in range(0, shape[0], rows):
            part = (min(rows, shape[0] - start), *shape[1:])
            yield np.frombuffer(file.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)
