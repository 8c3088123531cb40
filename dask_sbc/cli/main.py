"""The `dask-sbc` group, and the commands that fit, score and review."""

from typing import Any

import click

import dask_sbc as sbc
from dask_sbc.cli import archive, options
from dask_sbc.cli.shapes import count, masks, shapes
from dask_sbc.cli.terminal import CommandGroup, traceback_option
from dask_sbc.errors import counted


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(sbc.__version__)
@traceback_option
def main(traceback: bool) -> None:
    """Compose videos and images from pieces of a reference, and find what is left over.

    SRC is a file, a folder, a glob, a zarr array or a corpus. The exit status is 0 on success, 1 if some items,
    cameras or notifications failed and the rest succeeded, and 2 for a usage error, if no source was usable, or after
    any other error.
    """


for command in (masks, shapes, count, archive.rank, archive.cluster, archive.reuse, archive.duplicates):
    main.add_command(command)


@main.command()
@click.option("-o", "--output", default="dask-sbc-demo", show_default=True, metavar="DIR", help="The output folder.")
@options.on_cluster
def demo(output: str) -> None:
    """Fit, score and write a report on synthetic footage."""
    from dask_sbc.cli.demo import run_demo

    click.echo(run_demo(output))


@main.command()
@options.source_list
@options.output("CORPUS.zarr", "The corpus to create or extend.")
@options.size
@options.reading
@options.on_cluster
def ingest(**arguments: Any) -> None:
    """Decode sources into chunked zarr volumes."""
    corpus = sbc.ingest(**arguments)
    click.echo(f"{corpus.url}: {counted(len(corpus), 'item')}")


@main.command()
@options.source_list
@options.output("REF.zarr", "The reference to write.")
@options.settings
@click.option(
    "--features",
    metavar="builtin|dinov2-small|PATH",
    help="For images, add a pretrained network: by name, a folder with its weights, or MODEL.onnx.  [default: builtin]",
)
@click.option("--turn", type=int, metavar="DEGREES", help="For images, allow rotation by up to this angle either way.")
@options.false_alarm_rate
@click.option("--max-size", metavar="SIZE|none", help="For video, bound the reference's bytes.  [default: 1GB]")
@options.name_time
@click.option("--append", is_flag=True, help="Add the sources to an existing reference.")
@click.option("--overwrite", is_flag=True, help="Fit from scratch, and replace any existing reference.")
@options.per_folder
@options.reading
@options.on_cluster
def fit(**arguments: Any) -> None:
    """Fit a reference to normal videos or images."""
    from dask_sbc.store.reference import fitted_of

    fitted = sbc.fit(**arguments)
    for reference in fitted.values() if arguments["per_folder"] else [fitted]:
        click.echo(f"{reference.url}: {counted(len(fitted_of(reference).contents.items), 'item')}")


@main.command()
@options.source_list
@click.option("--reference", metavar="REF", help="A fitted reference, or a SRC to fit first.")
@click.option("--self", "from_itself", is_flag=True, help="Compose each part of an item from the rest of it.")
@options.scoring
@click.option("--again", is_flag=True, help="Score these sources again, even if their results are current.")
@click.option("--only-new", is_flag=True, help="Keep existing results even if the reference has changed.")
@options.settings
@options.reading
@options.on_cluster
def score(from_itself: bool, **arguments: Any) -> None:
    """Compose sources from a reference, and score what is left over.

    --mirror, --size, --fps and --ignore are for --self, and for a reference that is given as a SRC.
    """
    if from_itself == (arguments["reference"] is not None):
        raise click.UsageError("give either --reference or --self")
    from dask_sbc.store.results import count_flagged

    scored = sbc.score(**arguments)
    for results in scored.values() if arguments["per_folder"] else [scored]:
        flagged = count_flagged(results)
        click.echo(f"{results.url}/summary.csv: {counted(len(results), 'item')}, {flagged} flagged")


@main.command()
@click.argument("sources", nargs=-1, required=True, metavar="SRC...", envvar="SBC_CAMERAS")
@click.option("--reference", metavar="REF", help="A fitted reference. Without one, streams are only recorded.")
@options.scoring
@click.option("--max-age", metavar="AGE", help="Keep a stream's footage this long.  [default: as last time, or 24h]")
@click.option("--max-size", metavar="SIZE", help="And within this, for each camera.  [default: as last time, or 10GB]")
@click.option("--max-silence", metavar="AGE", help="Report a camera that gives nothing for this long, e.g. 5m.")
@options.reading_files
@options.on_cluster
def watch(**arguments: Any) -> None:
    """Score new footage as it comes, until it is stopped.

    SRC is a folder that a recorder fills, or a camera's rtsp:// or http:// address. Name several cameras as
    NAME=ADDRESS. To keep their logins out of the list of processes, put them into SBC_CAMERAS instead.
    """
    sbc.watch(**arguments)


