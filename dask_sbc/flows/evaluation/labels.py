"""What each item and each frame truly is, from a table, a mapping, or the names of folders."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from dask_sbc.errors import SbcError, counted, listed
from dask_sbc.flows.evaluation.matching import Matcher
from dask_sbc.flows.evaluation.table import ANOMALOUS, GOOD_WORDS, IGNORE, Row, Span, kind_of, plain, read_rows
from dask_sbc.media.source import Location
from dask_sbc.media.timeline import footage_seconds, source_seconds
from dask_sbc.store.evaluation import GOOD
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

logger = logging.getLogger(__name__)
Labels: TypeAlias = Location | pd.DataFrame | Mapping[str, Any]
LEFT_OUT = -1


def given_labels(labels: Labels, urls: Mapping[str, str]) -> dict[str, list[Row]]:
    """The rows of each item that has any. `urls` gives each item's source."""
    matcher, origin = Matcher(urls), "labels"
    if isinstance(labels, pd.DataFrame):
        rows = list(read_rows(labels.to_csv(index=labels.index.name is not None).encode(), origin, matcher))
    elif isinstance(labels, Mapping | pd.Series):
        rows = [row for name, label in labels.items() for row in _rows_of(str(name), label)]
    else:
        file = Folder.at(labels)
        rows = list(read_rows(file.read(""), origin := file.url, matcher))
    if not rows:
        raise SbcError(f"{origin}: holds no labels")
    found = matcher.find(row.name for row in rows)
    if not any(found.values()):
        raise SbcError(
            f"{origin}: no label matches an item: it names {rows[0].name!r}, and items are like {min(urls)!r}"
        )
    by_item: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if len(names := found[row.name]) > 1:
            raise SbcError(f"{row.place}: {row.name!r} may be {listed(names)}; give the item's whole name")
        if names:
            by_item[names[0]].append(row)
    if strays := [text for text, names in found.items() if not names]:
        logger.warning("%s: no item matches %s: %s", origin, counted(len(strays), "name"), listed(strays))
    return dict(by_item)


def _rows_of(name: str, label: Any) -> Iterator[Row]:
    place = f"labels[{name!r}]"
    if np.ndim(label) == 0:
        yield Row(place, name, IGNORE if label is None else kind_of(str(label), place))
        return
    kinds, start = {0: GOOD, 1: ANOMALOUS, LEFT_OUT: IGNORE}, 0
    if np.ndim(label) > 1 or not np.isin(label, list(kinds)).all():
        raise SbcError(f"{place}: give each frame 0 if it is normal, 1 if it is anomalous, or -1 to leave it out")
    for value, run in groupby(np.asarray(label).tolist()):
        end = start + len(list(run))
        yield Row(place, name, kinds[value], Span("frames", start, end - 1), len(label))
        start = end


def folder_labels(urls: Mapping[str, str]) -> dict[str, list[Row]]:
    """Labels from the usual layout: a folder `good`, and one for each kind of anomaly. Empty if there is no `good`."""
    rows, has_folders = {}, any("/" in name for name in urls)
    for name, url in urls.items():
        folders = name.split("/")[:-1] or [posixpath.basename(posixpath.dirname(url))]
        if not GOOD_WORDS.isdisjoint(map(plain, folders)):
            rows[name] = [Row(url, name, GOOD)]
        elif "/" in name or not has_folders:  # a file that lies beside the folders is of no kind
            rows[name] = [Row(url, name, folders[-1].casefold())]
    return rows if any(row.kind == GOOD for (row,) in rows.values()) else {}


def item_kind(rows: list[Row]) -> str:
    """GOOD, IGNORE, or the kind of the item's first anomaly."""
    whole = [row for row in rows if row.span is None]
    anomalies = [row for row in rows if row.kind not in (GOOD, IGNORE)]
    if any(row.kind == IGNORE for row in whole):
        return IGNORE
    if anomalies and (good := next((row for row in whole if row.kind == GOOD), None)):
        raise SbcError(f"{good.place}: {good.name!r} is good here, and {anomalies[0].kind} at {anomalies[0].place}")
    return anomalies[0].kind if anomalies else GOOD


def frame_truth(rows: list[Row], item: Item, steps: np.ndarray) -> np.ndarray | None:
    """1, 0 or LEFT_OUT for each frame; None if the clip is anomalous and no span says when.

    `steps` is its STEP table. A frame lies in a span of seconds if its middle does.
    """
    if rows[0].frames not in (None, item.frames):
        raise SbcError(f"{rows[0].place}: has {rows[0].frames} labels, and {item.name} has {item.frames} frames")
    if item_kind(rows) != GOOD and not any(row.span and row.kind not in (GOOD, IGNORE) for row in rows):
        return None
    known, at = np.unique(steps["start_frame"], return_index=True)
    footage = footage_seconds([*steps["start_seconds"][at], item.seconds], item.pauses)
    middles = source_seconds(np.interp(np.arange(item.frames) + 0.5, [*known, item.frames], footage), item.pauses)
    truth = np.zeros(item.frames, np.int8)
    for row in sorted(rows, key=lambda row: row.kind == IGNORE):
        if row.span is not None and row.kind != GOOD:
            unit, start, end = row.span
            if start >= (length := item.frames if unit == "frames" else item.seconds):
                raise SbcError(f"{row.place}: the span starts at {start:g}, and {item.name} has only {length:g} {unit}")
            first, stop = (start, end + 1) if unit == "frames" else np.searchsorted(middles, [start, end])
            first = min(int(first), item.frames - 1)
            truth[first : max(int(stop), first + 1)] = LEFT_OUT if row.kind == IGNORE else 1
    return truth
