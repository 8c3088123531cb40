"""`count`: its tables, and its page."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

import msgspec

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.flows.counting.count import held_model, update_counts
from dask_sbc.flows.counting.marks import read_marks
from dask_sbc.flows.inputs.checks import nothing_usable
from dask_sbc.flows.inputs.finding import Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.media.source import Location
from dask_sbc.report.figures import counted_view
from dask_sbc.report.site import Json, view_key
from dask_sbc.report.table_pages import remove_page, site_at
from dask_sbc.store.counting_model import CountingModel
from dask_sbc.store.counts import Counts, CountsManifest
from dask_sbc.store.folder import Folder
from dask_sbc.store.writer import writing

PAGE = "report.html"
_PICTURED = 50


def count(
    sources: Sources,
    output: Location,
    *,
    model: Location | None = None,
    zones: Location | Iterable[Location] = (),
    lines: Iterable[Sequence[float]] = (),
    size: int | None = None,
    view: bool = True,
    **reading: Unpack[ReadingOptions],
) -> Counts:
    """Count and follow the usual moving figure in one fixed camera's videos, with no labels and no calibration.

    Run again, it keeps the model and does only the items that are new, changed or failed.

    Parameters
    ----------
    sources
        Videos, folders, globs, arrays or a corpus, or a mapping from names to arrays.
    output
        The folder to fill or extend.
    model
        The `model.zarr` of an earlier run on this camera. Without it, the figure is learned from the sources.
    zones
        Pictures that are white where figures are also to be counted, by their feet.
    lines
        (x0, y0, x1, y1) in the sources' pixels, for each line whose crossings are to be counted.
    size
        The cap on the shorter side at which a model is learned, by default 360 pixels.
    view
        Write the page `report.html`.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how sources are named and read.

    Returns
    -------
    counts
        It has the tables `summary`, `counts`, `detections`, `tracks` and `crossings`, and `failed` and `url`.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> import numpy as np
    >>> from skimage import data
    >>> video = np.stack([data.gravel()[:60, :160] // 2] * 60)
    >>> for frame in range(60):  # two who pass each other
    ...     video[frame, 10:30, 10 + 2 * frame : 18 + 2 * frame] = 250
    ...     video[frame, 34:54, 140 - 2 * frame : 148 - 2 * frame] = 200
    >>> counts = sbc.count({"yard": video}, "counted", lines=[(80, 0, 80, 60)], source_fps=10, view=False)
    >>> counts.summary.tracks.item(), sorted(counts.crossings.direction)
    (2, ['left', 'right'])
    """
    folder, marks = Folder.at(output), read_marks(zones, lines)
    given = None if model is None else CountingModel.read(Folder.at(model))
    inputs = find_inputs(sources, Reading(**reading), folder)
    with writing(folder, CountsManifest()) as writer, sharing_a_cluster():
        update_counts(writer, inputs, given, marks, size)
        remove_page(folder.child(PAGE), with_assets=not view)  # also with `view`, since drawing may be interrupted
        if view:
            _write_page(folder, writer.manifest)
        nothing_usable(inputs.sources, writer.manifest.failed)
    return Counts(folder.url)


def _write_page(folder: Folder, manifest: CountsManifest) -> None:
    site, makers, marks = site_at(folder.child(PAGE)), {}, manifest.marks
    rows: list[Json] = [{"name": name, "failure": cause} for name, cause in sorted(manifest.failed.items())]
    busiest = sorted(manifest.counted, key=lambda name: (-manifest.counted[name].totals.highest_count, name))
    pictured = set(busiest[:_PICTURED])
    for name in sorted(manifest.counted.keys() - manifest.failed.keys()):
        row = manifest.counted[name]
        key, item = view_key(row.key, name in pictured), row.placed.item
        makers[key] = partial(counted_view, folder, row, marks, name in pictured)
        facts = {"name": name, "key": key, "seconds": item.seconds, "frames": item.frames, "pauses": item.pauses}
        rows.append(facts | msgspec.structs.asdict(row.totals))
    site.make(makers)
    model, zones = held_model(folder), [name for name, _ in marks.zones]
    about = {"zones": zones, "lines": marks.lines, "lone": model and model.manifest.lone, "top": _PICTURED}
    site.publish("counts.js", folder.url.rpartition("/")[2], {"rows": rows, **about})
