"""Putting items' names and values safely into CSV files, notebook HTML and file names. A name may hold anything."""

import csv
import html
import io
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.listing import MEDIA_SUFFIXES
from dask_sbc.media.source import Source, escape_name, filesystem, local_path
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_HTML_ROWS = 20
_UNSAFE_IN_PATHS = re.compile(r'[\x00-\x1f\x7f<>:"\\|?*\ud800-\udfff]|^[. ]|[. ]$')
_NAME_BYTES = 180  # of the 255 that file systems allow; the rest is for what a caller adds


def escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in rows)
    return escape_name(text.getvalue()).encode()  # older stores hold names that were not escaped


def write_csv(folder: Folder, key: str, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table, unless the file already has exactly this content."""
    data = csv_bytes([columns]) + csv_bytes(rows)
    if not folder.exists(key) or folder.read(key) != data:
        folder.write(key, data)


def check_own_table(file: Folder, columns: Sequence[str]) -> None:
    """Raise if the file exists and does not start with these columns, so that no other file is overwritten."""
    fs, path = filesystem(file.url)
    header = csv_bytes([columns]).rstrip()
    with blaming(file, "be written", OSError):
        if fs.isdir(path):
            raise SbcError(f"{file}: is a folder; name a CSV file")
        if fs.exists(path) and fs.size(path) and fs.cat_file(path, start=0, end=len(header)) != header:
            raise SbcError(f"{file}: exists and is no table of this kind; name another file")


def html_table(title: str, columns: Sequence[str], rows: Iterable[Iterable[object]], count: int = 0) -> str:
    """An HTML table of the first rows. `count` is the number of all rows, for a note on how many are left out."""
    head = "".join(f"<th>{_html(column)}</th>" for column in columns)
    cells = ("".join(f"<td>{_html(value)}</td>" for value in row) for row in islice(rows, _HTML_ROWS))
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    rest = f"<p>and {count - _HTML_ROWS:,} more</p>" if count > _HTML_ROWS else ""
    # The classes keep MathJax from reading dollar signs in names.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_html(title)}</b></p>'
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{rest}</div>"
    )


def items_table(title: str, items: Sequence[Item], failed: Mapping[str, str]) -> str:
    """HTML tables of a store's items and of its failures."""
    rows = ([item.name, *item.size[::-1], item.frames] for item in items)
    failures = html_table("Failed", ["item", "message"], failed.items(), len(failed)) if failed else ""
    return html_table(title, ["item", "width", "height", "frames"], rows, len(items)) + failures


def _html(value: object) -> str:
    text = "" if value is None else f"{value:,.2f}" if isinstance(value, float) else str(value)
    return html.escape(escape_name(text))


def name_without_suffix(source: Source) -> str:
    """Only the suffix of a known format is left out. In `cam.001` it is what tells the files apart."""
    stem, suffix = posixpath.splitext(source.name)
    return stem if source.kind in ("image", "video", "array") and suffix.lower() in MEDIA_SUFFIXES else source.name


def safe_path(name: str) -> str:
    """Turn an item's name into a relative path that is valid on every file system."""
    parts = (_UNSAFE_IN_PATHS.sub("_", part) for part in local_path(name).split("/") if part)
    return "/".join(part.encode()[:_NAME_BYTES].decode(errors="ignore") for part in parts) or "_"


def casefold_path(path: str) -> str:
    """Normalise a path for comparing. Windows and macOS ignore case, and how accents are encoded."""
    return unicodedata.normalize("NFC", path).casefold()
