"""One time step of a query, rebuilt from the reference pixels of its pieces."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.composition.gather import turns_of
from dask_sbc.media.pixels import turned
from dask_sbc.media.timeline import source_seconds
from dask_sbc.report.painting import to_pixels
from dask_sbc.report.reel import Reel
from dask_sbc.report.site import Assets, Json
from dask_sbc.retrieval.closest import Shift
from dask_sbc.store.contents import Contents
from dask_sbc.store.extents import cells_to_pixels
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.windows import ItemFiles

_CHECKS = np.array([(196, 198, 203), (226, 227, 231)], np.uint8)  # any one colour could be taken for footage


class Pieces(NamedTuple):
    """The region labels (y, x) of one time step, and its window's REGION table. Label n is row n − 1; 0 is none."""

    step: int
    labels: np.ndarray
    regions: np.ndarray

    @classmethod
    def read(cls, files: ItemFiles, step: int) -> "Pieces":
        number = bisect_right(files.edges, step) - 1
        return cls(step, files.map("pieces")[step], *files.read_regions(range(number, number + 1)))

    def shift(self, label: int) -> Shift:
        region, turn = self.regions[label - 1], int(turns_of(self.regions)[label - 1])
        return Shift(int(region["item"]), bool(region["mirrored"]), tuple(region["shift"].tolist()), turn)

    def around(self, y: slice, x: slice) -> Shift | None:
        """The shift of the piece that is nearest to most of a box's cells."""
        if not self.labels.any():
            return None
        nearest = ndimage.distance_transform_edt(self.labels == 0, return_distances=False, return_indices=True)
        return self.shift(int(np.bincount(self.labels[tuple(nearest)][y, x].ravel()).argmax()))


def reel_of(item: Item, settings: Settings) -> Reel:
    """A reader of an item's frames at the working size and rate."""
    return Reel(item, settings.working_size(item.size), settings.fps)


def outline(y: slice, x: slice, size: tuple[int, int], stride: int) -> list[float]:
    """A box of cells as fractions (left, top, right, bottom) of a picture's size."""
    shares = np.array([x.start, y.start, x.stop, y.stop]) * stride / np.tile(size[::-1], 2)
    return list(np.clip(shares, 0, 1).round(4).tolist())


def origin(reference: Contents, shift: Shift, step: int, y: slice, x: slice) -> Json:
    """The source of a box of cells under a shift: the reference item, the time, and the box in that item's pixels."""
    item, settings, (dt, dy, dx) = reference.items[shift.item], reference.settings, shift.move
    y, x = slice(y.start + dy, y.stop + dy), slice(x.start + dx, x.stop + dx)
    cells = np.array([[(y.start, y.stop), (x.start, x.stop)]]).clip(0)
    (y0, y1), (x0, x1) = cells_to_pixels(cells, np.array([item.size]), settings)[0].tolist()
    seconds = min(float(source_seconds(max(step + dt, 0) * settings.step_seconds, item.pauses)), item.seconds)
    return {
        "name": item.name,
        "mirrored": shift.mirrored,
        "turn": shift.turn,
        "seconds": seconds if settings.temporal else None,
        "place": [item.size[1] - x1, y0, item.size[1] - x0, y1] if shift.mirrored else [x0, y0, x1, y1],
        "box": outline(y, x, settings.working_size(item.size), settings.descriptor.stride),
    }


def rebuild(pieces: Pieces, size: tuple[int, int], reference: Contents, assets: Assets) -> Json:
    """The rebuilt picture, its map of labels, and each piece's source. Each source frame is read once."""
    per_step, stride = reference.settings.descriptor.frames_per_step, reference.settings.descriptor.stride
    described: dict[int, Json] = {}
    wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for label, box in enumerate(ndimage.find_objects(pieces.labels), 1):
        if box is not None:
            shift = pieces.shift(label)
            les = float(pieces.regions["les"][label - 1])
            described[label] = origin(reference, shift, pieces.step, *box) | {"les": round(les)}
            wanted[shift.item][pieces.step + shift.move[0]].append(label)

    rebuilt = _CHECKS[(np.indices(size) // stride).sum(axis=0) % 2]
    labels = to_pixels(pieces.labels, size, stride)
    for number, labels_at in wanted.items():
        with assets.showing("a source of pieces"):
            steps = sorted(labels_at)
            frames = reel_of(reference.items[number], reference.settings).frames(np.array(steps) * per_step)
            for step, frame in zip(steps, frames, strict=True):
                for turn in {pieces.shift(label).turn for label in labels_at[step]}:
                    picture = assets.picture(posed := turned(frame, turn))
                    for label in (label for label in labels_at[step] if pieces.shift(label).turn == turn):
                        _paste(rebuilt, labels == label, posed, pieces.shift(label), stride)
                        described[label]["picture"] = picture
    return {"picture": assets.picture(rebuilt), "cell": stride, "labels": pieces.labels.tolist(), "pieces": described}


def _paste(rebuilt: np.ndarray, mask: np.ndarray, frame: np.ndarray, shift: Shift, stride: int) -> None:
    frame = frame[:, ::-1] if shift.mirrored else frame
    y, x = np.nonzero(mask)
    # The last row and column of cells may hang over a frame's edge.
    rows = np.minimum(y + shift.move[1] * stride, frame.shape[0] - 1)
    columns = np.minimum(x + shift.move[2] * stride, frame.shape[1] - 1)
    rebuilt[y, x] = frame[rows, columns]
