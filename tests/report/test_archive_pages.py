"""The pages of `rank`, `reuse` and `duplicates`, and the writing of a table with its page."""

from functools import partial
from math import nan
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

from dask_sbc.cli.main import main
from dask_sbc.engine.sources import probe
from dask_sbc.flows.archive.output import ArchiveResult
from dask_sbc.flows.inputs import Reading, find_inputs
from dask_sbc.report.archive import write_duplicates_page, write_rank_page, write_reuse_page
from dask_sbc.store.folder import Folder
from tests.support import browser as chromium
from tests.support import synthetic

pytestmark = pytest.mark.usefixtures("client")
browser, page = chromium.browser, chromium.page


def write_rank_view(table, queries, references, path):
    return write_rank_page(ArchiveResult(table, queries, references), Folder.at(path))


def write_reuse_view(table, queries, references, path):
    return write_reuse_page(ArchiveResult(table, queries, references), Folder.at(path))


def write_duplicates_view(table, pair_table, items, path):
    return write_duplicates_page(ArchiveResult(table, items, pairs=pair_table), Folder.at(path))


def table_of(columns, *rows, failed=None):
    table = pd.DataFrame(rows, columns=columns.split())
    table.attrs["failed"] = failed or {}
    return table


ranks = partial(
    table_of,
    "query rank reference similarity ges_lower ges_upper mirrored reference_class "
    "reference_start reference_end x0 y0 x1 y1",
)
spans = partial(
    table_of, "query query_start query_end reference reference_start reference_end evidence mirrored speed x0 y0 x1 y1"
)


def groups(*rows, failed=None):
    """Groups in which the first member replaces the others."""
    table = table_of("item group width height seconds", *rows, failed=failed)
    keep, first = ~table.duplicated("group"), table.groupby("group").item.transform("first")
    table[["bytes", "codec", "modified"]] = 756_000, "h264", "2024-03-02 10:00:00"
    table["keep"], table["replaced_by"] = keep, first.mask(keep)
    return table


def pairs(*rows):
    columns = (
        "item other duplicate share other_share start end other_start other_end speed mirrored x0 y0 x1 y1 evidence"
    )
    table = table_of(columns, *rows)
    return table.assign(relation=np.where(table.evidence.isna(), "identical", "copy"))


WHOLE = 0, 0, 64, 48
RANKS = ranks(
    ("<i>copy.mp4", 2, "still.png", 0.2, 10, 20, True, None, nan, nan, 0, 12, 16, 48),
    ("<i>copy.mp4", 1, "film.mp4", 0.9, 50, 60, False, "x", 1.2, 3.2, *WHOLE),
)
SPANS = spans(("<i>copy.mp4", 0.4, 1.6, "film.mp4", 1.6, 2.8, 1234.0, False, 1.0, *WHOLE))
VIEWS = [(write_rank_view, RANKS), (write_reuse_view, SPANS)]


def items_in(folder):
    inputs = find_inputs(folder, Reading(), Folder.at(folder.parent))
    return {source.name: probe(source).item(25) for source in inputs.sources}


@pytest.fixture
def items(tmp_path):
    film = synthetic.clip(0, frames=80)
    synthetic.write_video(tmp_path / "references/film.mp4", film)
    synthetic.write_image(tmp_path / "references/still.png", synthetic.image(0))
    synthetic.write_video(tmp_path / "queries/<i>copy.mp4", film[30:])
    synthetic.write_image(tmp_path / "queries/lonely.png", synthetic.image(1))
    return [items_in(tmp_path / side) for side in ("queries", "references")]


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """A minute whose grey level is four times its second, and a copy at twice the speed."""
    film = np.broadcast_to((np.arange(1500) * 4 / 25).round().astype(np.uint8)[:, None, None, None], (1500, 48, 64, 3))
    folder = tmp_path_factory.mktemp("ramps")
    synthetic.write_video(folder / "slow.mp4", film, options={"qp": "0"})
    synthetic.write_video(folder / "fast.mp4", film[::2], options={"qp": "0"})
    return items_in(folder)


def seconds_shown(video, folder):
    """For each frame of a clip of the ramps, the second of the slow one that it shows."""
    with av.open(folder / video.get_attribute("src")) as container:
        return np.array([frame.to_ndarray(format="rgb24").mean() / 4 for frame in container.decode(video=0)])


def box_shown(outline):
    box, picture = outline.bounding_box(), outline.locator("..").bounding_box()
    x0, y0 = (box["x"] - picture["x"]) / picture["width"], (box["y"] - picture["y"]) / picture["height"]
    return x0, y0, x0 + box["width"] / picture["width"], y0 + box["height"] / picture["height"]


def visit(page, path):
    page.goto(Path(path).as_uri())
    page.locator("h2").wait_for()


