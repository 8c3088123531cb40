"""Run in pdqhash's environment: find copied spans with Meta's perceptual hash PDQ, on frames as vPDQ does.

Usage: run_pdq.py REFERENCE QUERIES [DISTANCE]

vPDQ says only what share of two videos' frames match. To give spans, the frames that match are joined along straight
lines in time here. Black bars are cut off first, which vPDQ does not do. Prints the spans as CSV, and on the last line
the CPU seconds, decoding included. A logo alone can take a copy beyond the recommended distance, so try 50 as well.
"""

import csv
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pdqhash

DISTANCE, QUALITY = 31, 50  # what vPDQ recommends, of 256 bits and of 100
FPS = 10  # its usual 1 could not place a span within 0.2 s
SPEEDS = np.array(sorted(2 ** np.linspace(-1, 1, 29), key=lambda speed: abs(np.log(speed))))  # a tie goes to the first
SHORTEST = FPS  # hashes in a span
MISS = 4  # what a frame that does not match costs a line; one that does gains 1 and each bit that it has to spare
SIDE = 128  # PDQ itself shrinks a picture to 64, which FFmpeg does much faster
BLACK = 32
FAR = 256


class Hashes(NamedTuple):
    """One hash for each 1 / FPS seconds, as (n, 4) words, and whether its quality is enough."""

    words: np.ndarray
    usable: np.ndarray


def without_bars(rgb: np.ndarray) -> np.ndarray:
    lit = rgb[..., 1] > BLACK
    rows, columns = (np.flatnonzero(lit.mean(axis) > 0.25) for axis in (1, 0))  # a logo may lie on a bar
    return rgb[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if len(rows) and len(columns) else rgb


def hash_video(path: Path) -> Hashes:
    words, qualities = [], []
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        first = float((stream.start_time or 0) * stream.time_base)
        for frame in container.decode(stream):
            due = int((frame.time - first + 0.5 / stream.average_rate) * FPS) + 1 - len(words)
            if due > 0:
                rgb = frame.to_ndarray(format="rgb24", width=SIDE, height=SIDE, interpolation="AREA")
                bits, quality = pdqhash.compute(without_bars(rgb))
                words += [np.packbits(bits).view(np.uint64)] * due
                qualities += [quality] * due
    return Hashes(np.array(words), np.array(qualities) >= QUALITY)


def hash_folder(folder: Path) -> dict[str, Hashes]:
    return {path.relative_to(folder).as_posix(): hash_video(path) for path in sorted(folder.rglob("*.*"))}


def distances(query: Hashes, reference: Hashes) -> np.ndarray:
    bits = np.bitwise_count(query.words[:, None] ^ reference.words).sum(-1, np.int32)
    return np.where(query.usable[:, None] & reference.usable, bits, FAR)


def best_line(gains: np.ndarray) -> tuple[int, int, int, float]:
    """The straight run through (query, reference) gains with the highest sum: its first row and column, rows, speed."""
    rows, columns = gains.shape
    reach = int(SPEEDS.max() * rows) + 1
    gains = np.pad(gains, [(0, 0), (reach, reach)], constant_values=-np.inf)
    best, line = 0.0, (0, 0, 0, 1.0)
    for speed in SPEEDS.tolist():
        sums, starts = np.zeros(reach + columns, np.float32), np.zeros(reach + columns, int)
        for row in range(rows):
            starts[sums <= 0] = row
            sums = np.maximum(sums, 0) + gains[row, round(speed * row) :][: len(sums)]
            if sums[top := int(sums.argmax())] > best:
                start = int(starts[top])
                best, line = sums[top], (start, top + round(speed * start) - reach, row + 1 - start, speed)
    return line


def lines(gains: np.ndarray, first: int, last: int) -> Iterator[tuple[int, int, int, float]]:
    """The best line among these rows, and then those before and after it."""
    if last - first >= SHORTEST:
        row, column, length, speed = best_line(gains[first:last])
        if length:
            yield from lines(gains, first, first + row)
            if length >= SHORTEST:
                yield first + row, column, length, speed
            yield from lines(gains, first + row + length, last)


def spans(
    query: Hashes, references: dict[str, Hashes], distance: int
) -> Iterator[tuple[float, float, str, float, float]]:
    # A wall before each item keeps a line within one. The fastest line would step over a single column.
    wall = np.full((len(query.words), 2), -np.inf, np.float32)
    blocks, names = [], list(references)
    for reference in references.values():
        apart = distances(query, reference)
        blocks.append(np.hstack([wall, np.where(apart <= distance, distance + 1 - apart, -MISS)], dtype=np.float32))
    edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
    for row, column, length, speed in lines(np.hstack(blocks), 0, len(query.words)):
        item = int(np.searchsorted(edges, column, "right")) - 1
        start = column - edges[item] - wall.shape[1]
        yield row / FPS, (row + length) / FPS, names[item], start / FPS, round((start + speed * length) / FPS, 3)


if __name__ == "__main__":
    began = time.process_time()
    references, queries = hash_folder(Path(sys.argv[1])), hash_folder(Path(sys.argv[2]))
    distance = int(sys.argv[3]) if len(sys.argv) > 3 else DISTANCE
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["query", "query_start", "query_end", "reference", "reference_start", "reference_end"])
    table.writerows((name, *span) for name, query in queries.items() for span in spans(query, references, distance))
    print(f"# CPU seconds: {time.process_time() - began:.2f}")
