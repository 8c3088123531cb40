import itertools
import os
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer

from dask_sbc import SbcError, WeightedBernoulliMixture
from dask_sbc.flows.mixture import em
from dask_sbc.flows.mixture.em import EMOptions, Partitions, fit_mixture
from dask_sbc.flows.mixture.models import seed_of
from dask_sbc.shapes.mixture import SMOOTHING, Mixture, expect, maximise, posterior
from dask_sbc.shapes.packed import FIXED_ONE, LinearMap, pack, pixel_sums
from tests.conftest import worker_processes
from tests.support import naive_mixture as naive

MASKS = naive.planted(3000, noise=0.35)[0]


def fitted(masks, components=4, **options):
    return WeightedBernoulliMixture(components, **{"max_iter": 5, "tol": 0, **options}).fit(masks)


def random_mixture(components, pixels):
    rng = np.random.default_rng(1)
    return Mixture(
        rng.dirichlet(np.ones(components)), rng.uniform(0.02, 0.98, (components, pixels)), rng.random(pixels)
    )


@pytest.mark.parametrize(("components", "pixels"), [(1, 1), (3, 70), (17, 64)])
def test_the_likelihood_and_one_step_equal_the_oracle(components, pixels):
    masks, mixture = np.random.default_rng(0).random((30, pixels)) < 0.4, random_mixture(components, pixels)
    arguments = masks.astype(int), mixture.weights, mixture.means, mixture.pixel_weights
    likelihoods = np.log(naive.joint(*arguments).sum(axis=1))
    assert_allclose(posterior(pack(masks), mixture.log_joint())[1], likelihoods, atol=1e-5)
    statistics = expect(pack(masks), mixture.log_joint())
    assert statistics.likelihood / FIXED_ONE == pytest.approx(likelihoods.sum())
    stepped, (weights, means) = maximise(statistics, mixture.pixel_weights), naive.em_step(*arguments, SMOOTHING)
    assert_allclose(stepped.weights, weights, atol=1e-6)
    assert_allclose(stepped.means, means, atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_kernels_do_not_overflow_on_full_masks(sign):
    words = pack(np.ones((5000, 130), bool))
    assert_allclose(LinearMap(np.full((2, 130), sign * 7.0), np.zeros(2))(words), sign * 910)
    assert_array_equal(pixel_sums(words, np.full((5000, 1), FIXED_ONE, np.int32))[0, :130], 5000 * FIXED_ONE)


def test_integer_weights_equal_duplicated_pixels():
    masks, base = MASKS[:200].reshape(200, -1)[:, :20], random_mixture(3, 20)
    copies = np.arange(20) % 4
    weighted = Mixture(base.weights, base.means, copies.astype(float))
    plain = Mixture(base.weights, base.means.repeat(copies, axis=1), np.ones(copies.sum()))
    for _ in range(3):
        left, right = (
            expect(pack(masks), weighted.log_joint()),
            expect(pack(masks.repeat(copies, 1)), plain.log_joint()),
        )
        assert left.likelihood == pytest.approx(right.likelihood)
        weighted, plain = maximise(left, weighted.pixel_weights), maximise(right, plain.pixel_weights)
    assert_allclose(weighted.means.repeat(copies, axis=1), plain.means, atol=1e-5)


@pytest.mark.parametrize("pixel_weights", ["variance", "uniform", np.arange(156.0).reshape(12, 13) / 100])
def test_the_likelihood_never_falls(pixel_weights):
    history = fitted(MASKS[:500], 7, pixel_weights=pixel_weights, max_iter=40).history_
    assert np.diff(history).min() > -1e-5
    assert history[-1] > history[0] + 0.1


@pytest.mark.parametrize("shape", [(12, 13), (4, 6, 7)])
def test_planted_prototypes_are_recovered(shape):
    masks, labels, prototypes = naive.planted(600, shape)
    model = WeightedBernoulliMixture(4).fit(masks)
    assert model.converged_
    assert adjusted_rand_score(labels, model.predict(masks)) == 1
    assert_array_equal(model.means_[model.predict(prototypes)] > 0.5, prototypes)
    assert_allclose(model.pixel_weights_, masks.var(axis=0))
    drawn, components = model.sample(50)
    assert_array_equal(model.predict(drawn), components)


def test_restarts_keep_the_most_likely():
    ends = [fitted(MASKS[:400], 9, n_init=starts).history_[-1] for starts in (1, 3, 8)]
    assert ends == sorted(ends)
    assert ends[-1] > ends[0]


@pytest.mark.parametrize("kind", ["dask", "ragged", "filtered", "zarr", "bytes", "unheld"])
def test_chunked_equals_whole(kind, monkeypatch):
    whole = fitted(MASKS)
    monkeypatch.setattr(em, "_PARTITION_MASKS", 290)
    monkeypatch.setattr(em, "_MEMORY_SHARE", 0 if kind == "unheld" else 0.3)
    masks = {
        "ragged": lambda: da.from_array(MASKS, ((1, 0, 2999), 5, 4)),
        "filtered": lambda: da.from_array(MASKS, 700)[da.ones(3000, chunks=700, dtype=bool)],
        "zarr": lambda: zarr.create_array({}, data=MASKS, chunks=(700, 12, 13)),
        "bytes": lambda: MASKS.astype(np.uint8) * 255,
    }.get(kind, lambda: da.from_array(MASKS.astype(float), (400, -1, -1)))()
    chunked = fitted(masks)
    assert_array_equal(chunked.means_, whole.means_)
    assert_array_equal(chunked.history_, whole.history_)
    assert isinstance(chunked.predict(masks), da.Array) == isinstance(masks, da.Array)
    assert_array_equal(chunked.predict_proba(masks), whole.predict_proba(MASKS))


def test_workers_and_their_death_change_nothing():
    expected = fitted(MASKS)

    class Killer:
        def resume(self, name):
            return None

        def record(self, name, em_state):
            if len(em_state.history) == 2:
                pid = next(iter(client.run(os.getpid).values()))
                os.kill(pid, 9)

    with worker_processes(2) as client:
        with get_task_stream(client) as stream:
            assert_array_equal(fitted(MASKS).means_, expected.means_)
        assert len({task["worker"] for task in stream.data if str(task["key"]).startswith("sbc-em")}) == 2
        em_state = fit_mixture(
            Partitions.of(MASKS).persisted(), EMOptions(4, "variance", 1, 5, 0, seed_of(0)), Killer()
        )
        assert_array_equal(em_state.history, expected.history_)
        client.wait_for_workers(2)
        client.retire_workers(list(client.nthreads())[:1], close_workers=True)
        assert len(client.nthreads()) == 1
        assert_array_equal(fitted(MASKS).means_, expected.means_)


def test_code_lengths_sum_to_one():
    every = np.array(list(itertools.product([0, 1], repeat=12))).reshape(-1, 3, 4)
    model = fitted(naive.planted(200, (3, 4))[0], 3)
    assert (2 ** -model.code_length(every)).sum() == pytest.approx(1)
    expected = naive.joint(every[::99], model.weights_, model.means_, model.pixel_weights_).sum(axis=1)
    assert_allclose(model.score_samples(every[::99]), np.log(expected), atol=1e-6)


def test_it_is_a_scikit_learn_estimator():
    flat, model = MASKS[:300].reshape(300, -1), WeightedBernoulliMixture(3, n_init=2)
    with pytest.raises(NotFittedError):
        model.predict(flat)
    pipeline = pickle.loads(pickle.dumps(make_pipeline(Binarizer(threshold=0.3), clone(model)).fit(flat * 0.6)))
    assert_array_equal(pipeline.predict(flat * 0.6), model.fit_predict(flat))
    assert pipeline.score(flat * 0.6) == model.score(flat)


@pytest.mark.parametrize("masks", [np.zeros((5, 4, 4)), np.ones((5, 4, 4)), MASKS[[0] * 5, :4, :4], MASKS[:1, :4, :4]])
def test_masks_that_never_vary_give_no_nan(masks):
    model = fitted(masks, 1)
    others = MASKS[:20, :4, :4]
    assert_array_equal(model.predict_proba(others), 1)
    assert np.isfinite([model.score_samples(others), model.code_length(others)]).all()


def test_redundant_components_are_kept_and_named(caplog):
    model = fitted(np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 20), 3, max_iter=30)
    assert len(model.weights_) == 3
    assert "components 1, 2 are empty or repeat another" in caplog.text


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        (MASKS[:9] * 0.5, {}, "is no mask.*threshold"),
        (MASKS[:9] - 1, {}, "is no mask"),
        (np.where(MASKS[:9], np.nan, 0), {}, "NaN"),
        ([np.ones((2, 2)), np.ones((3, 3))], {}, "several sizes"),
        (sparse.csr_array(np.eye(9)), {}, "sparse input is not taken"),
        (sparse.csr_matrix(np.eye(9)), {}, "sparse input is not taken"),
        (MASKS[:0], {}, "holds no masks"),
        (MASKS[[0, 1, 2] * 900], {}, "4 components need as many distinct masks, and there are 3"),
        (MASKS, {"pixel_weights": -np.ones((12, 13))}, "none negative"),
        (MASKS, {"pixel_weights": np.ones((13, 12))}, "one for each pixel"),
        (MASKS, {"pixel_weights": "entropy"}, "'variance', 'uniform' or an array"),
        (MASKS, {"n_init": 0}, "n_init must be"),
    ],
)
def test_bad_input_is_explained(masks, options, message):
    with pytest.raises(SbcError, match=message):
        fitted(masks, **options)


def test_masks_of_another_shape_are_refused():
    with pytest.raises(SbcError, match="model is of 12x13"):
        fitted(MASKS[:50]).predict(MASKS[:5, :6])


def test_a_fit_that_stops_early_warns_as_scikit_learn_does():
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        assert not fitted(MASKS[:300], max_iter=2, tol=1e-9).converged_


def test_feature_names_are_checked():
    table = pd.DataFrame(MASKS[:50, 5, 3:7], columns=list("abcd"))
    model = fitted(table, 2)
    assert list(model.feature_names_in_) == list("abcd") and len(model.predict(table)) == 50
    with pytest.raises(SbcError, match="same order"):
        model.predict(table[list("dcba")])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.score_samples(table.to_numpy())
    assert not hasattr(model.fit(MASKS[:50]), "feature_names_in_")