def test_a_query_stands_beside_its_matches(items, tmp_path, page):
    visit(page, write_rank_view(RANKS, *items, tmp_path / "ranks #1.html"))
    assert page.locator("h2").inner_text() == "<i>copy.mp4"
    assert page.locator("figcaption strong").all_inner_texts() == ["The query", "1. film.mp4", "2. still.png"]
    page.wait_for_function("document.querySelector('.mirrored img').naturalWidth === 64")
    assert box_shown(page.locator(".outline")) == pytest.approx((0.75, 0.25, 1, 1), abs=0.01)  # mirrored with it
    assert {"Similarity", "GES"} <= set(page.locator("dt").all_inner_texts())
    page.locator(".row", has_text="lonely").click()
    page.get_by_text("Nothing in the reference matches it.").wait_for()


def test_a_match_plays_the_part_that_matched_a_still(items, ramps, tmp_path, page):
    table = ranks(("lonely.png", 1, "slow.mp4", 0.9, 50, 60, False, "", 50.0, 54.0, 16, 0, 48, 24))
    visit(page, write_rank_view(table, {"lonely.png": items[0]["lonely.png"]}, ramps, tmp_path / "ranks.html"))
    assert seconds_shown(page.locator("video"), tmp_path) == pytest.approx(50 + np.arange(60) / 15, abs=1)
    assert box_shown(page.locator(".outline")) == pytest.approx((0.25, 0, 0.75, 0.5), abs=0.01)
    page.get_by_role("button", name="Play").click()
    page.locator(".stamp", has_text="0:50.").wait_for()


def test_both_sides_of_a_span_are_aligned(items, tmp_path, page):
    visit(page, write_reuse_view(SPANS, *items, tmp_path / "spans.html"))
    assert page.locator("h3").first.inner_text() == "0:00.4 to 0:01.6, from film.mp4"
    assert "Evidence" in page.locator("dt").all_inner_texts() and not page.locator(".outline, .several").count()
    posters = [Image.open(tmp_path / video.get_attribute("poster")) for video in page.locator("video").all()]
    assert np.corrcoef(*(np.ravel(poster) for poster in posters))[0, 1] > 0.9
    page.get_by_role("button", name="Play").click()
    page.wait_for_function("[...document.querySelectorAll('video')].every(video => video.currentTime > 0)")


@pytest.mark.parametrize(("end", "frames"), [(11, 150), (29, 300)])
def test_a_long_span_plays_from_start_to_end_in_step_at_any_speed(ramps, tmp_path, page, end, frames):
    table = spans(("fast.mp4", 1, end, "slow.mp4", 2, 2 * end, 99, False, 2.0, 16, 12, 64, 48))
    visit(page, write_reuse_view(table, {"fast.mp4": ramps["fast.mp4"]}, ramps, tmp_path / "spans.html"))
    copy, source = (seconds_shown(video, tmp_path) for video in page.locator("video").all())
    assert len(copy) == frames and copy == pytest.approx(source, abs=1)
    assert copy[[0, -1]] == pytest.approx([2, 2 * end], abs=1)
    text = page.locator("main").inner_text()
    assert "at 2× the speed" in text and ("10 excerpts of 2 s" in text) == (end > 21)
    assert box_shown(page.locator(".outline")) == pytest.approx((0.25, 0.25, 1, 1), abs=0.01)
    ours, theirs = (span.bounding_box() for span in page.locator("svg .span").all())
    assert (ours["x"], ours["width"]) == pytest.approx((theirs["x"], theirs["width"]), abs=0.1)


def test_footage_with_several_sources_names_them_and_counts_once(ramps, tmp_path, page):
    rows = [(0, 10, "a.mp4"), (0.1, 10, "b.mp4"), (9.8, 15, "c.mp4")]
    table = spans(*(("fast.mp4", *row, *row[:2], 99, False, 1.0, *WHOLE) for row in rows))
    references = {row[2]: ramps["slow.mp4"] for row in rows}
    visit(page, write_reuse_view(table, ramps, references, tmp_path / "spans.html"))
    assert page.locator(".several button").all_inner_texts() == ["b.mp4, 0:00.1 to 0:10.0", "a.mp4, 0:00.0 to 0:10.0"]
    assert page.locator("h3").first.inner_text() == "0:15.0 of its 0:30.0 was found in 3 items"


@pytest.mark.parametrize(("write", "table"), VIEWS)
def test_a_failed_query_comes_first_and_is_never_cleared(items, tmp_path, page, write, table):
    table = table.copy()
    table.attrs["failed"] = {"lonely.png": "broke halfway", "<b>never.mp4": "<b>is no video"}
    visit(page, write(table, *items, tmp_path / "view.html"))
    listed = page.locator(".row").all_inner_texts()
    assert listed[:2] == ["<b>never.mp4\nnot searched", "lonely.png\nnot searched"] and len(listed) == 3
    assert page.locator("#summary").inner_text().startswith("2 not searched · 1 ")
    assert page.locator(".failure p").first.inner_text() == "<b>is no video"
    assert "No match 1" not in page.locator("#filters").inner_text()


