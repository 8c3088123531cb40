"""Slow, obvious versions of the algorithms. Nothing here may import dask_sbc.

A region is a frozenset of cells (t, y, x). A shift is (item, dt, dy, dx).
"""

import math
from functools import cache
from itertools import combinations, product

import av
import numpy as np
from scipy import ndimage
from scipy.special import logsumexp
from scipy.stats import norm

STEPS = [(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)]


def squared_distances(left, right):
    return ((left[:, None].astype(np.int64) - right[None]) ** 2).sum(axis=2)


def null_model(cells, weights, means, variances, tail_share=0.04):
    """−log2 p0, and the most probable Gaussian."""
    terms = np.log(weights) + norm.logpdf(cells[..., None, :], means, np.sqrt(variances)).sum(axis=-1)
    dimensions = cells.shape[-1]
    radii = np.arange(math.isqrt(255**2 * dimensions) + 2.0)
    volumes = np.diff(math.pi ** (dimensions / 2) / math.gamma(dimensions / 2 + 1) * radii**dimensions)
    profiles = [np.exp(-0.5 * ((radii[:-1] + 0.5) / 2**power) ** 2) for power in np.arange(3, 6.1, 0.5)]
    loose = np.mean([profile / (profile @ volumes) for profile in profiles], axis=0)
    tail = loose[np.linalg.norm(cells[..., None, :] - np.rint(means), axis=-1).astype(int)].mean(axis=-1)
    return -np.log2((1 - tail_share) * np.exp(logsumexp(terms, axis=-1)) + tail_share * tail), terms.argmax(axis=-1)


def neighbourhood(cells, place, taps):
    return np.concatenate([cells[tuple(np.clip(place + tap, 0, np.array(cells.shape[:3]) - 1))] for tap in taps])


def worth_indexing(cells, tolerance):
    chosen = np.zeros(cells.shape[:3], bool)
    for y, x in np.ndindex(cells.shape[1:3]):
        last = None
        for t, cell in enumerate(cells[:, y, x].astype(int)):
            if last is None or ((cell - last) ** 2).sum() > tolerance:
                chosen[t, y, x], last = True, cell
    return chosen


def correlate(plane, taps):
    return ndimage.correlate(plane.astype(float), np.outer(taps, taps).astype(float), mode="nearest")


