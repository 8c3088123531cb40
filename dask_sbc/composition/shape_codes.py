"""length(s): decodable codes for a region's position and shape. docs/method.md says how each is decoded."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dask_sbc.composition.index import in_box
from dask_sbc.jit import kernel
from dask_sbc.shapes.prior import ShapePrior


class ShapeCode(Protocol):
    """A code for connected regions in a grid. It must meet Kraft's inequality, Σ 2^−length ≤ 1 over all of them."""

    @property
    def face_costs(self) -> tuple[float, ...]:
        """Estimates of the bits for one face of outline. Regions are refined under each, and none enters a bound."""

    def lengths(self, labels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """length(s) in bits of the regions 1..n of `labels` (t, y, x). `boxes` is (n, axis, (start, stop))."""


@dataclass(frozen=True)
class OutlineCode:
    """The chain code of the perimeter in images, and the surface area in video.

    Every outline, the outer one and that of each hole or cavity, pays for its position and for one bit
    that says whether another follows. Each step of a chain turns left, right or not at all. Each edge of a
    surface is convex, concave or flat, and a surface has two edges for each face.
    """

    temporal: bool

    @property
    def face_bits(self) -> float:
        return math.log2(3) * (2 if self.temporal else 1)

    @property
    def face_costs(self) -> tuple[float, ...]:
        return (self.face_bits,)

    def lengths(self, labels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """length(s) of each region: its outlines' positions, and their faces.

        Parameters
        ----------
        labels : (t, y, x) ndarray of int32
            A window of cells, with connected regions numbered 1..n and 0 elsewhere.
        boxes : (n, 3, 2) ndarray of int
            Each region's (start, stop) along t, y and x.

        Returns
        -------
        bits : (n,) ndarray

        Examples
        --------
        One cell among 16 costs 4 bits for its position, 1 for "no hole follows" and 4 log2(3) for its edges.

        >>> labels = np.zeros((1, 4, 4), np.int32)
        >>> labels[0, 1, 2] = 1
        >>> OutlineCode(temporal=False).lengths(labels, np.array([[(0, 1), (1, 2), (2, 3)]])).round(2)
        array([11.34])
        """
        outlines = 1 + count_holes(labels, boxes, self.temporal)
        return outlines * (math.log2(labels.size) + 1) + self.face_bits * count_faces(labels, len(boxes), self.temporal)


@dataclass(frozen=True)
class PriorCode:
    """A learned prior or the plain code, whichever is shorter, after one bit that says which."""

    prior: ShapePrior
    plain: OutlineCode

    @property
    def face_costs(self) -> tuple[float, ...]:
        """A prior charges for cells and not for faces, so rougher outlines may be cheaper under it."""
        return tuple(self.plain.face_bits / divisor for divisor in (1, 2, 5))

    def lengths(self, labels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """length(s) in bits, (n,). The arguments are those of `OutlineCode.lengths`."""
        return 1 + np.minimum(self.prior.lengths(labels, boxes), self.plain.lengths(labels, boxes))


@kernel
def count_faces(labels: np.ndarray, regions: int, temporal: bool) -> np.ndarray:
    """The perimeter, or with `temporal` the surface area, of the regions 1..n."""
    faces, faces_per_cell = np.zeros(regions + 1, np.int64), 6 if temporal else 4
    depth, height, width = labels.shape
    for t in range(depth):
        for y in range(height):
            for x in range(width):
                label = labels[t, y, x]
                joins = np.int64(x > 0 and labels[t, y, x - 1] == label)
                joins += y > 0 and labels[t, y - 1, x] == label
                joins += t > 0 and labels[t - 1, y, x] == label
                faces[label] += faces_per_cell - 2 * joins
    return faces[1:]


def count_holes(labels: np.ndarray, boxes: np.ndarray, temporal: bool) -> np.ndarray:
    """The number of holes or cavities in each of the regions 1..n. Empty cells that share an edge are one hole."""
    steps = np.argwhere(np.ones((3, 3, 3))) - 1
    steps = steps[np.isin(np.abs(steps).sum(axis=1), (1, 2)) & (temporal | (steps[:, 0] == 0))]
    # The first cell of any hole has the region just before it on every axis.
    above, left, here = labels[:, :-1, 1:], labels[:, 1:, :-1], labels[:, 1:, 1:]
    is_corner = (above > 0) & (above == left) & (above != here)
    if temporal:
        is_corner[0] = False
        is_corner[1:] &= above[1:] == here[:-1]
    enclosing = above[is_corner]
    order = np.argsort(enclosing, kind="stable")
    corners = (np.argwhere(is_corner) + np.array([0, 1, 1]))[order]
    return _count_enclosed(labels, boxes, np.ascontiguousarray(corners), enclosing[order], np.ascontiguousarray(steps))


@kernel
def _count_enclosed(
    labels: np.ndarray, boxes: np.ndarray, corners: np.ndarray, enclosing: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Count holes by flood fill from each possible first cell of one.

    A fill is no hole if it leaves the region's box, or meets an earlier fill that did.
    """
    holes, visited = np.zeros(len(boxes), np.int64), np.full(labels.shape, -1, np.int32)
    stack = np.empty((labels.size, 3), np.int32)
    first = 0  # the first corner of the present region
    for i in range(len(corners)):
        label = enclosing[i]
        if label != enclosing[first]:
            first = i
        t, y, x = corners[i, 0], corners[i, 1], corners[i, 2]
        if visited[t, y, x] >= first:
            continue
        stack[0, 0], stack[0, 1], stack[0, 2], visited[t, y, x] = t, y, x, i
        size, enclosed = 1, True
        while size and enclosed:
            size -= 1
            from_t, from_y, from_x = stack[size, 0], stack[size, 1], stack[size, 2]
            for step in range(len(steps)):
                t, y, x = from_t + steps[step, 0], from_y + steps[step, 1], from_x + steps[step, 2]
                if not in_box(boxes, label - 1, t, y, x) or first <= visited[t, y, x] < i:
                    enclosed = False
                elif labels[t, y, x] != label and visited[t, y, x] != i:
                    stack[size, 0], stack[size, 1], stack[size, 2], visited[t, y, x] = t, y, x, i
                    size += 1
        holes[label - 1] += enclosed
    return holes
