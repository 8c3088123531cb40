"""Comparing pictures' irregularity with masks of their defects, one picture at a time on the workers."""

import logging
import posixpath
import re
from collections.abc import Mapping

import numpy as np

from dask_sbc.batching import up_to
from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import running
from dask_sbc.detection.accuracy import PixelCounts, PixelFigures
from dask_sbc.errors import SbcError, attempt, counted, listed
from dask_sbc.flows.evaluation.matching import Matcher
from dask_sbc.media.listing import IMAGE_SUFFIXES, list_entries
from dask_sbc.media.masks import read_pages
from dask_sbc.store.evaluation import GOOD
from dask_sbc.store.extents import enlarged
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Settings
from dask_sbc.store.result import Scored
from dask_sbc.store.state import settings_by_state

logger = logging.getLogger(__name__)
_TASK_PIXELS = 2_000_000
_MARK = re.compile(r"[-_.](mask|gt|label)$", re.IGNORECASE)
_LOSSY = (".jpg", ".jpeg", ".jpe", ".jfif")

Pair = tuple[Scored, str | None]
"""A picture and its mask's URL, or None if it has no defect."""


def find_masks(folder: Folder, urls: Mapping[str, str], kinds: Mapping[str, str]) -> dict[str, str]:
    """The URL of each item's mask. A name that fits both a good and an anomalous item means the anomalous one."""
    sources = set(urls.values())
    entries = [entry for entry in list_entries(folder.url, None, IMAGE_SUFFIXES) if entry.url not in sources]
    stems = {entry.url: posixpath.splitext(entry.name)[0] for entry in entries if not entry.is_zarr}
    found = Matcher(urls).find(form for stem in stems.values() for form in (stem, _MARK.sub("", stem)))
    masks: dict[str, str] = {}
    strays = []
    for url, stem in stems.items():
        names = found[stem] or found[_MARK.sub("", stem)]
        names = [name for name in names if kinds.get(name) != GOOD] or names
        if len(names) > 1:
            raise SbcError(f"{url}: may be the mask of {listed(names)}; put it in a folder named like the item's")
        if not names:
            strays.append(posixpath.relpath(url, folder.url))
        elif masks.setdefault(names[0], url) != url:
            raise SbcError(f"{names[0]}: has two masks, {masks[names[0]]} and {url}; keep one")
    if not masks:
        raise SbcError(f"{folder}: no mask matches an item, as {posixpath.splitext(min(urls))[0]}_mask.png would")
    if strays:
        logger.warning("%s: no item matches %s: %s", folder, counted(len(strays), "mask"), listed(strays))
    return masks


def compare_pixels(results: Folder, pairs: list[Pair]) -> tuple[PixelFigures | None, set[str]]:
    """The figures, and the names of the items whose masks mark anything."""
    settings = settings_by_state(results, (scored.state for scored, _ in pairs))
    counts, marked = PixelCounts(), set()
    with running("evaluate", sees=[results.url, *[url for _, url in pairs if url][:1]]) as run:
        run.begin("Comparing with masks", len(pairs))
        for (scored, _), (bins, numbers, is_marked) in map_items(
            run.client,
            each("pixels", _try_to_count, results, settings),
            pairs,
            batches=up_to(_TASK_PIXELS, lambda pair: pair[0].item.size[0] * pair[0].item.size[1]),
            blame=lambda pair: pair[0].item.name,
        ):
            counts.add(bins, numbers)
            marked |= {scored.item.name} if is_marked else set()
            run.metrics.items_done += 1
            run.advance()
    return counts.figures(), marked


def _try_to_count(pair: Pair, results: Folder, settings: Mapping[str, Settings]) -> object:
    return attempt(_count, *pair, results, settings[pair[0].state])


def _count(scored: Scored, url: str | None, results: Folder, settings: Settings) -> tuple[np.ndarray, np.ndarray, bool]:
    height, width = size = scored.item.size
    # JPEG leaves faint ripples around every edge.
    mask = np.zeros(size, np.bool_) if url is None else read_pages(url, 127 if url.lower().endswith(_LOSSY) else 0)[0]
    if mask.shape != size:
        raise SbcError(
            f"{url}: is {mask.shape[1]}x{mask.shape[0]}, and {scored.item.name} is {width}x{height}; "
            "a mask must have its picture's size"
        )
    scores = enlarged(scored.files(results, settings).map("irregularity")[0], size, settings)
    return *PixelCounts.of(scores, mask), bool(mask.any())
