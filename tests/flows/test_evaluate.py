"""`evaluate`, and its metrics in the report."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from sklearn.metrics import roc_auc_score

import dask_sbc as sbc
from tests.support import browser as chromium
from tests.support import inspected, synthetic
from tests.support.inspected import run

browser, page = chromium.browser, chromium.page
SUSPECT = "good/<b>#2.png"
MASK = np.zeros((48, 64), np.uint8)
MASK[inspected.FLAW] = 255


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    """One of the good parts has a flaw, and one of the cracked ones has none."""
    folder = tmp_path_factory.mktemp("parts")
    flawed = {"good/0.png": 0, "good/1.png": 0, SUSPECT: 1, "crack/0.png": 1, "crack/1.png": 1, "crack/faint.png": 0}
    for seed, (name, flaw) in enumerate(flawed.items()):
        synthetic.write_image(folder / "test" / name, inspected.part(seed, flaw))
    for name in "0", "1", "faint":
        synthetic.write_image(folder / f"truth/crack/{name}_mask.png", MASK)
    with session_client.as_current():
        reference = inspected.fit_parts(folder)
        scores = sbc.score(folder / "test", reference, folder / "results").summary.score.sort_values().tolist()
        sbc.score(folder / "test", reference, folder / "results", threshold=(scores[2] + scores[3]) / 2)
    return folder


@pytest.fixture
def results(material, tmp_path, client):
    return shutil.copytree(material / "results", tmp_path / "results")


@pytest.fixture(scope="module")
def footage(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("footage")
    with session_client.as_current():
        return sbc.score(inspected.write_clips(folder / "new"), inspected.fit_walkers(folder), folder / "results")


def test_the_command_names_the_mistakes_and_writes_the_metrics(results, tmp_path):
    for _ in range(2):
        status, text, messages = run("evaluate", results, "-o", tmp_path / "figures.json")
        assert (status, messages) == (0, [])
    assert "Missed (current): crack/faint.png\n" in text and f"False alarms (current): {SUSPECT}\n" in text
    items, summary = json.loads((tmp_path / "figures.json").read_text())["items"], sbc.open_results(results).summary
    assert items["auroc"] == pytest.approx(roc_auc_score(summary["item"].str.startswith("crack"), summary.score))
    counts = ("true_positives", "false_negatives", "false_positives", "true_negatives")
    assert [items["current"][count] for count in counts] == [2, 1, 1, 2]


@pytest.mark.parametrize("title", ["best F1", "recall 0.3", "recall 1.0"])
def test_a_printed_threshold_gives_its_table(material, results, title):
    def row(title, *options):
        lines = run("evaluate", results, *options)[1].splitlines()
        return next(line for line in lines if line.startswith(f"  {title}")).split()[-8:]

    promised = row(title, *(["--recall", title[-3:]] if "recall" in title else []))
    scoring = "score", material / "test", "--reference", material / "parts.zarr", "-o", results
    assert f" {int(promised[1]) + int(promised[3])} flagged" in run(*scoring, "--threshold", promised[0])[1]
    assert row("current") == promised


@pytest.mark.parametrize("form, white", [("crack/{}_mask.png", 255), ("{}.png", 1), ("crack/{}.jpg", 255)])
def test_pixels_are_pooled_over_all_pictures(results, tmp_path, form, white):
    for name in "0", "1", "faint":
        synthetic.write_image(tmp_path / "masks" / form.format(name), MASK // 255 * white)
    pixels, scored = sbc.evaluate(results, masks=tmp_path / "masks").pixels, sbc.open_results(results)
    truth = [(MASK > 0) & name.startswith("crack") for name in scored]
    maps = [Image.fromarray(np.asarray(one.irregularity[0])) for one in scored.values()]
    maps = [np.asarray(cells.resize((64, 48), Image.Resampling.BILINEAR)) for cells in maps]
    assert pixels.anomalous == 3 * 16 * 16
    assert pixels.auroc == pytest.approx(roc_auc_score(np.ravel(truth), np.ravel(maps)), abs=2e-4)


def test_the_masks_in_a_folder_named_like_a_picture_are_united(results, tmp_path):
    for name, masks in {"0": [MASK], "1": [MASK, np.roll(MASK, 8, axis=0)], "faint": [MASK]}.items():
        for number, mask in enumerate(masks):
            synthetic.write_image(tmp_path / f"masks/crack/{name}/{number}.png", mask)
    assert sbc.evaluate(results, masks=tmp_path / "masks").pixels.anomalous == (16 + 24 + 16) * 16


@pytest.mark.parametrize("size, pages, message", [((64, 48), 41, "has 41 pages"), ((900, 800), 1, "is 900x800")])
def test_a_mask_that_cannot_fit_is_refused_before_it_is_decoded(results, tmp_path, monkeypatch, size, pages, message):
    first, *rest = [Image.new("1", size)] * pages
    (tmp_path / "masks/crack").mkdir(parents=True)
    first.save(tmp_path / "masks/crack/0.tif", save_all=True, append_images=rest, compression="group4")
    monkeypatch.delattr(TiffImagePlugin.TiffImageFile, "_load_libtiff")
    with pytest.raises(sbc.SbcError, match=message):
        sbc.evaluate(results, masks=tmp_path / "masks")


def test_exported_masks_can_be_the_ground_truth(results, tmp_path):
    sbc.export(results, tmp_path / "flagged")
    assert sbc.evaluate(results, masks=tmp_path / "flagged").pixels.auroc > 0.9


def test_without_labels_the_masks_give_them(material, tmp_path, client):
    parts = {name: inspected.part(0, name == "flawed") for name in ("flawed", "blank mask", "no mask")}
    scored = sbc.score(parts, material / "parts.zarr", tmp_path / "results")
    assert "give --labels" in run("evaluate", scored.url)[2][0]
    synthetic.write_image(tmp_path / "masks/flawed.png", MASK)
    synthetic.write_image(tmp_path / "masks/blank mask.png", 0 * MASK)
    evaluation = sbc.evaluate(scored, masks=tmp_path / "masks")
    assert evaluation.labels == {"flawed": "anomalous", "blank mask": "good", "no mask": "good"}
    assert evaluation.items.auroc == 1


def test_what_is_left_out_is_named(results, tmp_path, caplog):
    synthetic.write_image(tmp_path / "masks/crack/0.png", MASK)
    labels = {"good/0.png": 0, "crack/0.png": 1, "crack/1.png": 1, SUSPECT: "ignore", "gone.png": 1}
    evaluation = sbc.evaluate(results, labels=labels, masks=tmp_path / "masks")
    assert (evaluation.items.normal, evaluation.items.anomalous) == (1, 2)
    assert evaluation.pixels.normal + evaluation.pixels.anomalous == 2 * MASK.size
    for words in "1 name: gone.png", "a mask: crack/1.png", "a label: crack/faint.png, good/1.png":
        assert words in caplog.text


@pytest.mark.parametrize(
    "options, message",
    [
        ("--labels strangers.csv", "no label matches an item"),
        ("--labels good.csv", "one class only"),
        ("--labels none.csv", "none.csv: cannot be read"),
        ("--masks small", "0_mask.png: is 32x24, and crack/0.png is 64x48"),
        ("--masks others", "no mask matches an item"),
        ("--recall 95", "such as 0.95"),
        ("-o good.csv", "holds no metrics"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(results, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "strangers.csv").write_text("item,label\na.png,0\nb.png,1\n")
    (tmp_path / "good.csv").write_text("item,label\ngood/0.png,0\n")
    synthetic.write_image(tmp_path / "small/crack/0_mask.png", MASK[::2, ::2])
    synthetic.write_image(tmp_path / "others/a.png", MASK)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    status, _, (line,) = run("evaluate", results, *options.split())
    assert status == 2 and message in line
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "table",
    [
        "clip,start_frame,end_frame\ncalm.mp4,,\nintruder.mp4,40,50\nintruder.mp4,48,64\n",
        "clip,label,start_seconds,end_seconds\ncalm.mp4,good,,\nintruder.mp4,intrusion,1.6,2.6\n",
    ],
)
def test_spans_give_metrics_over_frames(footage, tmp_path, table):
    (tmp_path / "labels.csv").write_text(table)
    evaluation = sbc.evaluate(footage, labels=tmp_path / "labels.csv")
    truth = np.isin(np.arange(200), 100 + np.arange(*inspected.INTRUSION))
    scores = np.concatenate([result.frame_scores for result in footage.values()])
    assert (evaluation.items.auroc, evaluation.frames.anomalous) == (1, 25)
    assert evaluation.frames.auroc == pytest.approx(roc_auc_score(truth, scores))
    assert evaluation.frames.current.false_positives == (scores[~truth] > footage["calm.mp4"].threshold).sum()


def test_frames_are_left_out_and_named_by_their_own_numbers(footage, caplog):
    frames = np.zeros(100, int)
    frames[:3], frames[5:8], frames[30:], frames[45:60] = -1, 1, -1, 1
    evaluation = sbc.evaluate(footage, labels={"intruder": frames})
    assert evaluation.items is None and "no metrics over whole items" in caplog.text
    assert (evaluation.frames.normal, evaluation.frames.current.misses) == (24, ["gate/intruder.mp4:5-7"])
    assert sbc.evaluate(footage, labels={"intruder": 1, "calm": 0}).frames is None


def test_labels_that_do_not_fit_the_clip(footage, tmp_path):
    (tmp_path / "labels.csv").write_text("clip,start_frame,end_frame\ncalm.mp4,100,120\n")
    for options, message in [
        ({"labels": tmp_path / "labels.csv"}, "line 2: the span starts at 100, and calm.mp4 has only 100 frames"),
        ({"labels": {"calm": [0, 1]}}, "has 2 labels, and calm.mp4 has 100 frames"),
        ({"masks": tmp_path}, "is for pictures"),
    ]:
        with pytest.raises(sbc.SbcError, match=message):
            sbc.evaluate(footage, **options)


def test_the_report_draws_the_curves_and_leads_to_the_mistakes(material, results, page):
    evaluation = sbc.evaluate(results, masks=material / "truth")
    sbc.write_report(results, top=2)
    page.goto((results / "report.html").as_uri())
    page.get_by_text(f"AUROC {evaluation.pixels.auroc:.4f}").wait_for()
    assert page.locator(".plots .curve").count() == 4
    drawn = np.array([pair.split(",") for pair in page.locator(".curve").first.get_attribute("points").split()], float)
    shares = (drawn - drawn[0]) / (drawn[-1] - drawn[0])
    assert np.trapezoid(shares[:, 1], shares[:, 0]) == pytest.approx(evaluation.items.auroc, abs=1e-4)
    page.get_by_text("When evaluated: 1 false alarm").click()
    page.get_by_role("link", name=SUSPECT).first.click()
    page.get_by_text("A false alarm. Labelled good.").wait_for()
    page.get_by_role("button", name="Missed 1").click()
    page.locator(".row").click()
    page.get_by_text("A miss. Labelled crack.").wait_for()
    assert page.locator("main img").count() > 0
    page.get_by_role("button", name="Evaluation").click()
    page.locator(".plots").first.wait_for()


def test_the_report_keeps_the_curves_for_a_new_threshold_and_not_for_new_scores(material, results, page):
    sbc.evaluate(results)
    sbc.score(material / "test", material / "parts.zarr", results, threshold=1e6)
    sbc.write_report(results, top=0)
    page.goto((results / "report.html").as_uri())
    page.get_by_role("button", name="Missed 3").wait_for()
    assert page.locator(".plots .curve").count() == 2
    sbc.score(material / "test", {"other": inspected.part(50)}, results)
    sbc.write_report(results, top=0)
    page.reload()
    page.get_by_text("The scores have changed").wait_for()
    assert page.locator(".plots").count() == 0
