"""`watch` on a folder that fills, and on the streams of real servers."""

import logging
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, cycle

import dask.config
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.config import Validator
from dask_sbc.flows.feeds import StreamFeed
from dask_sbc.flows.scoring.score import Scorer
from dask_sbc.media.drawing import picture_bytes
from dask_sbc.store.info import describe
from tests.support import stores, synthetic
from tests.support.inspected import run
from tests.support.processes import Cluster, free_port, wait_until
from tests.support.receiver import SECRET, Receiver
from tests.support.servers import Rtsp
from tests.support.street import FPS, filmed, street, walker

pytestmark = pytest.mark.usefixtures("client")
CALM, TRESPASSED = filmed(street(2, 8)), filmed(street(3, 10, walker(0.5, y=8)))


@pytest.fixture(scope="module")
def references(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("references")
    with session_client.as_current():
        sbc.fit(synthetic.write_video(folder / "normal.mp4", filmed(street(1, 30), 1), FPS), folder / "all/gate")
    shutil.copytree(folder / "all/gate", folder / "all/yard")
    return folder / "all"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("dask_sbc.flows.feeds._POLL_SECONDS", 0.1)
    monkeypatch.setattr("dask_sbc.flows.watch._TICK_SECONDS", 0.05)


@contextmanager
def watching(*arguments, **options):
    """Yields a function that waits for a condition while the watch lasts."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watch = pool.submit(copy_context().run, sbc.watch, *arguments, stop=stop, **options)
        try:
            yield lambda condition: wait_until(lambda: (watch.done() and (watch.result() or 1 / 0)) or condition())
        finally:
            stop.set()
    watch.result()


def count_in(results):
    with suppress(sbc.SbcError):
        return len(sbc.open_results(results))
    return 0


def faults(receiver):
    return [message["fault"] for message in receiver.taken if message["kind"] == "notice"]


def test_what_an_earlier_run_has_scored_is_learned_at_the_start(references, tmp_path):
    learning = shutil.copytree(references / "gate", tmp_path / "ref")
    synthetic.write_video(tmp_path / "footage/a.mp4", CALM, FPS)
    sbc.score(tmp_path / "footage", learning, tmp_path / "out")
    with watching(tmp_path / "footage", learning, tmp_path / "out", learn=True) as until:
        until(lambda: str(describe(learning)["items"]).startswith("2"))


def test_folders_give_what_score_would_and_are_learned(references, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.flows.watch._LEARNING_SECONDS", 1)
    learning, footage = shutil.copytree(references, tmp_path / "references"), tmp_path / "footage"
    for camera in "gate", "yard", "attic":
        (footage / camera).mkdir(parents=True)
    whole = synthetic.write_video(tmp_path / "whole.mp4", TRESPASSED, FPS).read_bytes()
    with (
        Receiver() as receiver,
        watching(footage, learning, tmp_path / "out", per_folder=True, notify=receiver.url, learn=True) as until,
    ):
        (footage / "gate/a.mp4").write_bytes(whole[:5000])  # the recorder is still at it
        synthetic.write_video(footage / "yard/b.mp4", CALM, FPS)
        until(lambda: count_in(tmp_path / "out/yard"))
        assert not sbc.open_results(tmp_path / "out/gate").failed
        (footage / "gate/a.mp4").write_bytes(whole)
        until(lambda: str(describe(learning / "gate")["items"]).startswith("2"))
    shutil.rmtree(footage / "attic")
    scored = sbc.score(footage, references, tmp_path / "scored", per_folder=True)["gate"].events
    assert len(scored) and sbc.open_results(tmp_path / "out/gate").events.equals(scored)
    assert [one["id"] for one in receiver.taken if one["item"]] == scored.id.tolist()
    assert [(one["camera"], one["fault"]) for one in receiver.taken if not one["item"]] == [("attic", "failing")]
    assert (
        stores.last_run(tmp_path / "out/gate")["command"] == "watch" and len([*tmp_path.glob("out/gate/runs/*")]) == 2
    )


def test_an_event_that_an_undo_raises_is_sent_without_new_footage(references, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.flows.watch._RETRY_SECONDS", 0.2)
    reference, footage, out = shutil.copytree(references / "gate", tmp_path / "ref"), tmp_path / "in", tmp_path / "out"
    synthetic.write_video(footage / "a.mp4", TRESPASSED, FPS)
    sbc.accept(out, ids := sbc.score(footage, reference, out).events.id, reference=reference)
    synthetic.write_video(footage / "b.mp4", TRESPASSED[:-FPS], FPS)
    with Receiver() as receiver, watching(footage, reference, out, notify=receiver.url) as until:
        until(lambda: count_in(out) == 2)
        time.sleep(1)  # for the round to end, so that it is not the one that sends
        assert not receiver.taken
        sbc.accept(out, ids, reference=reference, undo=True)
        until(lambda: any(one["item"] == "b.mp4" for one in receiver.taken))


def test_a_camera_whose_folder_appears_later_is_watched(references, tmp_path):
    synthetic.write_video(tmp_path / "footage/gate/a.mp4", CALM, FPS)
    with watching(tmp_path / "footage", references, tmp_path / "out", per_folder=True) as until:
        until(lambda: count_in(tmp_path / "out/gate"))
        synthetic.write_video(tmp_path / "footage/yard/b.mp4", CALM, FPS)
        until(lambda: count_in(tmp_path / "out/yard"))
    assert list(sbc.open_results(tmp_path / "out/yard")) == ["b.mp4"]


def test_files_that_keep_failing_and_a_damaged_store_are_reported_and_stop_no_other_camera(
    references, tmp_path, monkeypatch
):
    monkeypatch.setattr("dask_sbc.flows.watch._RETRY_SECONDS", 0.2)
    for name in "footage/gate/a.mp4", "footage/gate/b.mp4", "footage/gate/c.mp4", "out/yard/zarr.json":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "footage/yard").mkdir()
    monkeypatch.setattr("dask_sbc.flows.feeds._UNFINISHED_SECONDS", 0)
    with (
        Receiver() as receiver,
        watching(tmp_path / "footage", references, tmp_path / "out", per_folder=True, notify=receiver.url) as until,
    ):
        until(lambda: faults(receiver) == ["failing"] * 2)
        (tmp_path / "out/yard/zarr.json").unlink()
        synthetic.write_video(tmp_path / "footage/gate/d.mp4", CALM, FPS)
        until(lambda: faults(receiver) == ["failing"] * 2 + [None] * 2)


@pytest.mark.parametrize("absent", ["footage", "footage/b.mp4"])
def test_files_that_are_away_for_a_moment_are_scored_when_they_return(absent, references, tmp_path, monkeypatch):
    for name, clip in ("a", CALM), ("b", TRESPASSED):
        synthetic.write_video(tmp_path / f"footage/{name}.mp4", clip, FPS)
    score, absences = Scorer.score, [tmp_path / absent]

    def score_while_away(self, folder, inputs, *arguments):
        with ExitStack() as stack:
            if absences and any(source.name == "b.mp4" for source in inputs.sources):
                stack.callback(absences[0].rename(tmp_path / "away").rename, absences.pop())
            return score(self, folder, inputs, *arguments)

    monkeypatch.setattr(Scorer, "score", score_while_away)
    with watching(tmp_path / "footage", references / "gate", tmp_path / "out") as until:
        until(lambda: count_in(tmp_path / "out") == 2)
    results = sbc.open_results(tmp_path / "out")
    assert not absences and not results.failed and set(results.events.item) == {"b.mp4"}


def test_a_recorders_thumbnails_are_no_footage(references, tmp_path):
    footage = synthetic.write_video(tmp_path / "footage/gate/a.mp4", CALM, FPS).parent
    for name in "a.jpg", "b.JPG", "latest.png":
        synthetic.write_image(footage / name, CALM[0])
    with watching(footage, references / "gate", tmp_path / "out") as until:
        until(lambda: count_in(tmp_path / "out"))
    with pytest.raises(sbc.SbcError, match="a reference holds one kind"):  # the lone video may be the stray
        sbc.fit(footage.parent, tmp_path / "fitted", per_folder=True)
    synthetic.write_video(footage / "b.mp4", CALM[::-1], FPS)
    fitted = sbc.fit(footage.parent, tmp_path / "fitted", per_folder=True)["gate"]
    scored = sbc.score(footage, fitted, tmp_path / "scored")
    assert fitted.items == list(scored) == ["a.mp4", "b.mp4"]
    assert not scored.failed and not sbc.open_results(tmp_path / "out").failed
    with pytest.raises(sbc.SbcError, match="a reference holds one kind"):  # most are pictures, and no camera is named
        sbc.fit(footage, tmp_path / "plain")
    (footage / "latest.png").unlink()
    assert sbc.fit(footage, tmp_path / "plain").items == ["a.mp4", "b.mp4"]


def test_a_rule_is_drawn_on_the_latest_footage_however_much_waits(references, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.flows.watch._ROUND_FILES", 1)
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nname = "sky"\nbox = [0, 0, 512, 24]\nmute = true\n')
    synthetic.write_video(tmp_path / "footage/a.mp4", CALM, FPS)
    synthetic.write_video(tmp_path / "footage/b.mp4", TRESPASSED.repeat(4, axis=1).repeat(4, axis=2), FPS)
    with watching(tmp_path / "footage", references / "gate", tmp_path / "out", rules=rules) as until:
        until(lambda: count_in(tmp_path / "out") == 2)
    assert set(sbc.open_results(tmp_path / "out").events.item) == {"b.mp4"}


def test_a_slip_in_editing_the_rules_leaves_them_as_they_were(references, tmp_path, caplog):
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nname = "all"\nmute = true\n')
    synthetic.write_video(tmp_path / "footage/a.mp4", CALM, FPS)
    with watching(tmp_path / "footage", references / "gate", tmp_path / "out", rules=rules) as until:
        until(lambda: count_in(tmp_path / "out") == 1)
        rules.write_text("[[rule")
        synthetic.write_video(tmp_path / "b.mp4", TRESPASSED, FPS).rename(tmp_path / "footage/b.mp4")
        until(lambda: count_in(tmp_path / "out") == 2)
    assert "the rules stay as they were" in caplog.text and sbc.open_results(tmp_path / "out").events.empty


def test_a_stream_outlasts_its_server_and_a_kill_and_its_login_shows_nowhere(references, tmp_path):
    server, out = Rtsp(tmp_path), tmp_path / "out"
    secrets = {"SBC_CAMERAS": f"gate={server.address}", "DASK_SBC__SEGMENT": "4s"}
    with Receiver() as receiver, Cluster(tmp_path / "cluster", {}) as cluster:

        def start():
            words = "watch", "--reference", references, "-o", out, "--max-silence", "7s"
            return cluster.command(*words, environment=secrets | {"SBC_NOTIFY": receiver.url})

        def events():
            assert watch.is_alive(), watch.log.read_text()
            return {one["id"] for one in receiver.taken if one["item"]}

        def film(enough):
            with server.serving(), server.filming(chain(CALM, TRESPASSED, cycle(CALM)), FPS) as sent:
                wait_until(lambda: len(events()) >= enough and len(sent) > len(CALM) + len(TRESPASSED))

        watch = start()
        film(1)
        wait_until(lambda: faults(receiver) == ["silent"])
        watch.kill()
        watch = start()
        film(len(first := events()) + 1)
        wait_until(lambda: len(list(out.glob("gate/segments/*.mkv"))) == count_in(out / "gate"))
        watch.terminate()
        assert watch.wait() == 143
    listed = sbc.open_results(out / "gate").events
    assert set(listed.id) == {one["id"] for one in receiver.taken if one["item"]} > first
    assert (listed.kind == "place").sum() == 2 and (listed.end_seconds - listed.start_seconds).max() > 6
    segments = [out / "gate/segments" / name for name in sbc.open_results(out / "gate")]  # stopping closed one more
    again = sbc.score(segments, references / "gate", tmp_path / "scored").events
    assert again.drop(columns=["id", "camera"]).equals(listed.drop(columns=["id", "camera"]))
    files = (path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".yml")
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert len(sbc.export(out, tmp_path / "evidence")) >= 4


@contextmanager
def jpeg_camera(frames):
    """The address of a camera that sends JPEGs over HTTP, without any timestamps."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for data in (picture_bytes(frame, "JPEG") for frame in frames):
                    self.wfile.write(
                        b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(data), data)
                    )
                    time.sleep(1 / FPS)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://guard:{SECRET}@127.0.0.1:{server.server_port}/video"
        server.shutdown()


