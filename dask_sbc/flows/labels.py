"""Ground truth for `evaluate`: each item's and frame's label, from a CSV table, a mapping, or the names of folders."""

import csv
import io
import logging
import posixpath
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby, zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from dask_sbc.errors import SbcError, blaming, counted, listed
from dask_sbc.media.source import Location
from dask_sbc.media.timeline import footage_seconds, source_seconds
from dask_sbc.store.evaluation import GOOD
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import casefold_path, escape_formula
from dask_sbc.store.records import Item

logger = logging.getLogger(__name__)
Labels: TypeAlias = Location | pd.DataFrame | Mapping[str, Any]
LEFT_OUT = -1
ANOMALOUS, IGNORE = "anomalous", "ignore"
_GOOD_WORDS = frozenset("good ok okay normal pass passed quiet nominal nodefect nondefective defectfree".split())
_TRUTH = dict.fromkeys("false no n negative none".split(), False) | dict.fromkeys("true yes y positive".split(), True)
_IGNORED = frozenset("ignore ignored skip unknown unsure unlabelled unlabeled na nan null".split())
_ITEM_COLUMNS = """item file filename filepath path image imagename imagefile imagepath imageid img picture photo clip
    clipname video videoname name sample part id""".split()
_LABEL_COLUMNS = """label labels groundtruth truth anomalous anomaly isanomaly isanomalous defective isdefective defect
    isdefect hasdefect bad abnormal target expect class category defecttype""".split()
_GOOD_COLUMNS = "good isgood ok isok normal isnormal pass passed".split()
_WORD_COLUMNS = "verdict result status type kind".split()
"""These do not say whether 1 is good or bad, so they must hold words."""
_SPAN_COLUMNS = {
    ("startframe", "endframe"): "frames",
    ("startseconds", "endseconds"): "seconds",
    ("frame", "frame"): "frames",
}
_ANY_LABEL_COLUMNS = frozenset(_LABEL_COLUMNS + _GOOD_COLUMNS + _WORD_COLUMNS)

_Parts = tuple[str, ...]  # a path's components


class LabelSpan(NamedTuple):
    """An interval of a clip, in the `unit` "frames" (end included) or "seconds"."""

    unit: str
    start: float
    end: float


class Label(NamedTuple):
    """A label of an item or of its `span`: GOOD, IGNORE or the kind of anomaly. `origin` is its file and line.

    `frames` is the length that the clip must have, if the labels were given frame by frame.
    """

    origin: str
    name: str
    kind: str
    span: LabelSpan | None = None
    frames: int | None = None


class ItemMatcher:
    """Looks items up by their name or by the end of their source's path, with or without the extension.

    `urls` gives each item's source. An exact name wins; otherwise case and the direction of slashes are ignored.
    """

    def __init__(self, urls: Mapping[str, str]) -> None:
        self._exact = {str(escape_formula(name)): name for name in urls} | {name: name for name in urls}
        self._by_name: dict[_Parts, set[str]] = defaultdict(set)
        self._by_suffix: dict[_Parts, set[str]] = defaultdict(set)
        for name, url in urls.items():
            for form in name, posixpath.splitext(name)[0]:
                self._by_name[_parts(form)].add(name)
            for form in name, url, posixpath.splitext(name)[0], posixpath.splitext(url)[0]:
                for start in range(len(parts := _parts(form))):
                    self._by_suffix[parts[start:]].add(name)

    def find(self, text: str) -> list[str]:
        """The names of the items that a text may refer to."""
        if text in self._exact:
            return [self._exact[text]]
        return sorted(self._by_name.get(parts := _parts(text)) or self._by_suffix.get(parts, set()))


def _parts(name: str) -> _Parts:
    return tuple(part.strip() for part in re.split(r"[/\\]", casefold_path(name)) if part.strip() not in ("", "."))


def given_labels(labels: Labels, urls: Mapping[str, str]) -> dict[str, list[Label]]:
    """The labels of each item that has any. `urls` gives each item's source."""
    matcher, origin = ItemMatcher(urls), "labels"
    if isinstance(labels, pd.DataFrame):
        rows = list(_read_table(labels.to_csv(index=labels.index.name is not None), origin))
    elif isinstance(labels, Mapping | pd.Series):
        rows = [row for name, label in labels.items() for row in _labels_of_value(str(name), label)]
    else:
        file = Folder.at(labels)
        # Excel saves in cp1252. The library would warn of an empty file's encoding.
        text = UnicodeDammit(file.read("") or b"\n", user_encodings=["utf-8", "cp1252"]).unicode_markup
        rows = list(_read_table(text or "", origin := file.url))
    if not rows:
        raise SbcError(f"{origin}: holds no labels")
    found = {row.name: matcher.find(row.name) for row in rows}
    if not any(found.values()):
        raise SbcError(
            f"{origin}: no label matches an item: it names {rows[0].name!r}, and items are like {min(urls)!r}"
        )
    by_item: dict[str, list[Label]] = defaultdict(list)
    for row in rows:
        if len(names := found[row.name]) > 1:
            raise SbcError(f"{row.origin}: {row.name!r} may be {listed(names)}; give the item's whole name")
        if names:
            by_item[names[0]].append(row)
    if unmatched := [text for text, names in found.items() if not names]:
        logger.warning("%s: no item matches %s: %s", origin, counted(len(unmatched), "name"), listed(unmatched))
    return dict(by_item)