@pytest.mark.parametrize(("write", "table"), VIEWS)
def test_the_search_finds_a_query_by_its_source(items, tmp_path, page, write, table):
    visit(page, write(table, *items, tmp_path / "view.html"))
    page.get_by_label("Search names").fill("FILM")
    assert page.locator(".row > :first-child").all_inner_texts() == ["<i>copy.mp4"]


@pytest.mark.parametrize(("write", "table"), VIEWS)
def test_no_rows_and_lost_sources_still_give_a_page(items, tmp_path, page, write, table):
    (tmp_path / "references/film.mp4").unlink()
    visit(page, write(table, *items, tmp_path / "view.html"))
    assert "film.mp4: has gone" in page.locator(".note").inner_text()
    visit(page, write(table[:0], *items, tmp_path / "view.html"))
    assert page.locator(".row").count() == 2


def test_duplicates_are_shown_by_group_and_shared_parts_after_them(items, ramps, tmp_path, page):
    found = groups(
        ("slow.mp4", 1, 64, 48, 60),
        ("fast.mp4", 1, 64, 48, 30),
        ("still.png", 2, 64, 48, nan),
        ("lonely.png", 2, 64, 48, nan),
        failed={"bad.mp4": "is no video"},
    )
    shared = pairs(
        ("film.mp4", "slow.mp4", False, 0.5, 0.03, 0, 1.6, 0, 1.6, 1.0, False, *WHOLE, 50),
        ("fast.mp4", "slow.mp4", True, 1, 0.998, 2, 6, 4, 12, 2.0, False, *WHOLE, 900),
        ("lonely.png", "still.png", True, 1, 1, nan, nan, nan, nan, nan, False, *WHOLE, nan),
    )
    visit(page, write_duplicates_view(found, shared, items[0] | items[1] | ramps, tmp_path / "twice.html"))
    assert page.locator("h2").inner_text() == "2 groups of duplicates"
    assert page.locator(".failure dd").inner_text() == "is no video"
    assert page.locator(".row > :first-child").all_inner_texts() == ["bad.mp4", "slow.mp4", "still.png", "film.mp4"]
    page.locator(".row", has_text="fast.mp4").click()
    page.get_by_text("99% of slow.mp4 is in fast.mp4").wait_for()
    assert page.locator(".gallery figure:has(.tag) strong").inner_text() == "slow.mp4"
    assert "756 kB, h264\n2024-03-02 10:00:00\nCan be deleted" in page.locator(".gallery figcaption").last.inner_text()
    for video in (videos := page.locator(".pair video").all()):
        assert seconds_shown(video, tmp_path) == pytest.approx(4 + np.arange(60) * 2 / 15, abs=1)
    assert len(videos) == 2
    page.locator(".row", has_text="lonely.png").click()
    page.get_by_text("identical, byte for byte").wait_for()
    assert page.locator("img").count() == 4
    page.locator(".row", has_text="film.mp4").click()
    page.get_by_text("They are not duplicates").wait_for()


def test_nothing_is_recommended_in_an_unclear_group_or_for_a_patched_pair(items, tmp_path, page):
    found = groups(("still.png", 1, 64, 48, nan), ("lonely.png", 1, 64, 48, nan))
    found["keep"], found["replaced_by"] = True, None
    shared = pairs(
        ("lonely.png", "still.png", True, 1, 1, nan, nan, nan, nan, nan, False, *WHOLE, 90),
        ("logo.png", "still.png", False, 1, 1, nan, nan, nan, nan, nan, False, *WHOLE, 90),
    ).assign(relation=["altered", "patched"])
    everything = items[0] | items[1] | {"logo.png": items[1]["still.png"]}
    visit(page, write_duplicates_view(found, shared, everything, tmp_path / "twice.html"))
    page.locator(".row", has_text="lonely.png").click()
    page.get_by_text("It is not clear which is best, so none").wait_for()
    assert not page.locator(".tag").count()
    page.locator(".row", has_text="logo.png").click()
    page.get_by_text("They are not counted as duplicates").wait_for()


def test_no_query_is_clean_if_part_of_the_reference_was_not_read(items, tmp_path, page):
    table = spans(failed={"ep1.mp4 (reference)": "is no video"})
    visit(page, write_reuse_view(table, *items, tmp_path / "spans.html"))
    assert page.locator(".row").first.inner_text() == "ep1.mp4 (reference)\nnot searched"
    page.locator(".row", has_text="lonely.png").filter(has_text="not known").click()
    page.get_by_text("1 item of the reference could not be read").wait_for()