def test_old_segments_go_with_their_results_but_for_those_around_events(references, tmp_path, monkeypatch):
    """Two cameras film at once. One keeps its segments for 2 s, and the other keeps 500 kB."""
    for module in "watch", "feeds":
        monkeypatch.setattr(f"dask_sbc.flows.{module}.TIDY_SEGMENTS", 1)
    monkeypatch.setattr("dask_sbc.flows.watch.MAX_SIZE", Validator("any size", float))
    limits = {"age": {"max_age": "2s"}, "size": {"max_size": 5e5}}
    seen = {camera: set() for camera in limits}

    def has_enough():
        for camera, names in seen.items():
            names.update(path.name for path in tmp_path.glob(f"{camera}/segments/*.mkv"))
        return min(map(len, seen.values())) > 10

    with dask.config.set({"sbc.segment": "1s"}), ExitStack() as stack:
        for camera, limit in limits.items():
            address = stack.enter_context(jpeg_camera(chain(CALM[:30], np.zeros_like(CALM[:20]), cycle(CALM))))
            until = stack.enter_context(
                watching(address, references / "gate", tmp_path / camera, threshold=90, **limit)
            )
        until(has_enough)
    for camera, names in seen.items():
        kept = {path.name for path in tmp_path.glob(f"{camera}/segments/*.mkv")}
        results = sbc.open_results(tmp_path / camera)
        (event,) = results.events.query("fault == 'covered'").itertuples()
        before = sorted(names)[sorted(names).index(event.item) - 1]
        assert {before, event.item} < kept and min(names) not in kept and set(results) <= kept, camera
    assert sum(path.stat().st_size for path in tmp_path.glob("size/segments/*.mkv")) < 5e5


