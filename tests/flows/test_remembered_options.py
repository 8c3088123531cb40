"""Leaving an option of `score` out changes no earlier result, until `reset`."""

import numpy as np
import pytest

import dask_sbc as sbc
from tests.support import inspected, stores, synthetic

NORMAL = {str(seed): inspected.part(100 + seed) for seed in range(3)}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    np.save("picture.npy", inspected.part(1, True) / 510)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit(NORMAL, tmp_path_factory.mktemp("reference"))


def shape_prior(folder):
    masks = np.random.default_rng(0).random((20, 8, 8)) < 0.98
    sbc.WeightedBernoulliMixture(2).fit(masks).save(folder / "prior")
    return "prior"


@pytest.mark.parametrize(
    ("against", "option", "value"),
    [
        ("fitted", "threshold", 0.5),
        ("fitted", "false_alarm_rate", 0.4),
        ("fitted", "shape_prior", shape_prior),
        ("fitted", "value_range", (0, 0.5)),
        ("sources", "mirror", True),
        ("self", "size", 32),
        ("self", "ignore", lambda folder: synthetic.write_image(folder / "mask.png", inspected.part(0)[..., 0] > 128)),
    ],
)
def test_an_option_holds_until_it_is_reset(fitted, tmp_path, against, option, value):
    reference = {"fitted": fitted, "sources": NORMAL, "self": None}[against]
    first = sbc.score("picture.npy", reference, "out", **{option: value(tmp_path) if callable(value) else value})
    second = sbc.score("picture.npy", reference, "out")
    assert second.summary.equals(first.summary) and second.events.equals(first.events)
    assert stores.last_run(tmp_path / "out")["outcome"] == "nothing to do"
    reset = sbc.score("picture.npy", reference, "out", reset=True).summary.drop(columns="reference")
    assert reset.equals(sbc.score("picture.npy", reference, "fresh").summary.drop(columns="reference"))
    assert not reset.equals(first.summary.drop(columns="reference"))


def test_a_rate_replaces_a_threshold_also_for_items_from_before_an_acceptance(tmp_path):
    reference = inspected.fit_parts(tmp_path)
    results = sbc.score(inspected.write_parts(tmp_path / "new", "ab"), reference, "out", threshold=0.5)
    reference = sbc.accept(results, results.events.id[0], reference=reference)
    sbc.score("new", reference, "out", false_alarm_rate=0.4, only_new=True)
    thresholds = set(sbc.score("picture.npy", reference, "out").summary.threshold)
    assert len(thresholds) == 1 and thresholds.isdisjoint([0.5, reference.threshold])
