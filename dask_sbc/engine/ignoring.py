"""The area that `--ignore` leaves out. It is painted over before anything is measured, so it has no effect at all."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image
from skimage.measure import block_reduce

from dask_sbc.errors import SbcError
from dask_sbc.imaging.filters import dilate
from dask_sbc.imaging.resampling import resize
from dask_sbc.media import images
from dask_sbc.media.drawing import picture_bytes
from dask_sbc.media.source import Source
from dask_sbc.process_state import clear_after_calls
from dask_sbc.store.records import Settings, scaled_size

_ASPECT_TOLERANCE = 0.02
_MAX_SIDE = 1024


def read_mask(url: str, what: str = "the area to ignore") -> bytes:
    """A mask as a small PNG, which settings can carry. It covers what is bright and opaque."""
    source = Source(url, "image", url, "")
    probe = images.probe(source)
    size = scaled_size(probe.size, min(_MAX_SIDE, *probe.size))
    level = next(images.read(source, probe.marks[np.arange(1)], size)).max(axis=2)
    mask = level > level.max() // 2  # white may be 1, 255 or 65535
    if mask.all():
        raise SbcError(f"{url}: covers everything; {what} is white and the rest black")
    if not mask.any():
        raise SbcError(f"{url}: covers nothing; {what} is white and the rest black")
    return picture_bytes(mask, "PNG")


def has_other_aspect(size: tuple[int, int], other: tuple[int, int]) -> bool:
    return bool(abs(np.log(size[1] / size[0] * other[0] / other[1])) > _ASPECT_TOLERANCE)


def check_ignore_mask(settings: Settings, size: tuple[int, int], label: str) -> None:
    """Refuse a source of this size if the settings' mask does not fit it."""
    if (mask := settings.ignore) is None:
        return
    width, height = Image.open(io.BytesIO(mask)).size
    if has_other_aspect((height, width), size):
        raise SbcError(
            f"{label}: the ignore mask has another aspect ({width}x{height}) than this item ({size[1]}x{size[0]})"
        )
    if np.all(cells_left_out(settings, settings.working_size(size))):
        raise SbcError(f"{label}: the ignore mask covers everything at the working scale")


@lru_cache(maxsize=8)
def ignored_pixels(mask: bytes, size: tuple[int, int]) -> np.ndarray:
    """Every working pixel that the mask touches."""
    picture = Image.open(io.BytesIO(mask)).convert("L")
    return resize(np.asarray(picture), size) > 0


clear_after_calls(ignored_pixels.cache_clear)


def cells_left_out(settings: Settings, size: tuple[int, int]) -> np.ndarray | None:
    """The painted cells at a working size, and those beside them, which see the paint's edge. None without a mask."""
    if settings.ignore is None:
        return None
    return dilate(block_reduce(ignored_pixels(settings.ignore, size), settings.descriptor.stride, np.any))


def paint_over(frame: np.ndarray, mask: bytes | None) -> np.ndarray:
    if mask is None:
        return frame
    grey = frame.dtype.type(np.iinfo(frame.dtype).max // 255 * 128)
    return np.where(ignored_pixels(mask, frame.shape[:2])[..., None], grey, frame)
