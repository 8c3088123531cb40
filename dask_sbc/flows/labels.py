"""Ground truth for `evaluate`: each item's and frame's label, from a CSV table, a mapping, or the names of folders."""

import csv
import io
import logging
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import charset_normalizer
import numpy as np
import pandas as pd

from dask_sbc.errors import SbcError, blaming, counted, listed
from dask_sbc.media.source import Location
from dask_sbc.media.timeline import footage_seconds, source_seconds
from dask_sbc.store.evaluation import GOOD
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import escape_formula
from dask_sbc.store.records import Item

logger = logging.getLogger(__name__)
Labels: TypeAlias = Location | pd.DataFrame | Mapping[str, Any]
LEFT_OUT = -1
ANOMALOUS, IGNORE = "anomalous", "ignore"
_GOOD_WORDS = frozenset("good ok okay normal pass passed quiet nominal nodefect nondefective defectfree".split())
_NO, _YES = frozenset("false no n negative none".split()), frozenset("true yes y positive".split())
_IGNORED = frozenset("ignore ignored skip unknown unsure unlabelled unlabeled na nan null".split())
_ITEM_COLUMNS = """item file filename filepath path image imagename imagefile imagepath imageid img picture photo clip
    clipname video videoname name sample part id""".split()
_LABEL_COLUMNS = """label labels groundtruth truth anomalous anomaly isanomaly isanomalous defective isdefective defect
    isdefect hasdefect bad abnormal target expect class category defecttype""".split()
_GOOD_COLUMNS = "good isgood ok isok normal isnormal pass passed".split()
_YES_OR_NO_COLUMNS = _LABEL_COLUMNS + _GOOD_COLUMNS
_WORD_COLUMNS = "verdict result status type kind".split()
"""These do not say whether 1 is good or bad, so they must hold words."""
_SPAN_COLUMNS = {
    ("startframe", "endframe"): "frames",
    ("startseconds", "endseconds"): "seconds",
    ("frame", "frame"): "frames",
}
_HEADER_WORDS = frozenset(_YES_OR_NO_COLUMNS + _WORD_COLUMNS).union(*_SPAN_COLUMNS)

_Line = tuple[int, list[str]]  # a line's number and its cells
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
                for suffix in _path_suffixes(_parts(form)):
                    self._by_suffix[suffix].add(name)

    def find(self, texts: Iterable[str]) -> dict[str, list[str]]:
        """The names of the items that each text may refer to.

        If no text matches, they may be paths from before the sources moved, so their leading folders are ignored. This
        is a last resort, since it would also match another camera's clips of the same names.
        """
        found = {text: self._find(text) for text in texts}
        return found if any(found.values()) else {text: self._find_moved(text) for text in found}

    def _find(self, text: str) -> list[str]:
        if text in self._exact:
            return [self._exact[text]]
        return sorted(self._by_name.get(parts := _parts(text)) or self._by_suffix.get(parts, set()))

    def _find_moved(self, text: str) -> list[str]:
        return sorted(next(filter(None, map(self._by_name.get, _path_suffixes(_parts(text)))), ()))


def _parts(name: str) -> _Parts:
    normalized = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return tuple(part.strip() for part in normalized.split("/") if part.strip() not in ("", "."))


def _path_suffixes(parts: _Parts) -> list[_Parts]:
    """Longest first."""
    return [parts[start:] for start in range(len(parts))]


def given_labels(labels: Labels, urls: Mapping[str, str]) -> dict[str, list[Label]]:
    """The labels of each item that has any. `urls` gives each item's source."""
    matcher, origin = ItemMatcher(urls), "labels"
    if isinstance(labels, pd.DataFrame):
        rows = list(_read_table(labels.to_csv(index=labels.index.name is not None).encode(), origin, matcher))
    elif isinstance(labels, Mapping | pd.Series):
        rows = [row for name, label in labels.items() for row in _labels_of_value(str(name), label)]
    else:
        file = Folder.at(labels)
        rows = list(_read_table(file.read(""), origin := file.url, matcher))
    if not rows:
        raise SbcError(f"{origin}: holds no labels")
    found = matcher.find(row.name for row in rows)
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


def _read_table(data: bytes, url: str, matcher: ItemMatcher) -> Iterator[Label]:
    """The labels of a CSV file. Its header is the first line that names a column of items and of labels or spans."""
    text = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise SbcError(f"{url}: holds bytes that are no text; save the labels as CSV")
    with blaming(url, "be read as CSV", csv.Error):
        tables = [_csv_lines(str(text), delimiter) for delimiter in ",;\t|"]
    headers = [
        (_HEADER_WORDS.isdisjoint(map(_normalized, cells)), number, -len(cells), at, lines)
        for lines in tables
        for at, (number, cells) in enumerate(lines)
        if sum(map(bool, cells)) > 1 and not set(map(_normalized, cells)).isdisjoint(_ITEM_COLUMNS)
    ]
    if headers:
        *_, at, lines = min(headers)
        return _labels_of_rows(lines[at][1], lines[at + 1 :], url, matcher)
    for lines in tables:
        if lines and all(len(cells) == 2 for _, cells in lines) and any(matcher.find(lines[0][1][:1]).values()):
            return _labels_of_rows(["item", "label"], lines, url, matcher)
    raise SbcError(f"{url}: {'has no header with the columns item and label' if tables[0] else 'is empty'}")


