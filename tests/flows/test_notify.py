"""`score --notify`: each event arrives at least once, and the URL shows nowhere."""

import base64
import logging
import shutil
import threading
import traceback

import dask.config
import pytest

import dask_sbc as sbc
from dask_sbc.flows import notify
from tests.support import inspected, stores
from tests.support.inspected import run
from tests.support.processes import Cluster, free_port
from tests.support.receiver import SECRET, Receiver


@pytest.fixture(scope="module")
def reference(tmp_path_factory, session_client):
    with session_client.as_current():
        return inspected.fit_parts(tmp_path_factory.mktemp("parts")).url


@pytest.fixture
def words(reference, tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notify._RETRIES, "backoff_factor", 0)
    inspected.write_parts(tmp_path / "new", "abcde")
    return "score", tmp_path / "new", "--reference", reference, "-o", tmp_path / "out"


def listed():
    ids = sbc.open_results("out").events.id.tolist()
    assert len(ids) >= 5
    return ids


def test_each_event_arrives_once_with_its_columns(words, tmp_path, monkeypatch):
    with Receiver() as receiver:
        assert run(*words, "--notify", receiver.url)[0] == 0
        assert stores.last_run(tmp_path / "out")["events_delivered"] == len(listed())
        monkeypatch.setenv("SBC_NOTIFY", receiver.url)
        assert run(*words)[0] == run(*words, "--again")[0] == run(*words, "--root", tmp_path)[0] == 0
        assert sorted(receiver.ids) == sorted(listed())
        inspected.write_parts(tmp_path / "new", "f")
        assert run(*words, "--root", tmp_path)[0] == 0
    assert sorted(receiver.ids) == sorted(listed()) and receiver.taken[-1]["item"] == "new/f.png"
    header = (tmp_path / "out/events.csv").read_text().splitlines()[0].split(",")
    assert list(receiver.taken[0]) == header and receiver.taken[0]["start_time"] is None
    path, headers = receiver.requests[0]
    assert path == f"/{SECRET}?key={SECRET}" and headers["Idempotency-Key"] == receiver.ids[0]
    assert base64.b64decode(headers["Authorization"].split()[1]) == f"user:{SECRET}".encode()


def test_what_a_dead_receiver_missed_goes_out_later_even_if_forgotten(words, tmp_path, caplog):
    receiver = Receiver(free_port())
    with caplog.at_level(logging.DEBUG, "urllib3"):
        status, _, lines = run(*words, "--notify", receiver.url)
    ids, record = listed(), stores.last_run(tmp_path / "out")
    assert status == 1 and "not delivered" in lines[-1] and "cannot be reached" in lines[-1]
    assert (record["outcome"], record["events_undelivered"], record["items_done"]) == ("not delivered", len(ids), 5)
    assert sbc.open_results("out").undelivered == sorted(ids)
    assert SECRET not in caplog.text
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    sbc.forget("out", "a.png")
    with receiver:
        assert run(*words, "--notify", receiver.url)[0] == 0
    assert sorted(receiver.ids) == sorted(ids) and stores.last_run(tmp_path / "out")["outcome"] == "done"


def test_an_event_that_is_accepted_while_it_waits_is_not_sent(words, reference):
    words = *words[:3], shutil.copytree(reference, "ref"), *words[4:]
    receiver = Receiver(free_port())
    assert run(*words, "--notify", receiver.url)[0] == 1
    accepted, *others = listed()
    sbc.accept("out", accepted, reference="ref")
    with receiver:
        assert run(*words, "--only-new", "--notify", receiver.url)[0] == 0
    assert sorted(receiver.ids) == sorted(others)


def test_events_that_are_always_refused_hold_up_no_others(words):
    with Receiver() as receiver:
        receiver.answer = lambda message: 400 if message["item"] < "d" else 200
        for _ in range(len(sbc.score(*words[1::2]).events)):
            status, _, lines = run(*words, "--notify", receiver.url)
    assert status == 1 and "status 400" in lines[-1]
    assert {message["item"] for message in receiver.taken} == {"d.png", "e.png"}


def test_a_passing_fault_is_retried_and_silence_is_given_up():
    statuses, released = iter([503, 200]), threading.Event()
    with Receiver() as receiver:
        receiver.answer = lambda message: next(statuses)
        notify.Webhook(receiver.url).post("key", {"id": "key"})
        assert receiver.ids == ["key"]
        receiver.answer = lambda message: released.wait(60) and None
        with dask.config.set({"sbc.notify-timeout": 0.05}), pytest.raises(sbc.SbcError, match="in time") as raised:
            notify.Webhook(receiver.url).post("key", {})
        released.set()
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_kill_in_the_middle_of_delivering_loses_nothing(words, tmp_path):
    with Receiver() as receiver:
        with Cluster(tmp_path / "cluster", {}) as cluster:
            receiver.answer = lambda message: 200 if len(receiver.taken) < 2 else process.kill()
            process = cluster.command(*words, "--notify", receiver.url)
            process.wait()
        assert len(receiver.taken) == 2
        receiver.answer = lambda message: 200
        assert run(*words, "--notify", receiver.url)[0] == 0
    assert set(receiver.ids) == set(listed())


@pytest.mark.parametrize(
    "url", ["127.0.0.1/{}", "ftp://127.0.0.1/{}", "http:///{}", "http://127.0.0.1:{}", "http://[{}"]
)
def test_a_malformed_url_is_one_line_that_does_not_repeat_it(words, tmp_path, url):
    status, _, (line,) = run(*words, "--notify", url.format(SECRET))
    assert status == 2 and "--notify" in line and SECRET not in line and not (tmp_path / "out").exists()


@pytest.mark.parametrize("notifies", [False, True])
def test_events_of_a_mistyped_threshold_are_not_sent_once_it_is_corrected(words, tmp_path, notifies):
    inspected.write_parts(tmp_path / "new/good", "xy", flawed=False)
    receiver = Receiver(free_port())
    assert run(*words, "--threshold", 0.01, "--notify", receiver.url)[0] == 1
    assert "good/x.png" in set(sbc.open_results("out").events.item)
    with receiver:
        assert run(*words, "--reset", *["--notify", receiver.url] * notifies)[0] == 0
        assert run(*words, "--notify", receiver.url)[0] == 0
    assert sorted(receiver.ids) == sorted(listed()) and not any("good" in one["item"] for one in receiver.taken)


def test_an_event_that_a_higher_threshold_hid_for_a_while_is_not_sent_again(words):
    with Receiver() as receiver:
        lower = 0.9 * sbc.score(*words[1::2], notify=receiver.url).summary.score.min()
        sent = sorted(receiver.ids)
        assert sbc.score(*words[1::2], threshold=1e9).events.empty
        sbc.score(*words[1::2], threshold=lower, notify=receiver.url)
    assert sorted(receiver.ids) == sent == sorted(listed())
