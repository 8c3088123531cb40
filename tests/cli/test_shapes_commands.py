import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from dask_sbc import SbcError, WeightedBernoulliMixture
from dask_sbc.cli.main import main
from dask_sbc.flows.mixture import em
from dask_sbc.store import shapes as masks_store
from tests.support.kill_points import kill_points
from tests.support.naive_mixture import planted

MASKS = planted(400, noise=0.2)[0]


def call(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(autouse=True)
def _ingested(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(masks_store, "_MOST_ROWS", 150)
    np.save("a.npy", MASKS)
    call("masks ingest a.npy -o masks.zarr")


def test_the_commands_agree_with_the_estimator():
    assert "4 prototypes of 400 masks" in call("shapes fit masks.zarr -o model.zarr")
    assert np.asarray(Image.open("model.zarr/prototypes.png")).std() > 10
    assert "12x13" in call("info model.zarr")
    assert "400" in call("info masks.zarr")
    model = WeightedBernoulliMixture(4).fit("masks.zarr")
    assert_array_equal(WeightedBernoulliMixture.load("model.zarr").means_, model.means_)
    call("shapes score masks.zarr --model model.zarr -o new/scores.csv")
    scores = pd.read_csv("new/scores.csv")
    assert list(scores["mask"]) == [f"a.npy/{number}" for number in range(400)]
    assert_array_equal(scores.component, model.predict(MASKS))
    assert_allclose(scores.probability, model.predict_proba(MASKS).max(axis=1))
    assert_allclose(scores.log_likelihood, model.score_samples(MASKS))
    assert_allclose(scores.bits, model.code_length(MASKS))


def test_an_interrupted_fit_resumes_from_its_last_iteration(monkeypatch):
    iterate, done = em._iterate, []

    def interrupted_once(parts, em_state, tol):
        done.append(len(em_state.history))
        if done == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return iterate(parts, em_state, tol)

    monkeypatch.setattr(em, "_iterate", interrupted_once)
    line = "shapes fit masks.zarr -o model.zarr -k 6 --tol 0 --max-iter 6"
    call(line, 130)
    with pytest.raises(SbcError, match="unfinished"):
        WeightedBernoulliMixture.load("model.zarr")
    call(line)
    call(line)
    assert done == [0, 1, 2, 3, 3, 4, 5]
    whole = WeightedBernoulliMixture(6, tol=0, max_iter=6).fit(MASKS)
    assert_array_equal(WeightedBernoulliMixture.load("model.zarr").means_, whole.means_)


def test_wrong_calls_name_a_remedy_and_keep_the_model():
    call("shapes fit masks.zarr -o model.zarr -k 2")
    assert "--overwrite" in call("shapes fit masks.zarr -o model.zarr -k 3", 2)
    assert "there are 400" in call("shapes fit masks.zarr -o model.zarr -k 401 --overwrite", 2)
    assert WeightedBernoulliMixture.load("model.zarr").n_components == 2
    call("masks ingest a.npy -o small.zarr --shape 6x6")
    assert "--shape 12x13" in call("shapes score small.zarr --model model.zarr -o scores.csv", 2)
    assert "is a folder" in call("shapes score masks.zarr --model model.zarr -o model.zarr", 2)
    assert "a masks store is needed" in call("shapes fit model.zarr -o other.zarr", 2)
    assert "HxW" in call("masks ingest a.npy -o other.zarr --shape 6", 2)
    np.save("grey.npy", MASKS * 0.5)
    assert "grey.npy: is no mask" in call("masks ingest a.npy grey.npy -o other.zarr", 1)


def test_fitting_again_completes_a_replacement_that_was_killed(tmp_path):
    call("shapes fit masks.zarr -o model.zarr -k 2")
    with kill_points(tmp_path / "model.zarr") as copies:
        call("shapes fit masks.zarr -o model.zarr -k 3 --overwrite --max-iter 2")
    assert {WeightedBernoulliMixture.load(copy).n_components for copy in copies} == {2, 3}
    copy = next(copy for copy in copies if not (copy / "means/zarr.json").exists())
    call(f"shapes fit masks.zarr -o {copy} -k 3 --max-iter 2")
    assert_array_equal(zarr.open_array(copy / "means", mode="r"), WeightedBernoulliMixture.load("model.zarr").means_)
