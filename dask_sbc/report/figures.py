"""One counted item's view: its count through time, a clip with the placed shapes, and a map of where they went."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage.color import hsv2rgb
from skimage.segmentation import find_boundaries

from dask_sbc.counting.census import Line
from dask_sbc.counting.digest import CELL, Digest
from dask_sbc.flows.counting.count import held_model
from dask_sbc.flows.counting.following import DIGEST, working_marks
from dask_sbc.report.painting import Scale, heat_overlay
from dask_sbc.report.reel import Reel
from dask_sbc.report.site import Assets, Json
from dask_sbc.shapes.figures import BODY, Figures
from dask_sbc.shapes.stamps import drawn_at
from dask_sbc.store.counts import Counted, Marks, work_folder
from dask_sbc.store.folder import Folder

_OPACITY = 0.6
_SHOWN_ROWS = 0.3, 0.6, 0.95
_FEWEST_FPS = 1.0
_MARK = "#4ce0ff"
_TEXT: Json = {"font": ImageFont.load_default(12), "stroke_width": 1, "stroke_fill": "black"}


def counted_view(folder: Folder, row: Counted, marks: Marks, pictured: bool, assets: Assets) -> Json:
    placed, model = row.placed, held_model(folder) if pictured else None
    digest = Digest(*work_folder(folder, row.key).read_tables(DIGEST, *Digest._fields))
    points = [[round(t, 2), round(total / n, 2) if n else None, most] for t, n, total, most in digest.curve.tolist()]
    view: Json = {"points": points}
    if not pictured:
        return view
    zones, lines = working_marks(marks, placed)
    outlines = _outlines(placed.size, [name for name, _ in marks.zones], zones, lines)
    (scene,) = work_folder(folder, placed.scene).read_tables("0.npz", "picture")
    view["map"] = {"picture": assets.picture(_marked(_map(scene, digest.visited), outlines)), "size": placed.size}
    if model:
        view["model"] = {"picture": assets.picture(_model_picture(model.view, model.figures)), "size": placed.size}
    with assets.showing("its clip"):
        frames, positions = digest.frames[:: placed.stride], digest.positions
        fps = max(_FEWEST_FPS, 1 / (placed.stride * float(np.median(frames["end"] - frames["start"]))))
        shown = list(Reel(placed.item, placed.size, fps).source_frames(frames["frame"]))
        for place, number in enumerate(frames["frame"].tolist()):
            here = positions[positions["frame"] == number]
            shown[place] = _marked(
                _with_figures(shown[place], here, model.figures) if model else shown[place], outlines
            )
        view["busiest"] = {
            "picture": assets.picture(shown[len(shown) // 2]),
            "clip": assets.clip(shown, fps),
            "size": placed.size,
            "seconds": len(shown) / fps,
            "times": frames["start"].round(2).tolist(),
        }
    return view


def _with_figures(frame: np.ndarray, positions: np.ndarray, figures: Figures) -> np.ndarray:
    picture = Image.fromarray(frame)
    for one in np.sort(positions, order="height"):  # the near in front of the far
        (x, foot), height, track = one["place"].tolist(), float(one["height"]), int(one["track"])
        _draw(picture, figures.means[one["component"]], x, foot, height, track)
        ImageDraw.Draw(picture).text((x, foot - height - 2), str(track), "white", anchor="ms", **_TEXT)
    return np.asarray(picture)


def _draw(picture: Image.Image, mean: np.ndarray, x: float, foot: float, height: float, number: int) -> None:
    shape = np.maximum(1, np.rint(np.multiply(mean.shape, height / BODY))).astype(int)
    alpha = Image.fromarray((255 * _OPACITY * drawn_at(mean, shape)).astype(np.uint8))
    colour = tuple((255 * hsv2rgb(np.array([number * 0.618034 % 1, 0.8, 1]))).astype(int).tolist())
    picture.paste(colour, (round(x - shape[1] / 2), round(foot - (height + shape[0]) / 2)), alpha)


def _model_picture(view: np.ndarray, figures: Figures) -> np.ndarray:
    """Each prototype, at the size that it has in a few rows of the scene."""
    picture, (rows, columns) = Image.fromarray(view // 2), figures.size
    for foot in np.multiply(_SHOWN_ROWS, rows):
        for number, mean in enumerate(figures.means):
            x = columns * (number + 1) / (len(figures.means) + 1)
            _draw(picture, mean, x, foot, float(figures.perspective.height(foot)), number)
    return np.asarray(picture)


def _map(scene: np.ndarray, visited: np.ndarray) -> np.ndarray:
    """By the square root, or one who stands still would outshine every path."""
    levels = np.sqrt(ndimage.gaussian_filter(visited, 1)).astype(np.float32)
    top = float(np.quantile(levels[levels > 0], 0.995)) if levels.any() else 1.0
    return heat_overlay(scene, levels, Scale(0.05 * top, 0.35 * top, top), CELL)


def _outlines(
    size: tuple[int, int], names: Sequence[str], zones: Sequence[np.ndarray], lines: Sequence[Line]
) -> Image.Image:
    draw = ImageDraw.Draw(layer := Image.new("RGBA", size[::-1]))
    for name, zone in zip(names, zones, strict=True):
        layer.paste(_MARK, mask=Image.fromarray(find_boundaries(zone)))
        y, x = np.unravel_index(ndimage.distance_transform_edt(np.pad(zone, 1)).argmax(), np.add(size, 2))
        draw.text((int(x), int(y)), name, _MARK, anchor="mm", **_TEXT)
    for number, line in enumerate(lines, 1):
        draw.line(line, _MARK, 2)
        draw.text(((line[0] + line[2]) / 2, (line[1] + line[3]) / 2), f"line {number}", _MARK, anchor="mm", **_TEXT)
    return layer


def _marked(frame: np.ndarray, outlines: Image.Image) -> np.ndarray:
    (picture := Image.fromarray(frame)).paste(outlines, mask=outlines)
    return np.asarray(picture)
