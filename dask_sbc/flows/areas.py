"""Reading and checking the zones and lines that a user draws for `count`."""

import io
import math
import os
import posixpath
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace
from PIL import Image

from dask_sbc.counting.zones import Line
from dask_sbc.engine.ignoring import has_other_aspect, read_mask
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs import Inputs
from dask_sbc.media.source import Location, absolute_url
from dask_sbc.store.counts import CountsManifest, ZonesAndLines
from dask_sbc.store.identity import change_order


def read_areas(zones: Location | Iterable[Location] | None, lines: Iterable[Sequence[float]] | None) -> dict[str, Any]:
    """Read and check the fields of `ZonesAndLines` that the user has given. A zone is named after its file."""
    given: dict[str, Any] = {} if lines is None else {"lines": tuple(map(_parse_line, lines))}
    if zones is None:
        return given
    masks: dict[str, bytes] = {}
    for url in map(absolute_url, [zones] if isinstance(zones, str | os.PathLike) else zones):
        name = posixpath.splitext(posixpath.basename(url))[0]
        if name in masks:
            raise SbcError(f"{url}: another zone is named {name} too; rename one of the files")
        masks[name] = read_mask(url, "the zone")
    return given | {"zones": tuple(masks.items())}


def _parse_line(given: Sequence[float]) -> Line:
    try:
        x0, y0, x1, y1 = map(float, given)
    except (TypeError, ValueError):
        raise SbcError(f"--line needs four numbers, X0,Y0,X1,Y1, not {given!r}") from None
    if not 0 < math.hypot(x1 - x0, y1 - y0) < math.inf:
        raise SbcError(f"--line needs two different points, not {given!r}")
    if max(map(abs, (x0, y0, x1, y1))) <= 1:
        raise SbcError(f"--line needs the pixels of the footage, not fractions such as {given!r}")
    return x0, y0, x1, y1


def with_resolutions(
    areas: ZonesAndLines, drawn: dict[str, Any], stored: CountsManifest, inputs: Inputs
) -> ZonesAndLines:
    """Enter what is newly `drawn`. A new line is tied to the latest footage's resolution, and others keep theirs."""
    known, areas = dict(zip(areas.lines, areas.resolutions, strict=False)), replace(areas, **drawn)
    if all(map(known.get, areas.lines)):
        return replace(areas, resolutions=tuple(map(known.get, areas.lines)))
    last = max((row.item for row in stored.rows.values()), key=lambda item: change_order(item.source), default=None)
    latest = inputs.latest_resolution() or (last.size[::-1] if last else None)
    return replace(areas, resolutions=tuple(known.get(line) or latest for line in areas.lines))


def check_areas(areas: ZonesAndLines, size: tuple[int, int], label: str) -> None:
    """Refuse zones and lines that were not drawn on frames of this size (y, x)."""
    frames = f"{label} ({size[1]}x{size[0]})"
    for name, mask in areas.zones:
        if has_other_aspect(Image.open(io.BytesIO(mask)).size[::-1], size):
            raise SbcError(f"the zone {name} has another aspect than {frames}; paint it on one of its frames")
    for x0, y0, x1, y1 in areas.lines_in(size):
        if max(x0, x1) < 0 or max(y0, y1) < 0 or min(x0, x1) > size[1] or min(y0, y1) > size[0]:
            raise SbcError(f"the line {x0:g},{y0:g},{x1:g},{y1:g} lies outside {frames}; give it in source pixels")
