"""Learning a camera that sees things move: its passers-by, its rests, and the pieces that the composition keeps."""

from pathlib import Path

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.engine import camera_fit, fit
from dask_sbc.engine.executor import Executor
from dask_sbc.engine.fit import fit_reference
from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.sources import hints_of, probe_arrays
from dask_sbc.flows.fit import learn_from
from dask_sbc.store.folder import Folder
from dask_sbc.store.info import describe
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.reference_arrays import MemoryStore, ReferenceStore
from dask_sbc.store.results_manifest import ResultsManifest
from tests.support import street, synthetic
from tests.support.inspected import run

pytestmark = pytest.mark.usefixtures("client")


def test_several_incidents_neither_hide_their_like_nor_others(tmp_path):
    def clip(seed, *things):
        return street.filmed(street.street(seed, 60, *things, wind=False), seed, noise=1)[::5]

    left, lying = street.Thing(8, 20, start=20, size=(12, 12)), street.Thing(10, 70, start=9, size=(8, 20), look=5)
    clips = {f"{n:02}": clip(n + 10) for n in range(11)} | {"03": clip(3, left), "08": clip(0, lying)}
    reference = sbc.fit(clips, tmp_path / "ref", source_fps=street.FPS / 5)
    assert {"03", "08"} <= set(reference.outliers)
    queries = {"left": clip(5, left), "lying": clip(6, lying), "quiet": clip(7)}
    summary = sbc.score(queries, reference, tmp_path / "out", source_fps=street.FPS / 5).summary
    assert summary.flagged.tolist() == [True, True, False] and summary.score[1] > 2 * reference.threshold


def test_a_short_reference_takes_no_pieces_from_a_learned_clip_that_adds_nothing_normal(tmp_path):
    def clip(seed, seconds, *things):
        return street.filmed(street.street(seed, seconds, *things), seed)

    reference = sbc.fit({str(n): clip(20 + n, 20) for n in range(2)}, tmp_path / "ref", source_fps=street.FPS)
    query = {"wrong way": clip(1, 10, street.walker(2, speed=-street.PACE))}
    before = sbc.score(query, reference, tmp_path / "before", source_fps=street.FPS, learn=True)["wrong way"]
    after = sbc.score(query, reference.url, tmp_path / "after", source_fps=street.FPS)["wrong way"]
    assert after.reference_state != before.reference_state
    assert set(after.regions().reference) == {"0", "1"}


def test_a_piece_that_shows_what_happened_once_is_not_kept_however_much_else_it_adds(tmp_path, monkeypatch):
    def clip(seed, seconds, *things):
        return street.filmed(street.street(seed, seconds, *things), seed)

    monkeypatch.setattr("dask_sbc.detection.folds._SHORT_UNITS", 0)
    monkeypatch.setattr("dask_sbc.engine.fit._LEAST_NOVELTY", -1)
    monkeypatch.setattr("dask_sbc.engine.fit._COVERED", 2)
    odd = clip(1, 10, street.walker(2, speed=-street.PACE, look=4)._replace(size=(20, 16)))
    clips = {"a": clip(20, 50), "b": odd, "c": clip(21, 50)}
    reference = sbc.fit(clips, tmp_path / "ref", source_fps=street.FPS)
    result = sbc.score({"again": odd}, reference, tmp_path / "out", source_fps=street.FPS)["again"]
    assert set(result.regions().reference) == {"a", "c"}
    assert len(list((tmp_path / "ref/shards").glob("*/done"))) == 1
    longer = sbc.fit({"d": clip(22, 10)}, reference.url, append=True, source_fps=street.FPS)
    assert "b" in longer.outliers  # so its held-out peaks were kept too


def test_learned_footage_does_not_explain_itself(tmp_path):
    def clip(seed, *things):
        return street.filmed(street.street(seed, 8, *things), seed)

    reading = {"source_fps": street.FPS, "name_time": "%Y%m%d-%H", "time_zone": "UTC"}
    reference, days = sbc.fit({str(n): clip(n) for n in range(3)}, tmp_path / "ref", **reading).url, {}
    for number, things in enumerate([(), (street.Thing(30, 10, 12.0, 0, size=(18, 30), look=7),), ()], 1):
        days[f"2026030{number}-12"] = clip(10 + number, *things)
    first = sbc.score(days, reference, tmp_path / "out", learn=True, **reading).summary
    again = sbc.score(days, reference, tmp_path / "out", again=True, **reading).summary
    assert again.flagged.tolist() == first.flagged.tolist() == [False, True, False]
    assert again.score[1] == pytest.approx(first.score[1], rel=0.1)  # quiet days may fall, as they explain each other


