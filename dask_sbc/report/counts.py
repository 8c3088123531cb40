"""`count`, and its page: each item's count over time, a clip with the placed shapes, and a map of where they went."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

import msgspec
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage.segmentation import find_boundaries

from dask_sbc.counting.figures import FigureModel
from dask_sbc.counting.zones import MAP_CELL, ActivitySummary, Line
from dask_sbc.engine.counting import in_working_pixels
from dask_sbc.flows.areas import read_areas
from dask_sbc.flows.count import updated_counts
from dask_sbc.flows.frames import FrameReader
from dask_sbc.flows.inputs import Inputs, Reading, ReadingOptions, Sources, find_inputs
from dask_sbc.media.drawing import HeatScale, heat_overlay, label_colours
from dask_sbc.media.source import Location
from dask_sbc.report.site import Assets, Json, Site, remove_page
from dask_sbc.store.counts import (
    SUMMARY_FILE,
    CountedItem,
    CountingModel,
    CountsManifest,
    CountTables,
    ZonesAndLines,
    work_folder,
)
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of

PAGE = "report.html"
_PICTURED = 50
_OPACITY = 0.6
_SHOWN_ROWS = 0.3, 0.6, 0.95
_MIN_FPS = 1.0
_CYAN = "#4ce0ff"
_TEXT_SIZE = 12
_TEXT: Json = {"font": ImageFont.load_default(_TEXT_SIZE), "stroke_width": 1, "stroke_fill": "black"}


def count(
    sources: Sources,
    output: Location,
    *,
    model: Location | None = None,
    zones: Location | Iterable[Location] | None = None,
    lines: Iterable[Sequence[float]] | None = None,
    reset: bool = False,
    again: bool = False,
    size: int | None = None,
    view: bool = True,
    **reading: Unpack[ReadingOptions],
) -> CountTables:
    """Count and follow the usual moving figure in one fixed camera's videos, with no labels and no calibration.

    Run again, it keeps the model, zones and lines, and does only the items that are new, changed or failed.

    Parameters
    ----------
    sources
        Videos, folders, globs, arrays or a corpus, or a mapping from names to arrays. With [], only the zones and
        lines of existing counts change.
    output
        The folder to fill or extend.
    model
        The `model.zarr` of an earlier run on this camera. Without it, the figure is learned from the sources.
    zones
        Pictures that are white where figures are also to be counted, by their feet.
    lines
        (x0, y0, x1, y1) in the latest footage's pixels, for each line whose crossings are to be counted.
    reset
        Drop the zones and lines of earlier runs. Without it, they stay until others are given.
    again
        Also count those of the sources that were removed with `forget`.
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
    folder, drawn = Folder.at(output), read_areas(zones, lines)
    is_redrawn = isinstance(sources, list | tuple) and not sources and kind_of(folder)
    inputs = Inputs() if is_redrawn else find_inputs(sources, Reading(**reading), folder)
    with updated_counts(inputs, folder, model, drawn, size, reset, again) as manifest:
        remove_page(folder / PAGE, with_assets=not view)  # also with `view`, since drawing may be interrupted
        if view:
            _write_page(folder, manifest)
    return CountTables(folder.url)


def _write_page(folder: Folder, manifest: CountsManifest) -> None:
    site, areas = Site(folder / PAGE), manifest.areas
    rows: list[Json] = [{"name": name, "failure": cause} for name, cause in sorted(manifest.failed.items())]
    busiest = sorted(manifest.counted, key=lambda name: (-manifest.counted[name].totals.highest_count, name))
    pictured = set(busiest[:_PICTURED])
    for name in sorted(manifest.counted.keys() - manifest.failed.keys()):
        row, is_pictured = manifest.counted[name], name in pictured
        key = site.add_view(partial(_item_view, folder, row, areas, is_pictured), (row.key, is_pictured))
        facts = {"seconds": row.item.seconds, "frames": row.item.frames, "pauses": row.item.pauses}
        rows.append({"name": name, "key": key} | facts | msgspec.structs.asdict(row.totals))
    model = CountingModel.of_counts(folder)
    about = {"zones": areas.zone_names, "lines": areas.lines, "lone": model and model.manifest.lone, "top": _PICTURED}
    site.publish("counts.js", folder.url.rpartition("/")[2], {"rows": rows, **about})


