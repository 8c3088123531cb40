"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.source import filesystem
from dask_sbc.store.folder import Folder

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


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
