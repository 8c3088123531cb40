"""The report of `score`, as a browser shows it."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.report import results as report
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest, write_manifest
from dask_sbc.store.results_manifest import ResultsManifest
from tests.support import browser as chromium
from tests.support import synthetic

browser, page = chromium.browser, chromium.page

MARKUP = "=<img src=x onerror=\"document.title='run'\"><!--<script>&amp;#%.png"


def show(page, results, name=None):
    page.goto((results / "report.html").as_uri())
    if name:
        page.locator(".row", has_text=name).first.click()
    page.locator("h2", has_text=name).wait_for()
    return page.locator("main").inner_text()


def edit(results, name, **changes):
    manifest = read_manifest(Folder.at(results), ResultsManifest)
    manifest.scored[name] = msgspec.structs.replace(manifest.scored[name], **changes)
    write_manifest(Folder.at(results), manifest)


def assets(results):
    return {path.name: path.stat().st_mtime_ns for path in (results / "report").iterdir() if path.suffix != ".json"}


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    """Scored pictures: a normal one, its mirror image, one with a flaw, and a broken file."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for seed in range(6):
        synthetic.write_image(folder / f"normal/{seed}.png", synthetic.noisy(rng, synthetic.image(seed // 2), 2))
    flawed = synthetic.noisy(rng, synthetic.image(1), 2)
    flawed[16:32, 24:40] = rng.integers(0, 2, (16, 16, 3)) * 255
    synthetic.write_image(folder / "new/flawed.png", flawed)
    synthetic.write_image(folder / "new/mirror.png", synthetic.image(2)[:, ::-1])
    synthetic.write_image(folder / "new" / MARKUP, synthetic.image(0))
    (folder / "new/<b>broken.png").write_text("No picture.")
    with session_client.as_current():
        sbc.score(folder / "new", sbc.fit(folder / "normal", folder / "ref", mirror=True), folder / "results")
    shutil.copytree(folder, copy := tmp_path_factory.mktemp("untouched"), dirs_exist_ok=True)
    return folder, copy


@pytest.fixture
def results(material, client):
    """Results name their sources by path, so each test gets the same folder, restored."""
    folder, copy = material
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)
    return folder / "results"


def test_items_are_listed_searched_and_filtered(results, page):
    outcome = CliRunner().invoke(main, ["report", str(results)])
    assert (outcome.exit_code, outcome.stdout) == (0, f"{results}/report.html\n")
    text = show(page, results)
    assert "Flagged." in text and "Finding 1" in text and not re.search("Cannot|footage|[Ee]vent", text)
    assert "3 items · 1 above the threshold" in page.locator("#summary").inner_text()
    names = page.locator(".row > span:first-child")
    by_score = sbc.open_results(results).summary.sort_values("score", ascending=False)["item"]
    assert names.all_inner_texts() == list(by_score)
    page.get_by_role("button", name="Flagged 1").click()
    assert names.all_inner_texts() == ["flawed.png"]
    page.get_by_role("button", name="All 4").click()
    page.fill("#search", "MIRR")
    assert names.all_inner_texts() == ["mirror.png"]
    page.fill("#search", "")
    assert "scored: is not an image" in show(page, results, "broken")
    assert str(results.parent) not in page.locator("nav").inner_text()


def test_an_event_stands_beside_the_closest_normal_picture(results, page):
    sbc.write_report(results, top=1)
    show(page, results)
    own, closest = page.locator(".compared figcaption").all_inner_texts()[1:3]
    place = own.splitlines()[1]
    assert closest in {f"Closest good picture\n{name}.png, {place}" for name in (2, 3)}
    page.wait_for_function("document.images.length >= 5 && [...document.images].every(i => i.naturalWidth === 64)")


def test_mirrored_pieces_rebuild_the_query_and_lead_to_their_source(results, page):
    sbc.write_report(results)
    show(page, results, "mirror.png")
    rebuilt = Image.open(results / page.locator(".rebuilt img").first.get_attribute("src"))
    assert np.median(np.abs(np.asarray(rebuilt, int) - synthetic.image(2)[:, ::-1])) < 8
    page.locator("canvas").click()
    caption = page.locator(".source").inner_text()
    assert ("4.png" in caption or "5.png" in caption) and "mirrored" in caption


def test_a_click_names_the_piece_under_it(results, page):
    sbc.write_report(results, top=1)
    show(page, results)
    result, canvas = sbc.open_results(results)["flawed.png"], page.locator("canvas").first
    labels, side = np.asarray(result.pieces[0]), canvas.bounding_box()["width"] / 16
    for region in result.regions().head(3).itertuples():
        y, x = np.argwhere(labels == region.piece)[0]
        canvas.click(position={"x": (x + 0.5) * side, "y": (y + 0.5) * side})
        place = f"x {region.reference_x0}–{region.reference_x1}, y {region.reference_y0}–{region.reference_y1}"
        assert f"{region.reference}, {place}" in page.locator(".source").first.inner_text()


def test_markup_in_names_stays_text(results, page):
    sbc.write_report(results)
    show(page, results, "onerror")
    page.reload()
    assert page.locator("h2").inner_text() == MARKUP
    assert page.title() == "results · dask-sbc"
    assert page.locator("img[onerror], .row > span b").count() == 0


@pytest.mark.parametrize(
    ("gone", "said", "pictures"),
    [
        ("new", "flawed.png: has gone", 3),
        ("normal", "Cannot show a source of pieces", 3),
        ("ref", "Source of the nearest piece", 5),
    ],
)
def test_it_says_what_has_gone_and_shows_it_once_it_is_back(results, page, gone, said, pictures):
    (results.parent / gone).rename(results.parent / "away")
    sbc.write_report(results, top=1)
    assert said in show(page, results)
    assert page.locator(".card").first.locator("img").count() == pictures
    (results.parent / "away").rename(results.parent / gone)
    sbc.write_report(results, top=1)
    assert "Cannot" not in show(page, results)


def test_a_changed_source_is_not_shown_and_a_touched_one_is(results, page):
    synthetic.write_image(results.parent / "new/flawed.png", synthetic.image(9))
    os.utime(results.parent / "new/mirror.png", (1, 1))
    sbc.write_report(results)
    assert "flawed.png: has changed since" in show(page, results)
    assert page.locator(".compared").first.locator(".missing").count() == 2
    assert "Cannot" not in show(page, results, "mirror.png")


def test_pictures_are_kept_mended_and_cleared_away(results, page):
    sbc.write_report(results)
    before = assets(results)
    (results.parent / "new/flawed.png").rename(results.parent / "away")
    sbc.write_report(results)
    assert assets(results) == before
    assert "has gone. Its pictures were made before that" in show(page, results)
    (results.parent / "away").rename(results.parent / "new/flawed.png")
    next((results / "report").glob("*.jpg")).unlink()
    sbc.write_report(results)
    assert assets(results).keys() == before.keys()
    sbc.write_report(results, top=0)
    assert not assets(results)
    assert "Without --top" in show(page, results)


def pictures(page):
    page.wait_for_function("[...document.images].every(image => image.naturalWidth)")
    return {image.get_attribute("src") for image in page.locator("main img").all()}


@pytest.mark.parametrize("is_released", [False, True])
def test_pictures_that_cannot_be_made_again_are_never_dropped(results, page, is_released):
    sbc.write_report(results)
    show(page, results, "flawed.png")
    before = pictures(page)
    if is_released:  # whose list of views does not say what they show
        marker = next(path for path in (results / "report").glob("*.json") if "subject" in path.read_text())
        marker.write_text(re.sub(r',"subject":"\w+"', "", marker.read_text()))
    for gone in "new", "normal", "ref":
        shutil.rmtree(results.parent / gone)
    for threshold, changes, top in (7.0, {}, None), (8.0, {}, 0), (9.0, {"events": []}, 0), (9.0, {}, None):
        for name in "mirror.png", MARKUP:  # which moves the colour scale
            edit(results, name, threshold=threshold)
        edit(results, "flawed.png", **changes)
        sbc.write_report(results, top=top)
        assert "in the colours of an earlier report" in show(page, results, "flawed.png")
        assert pictures(page) >= before


def test_an_item_keeps_its_pictures_under_a_new_name(results):
    sbc.write_report(results)
    pictures = {name for name in assets(results) if name.endswith(".jpg")}
    renamed = (results.parent / "new/flawed.png").rename(results.parent / "new/renamed.png")
    sbc.score(results.parent / "new", results.parent / "ref", results)
    renamed.unlink()
    sbc.write_report(results)
    assert pictures <= assets(results).keys()


def test_a_replaced_source_does_not_inherit_pictures(results, page):
    sbc.write_report(results)
    synthetic.write_image(results.parent / "new/flawed.png", synthetic.image(9))
    sbc.score(results.parent / "new", results.parent / "ref", results)
    (results.parent / "new/flawed.png").unlink()
    sbc.write_report(results)
    text = show(page, results, "flawed.png")
    assert "No picture" in text and "earlier report" not in text and "made before" not in text
    page.get_by_role("button", name="New 1").click()
    expect(page.locator(".row")).to_contain_text(["flawed.png"])


def test_every_flagged_item_has_pictures_by_default(results, page, monkeypatch):
    monkeypatch.setattr(report, "_DEFAULT_TOP", 1)
    edit(results, "mirror.png", threshold=-1.0)
    sbc.write_report(results)
    for name in "flawed.png", "mirror.png":
        assert "Closest good picture" in show(page, results, name)
    assert "use --top 3" in show(page, results, "onerror")


def test_addresses_back_and_next(results, page):
    sbc.write_report(results, top=0)
    url, title = (results / "report.html").as_uri(), page.locator("h2")
    for name in "flawed", "100%":
        page.goto(f"{url}#{name}")
        expect(page.locator("main")).to_contain_text(f"nothing named “{name}”")
    page.goto(f"{url}#flawed%2Epng")
    expect(title).to_have_text("flawed.png")
    expect(page.get_by_role("button", name="Previous")).to_be_disabled()
    page.get_by_role("button", name="Next").click()
    expect(title).to_have_text(page.locator(".row > span:first-child").nth(1).inner_text())
    page.go_back()
    expect(title).to_have_text("flawed.png")


def test_a_picture_that_stands_out_in_the_reference_is_shown_even_after_its_removal(results, page):
    manifest = read_manifest(Folder.at(results), ResultsManifest)
    [(key, scoring)] = manifest.scorings.items()
    manifest.scorings[key] = msgspec.structs.replace(scoring, outliers=[("4.png", 321.0, None, None)])
    write_manifest(Folder.at(results), manifest)
    for _ in range(2):
        sbc.write_report(results, top=1)
        assert "scores 321.0 bits" in show(page, results, "reference: 4.png")
        [picture] = pictures(page)
        assert np.median(np.abs(np.asarray(Image.open(results / picture), int) - synthetic.image(2))) < 8
        (results.parent / "normal/4.png").unlink(missing_ok=True)
    page.get_by_role("button", name="Reference outliers 1").click()
    expect(page.locator(".row")).to_have_count(1)


def test_a_page_without_its_folder_says_so(results, page):
    sbc.write_report(results, top=1)
    shutil.rmtree(results / "report")
    assert "keep the folder report beside this page" in show(page, results)


def test_flicker_and_damage_leave_the_rest(results, page):
    edit(results, "flawed.png", events=[])
    slot = read_manifest(Folder.at(results), ResultsManifest).scored["mirror.png"].packed
    edit(
        results,
        "mirror.png",
        packed=msgspec.structs.replace(slot, pack=msgspec.structs.replace(slot.pack, key="0" * 24)),
    )
    sbc.write_report(results)
    text = show(page, results)
    assert "Too little of it" in text and "The peak" in text and "Closest good picture" in text
    assert "Cannot show the details" in show(page, results, "mirror.png")


def test_ten_thousand_items_cost_one_page_of_rows(results, page):
    manifest = read_manifest(Folder.at(results), ResultsManifest)
    model = manifest.scored["mirror.png"]
    for number in range(10_000):
        source = replace(model.item.source, name=f"many/{number}.png")
        item = msgspec.structs.replace(model.item, source=source)
        manifest.scored[source.name] = msgspec.structs.replace(model, item=item, score=0.0)
    write_manifest(Folder.at(results), manifest)
    sbc.write_report(results, top=2)
    show(page, results)
    assert len(list((results / "report").glob("*.js"))) == 2
    assert (page.locator(".row").count(), page.locator("script[src]").count()) == (200, 1)
    page.get_by_role("button", name="Show more").click()
    assert page.locator(".row").count() == 400
    page.fill("#search", "many/9999")
    assert page.locator(".row").count() == 1
    page.goto(f"{page.url}#many/5000.png")
    expect(page.locator(".row[aria-current=true]", has_text="many/5000.png")).to_be_in_viewport()


def test_an_array_composed_from_itself_shows_its_peak(tmp_path, client, page):
    cloth = synthetic.noisy(np.random.default_rng(0), np.tile(synthetic.image(0, 24, 24), (3, 4, 1)), 2)
    cloth[30:42, 40:52] = 255
    sbc.write_report(sbc.score({"cloth": cloth}, None, tmp_path))
    text = show(page, tmp_path)
    assert "no threshold" in text and "The peak" in text and "Cannot" not in text
    assert "Elsewhere in this item\ncloth" in text


def test_a_video_has_a_timeline_and_clips_that_play(tmp_path, client, page):
    rng, normal = np.random.default_rng(0), synthetic.clip(0, frames=64)
    for name in "ab":
        synthetic.write_video(tmp_path / f"normal/{name}.mkv", synthetic.noisy(rng, normal, 1), codec="ffv1")
    odd = normal[16:].copy()
    odd[20:34, 8:24, 16:32] = rng.integers(0, 2, (14, 16, 16, 1)) * 255
    synthetic.write_video(tmp_path / "odd.mkv", odd, codec="ffv1")
    scored = sbc.score(tmp_path / "odd.mkv", tmp_path / "normal", tmp_path / "results")
    sbc.write_report(scored)
    assert "Cannot" not in show(page, tmp_path / "results")
    page.locator("svg .event").first.wait_for()
    assert page.locator("svg .event").count() == len(scored["odd.mkv"].events)
    assert page.locator("svg .threshold").count() == 1
    scripts = (path.read_text() for path in (tmp_path / "results/report").glob("*.js"))
    (script,) = (script for script in scripts if '"moments"' in script)  # the reference has a view too
    moment = json.loads(script[script.index("{") : -2])["moments"][0]
    assert moment["closest"]["seconds"] - moment["seconds"] == pytest.approx(16 / 25)
    page.get_by_role("button", name="Play").first.click()
    page.wait_for_function("[0, 1, 2].every(n => document.querySelectorAll('video')[n].currentTime > 0)")


@pytest.mark.parametrize(
    ("theirs", "arguments", "cause"),
    [
        (None, ["results", "--top", "-1"], "--top must be"),
        (None, ["ref"], "a results store is needed"),
        (None, ["nowhere"], "no such file"),
        ("results/report.html", ["results"], "is not overwritten"),
        ("results/report/notes.txt", ["results"], "is not overwritten"),
    ],
)
def test_a_wrong_call_gets_one_line(results, monkeypatch, theirs, arguments, cause):
    monkeypatch.chdir(results.parent)
    if theirs:
        Path(theirs).parent.mkdir(exist_ok=True)
        Path(theirs).write_text("Mine.")
    outcome = CliRunner().invoke(main, ["report", *arguments])
    assert outcome.exit_code == 2 and cause in outcome.stderr and len(outcome.stderr.splitlines()) == 1
    assert not theirs or Path(theirs).read_text() == "Mine."
