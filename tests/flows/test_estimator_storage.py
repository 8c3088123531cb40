"""Saving, loading and unpickling `WeightedBernoulliMixture`."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning, NotFittedError

from dask_sbc import SbcError, WeightedBernoulliMixture
from dask_sbc.cli.main import main
from tests.support.kill_points import kill_points
from tests.support.naive_mixture import planted

MASKS = planted(120, noise=0.2)[0]
PICKLES = Path(__file__).parents[1] / "released/pickles"
ARRAYS = "weights", "means", "pixel_weights"


def call(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def assert_same_model(found, expected):
    for name in *ARRAYS, "history", "n_iter", "converged", "n_features_in":
        assert_array_equal(getattr(found, f"{name}_"), getattr(expected, f"{name}_"))


def test_save_writes_the_store_that_the_command_writes(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", MASKS)
    call("masks", "ingest", "a.npy", "-o", "masks")
    call("shapes", "fit", "masks", "-o", "fitted", "-k", 4)
    WeightedBernoulliMixture(4).fit(MASKS).save("saved")
    saved, fitted = (
        {path.relative_to(root): path.read_bytes() for path in Path(root).glob("[mpw]*/**/*") if path.is_file()}
        for root in ("saved", "fitted")
    )
    assert saved == fitted and len(saved) == 6
    assert Path("saved/prototypes.png").read_bytes() == Path("fitted/prototypes.png").read_bytes()
    assert call("info", "saved") == call("info", "fitted")
    for name in "saved", "fitted":
        call("shapes", "score", "masks", "--model", name, "-o", f"{name}.csv")
    assert Path("saved.csv").read_text() == Path("fitted.csv").read_text()


@pytest.mark.parametrize(
    ("masks", "options"),
    [
        (MASKS, {"n_init": np.int64(2), "random_state": 7, "pixel_weights": "uniform"}),
        (MASKS, {"pixel_weights": np.linspace(0, 1, 156).reshape(12, 13), "random_state": None}),
        (MASKS.reshape(-1, 2, 2, 3, 13), {}),
        (pd.DataFrame(MASKS[:, 5], columns=list("abcdefghijklm")), {}),
    ],
)
def test_load_returns_what_was_saved(tmp_path, masks, options):
    model = WeightedBernoulliMixture(2, tol=0, max_iter=4, **options).fit(masks)
    model.save(tmp_path)
    loaded = WeightedBernoulliMixture.load(tmp_path)
    np.testing.assert_equal(vars(loaded), vars(model))
    assert_array_equal(loaded.code_length(masks), model.code_length(masks))


def test_save_refuses_to_replace_anything_unasked(tmp_path):
    with pytest.raises(NotFittedError):
        WeightedBernoulliMixture(2).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    old, new = (WeightedBernoulliMixture(k).fit(MASKS) for k in (2, 4))
    for _ in range(2):
        old.save(tmp_path / "model")
    with pytest.raises(SbcError, match="overwrite=True"):
        new.save(tmp_path / "model")
    with pytest.raises(SbcError, match="no shape model store"):
        new.save(tmp_path, overwrite=True)
    new.means_[0, 0, 0] = 0
    with pytest.raises(SbcError, match="no mean may be 0 or 1"):
        new.save(tmp_path / "model", overwrite=True)
    assert_same_model(WeightedBernoulliMixture.load(tmp_path / "model"), old)


@pytest.mark.parametrize("components", [2, 3])
def test_a_save_that_is_killed_at_any_point_leaves_one_whole_model(tmp_path, components):
    old, new = WeightedBernoulliMixture(2).fit(MASKS), WeightedBernoulliMixture(components).fit(MASKS[:60])
    old.save(tmp_path / "model")
    with kill_points(tmp_path / "model") as copies:
        new.save(tmp_path / "model", overwrite=True)
    loaded = [WeightedBernoulliMixture.load(copy) for copy in copies]
    is_new = [model.n_samples_fit_ == 60 for model in loaded]
    assert is_new == sorted(is_new) and min(is_new.count(False), is_new.count(True)) > 2 * len(ARRAYS)
    for model, expected in zip(loaded, is_new, strict=True):
        assert_same_model(model, new if expected else old)
    for copy in copies[::5]:
        new.save(copy, overwrite=True)
        assert_array_equal(zarr.open_array(copy / "means", mode="r"), new.means_)
        assert not (copy / "staged").exists()


@pytest.mark.parametrize(
    ("name", "module"),
    [("mixture-0.1", b"dask_sbc.flows.estimator"), ("mixture-2", b"dask_sbc.flows.mixture.estimator")],
)
def test_a_released_pickle_predicts_the_same_and_can_be_saved(tmp_path, name, module):
    """The release that wrote each pickle stored its masks and the answers of its methods beside it."""
    pickled = (PICKLES / f"{name}.pickle").read_bytes()
    assert module in pickled
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):  # of scikit-learn's version
        model = pickle.loads(pickled)
    assert type(model) is WeightedBernoulliMixture
    with np.load(PICKLES / f"{name}.npz") as released:
        for method in "predict", "predict_proba", "score_samples", "code_length":
            assert_allclose(getattr(model, method)(released["masks"]), released[method], rtol=1e-6)
        assert_allclose(clone(model).fit(released["masks"]).means_, model.means_, rtol=1e-6)
    model.save(tmp_path)
    assert_same_model(WeightedBernoulliMixture.load(tmp_path), model)
    assert "unknown" in call("info", tmp_path)
