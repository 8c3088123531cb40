"""A run's record, log lines, dashboard page and metrics, and what is asked of workers."""

import json
import logging
import time
from pathlib import Path
from urllib.request import urlopen

import dask.config
import numpy as np
import pytest
from distributed import Client, LocalCluster
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import dask_sbc as sbc
from dask_sbc import SbcError
from dask_sbc.cluster import run as run_module
from dask_sbc.cluster.connect import connect
from dask_sbc.cluster.metrics import TOPIC, Metrics
from dask_sbc.cluster.run import Run, running
from dask_sbc.flows.masks.ingest import ingest_masks
from dask_sbc.flows.mixture.models import fit_shapes
from dask_sbc.store.folder import Folder
from dask_sbc.store.shapes import MixtureOptions
from tests.support import synthetic
from tests.support.browser import (
    browser,  # noqa: F401
    page,  # noqa: F401
)
from tests.support.naive_mixture import planted

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}


def records(folder):
    return sorted((json.loads(path.read_text()) for path in Path(folder, "runs").iterdir()), key=lambda r: r["started"])


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


def metrics(client, command):
    with urlopen(client.dashboard_link.replace("/status", "/metrics")) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples if sample.labels.get("command") == command)
    return {sample.labels.get("outcome", sample.name): sample.value for sample in samples}


def test_each_run_leaves_a_record_on_a_scheduler_without_our_page(client, tmp_path):
    np.save(tmp_path / "a.npy", planted(100, noise=0.2)[0])
    (tmp_path / "b.npy").write_text("No array.")
    ingest_masks([tmp_path / "a.npy", tmp_path / "b.npy"], tmp_path / "masks", threshold=0.5)
    [record] = records(tmp_path / "masks")
    assert (record["outcome"], record["items_done"], record["items_failed"]) == ("items failed", 1, 1)
    assert "b.npy" in record["latest_failures"][0] and record["settings"]["rules"]["threshold"] == 0.5
    assert record["started"] < record["ended"] and "Reading masks" in record["stage_seconds"]
    for _ in range(2):
        fitted = fit_shapes(tmp_path / "masks", tmp_path / "model", MixtureOptions(2, "variance", 1, 50, 1e-3, 0))
    first, second = records(tmp_path / "model")
    assert (first["outcome"], first["likelihood"]) == ("done", fitted.history[-1])
    assert (second["outcome"], second["items_skipped"], second["settings"]) == ("nothing to do", 100, first["settings"])


@pytest.mark.parametrize(
    ("error", "outcome", "message"),
    [
        (KeyboardInterrupt(), "interrupted", None),
        (SbcError("s3://me:hunter2@bucket/a: is damaged"), "error", "s3://bucket/a: is damaged"),
        (RuntimeError("hunter2"), "error", "RuntimeError"),
    ],
)
def test_a_run_that_ends_badly_is_recorded_without_credentials(client, tmp_path, error, outcome, message):
    settings = {"from": "s3://bucket/a?Signature=hunter2", "deep": {"secret_key": "hunter2"}, "size": np.int64(3)}
    with pytest.raises(type(error)), running("score", output=Folder.at(tmp_path), settings=settings) as run:
        assert records(tmp_path)[0]["outcome"] == "running"  # what kill -9 would leave
        run.flag("caf\udce9.png", np.float32(2.5))
        raise error
    [record] = records(tmp_path)
    assert (record["outcome"], record["error"], record["settings"]["size"]) == (outcome, message, 3)
    assert record["latest_flagged"] == [["caf\\udce9.png", 2.5]]
    published = client.get_events(TOPIC)[-1][1]
    assert published["outcome"] == outcome and "hunter2" not in f"{record} {published}"


def test_a_record_that_cannot_be_written_costs_only_a_warning(client, tmp_path, caplog):
    (tmp_path / "runs").touch()
    with running("score", output=Folder.at(tmp_path)) as run:
        pass
    assert run.metrics.outcome == "done" and "record is not up to date" in caplog.text