def test_learned_footage_is_not_composed_from_other_files_of_its_day(tmp_path, monkeypatch):
    def clip(seed):
        return street.filmed(street.street(seed, 4), seed)

    monkeypatch.setattr(fit, "_choose_pieces", lambda *_: None)  # so that the composition keeps all
    reading = {"source_fps": street.FPS, "name_time": "%Y%m%d-%H", "time_zone": "UTC"}
    reference = sbc.fit({"first": clip(0)}, tmp_path / "ref", **reading).url
    clips = {"20260301-10": clip(1), "20260301-11": clip(1)[1:], "20260302-10": clip(1)[2:]}
    sbc.score(clips, reference, tmp_path / "out", learn=True, **reading)
    again = sbc.score(clips, reference, tmp_path / "out", again=True, **reading)
    assert {*again["20260301-10"].regions().reference} - {"first"} == {"20260302-10"}


def test_a_project_that_has_learned_can_be_moved_piece_by_piece(tmp_path):
    def write(name, seed, *things):
        synthetic.write_video(tmp_path / name, street.filmed(street.street(seed, 6, *things), seed), street.FPS)

    write("normal/a.mp4", 0)
    sbc.fit(tmp_path / "normal", tmp_path / "refs/yard")
    for number in 1, 2:
        write(f"new/{number}.mp4", number, street.walker(0, y=8 * number))
        sbc.score(tmp_path / "new", tmp_path / "refs/yard", tmp_path / "out", learn=True)
    normal, new, refs = ((tmp_path / name).rename(tmp_path / f"{name}-moved") for name in ("normal", "new", "refs"))
    summary = sbc.score(new, refs / "yard", tmp_path / "out", learn=True, threshold=5).summary
    assert {*summary.threshold} == {5} and {*summary.reference} == {str(refs / "yard")}
    assert sbc.fit(normal, refs / "yard").items == ["a.mp4", "1.mp4", "2.mp4"]
    assert all("-moved/" in item.source.url for item in FittedReference.read(Folder.at(refs / "yard")).contents.items)
    page = Path(sbc.write_report(tmp_path / "out")).read_text()
    views = "".join(path.read_text() for path in (tmp_path / "out/report").glob("*.js"))
    assert '"acceptable":true' in page.replace(" ", "") and "Cannot" not in views
    assert run("reclaim", refs)[0] == 0
    with pytest.raises(sbc.SbcError, match=r"such as .*/yard"):
        describe(str(refs))


def test_a_moved_item_that_was_overwritten_since_it_was_scored_is_not_followed(tmp_path):
    def write(name, seed):
        synthetic.write_video(tmp_path / name, street.filmed(street.street(seed, 3), seed), street.FPS)

    for seed, name in enumerate(["a.mp4", "b.mp4"]):
        write(f"old/{name}", seed)
    reference = Folder.at(sbc.fit(tmp_path / "old", tmp_path / "ref").url)
    sbc.score((tmp_path / "old").rename(tmp_path / "new"), reference.url, tmp_path / "out")
    write("new/b.mp4", 2)
    manifest = read_manifest(Folder.at(tmp_path / "out"), ResultsManifest)
    learn_from(reference, manifest, manifest.scored.values())  # as in `watch`
    items = FittedReference.read(reference).contents.items
    assert [Path(item.source.url).parent.name for item in items] == ["new", "old"]


def test_one_covering_in_a_little_appended_footage_hides_no_later_one(tmp_path, monkeypatch):
    def covered(seed, seconds):
        clip = street.street(seed, seconds)
        clip[4 * street.FPS : 13 * street.FPS] = 20
        return street.filmed(clip, seed)

    sbc.fit({"first": street.filmed(street.street(1, 20), 1)}, tmp_path / "ref", source_fps=street.FPS)
    monkeypatch.setattr("dask_sbc.detection.folds._SHORT_UNITS", 0)
    monkeypatch.setattr("dask_sbc.detection.folds._FITTED_FOLDS", 4)  # folds as long as a long reference has
    reference = sbc.fit({"more": covered(2, 42)}, tmp_path / "ref", append=True, source_fps=street.FPS)
    assert sbc.Detector(reference).predict(covered(3, 14)).events.fault.tolist() == ["covered"]