def block_means(planes, side):
    *lead, height, width = planes.shape
    return planes.reshape(*lead, height // side, side, width // side, side).mean(axis=(-3, -1))


def shrunk(plane, side):
    """Block means of a plane whose edge repeats."""
    return block_means(np.pad(plane, [(0, -length % side) for length in plane.shape], "edge"), side)


def enlarged(small, side, shape):
    return ndimage.map_coordinates(small, (np.indices(shape) + 0.5) / side - 0.5, order=1, mode="nearest")


def warped(plane, down, across, turn):
    (y, x), (height, width) = np.indices(plane.shape), plane.shape
    y, x = y + down + turn * (x - width / 2), x + across - turn * (y - height / 2)
    inside = (y >= -0.5) & (y <= height - 0.5) & (x >= -0.5) & (x <= width - 0.5)
    return np.where(inside, ndimage.map_coordinates(plane, [y, x], order=1, mode="nearest"), np.nan)


def excess(low, high, known_low, known_high, gains):
    """How far a range lies outside the known ones of the 3 x 3 pixels around it. Missing values say nothing."""
    found = np.zeros(low.shape[1:])
    for plane, y, x in product(range(len(low)), range(1, low.shape[1] - 1), range(1, low.shape[2] - 1)):
        around, (gain, known_gain) = np.s_[plane, y - 1 : y + 2, x - 1 : x + 2], gains[:, plane]
        above = gain * low[plane, y, x] - known_gain * known_high[around].max()
        below = known_gain * known_low[around].min() - gain * high[plane, y, x]
        found[y, x] = np.nanmax([found[y, x], above, below])
    return found


def ranked(values):
    """Sorted, with the missing ones shared between both ends. An odd one goes to the top."""
    missing = int(np.isnan(values).sum())
    return [np.nan] * (missing // 2) + sorted(values[~np.isnan(values)]) + [np.nan] * (missing - missing // 2)


def pair_moments(before, after, side):
    mean = (before.astype(float) + after) / 2
    y, x = (ndimage.correlate1d(mean, [-0.5, 0, 0.5], axis, mode="nearest") for axis in (0, 1))
    t = after.astype(float) - before
    return block_means(np.stack([x * x, x * y, y * y, x * t, y * t, t * t, mean]), side)


def motion_features(fine, coarse, damping, flicker, half_speed, flow, speed, change, noise):
    """One cell's 16 features from its moments at two scales."""

    def strength(energy):
        return (max(energy, 0) + noise) ** 0.25

    def motion(moments, pixels):
        xx, xy, yy, xt, yt, tt, _ = moments
        real = tt / (tt + flicker)
        u, v = -pixels * real * np.linalg.solve([[xx + damping, xy], [xy, yy + damping]], [xt, yt])
        rate = pixels * real * (tt / (xx + yy + 2 * damping)) ** 0.5
        squeezed = flow * np.array([u, v, np.hypot(u, v)]) / (half_speed + np.hypot(u, v))
        return [*squeezed, speed * rate / (half_speed + rate), change * strength(tt * real**2)]

    xx, xy, yy = fine[:3]
    edges = xx, yy, (xx + yy) / 2 + xy, (xx + yy) / 2 - xy, coarse[0], coarse[2]
    near = motion(fine, 2)
    return [*near[:2], fine[6], *near[3:], *motion(coarse, 4), *map(strength, edges)]


def moved(cell, step):
    return tuple(int(a + b) for a, b in zip(cell, step, strict=True))


def cells_of(mask):
    return frozenset(map(tuple, np.argwhere(mask).tolist()))


def flood(seed, allowed):
    found, waiting = {seed}, [seed]
    while waiting:
        cell = waiting.pop()
        for step in STEPS:
            if (other := moved(cell, step)) in allowed and other not in found:
                found.add(other)
                waiting.append(other)
    return frozenset(found)


def is_connected(region):
    return flood(min(region), region) == region


@cache
def all_regions(shape):
    cells = list(np.ndindex(shape))
    subsets = (frozenset(subset) for size in range(1, len(cells) + 1) for subset in combinations(cells, size))
    return [subset for subset in subsets if is_connected(subset)]


def faces(region, temporal):
    return sum(moved(cell, step) not in region for cell in region for step in (STEPS if temporal else STEPS[2:]))


def holes(region, temporal):
    """The parts of the complement, joined across faces and edges, besides the outside."""
    cells = np.array(list(region)) + 1
    outside = np.ones(cells.max(axis=0) + 2, bool)
    outside[tuple(cells.T)] = False
    outside = outside if temporal else outside[1]
    return ndimage.label(outside, ndimage.generate_binary_structure(outside.ndim, 2))[1] - 1


def outline_length(region, shape, temporal):
    turns = faces(region, temporal) * (2 if temporal else 1)
    return (1 + holes(region, temporal)) * (math.log2(math.prod(shape)) + 1) + turns * math.log2(3)


def all_shifts(shape, references):
    """Every shift under which a query of this shape overlaps a reference item."""
    return [
        (item, *move)
        for item, reference in enumerate(references)
        for move in product(*(range(1 - ours, theirs) for ours, theirs in zip(shape, reference.shape, strict=False)))
    ]


class Evidence:
    """e(q, τ) for descriptors, the null model's parameters and the table of −log2 p1."""

    def __init__(self, query, references, null, match_bits):
        self.query, self.references, self.match_bits = query, references, match_bits
        self.shape = query.shape[:3]
        self.null_bits = null_model(query, *null)[0]
        self.kinds = [null_model(reference, *null)[1] for reference in references]
        self.shifts = all_shifts(self.shape, references)
        self.shift_bits = math.log2(len(self.shifts))

    def at(self, cell, shift):
        reference, target = self.references[shift[0]], moved(cell, shift[1:])
        if not all(0 <= at < size for at, size in zip(target, reference.shape, strict=False)):
            return -math.inf
        shell = math.isqrt(int(((self.query[cell].astype(int) - reference[target]) ** 2).sum()))
        return float(self.null_bits[cell] - self.match_bits[self.kinds[shift[0]][target], shell])

    def les(self, region, shift):
        return sum(self.at(cell, shift) for cell in region) - self.shift_bits


def segmentations(cells, regions):
    """Every set of disjoint regions among the cells. A cell may stay unexplained."""
    if not cells:
        yield ()
        return
    first = min(cells)
    yield from segmentations(cells - {first}, regions)
    for region in regions:
        if first in region and region <= cells:
            yield from ((region, *rest) for rest in segmentations(cells - region, regions))


def exhaustive_search(evidence, temporal, log_n):
    """The true GES, the map of PES, and the best segmentation as a mapping from region to shift."""
    cells = list(np.ndindex(evidence.shape))
    table = {cell: np.array([evidence.at(cell, shift) for shift in evidence.shifts]) for cell in cells}
    shift, worth, pes = {}, {}, np.zeros(evidence.shape)
    for region in all_regions(evidence.shape):
        les = sum(table[cell] for cell in region) - evidence.shift_bits
        shift[region] = evidence.shifts[les.argmax()]
        worth[region] = les.max() - outline_length(region, evidence.shape, temporal)
        for cell in region:
            pes[cell] = max(pes[cell], les.max() / len(region))
    every = list(segmentations(frozenset(cells), list(worth)))
    terms = np.array([sum(worth[region] for region in regions) - log_n for regions in every])
    return np.logaddexp2.reduce(terms), pes, {region: shift[region] for region in every[terms.argmax()]}


def grow_regions(evidence, seeds, shifts, margin):
    """Each cell's owner, share, evidence and PES after growing one region from each seed."""
    owner = np.full(evidence.shape, -1)
    share, held, pes = np.zeros((3, *evidence.shape))
    for number, (seed, shift) in enumerate(zip(map(tuple, seeds.tolist()), shifts.tolist(), strict=True)):
        if margin * evidence.at(seed, shift) <= held[seed] + 1e-6:
            continue
        region = flood(
            seed, {cell for cell in np.ndindex(evidence.shape) if margin * evidence.at(cell, shift) > share[cell]}
        )
        les = evidence.les(region, shift)
        for cell in region if les > 0 else ():
            pes[cell] = max(pes[cell], les / len(region))
            offer = evidence.at(cell, shift) * les / (les + evidence.shift_bits)
            if offer > share[cell]:
                owner[cell], share[cell], held[cell] = number, offer, evidence.at(cell, shift)
    return owner, share, held, pes


def tidiness(owner, evidence, face_price, region_price, temporal):
    """The evidence of the owned cells, less a price for each face and each region."""
    total = float(evidence[owner >= 0].sum())
    for number in np.unique(owner[owner >= 0]):
        total -= face_price * faces(cells_of(owner == number), temporal)
        total -= region_price * ndimage.label(owner == number)[1]
    return total


def decode_whole(path):
    with av.open(str(path)) as container:
        frames = container.decode(video=0)
        return np.stack([frame.reformat(format="rgb24", interpolation="BILINEAR").to_ndarray() for frame in frames])
