"""Explaining a foreground by placed prototypes, in the fewest bits (after Ge and Collins).

The description is each figure's place, size and component, and then each pixel. A pixel is foreground with the highest
chance that any figure gives it, so what one figure hides or explains saves another nothing. The search is greedy, with
births, moves, deaths and mergers, and in the end every figure saves more than it costs.

A figure is a row of four integers: the row below its foot, its column, its size and its component.
"""

import numpy as np

from dask_sbc.jit import inner, kernel
from dask_sbc.shapes.stamps import Stamps

OFF, UNSURE, ON = 0, 1, 2
MOST_FIGURES = 1024
_NO_SAYING = 2**14
"""What an UNSURE pixel is taken to have saved already, so that no figure gains or loses by it."""
_IMPOSSIBLE = -(2**60)
_ROUNDS = 3
_MOVES = np.array([(0, 1, 0), (0, -1, 0), (1, 0, 0), (-1, 0, 0), (0, 0, 1), (0, 0, -1), (1, 0, 1), (-1, 0, -1)])
"""Steps down, across and in size. The last two keep the head in place, and the two before them the foot."""
_MIN_COVER = 0.08  # of a stamp's rectangle


def place(foreground: np.ndarray, stamps: Stamps) -> tuple[np.ndarray, np.ndarray]:
    """The figures (n, 4) in a foreground (y, x) of OFF, UNSURE and ON or more, and what each saves beyond its cost."""
    figures, gains = np.zeros((MOST_FIGURES, 4), np.int64), np.zeros(MOST_FIGURES, np.int64)
    count = _search(foreground, stamps, figures, gains)
    return figures[:count].copy(), gains[:count].copy()


@kernel
def _search(mask: np.ndarray, stamps: Stamps, figures: np.ndarray, gains: np.ndarray) -> int:
    saved = np.where(mask == UNSURE, np.int16(_NO_SAYING), np.int16(0))
    count = 0
    for _ in range(_ROUNDS):
        before = count
        count = _give_births(mask, saved, stamps, figures, count)
        if count == before:
            break
        for _ in range(2):
            for number in range(count):
                _lift(mask, saved, stamps, figures, count, number)
                _climb(mask, saved, stamps, figures[number])
                _paint(mask, saved, stamps, figures[number])
        count = _merge(mask, saved, stamps, figures, count)
        count = _bury(mask, saved, stamps, figures, count, gains)
    return count


@kernel
def _give_births(mask: np.ndarray, saved: np.ndarray, stamps: Stamps, figures: np.ndarray, count: int) -> int:
    """Add figures, the most promising first. One that saves half its cost is let in, since others may make room."""
    trials = _trials(mask, saved, stamps)
    promises = np.array([_gain(mask, saved, stamps, trial) for trial in trials])
    while len(trials) and count < len(figures):
        best = promises.argmax()
        slack = _price(stamps, trials[best]) // 2
        if promises[best] <= -1.5 * slack:
            break
        now = _gain(mask, saved, stamps, trials[best])
        if now < promises[best]:  # an earlier birth has taken some of its pixels
            promises[best] = now
            continue
        promises[best], figures[count] = _IMPOSSIBLE, trials[best]
        if _climb(mask, saved, stamps, figures[count]) > -slack:
            _paint(mask, saved, stamps, figures[count])
            count += 1
    return count


