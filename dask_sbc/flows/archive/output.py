"""What the archive's commands write: a table, and a scratch folder while they run."""

import posixpath
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.config import setting
from dask_sbc.errors import counted, listed
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import check_own_table, write_csv
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, type | str]
"""The names and types of a table's columns."""
BOX_COLUMNS: Columns = dict.fromkeys(("x0", "y0", "x1", "y1"), int)


class ArchiveResult(NamedTuple):
    """A command's table, and by name the `items` that it was given and the `references` that it searched.

    `table.attrs["failed"]` gives the cause for each item that failed. `summary` is printed in place of the number of
    rows. Only `duplicates` has `pairs`.
    """

    table: "pd.DataFrame"
    items: Mapping[str, Item]
    references: Mapping[str, Item] = {}
    summary: str = ""
    pairs: "pd.DataFrame | None" = None

    def write(self, file: Folder) -> str:
        """Write the tables as CSV files, and return the text to print."""
        lines = [f"{file}: {self.summary or counted(len(self.table), 'row')}"]
        if self.pairs is not None:
            _write_table(pairs_file(file), self.pairs)
            lines.append(f"{pairs_file(file)}: {counted(len(self.pairs), 'pair')} with footage in common")
        _write_table(file, self.table)
        if failed := sorted(self.table.attrs["failed"]):
            lines.append(f"{counted(len(failed), 'item')} not searched, and so not in the table: {listed(failed, 5)}")
        return "\n".join(lines)


def make_table(rows: Iterable[Sequence[object]], columns: Columns, failed: Mapping[str, str]) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(rows, columns=list(columns)).astype(columns)
    table.attrs["failed"] = failed
    return table


def records(table: "pd.DataFrame") -> list[dict[str, Any]]:
    """The table's rows, with None for NaN."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def pairs_file(file: Folder) -> Folder:
    return Folder(posixpath.splitext(file.url)[0] + "_pairs.csv")


def _write_table(file: Folder, table: "pd.DataFrame") -> None:
    write_csv(file.parent, posixpath.basename(file.url), list(table), map(dict.values, records(table)))


@contextmanager
def scratch_folder(file: Folder | None, columns: Iterable[str]) -> Iterator[Folder]:
    """Check that a table may be written to `file`, and yield a temporary folder for the work on it.

    The folder is named after the file. If the command stops early, its work stays there for the next run to resume
    from. A Python call has no file, and its folder is always removed. The whole block shares one cluster.
    """
    if file:
        check_own_table(file, list(columns))
    # Beside the table, because the workers are likely to see that folder.
    parent = Folder.at(setting("scratch") or (file.parent.url if file else tempfile.gettempdir()))
    folder = parent / f"dask-sbc-{key_of(file.url) if file else uuid.uuid4().hex}"
    try:
        with sharing_a_cluster():
            yield folder
    except BaseException:
        # A fit that failed before it had a model leaves nothing worth keeping.
        if not (file and (set(folder.names()) - {"reference"} or folder.exists("reference/models"))):
            folder.remove()
        raise
    folder.remove()
