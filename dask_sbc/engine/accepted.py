"""Events that were accepted as normal, as a second reference that holds only for their own places."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.gather import BlockFindings
from dask_sbc.composition.growth import NOBODY
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.search import IGNORED, Block
from dask_sbc.composition.shard import Segment, build_shard
from dask_sbc.detection.excuses import Excuses, excused_causes
from dask_sbc.store.accepted import Excerpt


class Accepted(NamedTuple):
    """A reference with a segment for each excerpt."""

    reference: ReferenceIndex
    excerpts: Sequence[Excerpt]

    @classmethod
    def of(cls, excerpts: Sequence[Excerpt], reference: ReferenceIndex) -> "Accepted | None":
        if not excerpts:
            return None
        model = reference.model
        # Whatever else went on in an excerpt's box is blanked, or it would be accepted too.
        volumes = [model.encoder.encode(one.features.astype(np.float32)) * one.shown[..., None] for one in excerpts]
        shard = build_shard([Segment(n, False, 0, cells) for n, cells in enumerate(volumes)], model.null, model.keys)
        index = replace(reference, shard_count=1, shard=[shard].__getitem__, router=None)
        return cls(index, [one._replace(features=np.zeros(0), shown=np.zeros(0)) for one in excerpts])

    def places(self, cells: Sequence[int]) -> np.ndarray:
        """Each excerpt's place (n, y, x) in an item of these cells (y, x). One of another shape has none."""
        nowhere = np.zeros(cells, np.bool_)
        return np.array([one.place if one.place.shape == nowhere.shape else nowhere for one in self.excerpts])

    def excused(self, block: Block, remaining: np.ndarray) -> np.ndarray:
        """The bits of the causes that are excused in a block, of which the reference leaves `remaining` bits."""
        places = self.places(block.cells.shape[1:3])
        elsewhere = np.asarray(~places.any(axis=0))
        block = block._replace(ignored=elsewhere if block.ignored is None else elsewhere | block.ignored)
        if block.left_out.all():
            return np.zeros(remaining.shape, np.uint16)
        grown = self.reference.grow(block)
        owners = np.append(grown.shifts[:, 0], NOBODY)[grown.claims.owner].reshape(remaining.shape)
        y, x = np.ogrid[block.area[1], block.area[2]]
        causes = np.array([one.causes for one in self.excerpts])[owners] * (places[owners, y, x] & (owners != NOBODY))
        theirs, ours = map(self.reference.irregularity, (np.where(block.left_out, IGNORED, remaining), grown.remaining))
        return excused_causes(causes, theirs - ours)

    def excuses(self, blocks: Sequence[BlockFindings], shape: Sequence[int]) -> Excuses:
        """Those of a window of this shape, from what is `excused` in its blocks."""
        causes = np.zeros(shape, np.uint16)
        for block in blocks:
            assert block.excused is not None
            causes[block.area] = block.excused
        peaks = np.reshape(
            [one.peaks for one in self.excerpts if one.peaks.shape == causes.shape[1:]], (-1, *shape[1:])
        )
        places = np.asarray(self.places(shape[1:]).any(axis=0))
        return Excuses(causes, places, peaks, min(one.level for one in self.excerpts))
