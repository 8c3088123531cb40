"""The archive's commands: each writes a table, and a page beside it."""

import posixpath
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.errors import SbcError, counted
from dask_sbc.flows.archive import rank, reuse
from dask_sbc.flows.archive.queries import Matches, SearchRequest
from dask_sbc.flows.inputs.finding import Reading, Sources
from dask_sbc.report.matches import write_rank_view, write_reuse_view
from dask_sbc.report.table_pages import records, remove_page, site_at
from dask_sbc.store.folder import Folder
from dask_sbc.store.tables import check_own_table, write_csv

if TYPE_CHECKING:
    import pandas as pd

_KNOWN_BY_COLUMNS = 8  # new columns go last, and an earlier release's table may be overwritten too
_NAMED_FAILURES = 5


class Answer(NamedTuple):
    """What a command found. `draw` writes the page at a URL and returns its path. `summary` replaces "N rows"."""

    table: "pd.DataFrame"
    draw: Callable[[str], str]
    summary: str = ""


def write_answer(find: Callable[[Folder], Answer], columns: Iterable[str], output: str, view: bool) -> str:
    """Write the table that `find` gives and, with `view`, its page. Return what to tell the user.

    `find` is handed the table's file, once it is known that neither that nor the page would overwrite another's.
    The page of an earlier table is never left beside the new one.
    """
    file, columns = Folder.at(output), list(columns)
    page = posixpath.splitext(file.url)[0] + ".html"
    check_own_table(file, columns[:_KNOWN_BY_COLUMNS])
    if view and page == file.url:
        raise SbcError(f"{file}: the table is a CSV file, and its page goes beside it; name it .csv")
    if view:
        site_at(page)
    with sharing_a_cluster():
        table, draw, summary = find(file)
        remove_page(page, with_assets=not view)  # also with `view`, since drawing may be interrupted
        write_csv(file.parent, posixpath.basename(file.url), columns, map(dict.values, records(table[columns])))
        lines = [f"{file}: {summary or counted(len(table), 'row')}", *_not_searched(table.attrs["failed"])]
        return "\n".join([*lines, f"View: {draw(page)}"] if view else lines)


def _not_searched(failed: Mapping[str, str]) -> list[str]:
    names, more = sorted(failed)[:_NAMED_FAILURES], len(failed) - _NAMED_FAILURES
    listed = ", ".join(names) + (f" and {more} more" if more > 0 else "")
    return [f"{counted(len(failed), 'item')} not searched, and so not in the table: {listed}"] if failed else []


def write_ranks(top: int, shortlist: int | None, skip_self: bool, **common: Any) -> str:
    search = partial(rank.rank_items, top=top, shortlist=shortlist, skip_self=skip_self)
    return _write_matches(search, rank.COLUMNS, write_rank_view, **common)


def write_spans(min_evidence: float | None, skip_self: bool, cache: str | None, **common: Any) -> str:
    search = partial(reuse.reused_spans, min_evidence=min_evidence, skip_self=skip_self, cache=cache)
    return _write_matches(search, reuse.COLUMNS, write_reuse_view, **common)


def _write_matches(
    search: Callable[[SearchRequest], Matches],
    columns: Iterable[str],
    draw: Callable[..., str],
    *,
    sources: Sources,
    reference: str,
    output: str,
    mirror: bool,
    view: bool,
    **reading: Any,
) -> str:
    def find(file: Folder) -> Answer:
        found = search(SearchRequest(sources, reference, mirror, Reading(**reading), file))
        return Answer(found.table, partial(draw, *found))

    return write_answer(find, columns, output, view)