def _csv_lines(text: str, delimiter: str) -> list[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]


def _labels_of_rows(header: list[str], lines: list[_Line], url: str, matcher: ItemMatcher) -> Iterator[Label]:
    columns = [_normalized(cell) for cell in header]
    records = [(f"{url}, line {number}", dict(zip(columns, cells, strict=False))) for number, cells in lines]
    item = max(
        (column for column in _ITEM_COLUMNS if column in columns),
        key=lambda column: sum(map(bool, matcher.find(cells.get(column, "") for _, cells in records).values())),
    )
    label = next((column for column in _YES_OR_NO_COLUMNS + _WORD_COLUMNS if column in columns), None)
    pairs = _span_columns(columns, url)
    if label is None and not pairs and len(others := set(columns) - {item, ""}) == 1:
        (label,) = others
    if label is None and not pairs:
        raise SbcError(f"{url}: needs a column label, or start_frame and end_frame; it has {listed(header, 10)}")
    if twice := [column for column in (item, label) if column and columns.count(column) > 1]:
        raise SbcError(f"{url}: has two columns {twice[0]}; keep one")
    is_numeric = {0, 1} <= {_number(cells.get(label or "", "")) for _, cells in records}
    for origin, cells in records:
        if cells.get(item) and _normalized(cells[item]) != item:  # joined files repeat their header
            span = next(filter(None, (_span(cells, pair, origin) for pair in pairs)), None)
            if label and cells.get(label):
                yield Label(origin, cells[item], _kind_of(cells[label], origin, label, is_numeric), span)
            elif span or not label:
                yield Label(origin, cells[item], ANOMALOUS if span else GOOD, span)


def _span_columns(columns: list[str], url: str) -> list[tuple[str, str]]:
    pairs = [pair for pair in _SPAN_COLUMNS if set(pair) <= set(columns)]
    if not pairs and any(re.match(r"(start|end|begin|stop)(s|sec|seconds|frame|time)?$", name) for name in columns):
        raise SbcError(f"{url}: name a span's columns start_frame and end_frame, or start_seconds and end_seconds")
    return pairs


def _kind_of(value: str, origin: str, column: str = "label", is_numeric: bool = False) -> str:
    """Parse a cell as GOOD, IGNORE or a kind of anomaly. In a column of 0s and 1s, an unknown word is an error."""
    word, number = _normalized(value), _number(value)
    if word in _GOOD_WORDS or word in _IGNORED or not word:
        return GOOD if word in _GOOD_WORDS else IGNORE
    if number is None and word not in _NO | _YES:
        if is_numeric or column in _GOOD_COLUMNS or value.startswith("#"):
            raise SbcError(f"{origin}: {value!r} is no clear label; write good or bad, yes or no, or 1 or 0")
        return unicodedata.normalize("NFKC", value).casefold()
    if (number is not None and (number < 0 or not number.is_integer())) or column not in _YES_OR_NO_COLUMNS:
        raise SbcError(f"{origin}: {value!r} may mean good or bad; write those words, or 0 and 1 under `label`")
    return GOOD if (bool(number) or word in _YES) == (column in _GOOD_COLUMNS) else ANOMALOUS


def _number(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).replace(",", ".").replace("−", "-")
    return float(text) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text) else None


def _span(cells: dict[str, str], pair: tuple[str, str], origin: str) -> LabelSpan | None:
    texts, unit = [cells.get(column, "") for column in pair], _SPAN_COLUMNS[pair]
    if not any(texts):
        return None
    start, end = ((_frame if unit == "frames" else _seconds)(text, origin) for text in texts)
    if end < start:
        raise SbcError(f"{origin}: the span ends at {texts[1]}, before it starts at {texts[0]}")
    return LabelSpan(unit, start, end)


def _frame(text: str, origin: str) -> float:
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}([,\s'’]\d{3})+", text)
    number = _number(re.sub(r"\D", "", text) if is_grouped else text)
    if number is None or number < 0 or not number.is_integer() or re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise SbcError(f"{origin}: {text!r} is no clear frame number; write whole numbers from 0, such as 1234")
    return number


def _seconds(text: str, origin: str) -> float:
    parts = [_number(part) for part in reversed(text.split(":"))]
    if len(parts) > 3 or None in parts or text.startswith(("-", "−")) or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise SbcError(f"{origin}: {text!r} is no clear time; write seconds as 75.5 or 1:15.5")
    return sum(part * 60**power for power, part in enumerate(parts) if part)
