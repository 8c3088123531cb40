"""The commands `masks`, `shapes` and `count`."""

import re
from typing import Any

import click

import dask_sbc as sbc
from dask_sbc.cli import options
from dask_sbc.errors import counted

_COUNT = click.IntRange(min=1)
_overwrite = click.option("--overwrite", is_flag=True, help="Start anew, and replace whatever output is there.")
_store = click.argument("masks", metavar="MASKS.zarr")


def _grid(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+(x[0-9]+){1,2}", text.lower()):
        raise click.BadParameter(f"{text!r} is not HxW or TxHxW, such as 32x32")
    return tuple(map(int, text.lower().split("x")))


def _line(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def _announce(store: Any) -> None:
    click.echo(f"{store.url}: {len(store)} masks of {'x'.join(map(str, store.shape[1:]))}")


@click.group(context_settings={"show_default": True})
def masks() -> None:
    """Gather binary masks into a store."""


@masks.command()
@options.source_list
@options.output("MASKS.zarr", "The store to write.")
@click.option("--shape", type=_grid, metavar="[Tx]HxW", help="Crop to the foreground and resample, keeping the aspect.")
@click.option("--threshold", type=float, metavar="V", help="Take values above V as foreground.")
@click.option("--volumes", is_flag=True, help="Read a 3-D array or a file of several pages as one 3-D mask.")
@options.root
@_overwrite
@options.on_cluster
def ingest(**arguments: Any) -> None:
    """Read mask images and .npy, .npz and zarr arrays."""
    from dask_sbc.flows.masks.ingest import ingest_masks

    _announce(ingest_masks(**arguments))


@masks.command()
@options.source_list
@options.output("MASKS.zarr", "The store to write.")
@click.option("--shape", type=_grid, default="32x32", metavar="[Tx]HxW", help="The masks' grid.")
@click.option("--size", default=360, metavar="N", help="Cap a video's shorter side at N pixels.")
@click.option("--threshold", default=30.0, metavar="V", help="Foreground differs from the background by V of 255.")
@click.option("--min-area", default=0.001, metavar="SHARE", help="The smallest blob, as a share of the frame.")
@click.option("--every", type=_COUNT, default=1, metavar="N", help="Take every Nth frame.")
@_overwrite
@options.reading
@options.on_cluster
def extract(**arguments: Any) -> None:
    """Take the blobs of fixed-camera videos, or the regions of results."""
    from dask_sbc.flows.masks.extract import extract_masks

    _announce(extract_masks(**arguments))


@click.group(context_settings={"show_default": True})
def shapes() -> None:
    """Learn shape prototypes from masks, and score masks by them."""


@shapes.command()
@_store
@options.output("MODEL.zarr", "The model to write.")
@click.option("-k", "components", type=_COUNT, metavar="K", help="Prototypes.  [default: by held-out code length]")
@click.option(
    "--pixel-weights",
    type=click.Choice(["variance", "uniform"]),
    default="variance",
    help="How much each pixel counts.",
)
@click.option("--n-init", type=_COUNT, default=1, metavar="N", help="Keep the best of N starts.")
@click.option("--max-iter", type=_COUNT, default=100, metavar="N", help="Stop after N iterations.")
@click.option("--tol", type=click.FloatRange(min=0), default=1e-3, metavar="NATS", help="Stop at a smaller gain.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Seeds the starts.")
@_overwrite
@options.on_cluster
def fit(masks: str, output: str, overwrite: bool, **settings: Any) -> None:
    """Fit a weighted Bernoulli mixture by EM, and draw it."""
    from dask_sbc.flows.mixture.models import PICTURE, fit_shapes
    from dask_sbc.media.source import absolute_url
    from dask_sbc.store.shapes import MixtureOptions

    fitted = fit_shapes(masks, output, MixtureOptions(**settings), overwrite=overwrite)
    click.echo(
        f"{absolute_url(output)}/{PICTURE}: {fitted.components} prototypes of {fitted.masks} masks, "
        f"log-likelihood {fitted.history[-1]:.3f} after {len(fitted.history)} iterations"
    )


@shapes.command()
@_store
@click.option("--model", required=True, metavar="MODEL.zarr", help="A fitted shape model.")
@options.output("SCORES.csv", "The table to write.")
@options.on_cluster
def score(masks: str, model: str, output: str) -> None:
    """Give each mask's component, probability, log-likelihood and bits."""
    from dask_sbc.flows.mixture.models import score_shapes

    click.echo(f"{output}: {score_shapes(masks, model, output)} masks")


@click.command()
@click.argument("sources", nargs=-1, metavar="[SRC]...")
@options.output("DIR", "The folder to fill or extend, one for each camera.")
@click.option("--model", metavar="MODEL.zarr", help="Reuse the model.zarr of an earlier run on this camera.")
@click.option("--zone", "zones", multiple=True, metavar="MASK.png", help="Also count in the area that is white here.")
@click.option(
    "--line", "lines", type=_line, multiple=True, metavar="X0,Y0,X1,Y1", help="Count the crossings of this line."
)
@click.option("--reset", is_flag=True, help="Drop the zones and lines that the output remembers.")
@click.option("--again", is_flag=True, help="Also count sources that were forgotten.")
@click.option("--size", type=int, metavar="N", help="Cap the shorter side at N pixels.  [default: 360]")
@click.option("--view/--no-view", default=True, help="Write DIR/report.html.  [default: view]")
@options.reading
@options.on_cluster
def count(zones: tuple[str, ...], lines: tuple[tuple[float, ...], ...], **arguments: Any) -> None:
    """Count and follow the people in fixed-camera video.

    It learns the scene's usual moving figure from the footage, and cannot tell a person from a thing of that shape.
    --zone and --line may be repeated, and the output remembers them. Changing them needs no SRC.
    """
    counts = sbc.count(zones=zones or None, lines=lines or None, **arguments)
    summary = counts.summary
    found = f"{counted(summary.tracks.sum(), 'track')}, at most {max(summary.highest_count, default=0)} at once"
    click.echo(f"{counts.url}/counts.csv: {counted(len(summary), 'item')}, {found}")
    if arguments["view"]:
        click.echo(f"View: {counts.url}/report.html")
