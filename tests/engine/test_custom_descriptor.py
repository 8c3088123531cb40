"""A descriptor that is added by name, with a stride and a width of its own."""

import shutil

import numpy as np
import pytest
from scipy.special import logsumexp

import dask_sbc as sbc
from dask_sbc.composition.features import DESCRIPTORS
from dask_sbc.composition.features.image import ImageDescriptor
from dask_sbc.composition.model import TAIL_SHARE, NullModel, loose_match_bits
from dask_sbc.store.contents import Contents
from tests.store.test_released import STORES
from tests.support import synthetic
from tests.support.reading import open_reference

pytestmark = pytest.mark.usefixtures("client")


class Patches(ImageDescriptor):
    """The 192 values of 8 x 8 pixels, of which 128 principal components are kept."""

    stride, dimensions = 8, 128

    def describe(self, frames, lead, steps):
        for frame in frames:
            height, width = frame.shape[0] // 8, frame.shape[1] // 8
            yield frame.reshape(height, 8, width, 8, 3).swapaxes(1, 2).reshape(height, width, -1) / np.float32(255)


def test_another_descriptor_finds_pieces_in_the_right_pixels(tmp_path, monkeypatch):
    monkeypatch.setitem(DESCRIPTORS, "patches", Patches())
    pictures = {name: synthetic.image(seed, 96, 128) for seed, name in enumerate("abc")}
    with monkeypatch.context() as patch:
        patch.setattr("dask_sbc.engine.options.built_in_features", lambda temporal: "patches")
        sbc.fit(pictures, tmp_path / "ref")
    query = np.hstack([pictures["a"][:, 16:80], pictures["b"][:, 64:]])
    query[80:, :16] = 0, 255, 0
    result = sbc.score({"q": query}, tmp_path / "ref", tmp_path / "results")["q"]
    assert result.pes.shape == (1, 12, 16) and 0 < result.ges_lower <= result.ges_upper < np.inf
    regions = result.regions().nlargest(2, "cells").sort_values("x0")
    assert regions[["reference", "shift_x", "x0", "x1"]].to_numpy().tolist() == [["a", 16, 0, 64], ["b", 0, 64, 128]]
    assert np.isfinite(result.score) and not np.asarray(result.pieces)[0, 10:, :2].any()
    sbc.write_report(tmp_path / "results")

    monkeypatch.delitem(DESCRIPTORS, "patches")
    with pytest.raises(sbc.SbcError, match="needs the descriptor 'patches'"):
        sbc.Detector(tmp_path / "ref")


@pytest.mark.parametrize("dimensions", [16, 128, 384])
def test_the_null_model_is_its_formula_however_far_out(dimensions):
    rng = np.random.default_rng(0)
    null = NullModel(np.array([0.7, 0.3]), rng.integers(0, 40, (2, dimensions)) * 1.0, np.full((2, dimensions), 4.0))
    cells = np.concatenate([null.means + 1, rng.integers(0, 256, (20, dimensions))]).astype(np.uint8)
    squares = ((cells[:, None] - null.means) ** 2).sum(axis=2)
    body = np.log((1 - TAIL_SHARE) * null.weights) - squares / 8 - dimensions / 2 * np.log(8 * np.pi)
    tail = np.log(TAIL_SHARE / 2) - np.log(2) * loose_match_bits(dimensions)[np.sqrt(squares).astype(int)]
    np.testing.assert_allclose(null.evaluate(cells)[0], logsumexp(np.hstack([body, tail]), axis=1) / -np.log(2), 1e-5)


def test_a_stored_state_keeps_its_key_when_the_settings_fields_change(tmp_path):
    stored = shutil.copytree(STORES / "1", tmp_path / "stored")
    reference = open_reference(stored / "reference-images")
    assert Contents.new_key(reference._fitted.contents) != reference.state
    (result,) = sbc.score(stored / "query.npy", reference, tmp_path / "results").values()
    assert result.reference_state == reference.state and len(result.regions())
