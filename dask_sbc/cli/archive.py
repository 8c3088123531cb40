"""The commands that search an archive."""

from typing import Any

import click

from dask_sbc.cli import options

_reference = click.option(
    "--reference", required=True, metavar="REF", help="A fitted reference, or a SRC to fit on the way."
)
_mirror = click.option(
    "--mirror", is_flag=True, help="Fit a SRC that is given as the reference with its mirror images."
)
_view = click.option("--view/--no-view", default=True, show_default=True, help="Write a page beside the table.")


@click.command()
@options.source_list
@_reference
@options.output("RANKS.csv", "The table to write.")
@click.option("--top", type=int, default=5, show_default=True, metavar="K", help="Items to give for each query.")
@click.option("--shortlist", type=int, metavar="N", help="Items to compose each query with.  [default: K + 24]")
@click.option("--skip-self", is_flag=True, help="Leave out a query's match with its own file in the reference.")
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
@_reference
@options.output("SPANS.csv", "The table to write.")
@click.option("--min-evidence", type=float, metavar="BITS", help="What a span needs.  [default: 20 + log2 alignments]")
@_mirror
@_view
@options.reading
@options.on_cluster
def reuse(**arguments: Any) -> None:
    """Find the spans of each query that were copied from the reference."""
    from dask_sbc.report.searches import write_spans

    click.echo(write_spans(**arguments))
