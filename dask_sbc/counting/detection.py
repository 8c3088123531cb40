"""Detecting figures by placing prototypes on the foreground so that its code is shortest (after Ge and Collins).

The code gives each figure's position, size and component, and then each pixel. A pixel is foreground with the
highest probability that any figure gives it, so overlapping figures gain only once. The search is greedy: it adds,
moves, merges and removes figures, and in the end every figure saves more bits than it costs.

A figure is a row of four integers: the row below its feet, its column, the index of its size, and its component.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_sbc.counting.figures import BODY, FigureModel
from dask_sbc.imaging.background import OFF, ON, UNSURE, Background, is_shifted
from dask_sbc.jit import inner, kernel

DETECTION = np.dtype(
    [("frame", "i8"), ("component", "i2"), ("place", "f4", 2), ("height", "f4"), ("bits", "f4"), ("colours", "f4", 6)]
)
"""`place` is the middle of the feet (x, y) in working pixels, and `bits` what the figure saves beyond its cost."""
_SUSPECT_SHARE, _MAX_SHARE = 0.08, 0.7  # of the frame that is foreground
_BANDS = np.array([(0.85, 0.5), (0.5, 0.15)])  # coat and trousers, in heights above the feet
_HALF_WIDTH = 0.1
_PIXEL_BIT, _UNIT_WEIGHT = 64, 4096
BIT = _PIXEL_BIT * _UNIT_WEIGHT
"""One bit in fixed point, so that sums are exact. It is the product of the units of a pixel's bits and its weight."""
_EMPTY_PROBABILITY, _MAX_PROBABILITY = 0.02, 0.95  # that a pixel is foreground: outside all figures, and within one
_SIZE_STEP, _SIZES_AROUND, _SIZE_SIGMA = 1.05, 6, 0.07
_INDEPENDENT_PIXELS = 18.0  # of a figure
_POSITIONS_PER_HEIGHT = 8
_MAX_FIGURES = 1024
_NEUTRAL = 2**14  # `saved` at an UNSURE pixel, so high that no figure gains or loses there
_IMPOSSIBLE = -(2**60)
_ROUNDS = 3
_MOVES = np.array([(0, 1, 0), (0, -1, 0), (1, 0, 0), (-1, 0, 0), (0, 0, 1), (0, 0, -1), (1, 0, 1), (-1, 0, -1)])
"""Steps down, across and in size. The last two keep the head in place, and the two before them the feet."""
_MIN_COVER = 0.08  # of a template's rectangle


