"""One score for a picture from its channels, each weighed by how it spreads on good pictures."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dask_sbc.detection.events import FIRST_OF_PICTURES
from dask_sbc.detection.spread import Spread

_COARSE_DOUBT, _LOOSE_DOUBT = 2.0, 4.0
"""The coarse place speaks alone only so many slopes above its level, and so many more where nothing has a place."""
_WHOLE_DOUBT = 4.0
"""The whole picture follows the exposure, so only a distance of several times the usual counts."""
_ALONE = 0.4
"""Adding place widens the sum's spread by this share. A defect that is too small for place must not suffer from it."""
_SURE = 3.0
_COMPOSITION, _PRETRAINED, _FINE, _COARSE, _WHOLE = range(5)


class OtherMaps(NamedTuple):
    """A picture's raw maps (y, x) beside the composition's, each on its own grid, and the cells that are `ignored`."""

    pretrained: np.ndarray
    fine: np.ndarray
    coarse: np.ndarray
    whole: np.ndarray
    ignored: np.ndarray | None = None

    def during(self, rows: slice) -> "OtherMaps":
        return self


class Balance(NamedTuple):
    """The `spreads` of five held-out peaks: of the composition, the pretrained one, and three scales of place.

    Scores are in the composition's bits. The first three peaks are added up, each scaled to the composition's slope.
    Place counts as far as things have one, which is the `fixedness`. Its coarser scales can only raise that sum.
    """

    spreads: tuple[Spread, Spread, Spread, Spread, Spread]
    fixedness: float
    has_pretrained: bool

    @classmethod
    def fit(cls, peaks: np.ndarray, fixedness: float, has_pretrained: bool) -> "Balance":
        """From held-out `peaks` (pictures, 5). Without any, nothing tells how far a part may lie from its like."""
        composition, pretrained, fine, coarse, whole = map(Spread.fit, peaks.T)
        if not len(peaks):
            fine = coarse = whole = Spread(0, 1e12)
            fixedness = 0.0
        return cls((composition, pretrained, fine, coarse, whole), fixedness, has_pretrained)

    @property
    def _gains(self) -> np.ndarray:
        weights = np.array([1, self.has_pretrained, self.fixedness]) / (1 + self.has_pretrained)
        return np.asarray(weights * self.spreads[_COMPOSITION].slope / [spread.slope for spread in self.spreads[:3]])

    def _excess(self, channel: int, value: Any) -> Any:
        return (value - self.spreads[channel].level) / self.spreads[channel].slope

    def _parts(self, peaks: Sequence[float]) -> tuple[float, float, float]:
        """The sum, and what the coarse place and the whole picture would each make the score."""
        usual, slope = self._gains @ [spread.level for spread in self.spreads[:3]], self.spreads[_COMPOSITION].slope
        coarse = self._excess(_COARSE, peaks[_COARSE]) - _COARSE_DOUBT - _LOOSE_DOUBT * (1 - self.fixedness)
        whole = self._excess(_WHOLE, peaks[_WHOLE] / _WHOLE_DOUBT)
        alone = self._gains[0] * (1 + _ALONE * self.fixedness) * (peaks[0] - self.spreads[_COMPOSITION].level)
        return (
            float(max(self._gains @ peaks[:3], (usual + alone) * (alone > 0))),
            usual + slope * coarse,
            usual + slope * whole,
        )

    def score(self, peaks: Sequence[float]) -> float:
        return round(max(self._parts(peaks)) * 64) / 64

    def combine(self, composition: np.ndarray, others: OtherMaps) -> tuple[np.ndarray, np.ndarray]:
        """The irregularity (1, y, x), whose peak is the score, and each cell's number in CAUSES."""
        peaks = [float(values.max()) for values in (composition, *others[:4])]
        counted = np.ones(composition.shape[1:], np.bool_) if others.ignored is None else ~others.ignored
        maps = np.stack([composition[0], *(_enlarged(values, counted.shape) for values in others[:3])]) * counted
        total, coarse, whole = self._parts(peaks)
        # Where things have no place, its map would only blur that of a defect.
        mixed = np.tensordot(self._gains * [1, 1, self.fixedness**2], maps[:3], 1) + 1e-3 * counted
        irregularity = mixed + (total - mixed.max()) * (mixed / mixed.max()) ** 8
        if (misplaced := max(coarse, whole)) > total:
            # The coarse scale says how much, and the finer ones where.
            focus = maps[_COARSE] * (mixed + self.spreads[_COMPOSITION].slope) + 1e-3 * counted
            irregularity = np.maximum(irregularity, misplaced * (focus / focus.max()) ** 4)
        # What looks new is also new to its place, so a channel of looks is named wherever it is sure by itself.
        excess = [np.minimum(self._excess(channel, maps[channel]), _SURE) for channel in range(4)]
        excess[_PRETRAINED] = np.where(self.has_pretrained, excess[_PRETRAINED], -np.inf)
        excess[_COARSE] = np.where(whole > max(total, coarse), _SURE, excess[_COARSE])
        causes = FIRST_OF_PICTURES + np.minimum(np.argmax(excess, axis=0), _FINE)
        return (np.rint(irregularity * 64) / 64).astype(np.float32)[None], causes.astype(np.uint8)[None]


def _enlarged(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return np.asarray(
        Image.fromarray(values.astype(np.float32)).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    )
