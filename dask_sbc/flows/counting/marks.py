"""Reading and checking the zones and lines that a user gives."""

import io
import math
import os
import posixpath
from collections.abc import Iterable, Sequence

from PIL import Image

from dask_sbc.engine.ignoring import has_other_aspect, read_mask
from dask_sbc.errors import SbcError
from dask_sbc.media.source import Location, absolute_url
from dask_sbc.store.counts import Marks


def read_marks(zones: Location | Iterable[Location], lines: Iterable[Sequence[float]]) -> Marks:
    """A zone is named after its file."""
    masks: dict[str, bytes] = {}
    for url in map(absolute_url, [zones] if isinstance(zones, str | os.PathLike) else zones):
        name = posixpath.splitext(posixpath.basename(url))[0].encode(errors="replace").decode()
        if name in masks:
            raise SbcError(f"{url}: another zone is named {name} too; rename one of the files")
        masks[name] = read_mask(url, "the zone")
    return Marks(tuple(masks.items()), tuple(map(_line, lines)))


def check_marks(marks: Marks, size: tuple[int, int], label: str) -> None:
    """Refuse marks that were not drawn on frames of this size (y, x)."""
    frames = f"{label} ({size[1]}x{size[0]})"
    for name, mask in marks.zones:
        if has_other_aspect(Image.open(io.BytesIO(mask)).size[::-1], size):
            raise SbcError(f"the zone {name} has another aspect than {frames}; paint it on one of its frames")
    for x0, y0, x1, y1 in marks.lines:
        if max(x0, x1) < 0 or max(y0, y1) < 0 or min(x0, x1) > size[1] or min(y0, y1) > size[0]:
            raise SbcError(f"the line {x0:g},{y0:g},{x1:g},{y1:g} lies outside {frames}; give it in source pixels")


def _line(given: Sequence[float]) -> tuple[float, float, float, float]:
    try:
        x0, y0, x1, y1 = map(float, given)
    except (TypeError, ValueError):
        raise SbcError(f"--line needs four numbers, X0,Y0,X1,Y1, not {given!r}") from None
    if not 0 < math.hypot(x1 - x0, y1 - y0) < math.inf:
        raise SbcError(f"--line needs two different points, not {given!r}")
    return x0, y0, x1, y1
