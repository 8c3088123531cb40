"""Everything that is learned from a reference, apart from its cells."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.keys import KeyModel
from dask_sbc.composition.match_model import match_bits
from dask_sbc.composition.null_model import NullModel


class Encoder(NamedTuple):
    """An affine map from features to descriptors of one byte a dimension."""

    matrix: np.ndarray
    offset: np.ndarray

    def encode(self, features: np.ndarray) -> np.ndarray:
        """Descriptors (..., dimensions) of features (..., features)."""
        values = features.reshape(-1, features.shape[-1]) @ self.matrix
        values += self.offset
        return np.clip(values, 0, 255, out=values).astype(np.uint8).reshape(*features.shape[:-1], -1)

    def decode(self, cells: np.ndarray, feature: int) -> np.ndarray:
        """One feature of descriptors (..., dimensions), up to their rounding."""
        column = np.linalg.inv(self.matrix)[:, feature]
        return np.asarray(cells @ column + (0.5 - self.offset) @ column)


@dataclass(frozen=True)
class Model:
    """The encoder, both densities and the keys.

    `width_weights` (kinds, widths) is the match model. `typical_bits` (kinds,) is what a held-out match
    usually leaves unexplained of a cell of each kind.
    """

    encoder: Encoder
    null: NullModel
    keys: KeyModel
    width_weights: np.ndarray
    typical_bits: np.ndarray

    @property
    def dimensions(self) -> int:
        return self.encoder.matrix.shape[1]

    @cached_property
    def match_bits(self) -> np.ndarray:
        return match_bits(self.width_weights, self.dimensions)
