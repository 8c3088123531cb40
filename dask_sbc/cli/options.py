"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]


def combined(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def output(metavar: str, text: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", required=True, metavar=metavar, help=text)


source_list = click.argument("sources", nargs=-1, required=True, metavar="SRC...")
root = click.option("--root", metavar="DIR", help="Name items by their path below this folder.")
size = click.option("--size", type=int, metavar="N", help="Cap the shorter side at N pixels.  [default: 256]")
settings = combined(
    click.option("--mirror", is_flag=True, help="Also compose from left-right mirror images."),
    size,
    click.option("--fps", type=float, metavar="R", help="Cap the frame rate at R.  [default: 30]"),
    click.option("--ignore", metavar="MASK.png", help="Ignore the area that is white in this picture."),
)
false_alarm_rate = click.option(
    "--false-alarm-rate",
    type=float,
    metavar="P",
    help="The fraction of normal images, or minutes of video, to flag.  [default: the reference's, or 0.02]",
)
name_time = combined(
    click.option(
        "--name-time", metavar="PATTERN", help="Read items' start times from their names, e.g. %Y%m%d-%H%M%S."
    ),
    click.option(
        "--time-zone",
        metavar="ZONE",
        help="The zone of those times, of messages and of rules, such as UTC or Europe/Berlin.",
    ),
)
per_folder = click.option(
    "--per-folder", is_flag=True, help="Treat each folder in SRC as a camera, with its own store in each named folder."
)
reading_files = combined(
    root,
    click.option("--axes", metavar="tyxc", help="The axes of arrays, such as cyx."),
    click.option("--value-range", type=(float, float), metavar="BLACK WHITE", help="The values of black and white."),
    click.option("--source-fps", type=float, metavar="R", help="The frame rate of sources without timestamps."),
)
reading = combined(
    click.option("--frames", is_flag=True, help="Read each folder of images as one clip."), reading_files
)
notify = click.option(
    "--notify",
    multiple=True,
    metavar="URL",
    envvar="SBC_NOTIFY",
    show_envvar=True,
    help="Send each new event: as JSON to an http(s) URL, or as a message with a picture to an address of Apprise.",
)
scoring = combined(
    output("RESULTS", "The results to create or extend."),
    click.option("--shape-prior", metavar="MODEL.zarr", help="Use this model as the prior of the regions' shapes."),
    false_alarm_rate,
    click.option("--threshold", type=float, metavar="T", help="Flag scores above T. Overrides --false-alarm-rate."),
    click.option("--rules", metavar="RULES.toml", help="Mute, limit or raise events by area and hour."),
    click.option("--learn", is_flag=True, help="Add the scored footage to the reference, and keep earlier results."),
    name_time,
    notify,
    click.option(
        "--keep",
        type=click.Choice(["all", "events"]),
        help="Store all maps, or only those around events.  [default: as last time, or all; for a stream, events]",
    ),
    per_folder,
    click.option("--reset", is_flag=True, help="Drop the options that the output remembers, such as --threshold."),
)


def on_cluster(command: Command) -> Command:
    """Add --workers and --scheduler, which say where the command's work runs."""

    @click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Start N local worker processes.")
    @click.option("--scheduler", metavar="ADDRESS", help="Join this Dask scheduler.")
    @functools.wraps(command)
    def wrapper(*, workers: int | None, scheduler: str | None, **options: Any) -> Any:
        if workers and scheduler:
            raise click.UsageError("--workers starts a local cluster and --scheduler joins one; choose one")
        from dask_sbc.cluster.connect import cluster_choice

        with cluster_choice(scheduler, workers):
            return command(**options)

    return wrapper
