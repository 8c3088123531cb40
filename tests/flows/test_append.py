"""Appending to a reference."""

import math

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.engine.grid import Chunk
from dask_sbc.store.reference import fitted_of
from tests.support import synthetic
from tests.support.reading import open_reference

pytestmark = pytest.mark.usefixtures("client")


def images(seeds):
    return {f"{'ab'[seed % 2]}/{seed}": synthetic.image(seed) for seed in seeds}


def test_appending_adds_only_the_new_items_and_keeps_the_old_state(tmp_path, monkeypatch):
    old = sbc.fit(images(range(6)), tmp_path / "ref")
    query = {"q": synthetic.image(6)}
    before = sbc.score(query, old, tmp_path / "results")["q"]
    described, describe = [], Chunk.features
    with monkeypatch.context() as patch:
        patch.setattr(Chunk, "features", lambda p, *a: described.append(p.selection.source.name) or describe(p, *a))
        new = sbc.fit(images(range(8)), tmp_path / "ref", append=True)
    assert sorted(described) == ["a/6", "b/7"]
    assert new.items == [*old.items, "a/6", "b/7"] and fitted_of(new).calibration.units()[1] == 8
    after = sbc.score(query, new, tmp_path / "results")["q"]
    assert (before.reference_state, after.reference_state) == (old.state, new.state)
    assert after.score < before.score and after.regions().sort_values("cells").reference.iloc[-1] == "a/6"
    assert sbc.score(query, old, tmp_path / "again")["q"].ges_lower == before.ges_lower
    assert sbc.fit(images([6]), tmp_path / "ref", append=True).state == new.state


def test_many_small_appends_leave_few_shards_and_every_item_in_reach(tmp_path):
    sbc.fit(images(range(2)), tmp_path / "ref")
    for seed in range(2, 10):
        grown = sbc.fit(images([seed]), tmp_path / "ref", append=True)
    assert [shard.items for shard in fitted_of(grown).contents.shards] == [(0, 8), (9, 9)]
    mosaic = np.concatenate([synthetic.image(seed) for seed in range(10)], axis=1)
    assert set(sbc.score({"q": mosaic}, grown, tmp_path / "results")["q"].regions().reference) == set(grown.items)


@pytest.mark.parametrize(
    ("sources", "options", "cause"),
    [
        ({"clip": synthetic.clip(0)}, {}, "is a clip"),
        ({"a/0": synthetic.image(9)}, {}, "is taken"),
        (images([5]), {"mirror": True}, "--mirror"),
        (images([5]), {"size": 32}, "--size"),
    ],
)
def test_a_bad_append_leaves_the_reference_as_it_was(tmp_path, sources, options, cause):
    old = sbc.fit(images(range(3)), tmp_path / "ref")
    with pytest.raises(sbc.SbcError, match=cause):
        sbc.fit(sources, tmp_path / "ref", append=True, **options)
    now = open_reference(tmp_path / "ref")
    assert (now.state, now.items) == (old.state, old.items) and math.isclose(now.threshold, old.threshold)


def test_an_append_that_dies_before_its_commit_changes_nothing(tmp_path, monkeypatch):
    old = sbc.fit(images(range(3)), tmp_path / "ref")

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dask_sbc.engine.fit.calibrate", die)
        sbc.fit(images([3]), tmp_path / "ref", append=True)
    assert open_reference(tmp_path / "ref").state == old.state
    assert len(sbc.fit(images([3]), tmp_path / "ref", append=True).items) == 4