def test_a_stream_remembers_what_it_keeps_and_its_results_can_be_fitted(references, tmp_path, monkeypatch):
    old = synthetic.write_video(tmp_path / f"{datetime.now(UTC) - timedelta(days=3):%Y%m%dT%H%M%S.%f}Z.mkv", CALM, FPS)
    address, out, tidied, tidy = f"rtsp://127.0.0.1:{free_port()}", tmp_path / "out/gate", [], StreamFeed.tidy
    with watching(address, references / "gate", out, max_age="30d", keep="all") as until:
        until((out / "segments").exists)
        with pytest.raises(sbc.SbcError, match="is being written"):
            sbc.watch(address, None, out, max_age="1s")
    with pytest.raises(sbc.SbcError, match=r"absent\.toml"):
        sbc.watch(address, references / "gate", out, max_age="1s", rules=tmp_path / "absent.toml")
    shutil.copy(old, out / "segments")
    synthetic.write_video(out / f"segments/{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z.mkv", CALM[::-1], FPS)
    monkeypatch.setattr(StreamFeed, "tidy", lambda self: tidied.append(tidy(self)))
    with watching(address, references / "gate", out) as until:
        until(lambda: tidied)
    assert describe(out)["keeps"] == "all"
    assert old.name in sbc.fit(out.parent, tmp_path / "fitted", per_folder=True)["gate"].items