def _labels_of_value(name: str, label: Any) -> Iterator[Label]:
    origin = f"labels[{name!r}]"
    if np.ndim(label) == 0:
        yield Label(origin, name, IGNORE if label is None else _kind_of(str(label), origin))
        return
    kinds, start = {0: GOOD, 1: ANOMALOUS, LEFT_OUT: IGNORE}, 0
    if np.ndim(label) > 1 or not np.isin(label, list(kinds)).all():
        raise SbcError(f"{origin}: give each frame 0 if it is normal, 1 if it is anomalous, or -1 to leave it out")
    for value, run in groupby(np.asarray(label).tolist()):
        end = start + len(list(run))
        yield Label(origin, name, kinds[value], LabelSpan("frames", start, end - 1), len(label))
        start = end


def folder_labels(urls: Mapping[str, str]) -> dict[str, list[Label]]:
    """Labels from the usual layout: a folder `good`, and one for each kind of anomaly. Empty if there is no `good`."""
    rows, has_folders = {}, any("/" in name for name in urls)
    for name, url in urls.items():
        folders = name.split("/")[:-1] or [posixpath.basename(posixpath.dirname(url))]
        if not _GOOD_WORDS.isdisjoint(map(_normalized, folders)):
            rows[name] = [Label(url, name, GOOD)]
        elif "/" in name or not has_folders:  # a file that lies beside the folders has no label
            rows[name] = [Label(url, name, folders[-1].casefold())]
    return rows if any(row.kind == GOOD for (row,) in rows.values()) else {}


def item_kind(rows: list[Label]) -> str:
    """GOOD, IGNORE, or the kind of the item's first anomaly."""
    whole = [row for row in rows if row.span is None]
    anomalies = [row for row in rows if row.kind not in (GOOD, IGNORE)]
    if any(row.kind == IGNORE for row in whole):
        return IGNORE
    if anomalies and (good := next((row for row in whole if row.kind == GOOD), None)):
        raise SbcError(f"{good.origin}: {good.name!r} is good here, and {anomalies[0].kind} at {anomalies[0].origin}")
    return anomalies[0].kind if anomalies else GOOD


def frame_truth(rows: list[Label], item: Item, steps: np.ndarray) -> np.ndarray | None:
    """1, 0 or LEFT_OUT for each frame; None if the clip is anomalous and no span says when.

    `steps` is the item's STEP table. A frame is in a span of seconds if its midpoint is.
    """
    if rows[0].frames not in (None, item.frames):
        raise SbcError(f"{rows[0].origin}: has {rows[0].frames} labels, and {item.name} has {item.frames} frames")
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
                raise SbcError(
                    f"{row.origin}: the span starts at {start:g}, and {item.name} has only {length:g} {unit}"
                )
            first, stop = (start, end + 1) if unit == "frames" else np.searchsorted(middles, [start, end])
            first = min(int(first), item.frames - 1)
            truth[first : max(int(stop), first + 1)] = LEFT_OUT if row.kind == IGNORE else 1
    return truth


def _normalized(word: str) -> str:
    """A word without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", word).casefold())


def _read_rows(text: str, url: str) -> tuple[list[str], dict[str, dict[str, str]]]:
    """A CSV table's normalised headings, and its rows by their origin. Lines above the header are ignored."""
    if "\0" in text:
        raise SbcError(f"{url}: holds bytes that are no text; save the labels as CSV")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        if columns := next(filter(None, map(_headings, reader)), None):
            break
    else:
        raise SbcError(f"{url}: has no header with the columns item and label, or item, start_frame and end_frame")
    rows, width = {}, max(at for at, column in enumerate(columns, 1) if column)
    for cells in reader:
        origin = f"{url}, line {reader.line_num}"
        if "".join(cells[width:]).strip():
            raise SbcError(f"{origin}: has more cells than the header; give each label or span a row of its own")
        if _headings(cells) != columns:  # joined files repeat their header
            rows[origin] = dict(zip_longest(columns, map(str.strip, cells), fillvalue=""))
    return columns, rows


def _headings(cells: list[str]) -> list[str]:
    """A header's normalised cells, or none for another line. Numbers are dropped, so start_frame_2 is a repeat."""
    words = [_normalized(cell).rstrip(string.digits) for cell in cells]
    return words if {*words} & {*_ITEM_COLUMNS} and {*words} & _ANY_LABEL_COLUMNS.union(*_SPAN_COLUMNS) else []


