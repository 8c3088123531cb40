"""The parts of copy detection that have an exact answer."""

import numpy as np
import pytest

from dask_sbc.retrieval.copies.evidence import best_run
from dask_sbc.retrieval.copies.thumbnails import UnitBox, content_box
from tests.support.synthetic import take


@pytest.mark.parametrize("seed", range(20))
def test_the_best_run_equals_its_oracle(seed):
    bits = np.random.default_rng(seed).integers(-9, 10, 30) * 10.0
    first, stop, total = best_run(bits)
    assert total == bits[first:stop].sum() == max(bits[i:j].sum() for j in range(31) for i in range(j))


def test_bars_are_equal_dark_and_flat():
    grey = np.pad(take(0, 1)[0, ..., 1], [(0, 0), (16, 16)]).astype(np.float32)
    assert content_box(grey) == UnitBox(0, 1, 1 / 8, 7 / 8)
    assert content_box(grey[:, 16:]) == content_box(255 - grey) == UnitBox()
