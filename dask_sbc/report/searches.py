"""`rank` and `reuse` as commands: a table, and a page beside it."""

import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import dask.config

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.config import setting
from dask_sbc.flows import rank, reuse
from dask_sbc.flows.searching import Matches
from dask_sbc.report.matches import site_at, write_rank_view, write_reuse_view
from dask_sbc.store.folder import Folder
from dask_sbc.store.tables import check_own_table, write_csv


def write_ranks(output: str, view: bool, arguments: dict[str, Any]) -> str:
    return _write(output, list(rank.COLUMNS), lambda: rank.rank_items(**arguments), write_rank_view if view else None)


def write_spans(output: str, view: bool, arguments: dict[str, Any]) -> str:
    return _write(
        output, list(reuse.COLUMNS), lambda: reuse.reused_spans(**arguments), write_reuse_view if view else None
    )


def _write(output: str, columns: Sequence[str], search: Callable[[], Matches], view: Callable[..., str] | None) -> str:
    file = Folder.at(output)
    page = posixpath.splitext(file.url)[0] + ".html"
    check_own_table(file, columns)
    if view:
        site_at(page)
    # Workers that can be told where to put the output can see that place.
    with dask.config.set({"sbc.scratch": setting("scratch") or file.parent.url}), sharing_a_cluster():
        found = search()
        write_csv(file.parent, posixpath.basename(file.url), columns, found.table.itertuples(index=False))
        return f"{file}: {len(found.table)} rows" + (f"\nView: {view(*found, page)}" if view else "")
