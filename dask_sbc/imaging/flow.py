"""Sparse optical flow from three frames, by block matching and Lucas-Kanade, and its averaging along tracks.

Flow is given on a grid of *sites*, each of 2 x 2 pixels.
"""

import numpy as np

from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.resampling import block_mean
from dask_sbc.jit import inner, kernel

_SEARCH_RADIUS = 6
"""The largest displacement that is tried, in sites."""
_LANES = 16
_MIN_CHANGE, _ABOVE_NOISE = 0.012, 3.0
_MATCH_RADIUS, _REFINE_RADIUS = 2, 3  # in sites; in pixels
_SPEED_PENALTY = np.float32(0.03)
_POOL_SIGMA, _FULL_SUPPORT = 1.3, 0.45
"""Velocities are blurred over so many sites, and count in full where this share of those has one."""
_MAX_RESIDUAL = 0.7
"""A velocity is kept if warping by it leaves at most this share of the difference between the frames."""


def velocities(before: np.ndarray, now: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Velocities (2, sites y, sites x) as (dy, dx) in pixels a frame, and NaN where no motion is found.

    The frames (y, x) are registered `log_highpass` images. Only pixels that differ from both neighbouring frames are
    matched, and one displacement must fit both. So the background does not slow an object down, and does not seem to
    move where the object uncovers it.
    """
    change = blur(np.minimum(np.abs(now - before), np.abs(now - after)), 0.8)
    noise = np.partition(some := change[::4, ::4].ravel(), len(some) // 3)[len(some) // 3]
    change *= np.float32(1 / (_MIN_CHANGE + _ABOVE_NOISE * noise))
    change -= np.float32(0.5)
    weight = np.clip(change, 0, 1, out=change)
    flow = np.full((2, len(now) // 2, now.shape[1] // 2), np.nan, np.float32)
    if (changing := block_mean(weight)).max() >= 0.5:
        _match_blocks(block_mean(before), block_mean(now), block_mean(after), changing, flow)
        _lucas_kanade(before, now, after, weight, flow)
    return flow


@inner
def _pad(plane: np.ndarray, step: int, padded: np.ndarray) -> None:
    """Repeat the edges, by _SEARCH_RADIUS at the top and left. With a `step` of -1 it is first turned by 180°."""
    height, width = plane.shape
    for y in range(len(padded)):
        row = min(max(y - _SEARCH_RADIUS, 0), height - 1)
        for x in range(padded.shape[1]):
            column = min(max(x - _SEARCH_RADIUS, 0), width - 1)
            padded[y, x] = plane[row, column] if step > 0 else plane[height - 1 - row, width - 1 - column]


@inner
def _site_costs(
    ahead: np.ndarray, now: np.ndarray, behind: np.ndarray, weight: np.ndarray, y: int, costs: np.ndarray
) -> None:
    """Write the weighted absolute difference for each displacement, at each changing site of row `y`."""
    height, width = now.shape
    for x in range(width):
        share, value = weight[y, x], now[y, x]
        for row in range(2 * _SEARCH_RADIUS + 1 if share >= 0.1 else 0):
            later, earlier = ahead[y + row, x:], behind[height - 1 - y + row, width - 1 - x :]
            into = costs[x, row * _LANES :]
            for k in range(_LANES):
                into[k] = share * (abs(later[k] - value) + abs(earlier[k] - value))


@inner
def _add(values: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += values[i]


@kernel
def _match_blocks(before: np.ndarray, now: np.ndarray, after: np.ndarray, weight: np.ndarray, flow: np.ndarray) -> None:
    """Write the best whole-site displacement of each changing site to `flow`, in pixels. The inputs are half size."""
    (height, width), side = now.shape, 2 * _SEARCH_RADIUS + 1
    # `before` is rotated by 180° and rows are read 16 wide, so that the innermost loops are whole vectors.
    ahead = np.empty((height + side, width + _LANES), np.float32)
    behind = np.empty_like(ahead)
    _pad(after, 1, ahead)
    _pad(before, -1, behind)
    penalty = np.full(side * _LANES, np.float32(1e20))
    for row in range(side):
        for k in range(side):
            penalty[row * _LANES + k] = 1 + _SPEED_PENALTY * (abs(row - _SEARCH_RADIUS) + abs(k - _SEARCH_RADIUS))
    # A ring buffer of the sites' costs, for the rows that one matching window spans.
    own = np.empty((2 * _MATCH_RADIUS + 1, width, len(penalty)), np.float32)
    columns, total = np.empty(own.shape[1:], np.float32), np.empty(len(penalty), np.float32)
    total_bits = total.view(np.int32)
    for y in range(-_MATCH_RADIUS, height):
        if y + _MATCH_RADIUS < height:
            _site_costs(ahead, now, behind, weight, y + _MATCH_RADIUS, own[(y + _MATCH_RADIUS) % len(own)])
        summed = 0  # Neighbouring windows share their column sums, which have been computed up to here.
        for x in range(width):
            if y < 0 or weight[y, x] < 0.5:
                continue
            total[:] = np.float32(1e-12)
            for at_x in range(max(0, x - _MATCH_RADIUS), min(width, x + _MATCH_RADIUS + 1)):
                if at_x >= summed:
                    columns[at_x], summed = 0, at_x + 1
                    for at_y in range(max(0, y - _MATCH_RADIUS), min(height, y + _MATCH_RADIUS + 1)):
                        if weight[at_y, at_x] >= 0.1:
                            _add(own[at_y % len(own), at_x], columns[at_x])
                _add(columns[at_x], total)
            # Positive floats sort like their bits. With the index in the lowest bits, argmin is one vector minimum.
            for i in range(len(total)):
                total[i] *= penalty[i]
            least = np.int32(2**31 - 1)
            for i in range(len(total)):
                least = min(least, np.int32((total_bits[i] & -256) | i))
            down, across = divmod(least & 255, _LANES)
            flow[0, y, x], flow[1, y, x] = 2 * (down - _SEARCH_RADIUS), 2 * (across - _SEARCH_RADIUS)


@kernel
def _lucas_kanade(before: np.ndarray, now: np.ndarray, after: np.ndarray, weight: np.ndarray, flow: np.ndarray) -> None:
    """Refine each displacement to a fraction of a pixel. Set it to NaN if its residual stays large."""
    height, width = now.shape
    places, patch = np.empty((4 * _REFINE_RADIUS**2), np.int64), np.empty((4, 4 * _REFINE_RADIUS**2), np.float32)
    earlier, later = before.ravel(), after.ravel()
    for site_y in range(flow.shape[1]):
        for site_x in range(flow.shape[2]):
            v, u = flow[0, site_y, site_x], flow[1, site_y, site_x]
            if np.isnan(v):
                continue
            flow[0, site_y, site_x] = flow[1, site_y, site_x] = np.nan
            # Near the edge, the object is outside one of the three frames.
            reach_y, reach_x = int(abs(v)) + 1, int(abs(u)) + 1
            if min(2 * site_y, height - 2 * site_y - 2) < reach_y or min(2 * site_x, width - 2 * site_x - 2) < reach_x:
                continue
            count = 0
            yy = yx = xx = change = np.float32(0)
            mid_y, mid_x = 2 * site_y + 1, 2 * site_x + 1
            for y in range(max(reach_y, mid_y - _REFINE_RADIUS), min(height - reach_y, mid_y + _REFINE_RADIUS)):
                for x in range(max(reach_x, mid_x - _REFINE_RADIUS), min(width - reach_x, mid_x + _REFINE_RADIUS)):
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
                by_y = by_x = residual = np.float32(0)
                whole, down, across = int(np.floor(v)) * width + int(np.floor(u)), v - np.floor(v), u - np.floor(u)
                for i in range(count):
                    forward = _bilinear(later, places[i] + whole, 1, width, down, across)
                    backward = _bilinear(earlier, places[i] - whole, -1, -width, down, across)
                    error = patch[0, i] * (forward - backward)
                    by_y, by_x = by_y + patch[2, i] * error, by_x + patch[3, i] * error
                    residual += patch[0, i] * (abs(forward - patch[1, i]) + abs(backward - patch[1, i]))
                step_v = (xx * by_y - yx * by_x) / (yy * xx - yx * yx)
                step_u = (yy * by_x - yx * by_y) / (yy * xx - yx * yx)
                size = abs(step_v) + abs(step_u)
                if size > np.float32(1):
                    step_v, step_u = step_v / size, step_u / size
                v, u = v - step_v, u - step_u
                if not size >= 0.15 or (iteration and residual > change):
                    break
            if residual < _MAX_RESIDUAL * change:
                flow[0, site_y, site_x], flow[1, site_y, site_x] = v, u


@inner
def _bilinear(pixels: np.ndarray, at: int, right: int, below: int, down: np.float32, across: np.float32) -> np.float32:
    """Interpolate a flattened image between the pixel `at` and those at the offsets `right` and `below`."""
    at = min(max(at, -min(right + below, 0)), len(pixels) - 1 - max(right + below, 0))
    first, second = pixels[np.uint64(at)], pixels[np.uint64(at + below)]
    upper = first + across * (pixels[np.uint64(at + right)] - first)
    lower = second + across * (pixels[np.uint64(at + below + right)] - second)
    return upper + down * (lower - upper)


def pool_velocities(flow: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Blur velocities (2, y, x), which are 0 where not `known` (1, y, x), and that mask, into (3, y, x)."""
    return blur(np.concatenate([flow, known]), _POOL_SIGMA)


def persistent_velocities(pooled: np.ndarray, rows: range, reach: int, spacing: float) -> np.ndarray:
    """Velocities (len(rows), 2, y, x) averaged along tracks, and 0 where no track is found.

    `pooled` stacks `pool_velocities` over time, `spacing` frames apart, and `rows` selects from it. Each site is
    tracked for `reach` rows both ways, so that swinging limbs, leaves in the wind and false matches cancel out.
    """
    averaged = np.zeros((len(rows), 2, *pooled.shape[2:]), np.float32)
    _track(pooled, rows.start, reach, np.float32(spacing / 2), averaged)
    return averaged


@kernel
def _track(pooled: np.ndarray, first: int, reach: int, to_sites: np.float32, averaged: np.ndarray) -> None:
    steps, _, height, width = pooled.shape
    path = np.empty((2, 2 * reach + 1), np.float32)
    for t in range(first, first + len(averaged)):
        for y in range(height):
            for x in range(width):
                if pooled[t, 2, y, x] < _FULL_SUPPORT / 2:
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
                                row, column = _best_neighbour(pooled[step], row, column, v / total, u / total)
                                at_y, at_x = np.float32(row), np.float32(column)
                            sum_v, sum_u, share = pooled[step, :, row, column]
                            support = max(share, _FULL_SUPPORT)
                            path[0, seen], path[1, seen] = sum_v / support, sum_u / support
                            v, u, total, seen = v + sum_v, u + sum_u, total + share, seen + 1
                        at_y, at_x = at_y + sign * to_sites * v / total, at_x + sign * to_sites * u / total
                if seen > reach:
                    for axis in range(2):
                        averaged[t - first, axis, y, x] = _interquartile_mean(path[axis], seen)


@inner
def _best_neighbour(pooled: np.ndarray, y: int, x: int, v: np.float32, u: np.float32) -> tuple[int, int]:
    """The site near (y, x) with most support for the velocity (v, u). This keeps a track on a small, fast object."""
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
def _interquartile_mean(values: np.ndarray, count: int) -> np.float32:
    """The mean of the middle half of the first `count` values, which it sorts."""
    for i in range(1, count):
        for j in range(i, 0, -1):
            if values[j] < values[j - 1]:
                values[j], values[j - 1] = values[j - 1], values[j]
    dropped, total = (count + 1) // 4, np.float32(0)
    for i in range(dropped, count - dropped):
        total += values[i]
    return total / np.float32(count - 2 * dropped)
