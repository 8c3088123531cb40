"""The commands that search an archive."""

from typing import Any

import click

from dask_sbc.cli import options

_reference = click.option("--reference", required=True, metavar="REF", help="A fitted reference, or a SRC.")
_mirror = click.option(
    "--mirror", is_flag=True, help="Fit a SRC that is given as the reference with its mirror images."
)
_skip_self = click.option(
    "--skip-self", is_flag=True, help="Leave out a query's match with its own file in the reference."
)
_cache = click.option("--cache", metavar="DIR", help="Keep the archive's thumbnails here, for later runs.")
_view = click.option("--view/--no-view", default=True, show_default=True, help="Write a page beside the table.")


@click.command()
@options.source_list
@_reference
@options.output("RANKS.csv", "The table to write.")
@click.option("--top", type=int, default=5, show_default=True, metavar="K", help="Items to give for each query.")
@click.option("--shortlist", type=int, metavar="N", help="Items to compose each query with.  [default: K + 24]")
@_skip_self
@_mirror
@_view
@options.reading
@options.on_cluster
def rank(**arguments: Any) -> None:
    """Find the reference items that are most like each query."""
    from dask_sbc.report.searches import write_ranks

    click.echo(write_ranks(**arguments))


@click.command()
@options.source_list
@options.output("CLUSTERS.csv", "The table to write.")
@click.option("-k", type=int, metavar="K", help="How many clusters to make.  [default: as many as stand apart]")
@click.option("--mirror", is_flag=True, help="Let an item match another's mirror image.")
@_view
@options.reading
@options.on_cluster
def cluster(**arguments: Any) -> None:
    """Group items that are like each other. SRC may be a fitted reference."""
    from dask_sbc.report.clusters import write_clusters

    click.echo(write_clusters(**arguments))


@click.command()
@options.source_list
@_reference
@options.output("SPANS.csv", "The table to write.")
@click.option("--min-evidence", type=float, metavar="BITS", help="What a span needs.  [default: 60]")
@_skip_self
@click.option("--mirror", is_flag=True, help="Look for mirror images too, as a reference fitted with --mirror does.")
@_cache
@_view
@options.reading
@options.on_cluster
def reuse(**arguments: Any) -> None:
    """Find the spans of each query that were copied from the reference."""
    from dask_sbc.report.searches import write_spans

    click.echo(write_spans(**arguments))


@click.command()
@options.source_list
@options.output("GROUPS.csv", "The table to write. That of the pairs goes beside it.")
@_cache
@_view
@options.reading
@options.on_cluster
def duplicates(**arguments: Any) -> None:
    """Group items that are copies of each other. SRC may be a fitted reference."""
    from dask_sbc.report.duplicates import write_duplicates

    click.echo(write_duplicates(**arguments))