def _read_table(text: str, url: str) -> Iterator[Label]:
    with blaming(url, "be read as CSV", csv.Error):
        columns, rows = _read_rows(text, url)
    item = next(column for column in _ITEM_COLUMNS if column in columns)
    pair = next((pair for pair in _SPAN_COLUMNS if set(pair) <= set(columns)), None)
    others = set(columns) - {"starttime"}  # alone, as in summary.csv, it says when an item was recorded
    if not pair and any(re.fullmatch(r"(start|end|begin|stop)(s|sec|seconds|frame|time)?", name) for name in others):
        raise SbcError(f"{url}: name a span's columns start_frame and end_frame, or start_seconds and end_seconds")
    binary = {column for column in columns if column and {0, 1} <= {_number(row[column]) for row in rows.values()}}
    label = _label_column(columns, binary - {item, *(pair or ())}, url)
    if twice := [column for column in (item, label, *(pair or ())) if column and columns.count(column) > 1]:
        raise SbcError(f"{url}: has two columns {twice[0]}; keep one, and give each label or span a row of its own")
    name = value = ""
    for origin, row in rows.items():
        span, own_value = pair and _span(row, pair, origin), row[label] if label else ""
        if not row[item] and (own_value or span) and not (span and name):
            raise SbcError(f"{origin}: names no item")
        # A spreadsheet saves merged cells in their first row only, so a span without an item continues the row above.
        name, value = (row[item], own_value) if row[item] else (name, own_value or value)
        if span or (row[item] and (value or not label)):
            kind = _kind_of(value, origin, label, label in binary) if value else ANOMALOUS if span else GOOD
            yield Label(origin, name, kind, span)


def _label_column(columns: list[str], binary: set[str], url: str) -> str:
    """The column `label`, or else the only one that may hold labels, or "". The `binary` columns hold 0 and 1."""
    if "label" in columns or _ANY_LABEL_COLUMNS.isdisjoint(columns):
        return "label" if "label" in columns else ""
    # A one-hot table has a binary column for each class, and its 0 does not mean normal.
    if len(rivals := [column for column in columns if column in _ANY_LABEL_COLUMNS | binary]) > 1:
        raise SbcError(f"{url}: several columns may hold the labels: {listed(rivals, 10)}; keep one, or name it label")
    return rivals[0]


def _kind_of(value: str, origin: str, column: str = "label", is_numeric: bool = False) -> str:
    """Parse a cell as GOOD, IGNORE or a kind of anomaly. In a column of 0s and 1s, an unknown word is an error."""
    word, number = _normalized(value), _number(value)
    if word in _GOOD_WORDS or word in _IGNORED or value in ("", "?"):
        return GOOD if word in _GOOD_WORDS else IGNORE
    if word and number is None and word not in _TRUTH:
        if is_numeric or column in _GOOD_COLUMNS or value.startswith("#"):  # such as Excel's #REF!
            raise SbcError(f"{origin}: {value!r} is no clear label; write good or bad, yes or no, or 1 or 0")
        return unicodedata.normalize("NFKC", value).casefold()
    if (truth := _TRUTH.get(word, number)) not in (0, 1) or column not in _LABEL_COLUMNS + _GOOD_COLUMNS:
        raise SbcError(f"{origin}: {value!r} may mean good or bad; write those words, or 0 and 1 under `label`")
    return GOOD if truth == (column in _GOOD_COLUMNS) else ANOMALOUS


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text.replace(",", ".").replace("−", "-"))
    return None


def _span(cells: dict[str, str], pair: tuple[str, str], origin: str) -> LabelSpan | None:
    texts, unit = [cells[column] for column in pair], _SPAN_COLUMNS[pair]
    if not any(texts):
        return None
    start, end = ((_frame if unit == "frames" else _seconds)(text, origin) for text in texts)
    if end < start:
        raise SbcError(f"{origin}: the span ends at {texts[1]}, before it starts at {texts[0]}")
    return LabelSpan(unit, start, end)


def _frame(text: str, origin: str) -> float:
    if not (whole := re.fullmatch(r"(\d+)([.,]00?)?", text)):
        raise SbcError(f"{origin}: {text!r} is no clear frame number; write whole numbers from 0, such as 1234")
    return int(whole[1])


def _seconds(text: str, origin: str) -> float:
    # The comma of 1,234 may be a decimal point or a thousands separator.
    if not re.fullmatch(r"(\d+:){0,2}\d+([.,]\d+)?", text) or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise SbcError(f"{origin}: {text!r} is no clear time; write seconds as 75.5 or 1:15.5")
    return float(np.polyval([float(part) for part in text.replace(",", ".").split(":")], 60))
