"""Seeded pictures of a part in a fixture: a plate with a dark hole at the left and a bright stud at the right."""

import numpy as np
from scipy import ndimage

SIDE = 96
HOLE, STUD = (48, 32), (48, 64)


def part(seed, hole=HOLE, stud=STUD, plate=True, scratch=False, degrees=0, offset=(0, 0)):
    rng = np.random.default_rng(seed)
    y, x = np.indices((SIDE, SIDE)) - (np.array(offset) + rng.uniform(-1.5, 1.5, 2))[:, None, None] - (SIDE - 1) / 2
    sine, cosine = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    y, x = cosine * y + sine * x + (SIDE - 1) / 2, cosine * x - sine * y + (SIDE - 1) / 2
    picture = np.full((SIDE, SIDE), 70.0)

    def paint(inside, level):
        picture[:] += np.clip(inside + 0.5, 0, 1) * (level - picture)

    if plate:
        paint(np.minimum(20 - abs(y - 48), 34 - abs(x - 48)), 150 + rng.normal(0, 2))
        for centre, level in (hole, 30), (stud, 230):
            if centre:
                paint(7 - np.hypot(y - centre[0], x - centre[1]), level)
    if scratch:
        paint(np.minimum(0.8 - abs(y - 36), 6 - abs(x - 48)), 40)
    grain = ndimage.gaussian_filter(rng.normal(0, 6, picture.shape), 0.7)
    return np.clip(np.rint(picture + grain), 0, 255).astype(np.uint8)


def good_parts(count):
    return {f"good{seed}": part(seed) for seed in range(count)}