class TemplateBank(NamedTuple):
    """K prototypes rendered at S sizes, with the bits that placing one costs and saves, in fixed point.

    Attributes
    ----------
    on, off : ndarray of int16
        All templates end to end: the bits that each saves at a foreground pixel, and at a background pixel.
    starts : (S, K) ndarray
        The offset of each template in `on` and `off`.
    layout : (S, 4) ndarray
        The figure's height, and the template's rows, columns, and rows above the feet.
    usual_sizes : (feet,) ndarray
        The expected size for each row of the feet, which may lie below the frame.
    costs : (feet, S) and component_costs : (K,) ndarray
        The code lengths of a position and size, negative for a size that is not allowed there; and of a component.
    row_weights : (y,) ndarray
        The weight of a pixel. Neighbours are correlated, so a figure of any size counts as the same few pixels.
    """

    on: np.ndarray
    off: np.ndarray
    starts: np.ndarray
    layout: np.ndarray
    usual_sizes: np.ndarray
    costs: np.ndarray
    component_costs: np.ndarray
    row_weights: np.ndarray

    @classmethod
    def of(cls, model: FigureModel) -> "TemplateBank":
        (rows, columns), height_at = model.size, model.perspective.height
        expected = np.minimum(height_at(np.arange(rows + int(height_at(np.array(rows)) / 2))), 1.5 * rows)
        sizes = np.log(expected / expected.min()) / math.log(_SIZE_STEP) + _SIZES_AROUND
        heights = expected.min() * _SIZE_STEP ** (np.arange(round(sizes.max()) + _SIZES_AROUND + 1) - _SIZES_AROUND)

        rendered = [model.render(component, height) for height in heights for component in range(len(model.means))]
        starts = np.cumsum([0, *(one.size for one in rendered[:-1])]).reshape(len(heights), -1)
        shapes = np.array([one.shape for one in rendered[:: len(model.means)]])
        layout = np.c_[heights, shapes, (shapes[:, 0] + heights) / 2]
        pixels = np.concatenate(rendered, axis=None).clip(_EMPTY_PROBABILITY, _MAX_PROBABILITY)
        ratios = pixels / _EMPTY_PROBABILITY, (1 - pixels) / (1 - _EMPTY_PROBABILITY)
        on, off = (np.rint(_PIXEL_BIT * np.log2(ratio)).astype(np.int16) for ratio in ratios)

        deviations = np.arange(len(heights)) - sizes[:, None]
        likelihoods = np.exp(-0.5 * (deviations * math.log(_SIZE_STEP) / _SIZE_SIGMA) ** 2) + 1e-30
        positions = (columns * (_POSITIONS_PER_HEIGHT / expected) ** 2).sum()
        costs = np.log2(positions * likelihoods.sum(axis=1)[:, None] / likelihoods)
        costs[np.abs(deviations) > _SIZES_AROUND] = -1
        at_top, slope, least, usual = model.perspective
        costs[at_top + slope * np.arange(len(costs)) < (least or -np.inf)] = -1

        middles = np.maximum.accumulate(np.arange(len(expected)) - expected / 2)
        # Seen from the height of the eyes, figures of all sizes cross the same rows.
        shared = min(1.0, max(0.0, slope)) if usual else 0
        scales = np.interp(np.arange(rows), middles, expected) ** (1 - shared) * usual**shared / BODY
        areas = model.weights @ model.means.sum(axis=(1, 2)) * scales**2
        row_weights = np.maximum(_UNIT_WEIGHT * _INDEPENDENT_PIXELS / areas, 1)
        tables = layout, sizes, BIT * costs, -BIT * np.log2(model.weights), row_weights
        return cls(on, off, starts, *(np.rint(table).astype(np.int64, order="C") for table in tables))


class _Canvas(NamedTuple):
    """A `mask` (y, x) of classes, and the bits `saved` at each pixel by the figures painted so far from the `bank`."""

    mask: np.ndarray
    saved: np.ndarray
    bank: TemplateBank


def detect(frame: np.ndarray, background: Background, bank: TemplateBank) -> np.ndarray | None:
    """The DETECTIONs in an RGB frame of uint8, or None if the lens is covered or the camera has turned."""
    frame = background.aligned(frame)
    classes = background.classify(frame)
    share = np.count_nonzero(classes) / classes.size
    if share > _MAX_SHARE or (share > _SUSPECT_SHARE and is_shifted(frame, background.picture)):
        return None
    figures, gains = place(classes, bank)
    found, heights = np.zeros(len(figures), DETECTION), bank.layout[figures[:, 2], 0]
    found["component"], found["place"], found["bits"] = figures[:, 3], figures[:, 1::-1], gains / BIT
    found["height"] = heights
    found["colours"] = _mean_colours(np.ascontiguousarray(frame), classes, figures, heights).reshape(-1, 6)
    return found


@kernel
def place(mask: np.ndarray, bank: TemplateBank) -> tuple[np.ndarray, np.ndarray]:
    """The figures (n, 4) in a mask from `Background.classify`, and what each saves beyond its cost, in 1 / BIT bits."""
    figures, gains = np.zeros((_MAX_FIGURES, 4), np.int64), np.zeros(_MAX_FIGURES, np.int64)
    canvas = _Canvas(mask, np.where(mask == UNSURE, np.int16(_NEUTRAL), np.int16(0)), bank)
    count = 0
    for _ in range(_ROUNDS):
        before = count
        count = _add_figures(canvas, figures, count)
        if count == before:
            break
        for _ in range(2):
            for number in range(count):
                _unpaint(canvas, figures, count, number)
                _hill_climb(canvas, figures[number])
                _paint(canvas, figures[number])
        count = _merge(canvas, figures, count)
        count = _prune(canvas, figures, count, gains)
    return figures[:count], gains[:count]


