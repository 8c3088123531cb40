"""The commands that search an archive."""

from collections.abc import Callable
from typing import Any

import click

from dask_sbc.cli import options

_reference = click.option("--reference", required=True, metavar="REF", help="A fitted reference, or a SRC.")
_skip_self = click.option("--skip-self", is_flag=True, help="Leave out a query's match with its own file.")
_cache = click.option("--cache", metavar="DIR", help="Keep the archive's thumbnails here, for later runs.")
_common = options.combined(
    click.option("--view/--no-view", default=True, show_default=True, help="Write a page beside the table."),
    options.reading,
    options.on_cluster,
)


@click.command()
@options.source_list
@_reference
@options.output("RANKS.csv", "The table to write.")
@click.option("--top", type=int, default=5, show_default=True, metavar="K", help="Matches to list for each query.")
@click.option("--shortlist", type=int, metavar="N", help="Items to compose each query with.  [default: K + 24]")
@_skip_self
@click.option("--mirror", is_flag=True, help="If the reference is a SRC, fit it with its mirror images.")
@_common
def rank(**arguments: Any) -> None:
    """Find the reference items that are most like each query."""
    from dask_sbc.flows.archive.rank import rank_items
    from dask_sbc.report.archive import write_rank_page

    _run(rank_items, write_rank_page, **arguments)


@click.command()
@options.source_list
@options.output("CLUSTERS.csv", "The table to write.")
@click.option("-k", type=int, metavar="K", help="How many clusters to make.  [default: estimated from the data]")
@click.option("--mirror", is_flag=True, help="Let an item match another's mirror image.")
@_common
def cluster(**arguments: Any) -> None:
    """Group items that are like each other. SRC may be a fitted reference."""
    from dask_sbc.flows.archive.clustering import cluster_sources
    from dask_sbc.report.archive import write_cluster_page

    _run(cluster_sources, write_cluster_page, **arguments)


@click.command()
@options.source_list
@_reference
@options.output("SPANS.csv", "The table to write.")
@click.option("--min-evidence", type=float, metavar="BITS", help="The least evidence for a span.  [default: 60]")
@_skip_self
@click.option("--mirror", is_flag=True, help="Look for mirror images too, as a reference fitted with --mirror does.")
@_cache
@_common
def reuse(**arguments: Any) -> None:
    """Find the spans of each query that were copied from the reference."""
    from dask_sbc.flows.archive.reuse import find_reuse
    from dask_sbc.report.archive import write_reuse_page

    _run(find_reuse, write_reuse_page, **arguments)


@click.command()
@options.source_list
@options.output("GROUPS.csv", "The table to write. GROUPS_pairs.csv goes beside it.")
@_cache
@_common
def duplicates(**arguments: Any) -> None:
    """Group items that are copies of each other. SRC may be a fitted reference."""
    from dask_sbc.flows.archive.duplicates import find_duplicates
    from dask_sbc.report.archive import write_duplicates_page

    _run(find_duplicates, write_duplicates_page, **arguments)


def _run(search: Callable[..., Any], write_page: Callable[..., str], output: str, view: bool, **arguments: Any) -> None:
    """Run a search, and write its table and its page."""
    from dask_sbc.cluster.connect import sharing_a_cluster
    from dask_sbc.report.archive import page_beside
    from dask_sbc.report.site import remove_page
    from dask_sbc.store.folder import Folder

    file = Folder.at(output)
    page = page_beside(file, check=view)
    with sharing_a_cluster():
        result = search(file=file, **arguments)
        remove_page(page, with_assets=not view)  # first, so that an old page is never left beside a new table
        click.echo(result.write(file))
        if view:
            click.echo(f"View: {write_page(result, page)}")
