"""The manual's example channel, and one for pictures, on every path: in memory, stored, appended and re-thresholded."""

import re
from pathlib import Path

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.detection import channels
from dask_sbc.detection.base import Channel
from dask_sbc.detection.tails import PICTURE_PRIOR
from tests.support.parts import good_parts, part
from tests.support.stores import last_run
from tests.support.street import FPS, filmed, street

pytestmark = pytest.mark.usefixtures("client")
NORMAL = {"a": filmed(street(1, 16), 1)}


@pytest.fixture
def colour():
    page = Path(__file__).parents[2] / "docs/architecture.md"
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    exec(example, names := {})
    return names["Colour"]


def add(monkeypatch, channel, to="VIDEO_CHANNELS"):
    monkeypatch.setattr(channels, to, [*getattr(channels, to), channel])


def queries():
    """A red light for three seconds, as bright as what it shines on; and a camera that freezes."""
    lit, frozen = street(2, 10), filmed(street(3, 10))
    lit[30:60, 8:24, 8:24] += 80 * np.array([1, -0.299 / 0.587, 0])
    frozen[30:] = frozen[30]
    return {"lit": filmed(lit), "frozen": frozen}


def score(reference, folder, **options):
    results = sbc.score(queries(), reference, folder, source_fps=FPS, **options)
    return {name: result.events[["kind", "fault"]].to_numpy().tolist() for name, result in results.items()}


def test_a_new_channel_raises_events_of_its_name_and_changes_no_stored_cause(colour, tmp_path, monkeypatch):
    earlier = sbc.fit(NORMAL, tmp_path / "earlier", source_fps=FPS)
    assert score(earlier, tmp_path / "old") == {"lit": [], "frozen": [["camera", "frozen"]]}

    add(monkeypatch, colour)
    later = sbc.fit(NORMAL, tmp_path / "later", source_fps=FPS)
    assert score(later, tmp_path / "new") == {"lit": [["colour", ""]], "frozen": [["camera", "frozen"]]}
    assert score(earlier, tmp_path / "old", threshold=50)["frozen"] == [["camera", "frozen"]]  # from the stored maps
    assert last_run(tmp_path / "old")["items_skipped"] == 2

    result, in_memory = sbc.open_results(tmp_path / "new")["lit"], sbc.Detector.fit(NORMAL, source_fps=FPS)
    np.testing.assert_array_equal(in_memory.predict(queries()["lit"]).irregularity, result.irregularity)
    sbc.write_report(tmp_path / "new")
    taught = sbc.fit({"red": queries()["lit"]}, later.url, append=True, source_fps=FPS)
    assert not sbc.Detector(taught).predict(queries()["lit"]).flagged

    monkeypatch.undo()
    assert sbc.open_results(tmp_path / "new")["lit"].events.kind.tolist() == ["colour"]
    with pytest.raises(sbc.SbcError, match="needs the channel 'colour'"):
        sbc.Detector(later)


def test_a_channels_new_version_has_its_items_scored_again(colour, tmp_path, monkeypatch):
    add(monkeypatch, colour)
    reference, skipped = sbc.fit(NORMAL, tmp_path / "ref", source_fps=FPS), []
    for version in 1, 1, 2:
        colour.version = version
        sbc.score({"q": filmed(street(2, 3))}, reference, tmp_path / "results", source_fps=FPS)
        skipped.append(last_run(tmp_path / "results")["items_skipped"])
    assert skipped == [0, 1, 0]


class Symmetry(Channel):
    """How the asymmetry of the top rows differs from its mean in the reference."""

    name, priors = "symmetry", (PICTURE_PRIOR,)

    @classmethod
    def learn(cls, clip):
        return {"differences": cls.differences(clip)[None]}

    @staticmethod
    def differences(clip):
        return np.abs(clip.cells[:2].astype(np.float32) - clip.cells[:2, ::-1]).mean(axis=(0, 2))

    def score(self, clip):
        return [np.abs(self.differences(clip) - self.state.rows["differences"].mean(axis=0))[None]]


def test_a_new_channel_of_pictures_adds_to_the_score_and_is_calibrated(tmp_path, monkeypatch):
    lopsided = part(100)
    lopsided[:6, :48] += 25
    plain = sbc.Detector.fit(good_parts(20)).predict(lopsided)
    add(monkeypatch, Symmetry, "PICTURE_CHANNELS")
    detector = sbc.Detector(sbc.fit(good_parts(20), tmp_path / "ref"))
    added = detector.predict(lopsided)
    assert added.flagged and added.score - added.threshold > plain.score - plain.threshold
    assert sum(detector.predict(part(seed)).flagged for seed in range(100, 120)) <= 1
