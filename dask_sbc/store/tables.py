"""CSV files in which text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence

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
    """A file that already holds these rows is left alone."""
    data = csv_bytes([columns]) + csv_bytes(rows)
    if not folder.exists(key) or folder.read(key) != data:
        folder.write(key, data)