@kernel
def _add_figures(canvas: _Canvas, figures: np.ndarray, count: int) -> int:
    """Add figures greedily, and return the new count. One that saves half its cost is added, as others may move."""
    candidates = _candidates(canvas)
    estimates = np.array([_gain(canvas, trial) for trial in candidates])
    while len(candidates) and count < len(figures):
        best = estimates.argmax()
        slack = _cost(canvas.bank, candidates[best]) // 2
        if estimates[best] <= -1.5 * slack:
            break
        now = _gain(canvas, candidates[best])
        if now < estimates[best]:  # a figure added since has taken some of its pixels
            estimates[best] = now
            continue
        estimates[best], figures[count] = _IMPOSSIBLE, candidates[best]
        if _hill_climb(canvas, figures[count]) > -slack:
            _paint(canvas, figures[count])
            count += 1
    return count


@kernel
def _candidates(canvas: _Canvas) -> np.ndarray:
    """Figures of the usual size and shape, on a grid of positions, wherever some foreground is still unexplained."""
    mask, saved, bank = canvas
    rows, columns = mask.shape
    sums = np.zeros((rows + 1, columns + 1), np.int32)
    for y in range(rows):
        along = 0
        for x in range(columns):
            along += (mask[y, x] >= ON) & (saved[y, x] < 200)
            sums[y + 1, x + 1] = sums[y, x + 1] + along
    candidates, foot = [], 1
    while foot < len(bank.usual_sizes):
        height, tall, wide, _ = bank.layout[bank.usual_sizes[foot]]
        for x in range(0, columns, max(1, wide // 5)):
            figure = foot, x, bank.usual_sizes[foot], 0
            top, bottom, left, right = _bounds(canvas, figure)
            if sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left] > _MIN_COVER * tall * wide:
                candidates.append(figure)
        foot += max(1, height // 5)
    return np.array(candidates) if candidates else np.zeros((0, 4), np.int64)


@kernel
def _hill_climb(canvas: _Canvas, figure: np.ndarray) -> int:
    """Optimise an unpainted figure by local moves of shrinking length, and return its gain."""
    best, trial, height = _gain(canvas, figure), figure.copy(), canvas.bank.layout[figure[2], 0]
    step, least = max(1, height // 12), max(1, height // 40)
    while step >= least:
        before = best
        for move in range(len(_MOVES) + len(canvas.bank.component_costs)):
            trial[:] = figure
            if move < len(_MOVES):
                trial[0] += _MOVES[move, 0] * step
                trial[1] += _MOVES[move, 1] * step
                trial[2] += _MOVES[move, 2]
            else:
                trial[3] = move - len(_MOVES)
            gain = _gain(canvas, trial)
            if gain > best:
                best = gain
                figure[:] = trial
        if best == before:
            step //= 2
    return best


@kernel
def _merge(canvas: _Canvas, figures: np.ndarray, count: int) -> int:
    """Replace two overlapping figures by one wherever that shortens the description, and return the new count."""
    first = 0
    while first < count:
        for second in range(count - 1, first, -1):
            one, other = figures[first].copy(), figures[second].copy()
            height, _, wide, _ = canvas.bank.layout[one[2]]
            if 2 * abs(one[1] - other[1]) > wide or abs(one[0] - other[0]) > 0.8 * height:
                continue
            figures[second], figures[count - 1] = figures[count - 1], other
            _unpaint(canvas, figures, count, count - 1)
            both = _gain(canvas, other)
            _unpaint(canvas, figures, count - 1, first)
            both += _gain(canvas, one)
            figures[first, :3] = (one[:3] + other[:3]) // 2
            if _hill_climb(canvas, figures[first]) > both:
                count -= 1
            else:
                figures[first] = one
                _paint(canvas, other)
            _paint(canvas, figures[first])
        first += 1
    return count


@kernel
def _prune(canvas: _Canvas, figures: np.ndarray, count: int, gains: np.ndarray) -> int:
    """Remove the figure of least gain until all gains are positive. Fill `gains`, and return the new count."""
    while count:
        for number in range(count):
            _unpaint(canvas, figures, count, number)
            gains[number] = _gain(canvas, figures[number])
            _paint(canvas, figures[number])
        worst = gains[:count].argmin()
        if gains[worst] > 0:
            break
        _unpaint(canvas, figures, count, int(worst))
        count -= 1
        figures[worst] = figures[count]
    return count


@kernel
def _unpaint(canvas: _Canvas, figures: np.ndarray, count: int, number: int) -> None:
    """Remove one figure from `saved`, by repainting the others within its bounds."""
    top, bottom, left, right = _bounds(canvas, figures[number])
    for y in range(top, bottom):
        for x in range(left, right):
            canvas.saved[y, x] = _NEUTRAL if canvas.mask[y, x] == UNSURE else 0
    for other in range(count):
        box = _bounds(canvas, figures[other])
        if other != number and box[0] < bottom and top < box[1] and box[2] < right and left < box[3]:
            _paint(canvas, figures[other])


@kernel
def _paint(canvas: _Canvas, figure: np.ndarray) -> None:
    mask, saved, bank = canvas
    top, bottom, left, right = _bounds(canvas, figure)
    for y in range(top, bottom):
        start = _offset(bank, figure, y, left)
        on, off, seen, row = bank.on[start:], bank.off[start:], mask[y, left:right], saved[y, left:right]
        for x in range(len(row)):
            row[x] = min(row[x], off[x]) if seen[x] == OFF else max(row[x], on[x])


@inner
def _gain(canvas: _Canvas, figure: np.ndarray) -> int:
    """The bits by which adding this figure to the painted ones shortens the description."""
    mask, saved, bank = canvas
    is_valid = 0 <= figure[0] < len(bank.usual_sizes) and 0 <= figure[2] < len(bank.layout)
    if not is_valid or bank.costs[figure[0], figure[2]] < 0:
        return _IMPOSSIBLE
    top, bottom, left, right = _bounds(canvas, figure)
    total = -_cost(bank, figure)
    for y in range(top, bottom):
        start, row_gain = _offset(bank, figure, y, left), np.int32(0)
        on, off, seen, row = bank.on[start:], bank.off[start:], mask[y, left:right], saved[y, left:right]
        for x in range(len(row)):
            lost, won = min(np.int16(off[x] - row[x]), np.int16(0)), max(np.int16(on[x] - row[x]), np.int16(0))
            row_gain = np.int32(row_gain + (lost if seen[x] == OFF else won))
        total += bank.row_weights[y] * row_gain
    return int(total)


@inner
def _cost(bank: TemplateBank, figure: np.ndarray) -> int:
    return int(bank.costs[figure[0], figure[2]] + bank.component_costs[figure[3]])


@inner
def _bounds(canvas: _Canvas, figure: np.ndarray | tuple[int, ...]) -> tuple[int, int, int, int]:
    """The top, bottom, left and right of a figure's template, clipped to the frame."""
    (rows, columns), layout = canvas.mask.shape, canvas.bank.layout[figure[2]]
    top, left = figure[0] - layout[3], figure[1] - layout[2] // 2
    bottom, right = min(max(top + layout[1], 0), rows), min(max(left + layout[2], 0), columns)
    return min(max(top, 0), bottom), bottom, min(max(left, 0), right), right


@inner
def _offset(bank: TemplateBank, figure: np.ndarray, y: int, x: int) -> int:
    """The index in `on` and `off` of the figure's value for a pixel of the frame."""
    layout = bank.layout[figure[2]]
    row, column = y - figure[0] + layout[3], x - figure[1] + layout[2] // 2
    return int(bank.starts[figure[2], figure[3]] + row * layout[2] + column)


@kernel
def _mean_colours(frame: np.ndarray, classes: np.ndarray, figures: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The mean colour (n, bands, 3) of each figure's coat and trousers, by which the tracker recognises it."""
    colours = np.zeros((len(figures), len(_BANDS), 3))
    for number in range(len(figures)):
        foot, middle, height = figures[number, 0], figures[number, 1], heights[number]
        left, right = max(0, int(middle - _HALF_WIDTH * height)), int(middle + _HALF_WIDTH * height) + 1
        for band in range(len(_BANDS)):
            total = 1e-9
            for y in range(max(0, int(foot - _BANDS[band, 0] * height)), int(foot - _BANDS[band, 1] * height)):
                for x in range(left, min(right, classes.shape[1]) if y < len(classes) else 0):
                    weight = 1.0 if classes[y, x] >= ON else 0.1
                    total += weight
                    for colour in range(3):
                        colours[number, band, colour] += weight * frame[y, x, colour]
            colours[number, band] /= total
    return colours
