"""A recorder's open file, which grows between runs and may be renamed when it is closed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.detection.schedule import PERIOD_STEPS
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.reference_arrays import ReferenceStore
from tests.support import synthetic
from tests.support.receiver import Receiver

pytestmark = pytest.mark.usefixtures("client")
INTRUDER = synthetic.walking(2, intruder=(40, 70))
USUAL = [synthetic.walking(n) for n in range(3, 9)]


def recorded(path, *clips):
    return synthetic.write_video(path, np.concatenate(clips), options={"crf": "8", "bf": "0"})


def growing(path, *clips):
    """Record the clips, and return what cuts the file to a share of them."""
    whole = recorded(path, *clips).read_bytes()
    return lambda share: path.write_bytes(whole if share == 1 else whole[: synthetic.frame_start(whole, share)])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("fitted")
    with session_client.as_current():
        return sbc.fit(recorded(folder / "normal.ts", *USUAL), folder / "ref")


@pytest.fixture
def reference(fitted, tmp_path):
    return shutil.copytree(fitted.url, tmp_path / "ref")


def learned_steps(reference):
    state = FittedReference.read(Folder.at(reference)).state
    return ReferenceStore(state.folder).channel_states(state.key)["scene"].parameters["steps"].sum()


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize("closed_as", ["current.ts", "closed.ts"])
def test_it_is_learned_once(reference, tmp_path, closed_as, is_appended):
    def learn():
        if is_appended:
            return sbc.fit(path.parent, reference, append=True)
        return sbc.score(path.parent, reference, tmp_path / "out", learn=True)

    empty = np.clip(USUAL[0][0] + np.random.default_rng(0).normal(0, 1, (600, 48, 96, 3)), 0, 255).astype(np.uint8)
    grow, before = growing(path := tmp_path / "cam/current.ts", USUAL[1], empty), learned_steps(reference)
    grow(0.6)
    learn()
    grow(1)
    frames = 700
    if path.rename(path.with_name(closed_as)) != path and not is_appended:
        recorded(path, USUAL[2])  # the next file takes its name
        frames += 100
    learn()
    assert 0 <= frames / 4 - (learned_steps(reference) - before) < PERIOD_STEPS


def test_an_incident_in_the_part_that_was_fitted_stays_one_occasion(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.detection.folds._SHORT_UNITS", 0)
    grow = growing(path := tmp_path / "current.ts", INTRUDER, *USUAL)
    grow(0.8)
    sbc.fit(path, tmp_path / "ref")
    grow(1)
    sbc.score(path, tmp_path / "ref", tmp_path / "out", learn=True)
    assert len(sbc.score(recorded(tmp_path / "later.ts", INTRUDER), tmp_path / "ref", tmp_path / "later").events)


def test_its_learned_part_does_not_explain_itself(reference, tmp_path):
    earlier, clock = {"20260301-00": INTRUDER, "20260302-00": USUAL[0]}, {"name_time": "%Y%m%d-%H", "time_zone": "UTC"}
    sbc.score(earlier, reference, tmp_path / "earlier", learn=True, source_fps=25, **clock)  # the first occasion
    grow = growing(path := tmp_path / "current.ts", INTRUDER, *USUAL[:2])
    grow(0.6)
    (before,) = sbc.score(path, reference, tmp_path / "out", learn=True).events.itertuples()
    grow(1)
    (after,) = sbc.score(path, reference, tmp_path / "out", learn=True).events.itertuples()
    assert after.id == before.id and after.current and after.peak_score == pytest.approx(before.peak_score, rel=0.3)


def test_a_mute_drops_its_earlier_events_and_their_deliveries(fitted, tmp_path):
    grow = growing(path := tmp_path / "current.ts", INTRUDER, USUAL[0])
    (rules := tmp_path / "rules.toml").write_text("[[rule]]\nname = 'all'\nmute = true")
    with Receiver() as receiver:
        receiver.answer = lambda _: 400
        grow(0.7)
        assert sbc.score(path, fitted, tmp_path / "out", notify=receiver.url).undelivered
        grow(1)
        results = sbc.score(path, fitted, tmp_path / "out", notify=receiver.url, rules=rules)
    assert results.events.empty and not results.undelivered


def test_it_is_not_missing_once_it_is_renamed(fitted, tmp_path):
    grow = growing(path := tmp_path / "cam/current.ts", *USUAL[:2])
    grow(0.7)
    deleted, _ = (recorded(path.with_stem(str(n)), USUAL[n]) for n in (2, 3))
    sbc.score(path.parent, fitted, tmp_path / "out")
    grow(1)
    path.rename(path.with_stem("closed"))
    deleted.unlink()
    assert sbc.forget(tmp_path / "out", missing=True).item.tolist() == [deleted.name]


def test_its_events_can_be_shown_exported_and_accepted_before_it_is_scored_again(reference, tmp_path):
    grow = growing(path := tmp_path / "current.ts", INTRUDER, *USUAL[:2])
    grow(0.6)
    (event,) = sbc.score(path, reference, out := tmp_path / "out").events.id
    before = sbc.export(out, tmp_path / "before", margin=0).path
    grow(1)
    after = sbc.export(out, tmp_path / "after", margin=0).path
    assert [Path(one).read_bytes() for one in after] == [Path(one).read_bytes() for one in before]
    page = Path(sbc.write_report(out)).read_text()
    views = "".join(one.read_text() for one in (out / "report").glob("*.js"))
    assert '"acceptable":true' in page.replace(" ", "") and views and "Cannot" not in views
    assert sbc.accept(out, event, reference=reference).accepted == [event]
    recorded(path, *USUAL)
    with pytest.raises(sbc.SbcError, match="has changed"):
        sbc.export(out, tmp_path / "overwritten")