@pytest.mark.parametrize(
    ("failed", "answer"),
    [({}, "No duplicates"), ({"bad.mp4": "no"}, "No duplicates among the items that were searched")],
)
def test_no_duplicates_is_a_plain_answer(items, tmp_path, page, failed, answer):
    visit(page, write_duplicates_view(groups(failed=failed), pairs(), items[0], tmp_path / "twice.html"))
    assert page.locator("h2").inner_text() == answer


def test_thousands_of_groups_can_be_browsed(items, tmp_path, page):
    names = [(f"a{number}.png", f"b{number}.png") for number in range(3000)]
    found = groups(*((name, number, 64, 48, nan) for number, both in enumerate(names, 1) for name in both))
    others = [(one, other) for one, _ in names[:80] for _, other in names[80:160]]
    rest = nan, nan, nan, nan, nan, False, *WHOLE, 70
    shared = pairs(
        *((*both, True, 1, 1, *rest) for both in names), *((*both, False, 0.1, 0.1, *rest) for both in others)
    )
    everything = dict.fromkeys(found["item"], items[1]["still.png"])
    visit(page, write_duplicates_view(found, shared, everything, tmp_path / "twice.html"))
    assert page.locator(".row").count() == 200
    assert "6,400 pairs share only a part" in (text := page.locator("main").inner_text()) and "only the 5,000" in text
    page.get_by_label("Search names").fill("b2999")
    page.locator(".row").click()
    page.get_by_text("Pictures were made for the first 100 groups.").wait_for()
    assert page.locator("h2").inner_text().startswith("Group 3000:")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `duplicates` on two equal pictures, with the table out/groups.csv."""
    monkeypatch.chdir(tmp_path)
    for name in "a.png", "b.png":
        synthetic.write_image(tmp_path / "in" / name, synthetic.image(0))
    command = ["duplicates", "in", "-o", "out/groups.csv"]
    return lambda *options: CliRunner().invoke(main, [*command, *options], catch_exceptions=False)


@pytest.mark.parametrize("name", ["groups.html", "groups_files/photo.jpg", "groups_files", "groups.html/notes.txt"])
def test_another_programs_page_or_assets_are_left_alone(run, tmp_path, name):
    (theirs := tmp_path / "out" / name).parent.mkdir(parents=True)
    theirs.write_text("Mine.")
    before, ran = set(tmp_path.rglob("*")), run()
    assert ran.exit_code == 2 and name.partition("/")[0] in ran.stderr and set(tmp_path.rglob("*")) == before
    assert run("--no-view").exit_code == 0 and theirs.read_text() == "Mine."


@pytest.mark.parametrize("name", ["groups.csv", "groups_pairs.csv"])
def test_a_table_with_other_columns_is_not_overwritten(run, tmp_path, name):
    (theirs := tmp_path / "out" / name).parent.mkdir()
    theirs.write_text("item,group\n")
    ran = run()
    assert ran.exit_code == 2 and name in ran.stderr and list(theirs.parent.iterdir()) == [theirs]
    assert theirs.read_text() == "item,group\n"


@pytest.mark.parametrize("theirs", [[], ["groups_files/notes.txt"]])
def test_no_view_leaves_no_earlier_page(run, tmp_path, theirs):
    out = tmp_path / "out"
    assert run().exit_code == 0 and list(out.glob("groups_files/*.jpg"))
    for name in theirs:
        (out / name).write_text("Mine.")
    assert run("--no-view").exit_code == 0
    files = {path.relative_to(out).as_posix() for path in out.rglob("*.*") if path.suffix != ".json"}
    assert files == {"groups.csv", "groups_pairs.csv", *theirs} and (out / "groups_files").exists() == bool(theirs)
    assert run().stdout.endswith("groups.html\n")


def test_the_summary_names_what_was_not_searched_and_an_empty_table_replaces_the_last(run, tmp_path):
    assert "2 duplicates in 1 group among 2 items" in run("--no-view").stdout
    (tmp_path / "in/b.png").write_text("no picture")
    assert run("--no-view").stdout.splitlines()[2:] == ["1 item not searched, and so not in the table: b.png"]
    assert pd.read_csv("out/groups.csv").shape == (0, 10)


def test_tables_without_the_later_columns_are_replaced(run):
    assert run("--no-view").exit_code == 0
    for name, columns in ("out/groups.csv", 5), ("out/groups_pairs.csv", 16):
        pd.read_csv(name).iloc[:, :columns].to_csv(name, index=False)
    assert run("--no-view").exit_code == 0 and pd.read_csv("out/groups.csv").keep.tolist() == [True, False]