def _item_view(folder: Folder, row: CountedItem, areas: ZonesAndLines, pictured: bool, assets: Assets) -> Json:
    detected, model = row.detected, CountingModel.of_counts(folder) if pictured else None
    summary = ActivitySummary(*work_folder(folder, row.key).read_tables(SUMMARY_FILE, *ActivitySummary._fields))
    points = [[round(t, 2), round(total / n, 2) if n else None, most] for t, n, total, most in summary.curve.tolist()]
    view: Json = {"points": points}
    if not pictured:
        return view
    zones, lines = in_working_pixels(areas, detected)
    outlines = _outlines(detected.size, areas.zone_names, zones, lines)
    (scene,) = work_folder(folder, detected.scene).read_tables("0.npz", "picture")
    occupancy = _with_outlines(_occupancy_map(scene, summary.visited), outlines)
    view["map"] = {"picture": assets.picture(occupancy), "size": detected.size}
    if model:
        view["model"] = {"picture": assets.picture(_model_picture(model.view, model.figures)), "size": detected.size}
    with assets.showing("its clip"):
        frames, positions = summary.frames[:: detected.stride], summary.positions
        fps = max(_MIN_FPS, 1 / (detected.stride * float(np.median(frames["end"] - frames["start"]))))
        shown, pixels = [], FrameReader(detected.item, detected.size).source_frames(frames["frame"])
        for number, frame in zip(frames["frame"], pixels, strict=False):
            drawn = _with_figures(frame, positions[positions["frame"] == number], model.figures) if model else frame
            shown.append(_with_outlines(drawn, outlines))
        facts = {"size": detected.size, "seconds": len(shown) / fps, "times": frames["start"].round(2).tolist()}
        view["busiest"] = assets.video(shown, fps, poster=len(shown) // 2) | facts
    return view


def _with_figures(frame: np.ndarray, positions: np.ndarray, figures: FigureModel) -> np.ndarray:
    picture, labels = Image.fromarray(frame), dict[int, tuple[float, float]]()
    for one in np.sort(positions, order="height"):  # near figures are drawn over far ones
        (x, foot), height, track = one["place"].tolist(), float(one["height"]), int(one["track"])
        _draw_figure(picture, figures, one["component"], x, foot, height, track)
        top = foot - height - 2
        taken = [other_top for other_x, other_top in labels.values() if abs(x - other_x) < 2 * _TEXT_SIZE]
        while any(abs(top - other_top) < _TEXT_SIZE for other_top in taken):
            top -= _TEXT_SIZE
        labels[track] = x, top
    for track, place in labels.items():
        ImageDraw.Draw(picture).text(place, str(track), "white", anchor="ms", **_TEXT)
    return np.asarray(picture)


def _draw_figure(
    picture: Image.Image, figures: FigureModel, component: int, x: float, foot: float, height: float, label: int
) -> None:
    alpha = Image.fromarray((255 * _OPACITY * figures.render(component, height)).astype(np.uint8))
    colour = tuple(label_colours(label, 0.8).astype(int).tolist())
    picture.paste(colour, (round(x - alpha.width / 2), round(foot - (height + alpha.height) / 2)), alpha)


def _model_picture(view: np.ndarray, figures: FigureModel) -> np.ndarray:
    """Each prototype, at the size that it has in a few rows of the scene."""
    picture, (rows, columns) = Image.fromarray(view // 2), figures.size
    for foot in np.multiply(_SHOWN_ROWS, rows):
        for number in range(len(figures.means)):
            x = columns * (number + 1) / (len(figures.means) + 1)
            _draw_figure(picture, figures, number, x, foot, float(figures.perspective.height(foot)), number)
    return np.asarray(picture)


def _occupancy_map(scene: np.ndarray, visited: np.ndarray) -> np.ndarray:
    """The scene under a heat map of dwell time. Without the square root, one standing figure would hide all paths."""
    levels = np.sqrt(ndimage.gaussian_filter(visited, 1)).astype(np.float32)
    top = float(np.quantile(levels[levels > 0], 0.995)) if levels.any() else 1.0
    return heat_overlay(scene, levels, HeatScale(0.05 * top, 0.35 * top, top), MAP_CELL)


def _outlines(
    size: tuple[int, int], names: Sequence[str], zones: Sequence[np.ndarray], lines: Sequence[Line]
) -> Image.Image:
    draw = ImageDraw.Draw(layer := Image.new("RGBA", size[::-1]))
    for name, zone in zip(names, zones, strict=True):
        layer.paste(_CYAN, mask=Image.fromarray(find_boundaries(zone)))
        y, x = np.unravel_index(ndimage.distance_transform_edt(np.pad(zone, 1)).argmax(), np.add(size, 2))
        draw.text((int(x), int(y)), name, _CYAN, anchor="mm", **_TEXT)
    for number, line in enumerate(lines, 1):
        draw.line(line, _CYAN, 2)
        share = number / (len(lines) + 1)  # so that the labels of neighbouring lines do not overlap
        x, y = np.clip(np.add(line[:2], share * np.subtract(line[2:], line[:2])), 20, np.subtract(size[::-1], 20))
        draw.text((x, y), f"line {number}", _CYAN, anchor="mm", **_TEXT)
    return layer


def _with_outlines(frame: np.ndarray, outlines: Image.Image) -> np.ndarray:
    (picture := Image.fromarray(frame)).paste(outlines, mask=outlines)
    return np.asarray(picture)
