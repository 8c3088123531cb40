"""Random weeks of a camera, played through the public functions and checked against a model of what was recorded."""

import os
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import dask_sbc as sbc
from tests.support import inspected, synthetic
from tests.support.kill_points import kill_points
from tests.support.receiver import Receiver

RECORDINGS = 7


@dataclass
class Recording:
    """One recording, wherever its file is. `path` is None once it has been overwritten."""

    content: bytes
    has_incident: bool
    path: Path | None
    is_growing: bool
    event: str | None = None
    is_forgotten: bool = False


@dataclass
class Week:
    """Each method whose name is in ACTIONS is one thing that a recorder or a user does."""

    rng: random.Random
    unused: list
    receiver: Receiver
    recordings: list = field(default_factory=list)
    accepted: list = field(default_factory=list)
    exported: dict = field(default_factory=dict)

    def on_disk(self):
        return [one for one in self.recordings if one.path]

    def listed(self):
        return [one for one in self.recordings if one.event and not one.is_forgotten]

    def add(self, path=None):
        if self.unused:
            (content, has_incident), is_growing = self.unused.pop(), self.rng.random() < 0.4
            path = path or Path(f"cam/today/clip{len(self.unused)}.ts")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content[: synthetic.frame_start(content, 7 / 8)] if is_growing else content)
            self.recordings.append(Recording(content, has_incident, path, is_growing))

    def grow(self):
        for one in self.on_disk():
            if one.is_growing and not one.is_forgotten:
                one.path.write_bytes(one.content)
                one.is_growing = False

    def overwrite(self):
        if self.unused:
            old = self.rng.choice(self.on_disk())
            self.add(old.path)
            old.path = None

    def rename(self):
        old, new = self.rng.choice(self.on_disk()).path.parent, Path(f"cam/{self.rng.randrange(10**6)}")
        old.rename(new)
        for one in self.on_disk():
            one.path = new / one.path.name if one.path.parent == old else one.path

    def unmount(self):
        os.rename("cam", "elsewhere")
        os.mkdir("cam")
        assert sbc.forget("out", missing=True).empty
        self.forget()
        os.replace("elsewhere", "cam")

    def forget(self):
        if listed := self.listed():
            one, events = self.rng.choice(listed), sbc.open_results("out").events
            sbc.forget("out", events.item[events.id == one.event].item())
            one.is_forgotten = True

    def accept(self):
        self.night()  # its file may have moved since the last one
        if present := [one.event for one in self.listed() if one.path and one.event not in self.accepted]:
            self.accepted.append(self.rng.choice(present))
            sbc.accept("out", self.accepted[-1], reference="ref")

    def undo(self):
        if self.accepted:
            sbc.accept("out", self.accepted, reference="ref", undo=True)
            self.accepted = []

    def export(self):
        self.night()
        if any(one.path for one in self.listed()):
            sbc.export("out", "cam/evidence", margin=self.rng.choice([0, 1]))

    def kill(self):
        self.add()
        with kill_points(Path("out").resolve()) as states:
            self.score()
        shutil.rmtree("out")
        shutil.copytree(self.rng.choice(states), "out")
        self.night()

    def score(self):
        return sbc.score("cam", "ref", "out", only_new=True, notify=self.receiver.url)

    def night(self):
        events = self.score().events
        for one in self.on_disk():
            ids = events.id[events.item == str(one.path.relative_to("cam"))].tolist()
            if one.is_forgotten or not one.has_incident:
                assert not ids
            elif one.event or ids or not self.accepted:  # an acceptance may hide a new incident, until it is undone
                assert len(ids) == 1 and one.event in (None, ids[0])
                one.event = ids[0]
        assert sorted(events.id) == sorted(one.event for one in self.listed())
        assert set(self.receiver.ids) == {one.event for one in self.recordings if one.event}
        now = {path: path.read_bytes() for path in Path("cam/evidence").rglob("*") if path.is_file()}
        assert self.exported.items() <= now.items()
        self.exported = now


ACTIONS = "add grow overwrite rename unmount forget accept undo export kill night".split()


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    folder, contents = tmp_path_factory.mktemp("material"), []
    for seed in range(RECORDINGS):
        has_incident = seed % 3 > 0
        frames = synthetic.walking(seed % 3, 75, (10 + seed, 35 + seed) if has_incident else None)
        frames = synthetic.noisy(np.random.default_rng(seed), frames, 1)
        path = synthetic.write_video(folder / "clip.ts", frames, options={"crf": "8", "bf": "0"})
        contents.append((path.read_bytes(), has_incident))
    with session_client.as_current():
        return inspected.fit_walkers(folder).url, contents


@pytest.mark.parametrize("seed", range(4))
def test_no_event_is_lost_or_announced_twice_and_no_exported_file_changes(
    material, seed, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(material[0], "ref")
    rng = random.Random(seed)
    with Receiver() as receiver:
        week = Week(rng, rng.sample(material[1], RECORDINGS), receiver)
        for action in "add", "add", "night", *rng.sample(ACTIONS * 2, 2 * len(ACTIONS)), "undo", "night":
            print(action)
            getattr(week, action)()
    assert any(one.event for one in week.recordings)