@main.command("test-message")
@options.notify
def test_message(notify: tuple[str, ...]) -> None:
    """Send each receiver a message with a picture."""
    sbc.send_test_message(notify)
    click.echo(f"sent to {counted(len(notify), 'receiver')}")


@main.command()
@click.argument("results")
@click.option(
    "--top", type=int, metavar="N", help="Make pictures for the top N items.  [default: all flagged, at least 50]"
)
@options.on_cluster
def report(results: str, top: int | None) -> None:
    """Write RESULTS/report.html, a page that opens offline.

    If RESULTS holds the results of several cameras, each gets its report, and this page lists all their events by time.
    """
    click.echo(sbc.write_report(results, top=top))


@main.command()
@click.argument("results")
@click.option("--labels", metavar="LABELS.csv", help="Columns item and label; for video also start_frame, end_frame.")
@click.option("--masks", metavar="DIR", help="Ground-truth masks of defects, for pixel-level metrics.")
@click.option("--recall", type=float, metavar="R", help="Also find the threshold that reaches this recall, e.g. 0.95.")
@click.option("-o", "--output", metavar="METRICS.json", help="Write all metrics, curves and mistakes to this file.")
@options.on_cluster
def evaluate(**arguments: Any) -> None:
    """Compare results with labels, and find a threshold for `score --threshold`.

    Without --labels, items in a folder named good are normal, and those in other folders are anomalous. The next
    report shows the curves.
    """
    click.echo(sbc.evaluate(**arguments))


@main.command()
@click.argument("results")
@options.output("DIR", "The output folder.")
@click.option("--margin", default=3.0, show_default=True, metavar="S", help="Seconds before and after each event.")
@options.on_cluster
def export(**arguments: Any) -> None:
    """Write flagged pictures' masks and overlays, and events' clips and stills."""
    files = sbc.export(**arguments)
    click.echo(f"{arguments['output']}: {counted(len(files), 'file')} of {counted(files['item'].nunique(), 'item')}")


@main.command()
@click.argument("results")
@click.argument("items", nargs=-1, metavar="[ITEM]...")
@click.option("--older-than", metavar="AGE", help="Also remove items first scored longer ago, e.g. 30d or 12h.")
@click.option("--by-recording", is_flag=True, help="Count that age by the camera's clock, or the file's date.")
@click.option("--missing", is_flag=True, help="Also remove items whose file was deleted from its folder.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and change nothing.")
def forget(**arguments: Any) -> None:
    """Remove items from results, and free their space.

    No source is touched, and `score` skips a forgotten file until it changes. In the RESULTS of --per-folder, name an
    item as CAMERA/ITEM.
    """
    from dask.utils import format_bytes

    gone = sbc.forget(**arguments)
    what = f"{counted(len(gone), 'item')}, {counted(gone.events.sum(), 'event')}, {format_bytes(gone.bytes.sum())}"
    click.echo(f"{arguments['results']}: {'would forget' if arguments['dry_run'] else 'forgot'} {what}")


@main.command()
@click.argument("results")
@click.argument("events", nargs=-1, required=True, metavar="EVENT_ID...")
@click.option("--reference", required=True, metavar="REF", help="The reference that raised the events.")
@click.option("--undo", is_flag=True, help="Undo the acceptance of these events.")
@options.on_cluster
def accept(**arguments: Any) -> None:
    """Mark events as false alarms, so that the same thing at the same place is normal from now on."""
    reference = sbc.accept(**arguments)
    click.echo(f"{reference.url}: {counted(len(reference.accepted), 'accepted event')}")


@main.command()
@click.argument("store")
def info(store: str) -> None:
    """Print a summary of a corpus, a reference, results or any other store."""
    from dask_sbc.store.info import describe

    for label, value in describe(store).items():
        click.echo(f"{label + ':':<16}{value}")


@main.command()
@click.argument("store")
def reclaim(store: str) -> None:
    """Delete a store's superseded and unfinished data.

    Do not reclaim a reference while an earlier state of it is being scored against.
    """
    from dask.utils import format_bytes

    from dask_sbc.flows.cameras import for_each_camera
    from dask_sbc.store.folder import Folder
    from dask_sbc.store.reclaim import reclaim
    from dask_sbc.store.results import cameras_in

    top = Folder.at(store)
    cameras = cameras_in(top) or cameras_in(top, "reference")
    freed = for_each_camera(cameras or [""], lambda camera: reclaim(top / camera))
    click.echo(f"{store}: {format_bytes(sum(freed.values()))} freed")
