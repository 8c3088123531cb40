"""The velocity of what moves, from three frames. It reaches far beyond a pixel a frame, and is known or else absent."""

import numpy as np

from dask_sbc.composition.features.filters import blur
from dask_sbc.detection.alignment import sample, shrink
from dask_sbc.jit import inner, kernel

_REACH = 6
"""The largest displacement that is tried, in sites."""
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
    change = blur(np.minimum(np.abs(now - before), np.abs(now - after)), 0.8)
    noise = np.partition(some := change[::4, ::4].ravel(), len(some) // 3)[len(some) // 3]
    least = np.float32(_FAINT + _ABOVE_NOISE * noise)
    weight = np.clip(change / least - np.float32(0.5), 0, 1)
    *small, small_weight = shrink(np.stack([before, now, after, weight]))
    moves = np.full((2, *small_weight.shape), np.nan, np.float32)
    padded = [np.pad(plane, _REACH + _BOX, "edge") for plane in small]
    _match(padded[0], padded[1], padded[2], np.pad(small_weight, _REACH + _BOX), moves)
    _refine(before, now, after, weight, moves)
    return moves


@kernel
def _match(before: np.ndarray, now: np.ndarray, after: np.ndarray, weight: np.ndarray, moves: np.ndarray) -> None:
    """The best whole displacement for each changing site, in pixels. The planes are padded sites."""
    margin, side = _REACH + _BOX, 2 * _REACH + 1
    costs = np.empty((side, 16), np.float32)
    # Rows are read 16 wide and backwards in `before`, so that the innermost loop is whole vectors.
    ahead, behind = (
        np.zeros((len(now), now.shape[1] + 4), np.float32),
        np.zeros((len(now), now.shape[1] + 4), np.float32),
    )
    ahead[:, :-4], behind[:, :-4] = after, before[:, ::-1]
    for y in range(margin, len(now) - margin):
        for x in range(margin, now.shape[1] - margin):
            if weight[y, x] < 0.5:
                continue
            costs[:] = 0
            for at_y in range(y - _BOX, y + _BOX + 1):
                for at_x in range(x - _BOX, x + _BOX + 1):
                    share, value = weight[at_y, at_x], now[at_y, at_x]
                    if share < 0.1:
                        continue
                    first, last = np.uint64(at_x - _REACH), np.uint64(now.shape[1] - 1 - at_x - _REACH)
                    for row in range(side):
                        down, up = np.uint64(at_y + row - _REACH), np.uint64(at_y - row + _REACH)
                        for k in range(16):
                            to, since = ahead[down, first + np.uint64(k)], behind[up, last + np.uint64(k)]
                            costs[row, k] += share * (abs(to - value) + abs(since - value))
            least = np.float32(np.inf)
            for row in range(side):
                for k in range(side):
                    cost = costs[row, k] * (1 + _PREFER_SLOW * (abs(row - _REACH) + abs(k - _REACH)))
                    if cost < least:
                        least = cost
                        moves[0, y - margin, x - margin], moves[1, y - margin, x - margin] = (
                            2 * (row - _REACH),
                            2 * (k - _REACH),
                        )


@kernel
def _refine(before: np.ndarray, now: np.ndarray, after: np.ndarray, weight: np.ndarray, moves: np.ndarray) -> None:
    """Lucas-Kanade steps from each displacement. One that then explains too little of the change is dropped."""
    height, width = now.shape
    for site_y in range(moves.shape[1]):
        for site_x in range(moves.shape[2]):
            v, u = moves[0, site_y, site_x], moves[1, site_y, site_x]
            if np.isnan(v):
                continue
            for iteration in range(4):
                yy = yx = xx = by_y = by_x = left = change = np.float32(0)
                for y in range(max(1, 2 * site_y + 1 - _PATCH), min(height - 1, 2 * site_y + 1 + _PATCH)):
                    for x in range(max(1, 2 * site_x + 1 - _PATCH), min(width - 1, 2 * site_x + 1 + _PATCH)):
                        share, value = weight[y, x], now[y, x]
                        if share < 0.1:
                            continue
                        to = sample(after, np.float32(y) + v, np.float32(x) + u)
                        since = sample(before, np.float32(y) - v, np.float32(x) - u)
                        along_y, along_x = now[y + 1, x] - now[y - 1, x], now[y, x + 1] - now[y, x - 1]
                        yy, yx, xx = yy + share * along_y**2, yx + share * along_y * along_x, xx + share * along_x**2
                        by_y, by_x = by_y + share * along_y * (to - since), by_x + share * along_x * (to - since)
                        left += share * (abs(to - value) + abs(since - value))
                        change += share * (abs(after[y, x] - value) + abs(before[y, x] - value))
                damping = np.float32(0.03) * (yy + xx) + np.float32(1e-6)
                determinant = (yy + damping) * (xx + damping) - yx * yx
                step_v = ((xx + damping) * by_y - yx * by_x) / determinant
                step_u = ((yy + damping) * by_x - yx * by_y) / determinant
                size = abs(step_v) + abs(step_u)
                if iteration == 3 or size < 0.05:
                    break
                v, u = v - step_v / max(size, np.float32(1)), u - step_u / max(size, np.float32(1))
            # At the picture's edge, one of the three frames lacks the thing.
            room_y, room_x = min(2 * site_y, height - 2 * site_y - 2), min(2 * site_x, width - 2 * site_x - 2)
            is_found = left < _EXPLAINED * change and abs(v) + 1 < room_y and abs(u) + 1 < room_x
            moves[0, site_y, site_x], moves[1, site_y, site_x] = (
                (v, u) if is_found else (np.float32(np.nan), np.float32(np.nan))
            )


def travel(moves: np.ndarray, rows: range, reach: int, per_step: float) -> np.ndarray:
    """The lasting velocity (t, 2, y, x) at each site in these rows of `moves`, and 0 where nothing travels.

    What moves is followed for `reach` time steps both ways, and its velocities are averaged. So swinging limbs,
    leaves in the wind and false matches cancel out. `per_step` turns a velocity into sites a time step.
    """
    lasting = np.zeros((len(rows), *moves.shape[1:]), np.float32)
    known = ~np.isnan(moves[:, :1])
    pooled = blur(np.concatenate([np.where(known, moves, 0), known], axis=1), _BODY)
    _follow(pooled, rows.start, reach, np.float32(per_step), lasting)
    return lasting


@kernel
def _follow(pooled: np.ndarray, first: int, reach: int, per_step: np.float32, lasting: np.ndarray) -> None:
    """`pooled` (t, 3, y, x) holds the local sums of both velocities, and the share of sites that have one."""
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
                        at_y, at_x = at_y + sign * per_step * v / total, at_x + sign * per_step * u / total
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