@kernel
def _trials(mask: np.ndarray, saved: np.ndarray, stamps: Stamps) -> np.ndarray:
    """Figures of the usual size and shape, on a grid of places, wherever some foreground is still unexplained."""
    rows, columns = mask.shape
    sums = np.zeros((rows + 1, columns + 1), np.int32)
    for y in range(rows):
        along = 0
        for x in range(columns):
            along += (mask[y, x] >= ON) & (saved[y, x] < 200)
            sums[y + 1, x + 1] = sums[y, x + 1] + along
    places = []
    trial, foot = np.zeros(4, np.int64), 1
    while foot < len(stamps.usual):
        height, tall, wide, _ = stamps.layout[stamps.usual[foot]]
        for x in range(0, columns, max(1, wide // 5)):
            trial[0], trial[1], trial[2] = foot, x, stamps.usual[foot]
            top, bottom, left, right = _window(mask, stamps, trial)
            if sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left] > _MIN_COVER * tall * wide:
                places.append((foot, x))
        foot += max(1, height // 5)
    trials = np.zeros((len(places), 4), np.int64)
    for number, (foot, x) in enumerate(places):
        trials[number, 0], trials[number, 1], trials[number, 2] = foot, x, stamps.usual[foot]
    return trials


@kernel
def _climb(mask: np.ndarray, saved: np.ndarray, stamps: Stamps, figure: np.ndarray) -> int:
    """Move a figure that is not painted while that gains anything, in ever smaller steps. Returns its gain."""
    best, trial, height = _gain(mask, saved, stamps, figure), figure.copy(), stamps.layout[figure[2], 0]
    step, least = max(1, height // 12), max(1, height // 40)
    while step >= least:
        before = best
        for move in range(len(_MOVES) + len(stamps.component_prices)):
            trial[:] = figure
            if move < len(_MOVES):
                trial[0] += _MOVES[move, 0] * step
                trial[1] += _MOVES[move, 1] * step
                trial[2] += _MOVES[move, 2]
            else:
                trial[3] = move - len(_MOVES)
            gain = _gain(mask, saved, stamps, trial)
            if gain > best:
                best = gain
                figure[:] = trial
        if best == before:
            step //= 2
    return best


@kernel
def _merge(mask: np.ndarray, saved: np.ndarray, stamps: Stamps, figures: np.ndarray, count: int) -> int:
    """Put one figure in place of two that overlap, wherever that is shorter."""
    first = 0
    while first < count:
        for second in range(count - 1, first, -1):
            one, other = figures[first].copy(), figures[second].copy()
            height, _, wide, _ = stamps.layout[one[2]]
            if 2 * abs(one[1] - other[1]) > wide or abs(one[0] - other[0]) > 0.8 * height:
                continue
            figures[second], figures[count - 1] = figures[count - 1], other
            _lift(mask, saved, stamps, figures, count, count - 1)
            both = _gain(mask, saved, stamps, other)
            _lift(mask, saved, stamps, figures, count - 1, first)
            both += _gain(mask, saved, stamps, one)
            figures[first, :3] = (one[:3] + other[:3]) // 2
            if _climb(mask, saved, stamps, figures[first]) > both:
                count -= 1
            else:
                figures[first] = one
                _paint(mask, saved, stamps, other)
            _paint(mask, saved, stamps, figures[first])
        first += 1
    return count


@kernel
def _bury(
    mask: np.ndarray, saved: np.ndarray, stamps: Stamps, figures: np.ndarray, count: int, gains: np.ndarray
) -> int:
    """Remove the figure that gains the least until all gain something, and leave what each gains in `gains`."""
    while count:
        for number in range(count):
            _lift(mask, saved, stamps, figures, count, number)
            gains[number] = _gain(mask, saved, stamps, figures[number])
            _paint(mask, saved, stamps, figures[number])
        worst = gains[:count].argmin()
        if gains[worst] > 0:
            break
        _lift(mask, saved, stamps, figures, count, int(worst))
        count -= 1
        figures[worst] = figures[count]
    return count


@kernel
def _lift(mask: np.ndarray, saved: np.ndarray, stamps: Stamps, figures: np.ndarray, count: int, number: int) -> None:
    """Undo the painting of one figure."""
    top, bottom, left, right = _window(mask, stamps, figures[number])
    for y in range(top, bottom):
        for x in range(left, right):
            saved[y, x] = _NO_SAYING if mask[y, x] == UNSURE else 0
    for other in range(count):
        its = _window(mask, stamps, figures[other])
        if other != number and its[0] < bottom and top < its[1] and its[2] < right and left < its[3]:
            _paint(mask, saved, stamps, figures[other])


@kernel
def _paint(mask: np.ndarray, saved: np.ndarray, stamps: Stamps, figure: np.ndarray) -> None:
    top, bottom, left, right = _window(mask, stamps, figure)
    for y in range(top, bottom):
        start = _start(stamps, figure, y, left)
        on, off, seen, row = stamps.on[start:], stamps.off[start:], mask[y, left:right], saved[y, left:right]
        for x in range(len(row)):
            row[x] = min(row[x], off[x]) if seen[x] == OFF else max(row[x], on[x])


@kernel
def _gain(mask: np.ndarray, saved: np.ndarray, stamps: Stamps, figure: np.ndarray) -> int:
    """By how much the description gets shorter with this figure, given those that are painted."""
    is_held = 0 <= figure[0] < len(stamps.usual) and 0 <= figure[2] < len(stamps.layout)
    if not is_held or stamps.prices[figure[0], figure[2]] < 0:
        return _IMPOSSIBLE
    top, bottom, left, right = _window(mask, stamps, figure)
    total = -_price(stamps, figure)
    for y in range(top, bottom):
        total += stamps.weights[y] * _row_gain(mask, saved, stamps, y, left, right, _start(stamps, figure, y, left))
    return int(total)


@inner
def _row_gain(mask: np.ndarray, saved: np.ndarray, stamps: Stamps, y: int, left: int, right: int, start: int) -> int:
    on, off, seen, row = stamps.on[start:], stamps.off[start:], mask[y, left:right], saved[y, left:right]
    total = np.int32(0)
    for x in range(len(row)):
        lost, won = min(np.int16(off[x] - row[x]), np.int16(0)), max(np.int16(on[x] - row[x]), np.int16(0))
        total = np.int32(total + (lost if seen[x] == OFF else won))
    return int(total)


@inner
def _price(stamps: Stamps, figure: np.ndarray) -> int:
    return int(stamps.prices[figure[0], figure[2]] + stamps.component_prices[figure[3]])


@inner
def _window(mask: np.ndarray, stamps: Stamps, figure: np.ndarray) -> tuple[int, int, int, int]:
    """The top, bottom, left and right of a figure's stamp, as far as it lies in the frame."""
    rows, columns, layout = mask.shape[0], mask.shape[1], stamps.layout[figure[2]]
    top, left = figure[0] - layout[3], figure[1] - layout[2] // 2
    bottom, right = min(max(top + layout[1], 0), rows), min(max(left + layout[2], 0), columns)
    return min(max(top, 0), bottom), bottom, min(max(left, 0), right), right


@inner
def _start(stamps: Stamps, figure: np.ndarray, y: int, x: int) -> int:
    """Where a pixel of the frame lies in a figure's stamp."""
    layout = stamps.layout[figure[2]]
    row, column = y - figure[0] + layout[3], x - figure[1] + layout[2] // 2
    return int(stamps.starts[figure[2], figure[3]] + row * layout[2] + column)
