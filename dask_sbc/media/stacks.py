"""TIFF stacks from microscopes, whose planes are not simply one frame to a page: ImageJ's, OME's and tifffile's."""

import json
import math
import re
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags

from dask_sbc.errors import SbcError
from dask_sbc.media.source import MAX_FRAMES

_COLOURS = 3


class Stack(NamedTuple):
    """The number of each plane, (frame, channel, depth).

    If the file has a page for its first plane only, the others follow that plane's bytes, which begin at `offset`.
    """

    planes: np.ndarray
    offset: int | None
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def doubt(self) -> str | None:
        _, channels, depth = self.planes.shape
        doubts = [f"only the first {_COLOURS} of its {channels} channels are read"] * (channels > _COLOURS)
        doubts += [f"each frame is read as the brightest of its {depth} slices"] * (depth > 1)
        return f"{', and '.join(doubts)}; to choose otherwise, pass it as an array" if doubts else None

    def plane_at(self, image: Any, number: int) -> np.ndarray:
        """A plane that has no page, as it is stored."""
        size = math.prod(self.shape) * self.dtype.itemsize
        image.fp.seek((self.offset or 0) + number * size)
        return np.frombuffer(image.fp.read(size), self.dtype).reshape(self.shape).astype(self.dtype.newbyteorder("="))


def stack_of(image: Any, url: str) -> Stack | None:
    """The stack that an image's first page describes, or None if its pages are its frames."""
    axes = _axes(description(image), len(image.getbands())) if image.format == "TIFF" else {}
    count, pages = math.prod(axes.values()), getattr(image, "n_frames", 1) if axes else 1
    is_packed = pages == 1 < count and "OME" not in description(image)  # OME's other planes lie in other files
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
    return Stack(planes if has_depth_and_time or len(planes) > 1 else planes.T, offset, dtype, page.shape)


def as_colours(channels: list[np.ndarray]) -> np.ndarray:
    """Channels (y, x) as red, green and blue. A lone one stays grey, and one that is in colour stays as it is."""
    if len(channels) == 1 or channels[0].ndim == 3:
        return channels[0]
    darkest = np.full_like(channels[0], np.iinfo(channels[0].dtype).min if channels[0].dtype.kind == "i" else 0)
    return np.dstack([*channels, darkest][:_COLOURS])


def description(image: Any) -> str:
    return str(getattr(image, "tag_v2", {}).get(ExifTags.Base.ImageDescription, ""))


def _axes(text: str, samples: int) -> dict[str, int]:
    """The lengths of time, depth and channels in the order stored, slowest first. A page has so many `samples`."""
    if text.startswith("ImageJ="):
        said = {key: int(value) for key, value in re.findall(r"^(\w+)=(\d+)$", text, re.MULTILINE)}
        axes = {"T": said.get("frames", 1), "Z": said.get("slices", 1), "C": said.get("channels", 1)}
        return axes if math.prod(axes.values()) == said.get("images", 1) else {"T": said.get("images", 1)}
    if "OME" in text and (order := re.search(r'DimensionOrder="XY([ZCT]{3})"', text)):
        sizes = {axis: int(size) for axis, size in re.findall(r'\bSize([ZCT])="(\d+)"', text)[:3]}
        return {axis: sizes.get(axis, 1) // (samples if axis == "C" else 1) for axis in order[1][::-1]}
    if text.startswith("{") and (shape := re.search(r'"shape": (\[[\d, ]+\])', text)):  # its keys are in any order
        lengths, names = json.loads(shape[1])[: -2 - (samples > 1)], re.search(r'"axes": "([TZC]*)YXS?"', text)
        if names and len(set(names[1])) == len(lengths):
            return dict(zip(names[1], lengths, strict=False))
        return {"T": math.prod(lengths)} if '"truncated": true' in text else {}
    return {}
