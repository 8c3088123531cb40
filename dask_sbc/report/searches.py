"""`rank` and `reuse` as commands: a table, and a page beside it."""

import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.errors import SbcError, counted
from dask_sbc.flows.archive import rank, reuse
from dask_sbc.flows.archive.queries import Matches, SearchRequest
from dask_sbc.flows.inputs.finding import Reading, Sources
from dask_sbc.report.matches import site_at, write_rank_view, write_reuse_view
from dask_sbc.store.folder import Folder
from dask_sbc.store.tables import check_own_table, write_csv


def write_ranks(top: int, shortlist: int | None, **common: Any) -> str:
    return _write(partial(rank.rank_items, top=top, shortlist=shortlist), list(rank.COLUMNS), write_rank_view, **common)


def write_spans(min_evidence: float | None, **common: Any) -> str:
    return _write(
        partial(reuse.reused_spans, min_evidence=min_evidence), list(reuse.COLUMNS), write_reuse_view, **common
    )


def _write(
    search: Callable[[SearchRequest], Matches],
    columns: Sequence[str],
    draw: Callable[..., str],
    *,
    sources: Sources,
    reference: str,
    output: str,
    mirror: bool,
    view: bool,
    **reading: Any,
) -> str:
    file = Folder.at(output)
    page = posixpath.splitext(file.url)[0] + ".html"
    check_own_table(file, columns)
    if view and page == file.url:
        raise SbcError(f"{file}: the table is a CSV file, and its page goes beside it; name it .csv")
    if view:
        site_at(page)
    with sharing_a_cluster():
        found = search(SearchRequest(sources, reference, mirror, Reading(**reading), file))
        write_csv(file.parent, posixpath.basename(file.url), columns, found.table.itertuples(index=False))
        return f"{file}: {counted(len(found.table), 'row')}" + (f"\nView: {draw(*found, page)}" if view else "")