def test_numbered_files_of_one_length_are_no_copies(tmp_path):
    clips = [street.filmed(street.street(seed, 4), seed) for seed in (1, 2)]
    videos = [synthetic.write_video(tmp_path / f"{n}.mp4", clip, street.FPS) for n, clip in enumerate(clips)]
    sbc.fit([video.rename(tmp_path / f"cam.00{n}") for n, video in enumerate(videos)], tmp_path / "ref")
    state, contents, _ = FittedReference.read(Folder.at(tmp_path / "ref"))
    learned = ReferenceStore(state.folder).channel_states(state.key)["scene"].parameters["steps"]
    assert not contents.twins(0) and learned.sum() == 2 * contents.member(0).grid[0]


def test_a_long_rest_is_held_out_by_a_sample_and_what_happens_in_it_is_named(tmp_path, monkeypatch):
    def empty(seed, *things):
        return street.filmed(street.street(seed, 52, *things, wind=False)[:, :32, :48], seed, noise=1)[::4]

    visit = empty(1, street.Thing(4, 8, 2.0, 20, 36, (14, 10)))
    clip, read, hold_out = np.concatenate([*[empty(0)] * 70, visit, *[empty(2)] * 30]), [], camera_fit._hold_out
    monkeypatch.setattr("dask_sbc.detection.folds._FITTED_FOLDS", 5)
    monkeypatch.setattr(camera_fit, "_hold_out", lambda span, *rest: read.append(span) or hold_out(span, *rest))
    probed = probe_arrays({"day": clip}, hints_of(source_fps=street.FPS / 4))
    contents, manifest = fit_reference(probed, FitOptions().settings_for(probed), Executor(), MemoryStore(), rate=0.02)
    assert sum(len(span.steps) for span in read) < 0.1 * contents.steps
    assert sum(block.steps for block in manifest.combined) == contents.steps
    # The steps that are skipped after the visit repeat the rest, and not the visit.
    high = [one for one in manifest.rare if one.peak > manifest.rare[0].peak / 2]
    seconds = contents.settings.step_seconds * np.array([(one.start, one.start + one.steps) for one in high])
    assert high and (abs(seconds - (70 * 52 + 28)) < 20).all()


def test_a_walker_at_an_hour_when_the_lane_is_always_empty_is_an_event(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.detection.channels.hour._WATCHED_SECONDS", 5)

    def clip(seed, walkers):
        with monkeypatch.context() as patch:
            if not walkers:
                patch.setattr(street, "walkers", lambda *_: [])
            return street.filmed(street.street(seed, 8), seed)

    reading = {"source_fps": street.FPS, "name_time": "%Y%m%d-%H", "time_zone": "UTC"}
    hours = {f"20260301-{hour:02}": clip(hour, hour > 10) for hour in (1, 2, 3, 4, 5, 11, 12, 13)}
    reference = sbc.fit(hours, tmp_path / "ref", **reading)
    queries = {"20260302-03": clip(20, True), "20260302-12": clip(20, True), "20260302-20": clip(20, True)}
    events = sbc.score(queries | {"20260303-03": clip(21, False)}, reference, tmp_path / "out", **reading).events
    assert {*zip(events["item"], events.kind, strict=True)} == {("20260302-03", "hour")}


def test_a_camera_that_is_nearly_always_empty_learns_its_few_walkers(tmp_path, monkeypatch):
    """The limits are lowered so that half an hour is as thinly sampled, and its lane as little used, as days are."""
    monkeypatch.setattr(camera_fit, "enough_steps", lambda *_: 1200)
    monkeypatch.setattr("dask_sbc.detection.channels.place._MIN_SHARE", 0.01)
    monkeypatch.setattr(street, "walkers", lambda *_: [])
    windows, sample = [], fit.sample_windows
    monkeypatch.setattr(fit, "sample_windows", lambda *given: windows.extend(found := sample(*given)) or found)

    def clip(seed, *things):
        return street.filmed(street.street(seed, 10, *things, wind=False), seed, noise=1)[::4]

    rest = np.tile(clip(0), (9, 1, 1, 1))
    clips = {f"{n:02}-rest": np.roll(rest, n, axis=0) for n in range(21)}
    clips |= {f"{n:02}-walker": clip(n, street.walker(0, look=2 * n)) for n in range(1, 21, 3)}
    reference = sbc.fit(clips, tmp_path / "ref", source_fps=street.FPS / 4)
    assert sum("walker" in reference.items[item] for item, *_ in windows) >= len(windows) / 4
    queries = {"lane": clip(30, street.walker(0, look=30)), "lawn": clip(31, street.walker(0, y=8, look=30))}
    events = sbc.score(queries, reference, tmp_path / "out", source_fps=street.FPS / 4).events
    assert events[["item", "kind"]].to_numpy().tolist() == [["lawn", "place"]]
    assert 0.3 < FittedReference.read(Folder(reference.url)).manifest.empty_share < 1