def test_metrics_are_published_at_an_interval_and_not_for_each_step(client, monkeypatch):
    monkeypatch.setattr(run_module, "_PUBLISH_SECONDS", 3600)
    with running("score") as run:
        run.begin("Composing", 500)
        for _ in range(500):
            run.advance()
    events = [event for _, event in client.get_events(TOPIC) if event["id"] == run.metrics.id]
    assert len(events) == 2 and events[-1]["progress"] == 1


def test_without_a_terminal_there_are_log_lines(client, monkeypatch, caplog):
    monkeypatch.setattr(run_module, "_PUBLISH_SECONDS", 0.01)
    monkeypatch.setattr(run_module, "_LOG_SECONDS", 0.05)
    with caplog.at_level(logging.INFO, "dask_sbc"), running("score") as run:
        run.begin("Composing", 4)
        run.metrics.items_done, run.metrics.frames = 1, 100
        run.advance()
        until(lambda: "Composing: 25%, 1 done, " in caplog.text)
    assert " frames/s, 0:" in caplog.messages[-1] and caplog.messages[-1].endswith(" left")


def test_rates_follow_from_the_counters(monkeypatch):
    metrics = Metrics("score", started=0, stage_started=60, done=1, total=4, frames=500)
    with monkeypatch.context() as patch:
        patch.setattr("dask_sbc.cluster.metrics.time", type("Clock", (), {"time": lambda: 100}))
        now = metrics.snapshot()
    assert (now["frames_per_second"], now["seconds_left"]) == (5, 120)


def test_a_task_that_cannot_fit_is_refused_with_both_numbers(client):
    with running("score") as run:
        run.require_memory("a tile", 2**60)  # these workers have no limit
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, memory_limit=2**33, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as limited,
        limited.as_current(),
        running("score") as run,
    ):
        run.require_memory("a tile", 2**32)
        with pytest.raises(SbcError, match=r"a tile: needs 5\.00 GiB .* has 4\.00 GiB"):
            run.require_memory("a tile", 5 * 2**30)


def test_a_run_waits_for_the_first_worker(caplog):
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as empty,
        empty.as_current(),
        caplog.at_level(logging.INFO, "dask_sbc"),
    ):
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=10_000)
        with running("score"):
            assert len(empty.nthreads()) == 1
    assert "No worker has joined" in caplog.text


def test_the_page_and_the_metrics_follow_a_run(page, monkeypatch):  # noqa: F811
    """This also guards what we use of distributed's internals: its routes, navigation, template and registry."""
    monkeypatch.setattr(run_module, "_PUBLISH_SECONDS", 0.05)
    name = "<img src=x onerror=alert(1)>&amp;.mp4"
    with connect() as local:
        page.goto(local.dashboard_link.replace("/status", "/groups"))
        page.get_by_role("link", name="Composition").click()
        expect(page.locator("main")).to_contain_text("No dask-sbc command has run")
        with running("score") as run:
            run.begin("Composing", 8)
            run.metrics.items_done, run.metrics.frames = 1234, 500
            run.flag(name, 7.5)
            run.fail(f"{name}: is damaged")
            run.advance(2)
            for shown in "Composing 25%", "Items done1,234", "Failed1", "Frames per second", "Time left", f"7.50{name}":
                expect(page.locator("main")).to_contain_text(shown, timeout=30_000)
            assert page.locator("main img").count() == 0
            now = metrics(local, "score")
            assert (now["sbc_items_done"], now["sbc_items_failed"], now["sbc_items_flagged"]) == (1234, 1, 1)
            assert now["running"] == 1 and now["sbc_frames_per_second"] > 0 and now["sbc_remaining_seconds"] > 0
        assert metrics(local, "score")["items failed"] == 1
        with Client(local.scheduler.address, set_as_default=False) as doomed:
            sent = Metrics("shapes fit", done=3, total=9, likelihoods=(-30.0, -20.0, -17.5))
            doomed.log_event(TOPIC, sent.snapshot() | {"client": doomed.id})
        expect(page.locator(".outcome").first).to_have_text("lost", timeout=30_000)
        assert page.locator("polyline").get_attribute("points") == "0.0,100.0 50.0,20.0 100.0,0.0"
        assert metrics(local, "shapes fit")["sbc_em_log_likelihood"] == -17.5
    expect(page.get_by_role("alert")).to_be_visible(timeout=30_000)


