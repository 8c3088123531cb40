"""An encoder and a decoder for each shape code of docs/method.md. Nothing here may import dask_sbc.

A region is a frozenset of cells (t, y, x), and a message is a list of symbols. The decoder states the probabilities
of each symbol before it reads it, so `Reader.bits` is the length that an arithmetic coder would reach.
"""

import math
from collections import deque

import numpy as np
from scipy import ndimage

from tests.support.naive import STEPS, cells_of, moved

CONVEX, FLAT, CONCAVE = range(3)
EARLIER, UP = (-1, 0, 0), (0, -1, 0)
LEAST_PROBABILITY = 0.02


class Reader:
    def __init__(self, symbols):
        self.symbols, self.bits = deque(symbols), 0.0

    def read(self, probabilities):
        assert math.fsum(probabilities) <= 1 + 1e-12
        symbol = self.symbols.popleft()
        self.bits -= math.log2(probabilities[symbol])
        return symbol

    def read_uniform(self, choices):
        return self.read([1 / choices] * choices)

    def read_cell(self, shape):
        return tuple(map(int, np.unravel_index(self.read_uniform(math.prod(shape)), shape)))


def opposite(step):
    return tuple(-along for along in step)


def bend_at(region, cell, normal, heading):
    """How the outline goes on from the face (cell, normal). Cells that share only an edge are not joined."""
    ahead = moved(cell, heading)
    if ahead not in region:
        return CONVEX
    return CONCAVE if moved(ahead, normal) in region else FLAT


def follow(cell, normal, heading, bend):
    """The next face, and the heading on it."""
    if bend == CONVEX:
        return cell, heading, opposite(normal)
    if bend == FLAT:
        return moved(cell, heading), normal, heading
    return moved(moved(cell, heading), normal), opposite(heading), normal


def walk_chain(cell, normal, next_bend):
    """The faces of a closed chain. It takes one symbol for each, and ends on the face where it began."""
    faces, heading = set(), (0, 0, 1)
    while (cell, normal) not in faces:
        faces.add((cell, normal))
        cell, normal, heading = follow(cell, normal, heading, next_bend(cell, normal, heading))
    return faces


def walk_surface(cell, normal, next_bend):
    """The faces of a closed surface, breadth first. It takes one symbol for each edge, and ends when none is open."""
    faces, waiting, crossed = {(cell, normal)}, deque([(cell, normal)]), set()
    while waiting:
        face = waiting.popleft()
        for heading in STEPS:
            if np.dot(heading, face[1]) == 0 and (face, heading) not in crossed:
                cell, normal, onward = follow(*face, heading, next_bend(*face, heading))
                crossed.add(((cell, normal), opposite(onward)))
                if (cell, normal) not in faces:
                    faces.add((cell, normal))
                    waiting.append((cell, normal))
    return faces


class OutlineCoder:
    """The chain code, or with `temporal` the surface code."""

    def __init__(self, shape, temporal):
        self.shape = shape
        self.walk, self.back = (walk_surface, EARLIER) if temporal else (walk_chain, UP)
        self.normals = STEPS if temporal else STEPS[2:]

    def encode(self, region):
        symbols = []

        def write_bend(*edge):
            symbols.append(bend_at(region, *edge))
            return symbols[-1]

        # Holes are not counted here. Outlines are sent until every face has been.
        unsent = {(cell, normal) for cell in region for normal in self.normals if moved(cell, normal) not in region}
        while unsent:
            is_outer = not symbols
            first = min(region) if is_outer else min(moved(*face) for face in unsent)
            symbols.append(int(np.ravel_multi_index(first, self.shape)))
            unsent -= self.walk(*self._first_face(first, is_outer), write_bend)
            symbols.append(int(bool(unsent)))
        return symbols

    def decode(self, reader):
        faces, another = set(), True
        while another:
            first = self._first_face(reader.read_cell(self.shape), is_outer=not faces)
            faces |= self.walk(*first, lambda *_: reader.read_uniform(3))
            another = reader.read_uniform(2)
        region = set()
        for cell in (cell for cell, normal in faces if normal == self.back):
            region.add(cell)
            while (cell, opposite(self.back)) not in faces:
                region.add(cell := moved(cell, opposite(self.back)))
        return frozenset(region)

    def _first_face(self, first, is_outer):
        """The face before the first cell of the region, or of a hole."""
        return (first, self.back) if is_outer else (moved(first, self.back), opposite(self.back))


class MixtureCoder:
    """The bounding box, and then each cell in it, predicted from the cells before it."""

    def __init__(self, shape, weights, means):
        self.shape, self.weights = shape, weights
        self.means = np.clip(means, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)

    def encode(self, region):
        mask = mask_of(region, self.shape)
        (box,) = ndimage.find_objects(mask)
        corner = int(np.ravel_multi_index([side.start for side in box], self.shape))
        return [corner, *(length - 1 for length in mask[box].shape), *mask[box].ravel().tolist()]

    def decode(self, reader):
        corner, sides = reader.read_cell(self.shape), []
        for size in self.shape:
            odds = 1 / np.arange(1, size + 1)
            sides.append(1 + reader.read(odds / odds.sum()))
        if self.means.ndim == 3:
            inside = np.stack([self._read_mask(reader, sides[1:]) for _ in range(sides[0])])
        else:
            inside = self._read_mask(reader, sides)
        return frozenset(moved(cell, corner) for cell in cells_of(inside))

    def _read_mask(self, reader, sides):
        mask, belief = np.zeros(sides, bool), self.weights
        for cell in np.ndindex(*sides):
            pixel = ((np.array(cell) + 0.5) * self.means.shape[1:] // sides).astype(int)
            filled = self.means[:, *pixel]
            mask[cell] = reader.read([belief @ (1 - filled), belief @ filled])
            belief = belief * (filled if mask[cell] else 1 - filled)
            belief /= belief.sum()
        return mask


class ShorterCoder:
    """One symbol that names a coder, and then that coder's message."""

    def __init__(self, *coders):
        self.coders = coders

    def encode(self, region):
        return min(([number, *coder.encode(region)] for number, coder in enumerate(self.coders)), key=self._bits)

    def decode(self, reader):
        return self.coders[reader.read_uniform(len(self.coders))].decode(reader)

    def _bits(self, symbols):
        self.decode(reader := Reader(symbols))
        return reader.bits


def mask_of(region, shape):
    mask = np.zeros(shape, np.int32)
    mask[tuple(np.array(list(region)).T)] = 1
    return mask
