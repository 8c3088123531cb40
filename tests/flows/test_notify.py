"""`score --notify`: each event arrives at least once, and the URL shows nowhere."""

import base64
import io
import logging
import shutil
import time

import dask.config
import numpy as np
import pytest
from PIL import Image

import dask_sbc as sbc
from dask_sbc.flows import notify
from dask_sbc.flows.receivers import receivers_of
from dask_sbc.store.folder import Folder
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from tests.support import inspected, stores
from tests.support.inspected import run
from tests.support.processes import Cluster, free_port, wait_until
from tests.support.receiver import SECRET, Receiver
from tests.support.servers import mqtt_broker


@pytest.fixture(scope="module")
def reference(tmp_path_factory, session_client):
    with session_client.as_current():
        return inspected.fit_parts(tmp_path_factory.mktemp("parts")).url


@pytest.fixture
def words(reference, tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notify, "_FIRST_PAUSE_SECONDS", 0.01)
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
    assert list(receiver.taken[0]) == [*header, "text"] and receiver.taken[0]["start_time"] is None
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


@pytest.mark.parametrize("per_folder", [False, True])
def test_what_waits_goes_out_even_if_no_source_is_left(words, reference, per_folder):
    receiver, results = Receiver(free_port()), "out/new" if per_folder else "out"
    if per_folder:
        shutil.copytree(reference, "references/new")
        shutil.copytree("new", "cameras/new")
        words = "score", "cameras", "--reference", "references", "-o", "out", "--per-folder"
    assert run(*words, "--notify", receiver.url)[0] == 1
    shutil.rmtree("cameras/new" if per_folder else "new")
    waiting = sbc.open_results(results).undelivered
    with receiver:
        assert run(*words, "--notify", receiver.url)[0] == 2
    assert sorted(receiver.ids) == waiting != [] and not sbc.open_results(results).undelivered


@pytest.mark.parametrize("is_addressed", [True, False])
def test_without_a_source_what_waits_goes_to_other_receivers_only_if_it_has_none(words, is_addressed):
    assert run(*words, "--notify", Receiver(free_port()).url)[0] == 1
    with writing(Folder.at("out"), ResultsManifest()) as writer:
        if not is_addressed:  # as in format 2
            manifest = writer.manifest
            manifest.outbox, manifest.receivers = {mark.split()[0]: one for mark, one in manifest.outbox.items()}, []
            manifest.announced.update(
                {name: [m.split()[0] for m in marks] for name, marks in manifest.announced.items()}
            )
        writer.commit()
    shutil.rmtree("new")
    with Receiver() as receiver:
        run(*words, "--notify", receiver.url)
    assert sorted(receiver.ids) == ([] if is_addressed else sorted(listed()))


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


def test_a_busy_receiver_is_waited_for_and_gets_all_in_order(words):
    times = []

    def two_a_second(message):
        if is_taken := sum(time.monotonic() - one < 1 for one in times) < 2:
            times.append(time.monotonic())
        return 200 if is_taken else 429

    with Receiver() as receiver:
        receiver.answer, receiver.headers = two_a_second, {"Retry-After": "1"}
        assert run(*words, "--notify", receiver.url)[0] == 0
        assert receiver.ids == listed() and len(receiver.requests) < 2 * len(listed())
        receiver.answer, receiver.headers = lambda message: 503, {"Retry-After": "3600"}
        assert run(*words, "--notify", receiver.url + "2")[0] == 1 and len(receiver.requests) < 2 * len(listed())
        receiver.answer, receiver.taken = lambda message: 200, []
        assert run(*words, "--notify", receiver.url + "2")[0] == 0 and receiver.ids == listed()


def test_a_receiver_that_answers_late_gets_each_event_once_in_a_run_and_is_heard_in_the_end(words):
    got = []
    with Receiver() as receiver, dask.config.set({"sbc.notify-timeout": 0.2}):
        receiver.answer = lambda message: got.append(message["id"]) or time.sleep(0.25) or 200
        status, _, lines = run(*words, "--notify", receiver.url)
        assert status == 1 and "in time" in lines[-1] and got == listed()
        assert any(run(*words, "--notify", receiver.url)[0] == 0 for _ in range(4))


def test_each_receiver_has_its_own_record(words):
    with Receiver() as first, Receiver() as mistyped:
        second = Receiver(free_port())
        assert run(*words, "--notify", first.url, "--notify", mistyped.url)[0] == 0
        status, _, lines = run(*words, "--notify", first.url, "--notify", second.url)
        assert status == 1 and "receiver 2 cannot be reached" in lines[-1]
        with second:
            assert run(*words, "--notify", second.url, "--notify", first.url)[0] == 0
    assert first.ids == second.ids == mistyped.ids == listed()


def test_people_get_a_sentence_with_the_still_and_a_burst_as_one_digest(words, tmp_path, caplog):
    with Receiver() as receiver, caplog.at_level(logging.DEBUG):
        address = f"json://127.0.0.1:{receiver.port}/{SECRET}"
        assert run(*words, "--notify", address)[0] == 0
        inspected.write_parts(tmp_path / "new", ["@everyone *<!here>* 20260301-220500"])
        assert run(*words, "--notify", address, "--name-time", "%Y%m%d-%H%M%S", "--time-zone", "Asia/Tokyo")[0] == 0
        assert run("test-message", "--notify", address)[0] == 0
    burst, single, test = receiver.taken
    assert burst["message"].startswith("5 events:") and sum(one in burst["message"] for one in listed()) == 5
    assert "Sun 1 Mar at 22:05:00 JST: it looks unlike" in single["message"] and not set("@*<") & set(single["message"])
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(single["attachments"][0]["base64"]))), int)
    assert picture.shape == (48, 64, 3) and test["attachments"] and SECRET not in caplog.text
    assert run("test-message", "--notify", address)[0] == 2


def test_mqtt(words, tmp_path):
    with mqtt_broker(tmp_path) as (port, texts):
        assert run(*words, "--notify", f"mqtt://127.0.0.1:{port}/cameras/alarms?qos=1")[0] == 0
        assert all(one in wait_until(lambda: texts)[0] for one in listed())


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://hooks.slack.com/services/T0000/B0000/XXXX", "Slack"),
        (f"https://discord.com/api/webhooks/{'1' * 18}/{'a' * 64}", "Discord"),
        ("https://ntfy.sh/alarms", "ntfy"),
        ("tgram://123456789:abcdefg_hijklmnop/4711", "Telegram"),
        ("mailto://guard:secret@127.0.0.1?to=guard@example.org&from=gate@example.org", "Mail"),
        ("hassio://127.0.0.1/token", "Assistant"),
    ],
)
def test_the_addresses_of_services_are_theirs(url, service):
    (receiver,) = receivers_of(url)
    assert receiver.is_for_people and service in receiver.name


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
    "url", ["127.0.0.1/{}", "ftq://127.0.0.1/{}", "http:///{}", "http://127.0.0.1:{}", "http://[{}"]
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