def test_the_page_says_when_it_waits_or_is_stale(page, monkeypatch):  # noqa: F811
    monkeypatch.setattr(run_module, "_PUBLISH_SECONDS", 0.05)
    with (
        dask.config.set({"distributed.scheduler.preload": ["dask_sbc.cluster.dashboard"]}),
        LocalCluster(n_workers=0, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as empty,
    ):
        sent = Metrics("score", stage="Composing", total=4)
        empty.log_event(TOPIC, sent.snapshot() | {"client": empty.id})
        page.goto(f"http://127.0.0.1:{cluster.scheduler.http_server.port}/composition")
        main, alert = page.locator("main"), page.get_by_role("alert")
        expect(main).to_contain_text("Waiting for a worker")
        page.evaluate("getSelection().selectAllChildren(document.querySelector('.about'))")
        sent.done = 1
        empty.log_event(TOPIC, sent.snapshot() | {"client": empty.id})
        expect(alert).to_contain_text("paused while text is selected", timeout=30_000)
        expect(main).to_contain_text("Composing 0%")
        page.evaluate("getSelection().empty()")
        expect(main).to_contain_text("Composing 25%", timeout=30_000)
        expect(alert).to_be_hidden()
        cluster.scheduler.plugins["sbc-board"].runs[0]["heard"] -= 60
        expect(main).to_contain_text("has been silent for 0:01:", timeout=30_000)
        unanswered = []
        page.route("**/composition/runs", lambda route: unanswered.append(route))
        expect(alert).to_contain_text("does not answer", timeout=30_000)
        for route in unanswered:
            route.abort()


def test_the_curve_is_the_kept_models_and_progress_ends_at_1(client, tmp_path):
    np.save(tmp_path / "a.npy", planted(100, noise=0.3)[0])
    ingest_masks([tmp_path / "a.npy"], tmp_path / "masks", threshold=0.5)
    for seed in range(3):
        fitted = fit_shapes(tmp_path / "masks", tmp_path / f"{seed}", MixtureOptions(5, "variance", 3, 50, 1e-2, seed))
        last = client.get_events(TOPIC)[-1][1]
        assert list(last["likelihoods"]) == fitted.history
        assert (last["likelihood"], last["progress"]) == (fitted.history[-1], 1)


def test_progress_moves_within_an_item_and_queries_count_as_they_finish(client, tmp_path, monkeypatch):
    clips = {name: synthetic.clip(seed, frames=200) for seed, name in enumerate("ab")}
    reference = sbc.fit({"a": clips["a"][:32]}, tmp_path / "ref")
    seen, close, advance = [], Run.untrack, Run.advance

    def closing(run, reporter):
        until(lambda: run.metrics.underway > 0.999)
        seen.append((run.metrics.done, run.metrics.snapshot()["progress"]))
        close(run, reporter)

    monkeypatch.setattr(run_module, "_PUBLISH_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "untrack", closing)
        sbc.score({"b": clips["b"]}, reference, tmp_path / "results")
    assert seen == [(0, pytest.approx(1))]

    def advancing(run, *arguments):
        advance(run, *arguments)
        seen.append(run.metrics.items_done)

    monkeypatch.setattr(Run, "advance", advancing)
    for search in sbc.rank, sbc.reuse:
        seen.clear()
        search({name: clip[:32] for name, clip in clips.items()}, reference)
        assert 1 in seen and client.get_events(TOPIC)[-1][1]["items_done"] == 2


def test_the_page_follows_the_dashboards_prefix():
    with (
        dask.config.set({"distributed.scheduler.preload": ["dask_sbc.cluster.dashboard"] * 2}),
        LocalCluster(n_workers=0, scheduler_kwargs={"http_prefix": "/dask"}, **LOOPBACK) as cluster,
        urlopen(f"http://127.0.0.1:{cluster.scheduler.http_server.port}/dask/composition") as response,
    ):
        assert response.read().count(b'href="composition"') == 1
