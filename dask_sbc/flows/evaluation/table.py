"""Reading a table of labels as people save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import charset_normalizer

from dask_sbc.errors import SbcError, blaming, listed
from dask_sbc.flows.evaluation.matching import Matcher
from dask_sbc.store.evaluation import GOOD

ANOMALOUS, IGNORE = "anomalous", "ignore"
GOOD_WORDS = frozenset("good ok okay normal pass passed quiet nominal nodefect nondefective defectfree".split())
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
_TELLING = frozenset(_YES_OR_NO_COLUMNS + _WORD_COLUMNS).union(*_SPAN_COLUMNS)

Line = tuple[int, list[str]]


class Span(NamedTuple):
    """A stretch of a clip in "frames", with the end included, or in "seconds"."""

    unit: str
    start: float
    end: float


class Row(NamedTuple):
    """One label. `kind` is GOOD, IGNORE or the kind of anomaly. `place` is its file and line, for messages.

    `frames` is the length that the clip must have, where each of its frames was given a label.
    """

    place: str
    name: str
    kind: str
    span: Span | None = None
    frames: int | None = None


def plain(word: str) -> str:
    """A word without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", word).casefold())


def read_rows(data: bytes, url: str, matcher: Matcher) -> Iterator[Row]:
    """The rows below the header, which is the first line that names a column of items and one of labels or spans."""
    text = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise SbcError(f"{url}: holds bytes that are no text; save the labels as CSV")
    with blaming(url, "be read as CSV", csv.Error):
        tables = [_lines(str(text), delimiter) for delimiter in ",;\t|"]
    headers = [
        (_TELLING.isdisjoint(map(plain, cells)), number, -len(cells), at, lines)
        for lines in tables
        for at, (number, cells) in enumerate(lines)
        if sum(map(bool, cells)) > 1 and not set(map(plain, cells)).isdisjoint(_ITEM_COLUMNS)
    ]
    if headers:
        *_, at, lines = min(headers)
        return _rows(lines[at][1], lines[at + 1 :], url, matcher)
    for lines in tables:
        if lines and all(len(cells) == 2 for _, cells in lines) and any(matcher.find(lines[0][1][:1]).values()):
            return _rows(["item", "label"], lines, url, matcher)
    raise SbcError(f"{url}: {'has no header with the columns item and label' if tables[0] else 'is empty'}")


def _lines(text: str, delimiter: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]


def _rows(header: list[str], lines: list[Line], url: str, matcher: Matcher) -> Iterator[Row]:
    columns = [plain(cell) for cell in header]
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
    for place, cells in records:
        if cells.get(item) and plain(cells[item]) != item:  # joined files repeat their header
            span = next(filter(None, (_span(cells, pair, place) for pair in pairs)), None)
            if label and cells.get(label):
                yield Row(place, cells[item], kind_of(cells[label], place, label, is_numeric), span)
            elif span or not label:
                yield Row(place, cells[item], ANOMALOUS if span else GOOD, span)


def _span_columns(columns: list[str], url: str) -> list[tuple[str, str]]:
    pairs = [pair for pair in _SPAN_COLUMNS if set(pair) <= set(columns)]
    if not pairs and any(re.match(r"(start|end|begin|stop)(s|sec|seconds|frame|time)?$", name) for name in columns):
        raise SbcError(f"{url}: name a span's columns start_frame and end_frame, or start_seconds and end_seconds")
    return pairs


def kind_of(value: str, place: str, column: str = "label", is_numeric: bool = False) -> str:
    """What a cell of this column says: GOOD, IGNORE, or the kind of anomaly. Among numbers, no word is a kind."""
    word, number = plain(value), _number(value)
    if word in GOOD_WORDS or word in _IGNORED or not word:
        return GOOD if word in GOOD_WORDS else IGNORE
    if number is None and word not in _NO | _YES:
        if is_numeric or column in _GOOD_COLUMNS or value.startswith("#"):
            raise SbcError(f"{place}: {value!r} is no clear label; write good or bad, yes or no, or 1 or 0")
        return unicodedata.normalize("NFKC", value).casefold()
    if (number is not None and (number < 0 or not number.is_integer())) or column not in _YES_OR_NO_COLUMNS:
        raise SbcError(f"{place}: {value!r} may mean good or bad; write those words, or 0 and 1 under `label`")
    return GOOD if (bool(number) or word in _YES) == (column in _GOOD_COLUMNS) else ANOMALOUS


def _number(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).replace(",", ".").replace("−", "-")
    return float(text) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", text) else None


def _span(cells: dict[str, str], pair: tuple[str, str], place: str) -> Span | None:
    texts, unit = [cells.get(column, "") for column in pair], _SPAN_COLUMNS[pair]
    if not any(texts):
        return None
    start, end = ((_frame if unit == "frames" else _seconds)(text, place) for text in texts)
    if end < start:
        raise SbcError(f"{place}: the span ends at {texts[1]}, before it starts at {texts[0]}")
    return Span(unit, start, end)


def _frame(text: str, place: str) -> float:
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}([,\s'’]\d{3})+", text)
    number = _number(re.sub(r"\D", "", text) if is_grouped else text)
    if number is None or number < 0 or not number.is_integer() or re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise SbcError(f"{place}: {text!r} is no clear frame number; write whole numbers from 0, such as 1234")
    return number


def _seconds(text: str, place: str) -> float:
    parts = [_number(part) for part in reversed(text.split(":"))]
    if len(parts) > 3 or None in parts or text.startswith(("-", "−")) or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise SbcError(f"{place}: {text!r} is no clear time; write seconds as 75.5 or 1:15.5")
    return sum(part * 60**power for power, part in enumerate(parts) if part)
