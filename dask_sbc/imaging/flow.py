"""The velocity of what moves, from three frames. It reaches far beyond a pixel a frame, and is known or else absent."""

import numpy as np

from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.resampling import block_mean
from dask_sbc.jit import inner, kernel

_REACH = 6
"""The largest displacement that is tried, in sites."""
_LANES = 16
_FAINT, _ABOVE_NOISE = 0.012, 3.0
_BOX, _PATCH = 2, 3  # half the side of what is matched, in sites and then in pixels
_PREFER_SLOW = np.float32(0.03)
_BODY, _SOLID = 1.3, 0.45
"""Velocities are pooled over about so many sites, and count in full where this share of those has one."""
_EXPLAINED = 0.7
"""A velocity counts if it leaves at most this share of the change."""


def velocities(before: np.ndarray, now: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Pixels (y, x) moved from frame to frame, (2, sites y, sites x), and NaN where no movement is found.

    The frames are aligned reliefs, and a site is 2 x 2 of their pixels. Only pixels that differ from both neighbours
    are matched, and one displacement must fit both. So the background neither holds a figure back, nor seems to
    move where the figure uncovers it.
    """
    change = np.empty_like(now)
    _lesser_change(before, now, after, change)
    change = blur(change, 0.8)
    noise = np.partition(some := change[::4, ::4].ravel(), len(some) // 3)[len(some) // 3]
    change *= np.float32(1 / (_FAINT + _ABOVE_NOISE * noise))
    change -= np.float32(0.5)
    weight = np.clip(change, 0, 1, out=change)
    moves = np.full((2, len(now) // 2, now.shape[1] // 2), np.nan, np.float32)
    if (changing := block_mean(weight)).max() >= 0.5:
        _match(block_mean(before), block_mean(now), block_mean(after), changing, moves)
        _refine(before, now, after, weight, moves)
    return moves


@kernel
def _lesser_change(before: np.ndarray, now: np.ndarray, after: np.ndarray, change: np.ndarray) -> None:
    for y in range(len(now)):
        for x in range(now.shape[1]):
            since, to = abs(now[y, x] - before[y, x]), abs(now[y, x] - after[y, x])
            change[y, x] = since if since < to else to


@inner
def _pad(plane: np.ndarray, step: int, padded: np.ndarray) -> None:
    """Repeat the edges, by _REACH at the top and left. With a `step` of -1 the plane is first turned by 180°."""
    height, width = plane.shape
    for y in range(len(padded)):
        row = min(max(y - _REACH, 0), height - 1)
        for x in range(padded.shape[1]):
            column = min(max(x - _REACH, 0), width - 1)
            padded[y, x] = plane[row, column] if step > 0 else plane[height - 1 - row, width - 1 - column]


@inner
def _own_costs(
    ahead: np.ndarray, now: np.ndarray, behind: np.ndarray, weight: np.ndarray, y: int, costs: np.ndarray
) -> None:
    """What each displacement costs at each changing site of one row: (x, rows of _LANES displacements)."""
    height, width = now.shape
    for x in range(width):
        share, value = weight[y, x], now[y, x]
        for row in range(2 * _REACH + 1 if share >= 0.1 else 0):
            to, since, into = (
                ahead[y + row, x:],
                behind[height - 1 - y + row, width - 1 - x :],
                costs[x, row * _LANES :],
            )
            for k in range(_LANES):
                into[k] = share * (abs(to[k] - value) + abs(since[k] - value))


@inner
def _add(values: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += values[i]


@kernel
def _match(before: np.ndarray, now: np.ndarray, after: np.ndarray, weight: np.ndarray, moves: np.ndarray) -> None:
    """The best whole displacement for each changing site, in pixels. The planes are sites."""
    (height, width), side = now.shape, 2 * _REACH + 1
    # `before` is turned round and rows are read 16 wide, so that the innermost loops are whole vectors.
    ahead = np.empty((height + side, width + _LANES), np.float32)
    behind = np.empty_like(ahead)
    _pad(after, 1, ahead)
    _pad(before, -1, behind)
    penalty = np.full(side * _LANES, np.float32(1e20))
    for row in range(side):
        for k in range(side):
            penalty[row * _LANES + k] = 1 + _PREFER_SLOW * (abs(row - _REACH) + abs(k - _REACH))
    # Each site's own cost of every displacement is worked out once, and kept for the few rows that add it up.
    own = np.empty((2 * _BOX + 1, width, len(penalty)), np.float32)
    columns, total = np.empty(own.shape[1:], np.float32), np.empty(len(penalty), np.float32)
    total_bits = total.view(np.int32)
    for y in range(-_BOX, height):
        if y + _BOX < height:
            _own_costs(ahead, now, behind, weight, y + _BOX, own[(y + _BOX) % len(own)])
        summed = 0  # Neighbouring sites share the sums over their boxes' columns, which are known up to here.
        for x in range(width):
            if y < 0 or weight[y, x] < 0.5:
                continue
            total[:] = np.float32(1e-12)
            for at_x in range(max(0, x - _BOX), min(width, x + _BOX + 1)):
                if at_x >= summed:
                    columns[at_x], summed = 0, at_x + 1
                    for at_y in range(max(0, y - _BOX), min(height, y + _BOX + 1)):
                        if weight[at_y, at_x] >= 0.1:
                            _add(own[at_y % len(own), at_x], columns[at_x])
                _add(columns[at_x], total)
            # Positive floats rank as their bits do. With the place in the lowest bits, the best is one vector minimum.
            for i in range(len(total)):
                total[i] *= penalty[i]
            least = np.int32(2**31 - 1)
            for i in range(len(total)):
                least = min(least, np.int32((total_bits[i] & -256) | i))
            moves[0, y, x], moves[1, y, x] = 2 * ((least & 255) // _LANES - _REACH), 2 * (least % _LANES - _REACH)


@kernel
def _refine(before: np.ndarray, now: np.ndarray, after: np.ndarray, weight: np.ndarray, moves: np.ndarray) -> None:
    """Lucas-Kanade steps from each displacement. One that then explains too little of the change is dropped."""
    height, width = now.shape
    places, patch = np.empty((4 * _PATCH**2), np.int64), np.empty((4, 4 * _PATCH**2), np.float32)
    earlier, later = before.ravel(), after.ravel()
    for site_y in range(moves.shape[1]):
        for site_x in range(moves.shape[2]):
            v, u = moves[0, site_y, site_x], moves[1, site_y, site_x]
            if np.isnan(v):
                continue
            moves[0, site_y, site_x] = moves[1, site_y, site_x] = np.nan
            # At the picture's edge, one of the three frames lacks the thing.
            reach_y, reach_x = int(abs(v)) + 1, int(abs(u)) + 1
            if min(2 * site_y, height - 2 * site_y - 2) < reach_y or min(2 * site_x, width - 2 * site_x - 2) < reach_x:
                continue
            count = 0
            yy = yx = xx = change = np.float32(0)
            for y in range(max(reach_y, 2 * site_y + 1 - _PATCH), min(height - reach_y, 2 * site_y + 1 + _PATCH)):
                for x in range(max(reach_x, 2 * site_x + 1 - _PATCH), min(width - reach_x, 2 * site_x + 1 + _PATCH)):
                    share = weight[y, x]
                    if share >= 0.1:
                        along_y, along_x = now[y + 1, x] - now[y - 1, x], now[y, x + 1] - now[y, x - 1]
                        yy, yx, xx = yy + share * along_y**2, yx + share * along_y * along_x, xx + share * along_x**2
                        change += share * (abs(after[y, x] - now[y, x]) + abs(before[y, x] - now[y, x]))
                        places[count], patch[0, count], patch[1, count] = y * width + x, share, now[y, x]
                        patch[2, count], patch[3, count], count = along_y, along_x, count + 1
            damping = np.float32(0.03) * (yy + xx) + np.float32(1e-6)
            yy, xx = yy + damping, xx + damping
            for iteration in range(3):
                by_y = by_x = left = np.float32(0)
                whole, down, across = int(np.floor(v)) * width + int(np.floor(u)), v - np.floor(v), u - np.floor(u)
                for i in range(count):
                    to = _between(later, places[i] + whole, 1, width, down, across)
                    since = _between(earlier, places[i] - whole, -1, -width, down, across)
                    error = patch[0, i] * (to - since)
                    by_y, by_x = by_y + patch[2, i] * error, by_x + patch[3, i] * error
                    left += patch[0, i] * (abs(to - patch[1, i]) + abs(since - patch[1, i]))
                step_v, step_u = (
                    (xx * by_y - yx * by_x) / (yy * xx - yx * yx),
                    (yy * by_x - yx * by_y) / (yy * xx - yx * yx),
                )
                size = abs(step_v) + abs(step_u)
                if size > np.float32(1):
                    step_v, step_u = step_v / size, step_u / size
                v, u = v - step_v, u - step_u
                if not size >= 0.15 or (iteration and left > change):
                    break
            if left < _EXPLAINED * change:
                moves[0, site_y, site_x], moves[1, site_y, site_x] = v, u


@inner
def _between(pixels: np.ndarray, at: int, right: int, below: int, down: np.float32, across: np.float32) -> np.float32:
    """The bilinear value in a flat picture, between a pixel and those `right` and `below` further on."""
    at = min(max(at, -min(right + below, 0)), len(pixels) - 1 - max(right + below, 0))
    first, second = pixels[np.uint64(at)], pixels[np.uint64(at + below)]
    upper, lower = (
        first + across * (pixels[np.uint64(at + right)] - first),
        second + across * (pixels[np.uint64(at + below + right)] - second),
    )
    return upper + down * (lower - upper)


def pool_moves(moves: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The local sums of velocities (2, y, x), which are 0 where not `known` (1, y, x), and the share that is known."""
    return blur(np.concatenate([moves, known]), _BODY)


def travel(pooled: np.ndarray, rows: range, reach: int) -> np.ndarray:
    """The lasting velocity (t, 2, y, x) at each site in these rows of `pool_moves`, and 0 where nothing travels.

    What moves is followed for `reach` rows both ways, and its velocities are averaged. So swinging limbs, leaves in
    the wind and false matches cancel out. A velocity of one pixel covers one site from a row to the next.
    """
    lasting = np.zeros((len(rows), 2, *pooled.shape[2:]), np.float32)
    _follow(pooled, rows.start, reach, lasting)
    return lasting


@kernel
def _follow(pooled: np.ndarray, first: int, reach: int, lasting: np.ndarray) -> None:
    steps, _, height, width = pooled.shape
    path = np.empty((2, 2 * reach + 1), np.float32)
    for t in range(first, first + len(lasting)):
        for y in range(height):
            for x in range(width):
                if pooled[t, 2, y, x] < _SOLID / 2:
                    continue
                v, u, total, seen = np.float32(0), np.float32(0), np.float32(0), 0
                for sign in (-1, 1):
                    at_y, at_x = np.float32(y), np.float32(x)
                    for step in range(t, min(max(t + sign * (reach + 1), -1), steps), sign):
                        if not (0 <= at_y <= height - 1 and 0 <= at_x <= width - 1):
                            break
                        if step != t or sign < 0:
                            row, column = int(at_y + 0.5), int(at_x + 0.5)
                            if step != t:
                                row, column = _likest(pooled[step], row, column, v / total, u / total)
                                at_y, at_x = np.float32(row), np.float32(column)
                            sum_v, sum_u, share = pooled[step, :, row, column]
                            path[0, seen], path[1, seen] = sum_v / max(share, _SOLID), sum_u / max(share, _SOLID)
                            v, u, total, seen = v + sum_v, u + sum_u, total + share, seen + 1
                        at_y, at_x = at_y + sign * v / total, at_x + sign * u / total
                if seen > reach:
                    lasting[t - first, 0, y, x], lasting[t - first, 1, y, x] = (
                        _middle(path[0], seen),
                        _middle(path[1], seen),
                    )


@inner
def _likest(pooled: np.ndarray, y: int, x: int, v: np.float32, u: np.float32) -> tuple[int, int]:
    """The site beside (y, x) that most solidly has about this velocity. It keeps a path on a small, fast thing."""
    best, best_y, best_x = np.float32(0), y, x
    size = abs(v) + abs(u) + np.float32(0.1)
    for row in range(max(0, y - 1), min(pooled.shape[1], y + 2)):
        for column in range(max(0, x - 1), min(pooled.shape[2], x + 2)):
            share = pooled[2, row, column]
            merit = share - (abs(pooled[0, row, column] - share * v) + abs(pooled[1, row, column] - share * u)) / size
            if merit > best:
                best, best_y, best_x = merit, row, column
    return best_y, best_x


@inner
def _middle(values: np.ndarray, count: int) -> np.float32:
    """The mean of the middle half of the first `count` values, which it sorts."""
    for i in range(1, count):
        for j in range(i, 0, -1):
            if values[j] < values[j - 1]:
                values[j], values[j - 1] = values[j - 1], values[j]
    dropped, total = (count + 1) // 4, np.float32(0)
    for i in range(dropped, count - dropped):
        total += values[i]
    return total / np.float32(count - 2 * dropped)
