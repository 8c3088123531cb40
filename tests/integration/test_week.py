"""The week of docs/week.md, with that page's own commands."""

import os
import re
import shlex
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
from click.testing import CliRunner

from dask_sbc.cli.main import main
from tests.support import synthetic
from tests.support.processes import Cluster, wait_until
from tests.support.receiver import Receiver
from tests.support.street import FPS, PACE, Thing, filmed, street, walker

PAGE = (Path(__file__).parents[2] / "docs/week.md").read_text()
FIT, SCORE, FORGET, REPORT, ACCEPT, UNDO, EXPORT = re.findall(r"^dask-sbc (.*)", PAGE, re.M)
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
    """Each day a cyclist passes the gate and a trespasser walks behind it, and a bag lies in the yard."""
    record(f"footage/gate/{name_on(day)}", 10 + day, 14, walker(0.5 + day / 10, speed=3 * PACE), walker(7, y=8))
    record(f"footage/yard/{name_on(day)}", 20 + day, 10, Thing(30, 30, size=(10, 10)))


def events():
    return pd.concat(map(pd.read_csv, Path("results").glob("*/events.csv")))


def id_of(kind, day):
    (found,) = events().query("kind == @kind and item == @name", local_dict={"kind": kind, "name": name_on(day)}).id
    return found


def test_the_week(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    for seed, camera in enumerate(["gate", "yard"], 1):
        record(f"normal/{camera}/normal.mp4", seed, 24)
    run(FIT)
    with Receiver() as receiver:
        score = SCORE.replace("URL", receiver.url)
    raised, sizes = {}, []
    for day in WEEK:
        film(day)
        if day == TUESDAY:
            run(ACCEPT.replace("EVENT_ID", cyclist := id_of("speed", MONDAY)))
            assert events().query("accepted").id.tolist() == [cyclist]
        if day == THURSDAY:
            with Cluster(tmp_path / "cluster", {}) as cluster:
                before = set(tmp_path.glob("results/gate/items/*"))
                job = cluster.command(
                    *(str(tmp_path / w) if (tmp_path / w).is_dir() else w for w in shlex.split(score))
                )
                wait_until(lambda before=before: set(tmp_path.glob("results/gate/items/*")) - before)
                job.kill()
                assert job.wait() < 0
        if day == FRIDAY:
            run(UNDO.replace("EVENT_ID", mistake := id_of("still", THURSDAY)).removesuffix(" --undo"))
        if day == SATURDAY:
            run(UNDO.replace("EVENT_ID", mistake))
        if day == WEDNESDAY:
            run(score, status=1)
        else:
            with receiver:
                run(score)
        raised[day] = events().query("item == @name", local_dict={"name": name_on(day)})
        run(FORGET.replace("30d", f"{24 * KEPT_DAYS - 12}h"))
        for file in tmp_path.glob("results/*/items/**/*"):  # the clock cannot be put forward, so the results are aged
            os.utime(file, (file.stat().st_mtime - 86400,) * 2)
        sizes.append(sum(file.stat().st_size for file in tmp_path.glob("results/**/*") if file.is_file()))

    usual = ["place", "still"]
    expected = dict.fromkeys(WEEK, usual) | {MONDAY: ["place", "speed", "still"], FRIDAY: ["place"]}
    assert {day: sorted(found.kind) for day, found in raised.items()} == expected
    assert sorted(receiver.ids) == sorted([*pd.concat(raised.values()).id, id_of("still", FRIDAY)])
    assert set(events()["item"]) == {name_on(day) for day in WEEK[-KEPT_DAYS:]}
    assert max(sizes[KEPT_DAYS:]) < 1.1 * sizes[KEPT_DAYS - 1]
    run(REPORT)
    run(EXPORT)
    assert (tmp_path / "results/report.html").exists()
    assert all(len(list(tmp_path.glob(f"evidence/*{one}.*"))) == 2 for one in events().id)
