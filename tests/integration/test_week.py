"""The week of docs/week.md, with that page's own commands and rules."""

import os
import re
import shlex
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
from click.testing import CliRunner

from dask_sbc.cli.main import main
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import FittedReference
from tests.support import synthetic
from tests.support.processes import Cluster, wait_until
from tests.support.receiver import Receiver
from tests.support.street import FPS, PACE, Thing, filmed, street, walker

PAGE = (Path(__file__).parents[2] / "docs/week.md").read_text()
(RULES,) = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
FIT, TEST, WATCH, _, FORGET, REPORT, ACCEPT, UNDO, EXPORT = re.findall(r"^dask-sbc (.*)", PAGE, re.M)
MONDAY, TUESDAY, WEDNESDAY, THURSDAY, FRIDAY, SATURDAY, SUNDAY = WEEK = range(7)
KEPT_DAYS = 3
BEGAN = datetime.now(UTC).replace(microsecond=0) - timedelta(days=len(WEEK))


def run(command, status=0):
    outcome = CliRunner().invoke(main, shlex.split(command))
    assert outcome.exit_code == status, outcome.output


def name_on(day):
    return f"{BEGAN + timedelta(days=day):%Y%m%d-%H%M%S}.mp4"


def record(path, seed, seconds, *things):
    synthetic.write_video(Path(path), filmed(street(seed, seconds, *things), seed), fps=FPS)


def film(day):
    """Each day a cyclist and a trespasser pass the gate, and a box stands in the yard.

    From Thursday, when the first days have been learned, the trespasser takes another way and a bag joins the box.
    """
    way, bags = (8, []) if day < THURSDAY else (44, [Thing(8, 60, size=(10, 10))])
    record(f"footage/gate/{name_on(day)}", 10 + day, 14, walker(0.5 + day / 10, speed=3 * PACE), walker(7, y=way))
    record(f"footage/yard/{name_on(day)}", 20 + day, 10, Thing(30, 30, size=(10, 10)), *bags)


def events():
    return pd.concat(map(pd.read_csv, Path("results").glob("*/events.csv")))


def id_of(camera, day, kind=None):
    found = events().query("camera == @camera and item == @name", local_dict={"camera": camera, "name": name_on(day)})
    (one,) = found.id[(found.kind == kind) | (kind is None)]
    return one


def is_scored(day):
    summaries = list(Path("results").glob("*/summary.csv"))
    return len(summaries) == 2 and all(name_on(day) in summary.read_text() for summary in summaries)


def is_learned(day):
    references = (FittedReference.read(Folder.at(f"references/{camera}")) for camera in ("gate", "yard"))
    return all(name_on(day) in one.contents.numbers for one in references)


def test_the_week(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    for seed, camera in enumerate(["gate", "yard"], 1):
        record(f"normal/{camera}/normal.mp4", seed, 24)
    run(FIT)
    Path("rules.toml").write_text(RULES)
    film(MONDAY)
    raised, sizes, receiver = {}, [], Receiver()
    with Cluster(tmp_path / "cluster", {}) as cluster, receiver:
        run(TEST.replace("URL", receiver.url))
        words = [tmp_path / w if w in os.listdir() or w == "results" else w for w in shlex.split(WATCH)]
        words[words.index("URL")] = receiver.url
        watch = cluster.command(*words)
        for day in WEEK:
            receiver.answer = lambda _, day=day: 500 if day == WEDNESDAY else 200
            if day == TUESDAY:
                run(ACCEPT.replace("EVENT_ID", cyclist := id_of("gate", MONDAY, "speed")))
                assert events().query("accepted").id.tolist() == [cyclist]
            if day == THURSDAY:
                watch.kill()
                watch = cluster.command(*words)
                wait_until(lambda: is_learned(WEDNESDAY))
            if day == FRIDAY:
                run(UNDO.replace("EVENT_ID", mistake := id_of("yard", THURSDAY)).removesuffix(" --undo"))
            if day == SATURDAY:
                run(UNDO.replace("EVENT_ID", mistake))
            if day != MONDAY:
                film(day)
            wait_until(lambda day=day, watch=watch: is_scored(day) or not watch.is_alive())
            assert watch.is_alive(), watch.log.read_text()
            raised[day] = events().query("item == @name", local_dict={"name": name_on(day)})
            run(FORGET.replace("30d", f"{24 * KEPT_DAYS - 12}h"))
            for file in tmp_path.glob("results/*/items/**/*"):  # the clock cannot be put forward, so results are aged
                os.utime(file, (file.stat().st_mtime - 86400,) * 2)
            sizes.append(sum(file.stat().st_size for file in tmp_path.glob("results/*/items/**/*") if file.is_file()))
        due = {*pd.concat(raised.values()).id, id_of("yard", FRIDAY)}
        wait_until(lambda: len({one["id"] for one in receiver.taken if one["item"]}) >= len(due))
        watch.terminate()
        assert watch.wait() == 143

    expected = dict.fromkeys(WEEK, ("gate", "yard")) | {MONDAY: ("gate", "gate", "yard"), FRIDAY: ("gate",)}
    assert {day: tuple(sorted(found.camera)) for day, found in raised.items()} == expected
    assert {one["id"] for one in receiver.taken if one["item"]} == due and receiver.taken[0]["fault"] == "test"
    assert set(events()["item"]) == {name_on(day) for day in WEEK[-KEPT_DAYS:]}
    assert max(sizes[KEPT_DAYS:]) < 1.25 * sizes[KEPT_DAYS - 1]  # one day too many would make it 1.33
    run(REPORT)
    run(EXPORT)
    assert (tmp_path / "results/report.html").exists()
    assert all(len(list(tmp_path.glob(f"evidence/*{one}.*"))) == 2 for one in events().id)