def test_a_backlog_that_grows_is_reported_and_so_is_its_end(references, tmp_path, monkeypatch):
    for name, value in {"feeds._POLL_SECONDS": 0, "watch._BACKLOG_SECONDS": 0, "watch._ROUND_FILES": 1}.items():
        monkeypatch.setattr(f"dask_sbc.flows.{name}", value)
    (footage := tmp_path / "footage").mkdir()
    clips = [synthetic.write_video(tmp_path / f"{n}.mp4", CALM[n : n + 4], FPS) for n in range(20)]
    with (
        Receiver() as receiver,
        watching(footage, references / "gate", tmp_path / "out", notify=receiver.url, threshold=1e3) as until,
    ):
        for batch in clips[:10], clips[10:]:
            for clip in batch:
                clip.rename(footage / clip.name)
            until(lambda: count_in(tmp_path / "out"))
        until(lambda: faults(receiver) == ["behind", None])


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        (["rtsp:/{0}@127.0.0.1"], "neither a folder nor"),
        (["rtsp://a:{0}#@127.0.0.1"], "no valid"),
        (["rtsp://a:{0}@127.0.0.1:1/a", "rtsp://a:{0}@127.0.0.1:1/b"], "needs a name"),
        (["..=rtsp://a:{0}@127.0.0.1:1"], "cannot be that of a folder"),
    ],
)
def test_a_wrong_address_is_one_line_that_does_not_repeat_it(sources, cause, references, tmp_path):
    status, _, (line,) = run(
        "watch", *(one.format(SECRET) for one in sources), "--reference", references, "-o", tmp_path / "out"
    )
    assert status == 2 and cause in line and SECRET not in line and not (tmp_path / "out").exists()


def test_a_camera_is_recorded_by_one_watch_only(tmp_path, caplog):
    address = f"rtsp://a:{SECRET}@127.0.0.1:{free_port()}"
    with caplog.at_level(logging.INFO, "dask_sbc"), watching(address, None, tmp_path / "out") as until:
        until(lambda: "cannot record" in caplog.text)
        with pytest.raises(sbc.SbcError, match="is being written"):
            sbc.watch(address, None, tmp_path / "out")
    assert SECRET not in caplog.text
