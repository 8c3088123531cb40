"""The pages of `rank` and `reuse`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dask_sbc import SbcError
from dask_sbc.engine.sources import probe
from dask_sbc.flows.inputs.finding import Reading, find_inputs
from dask_sbc.report.matches import write_rank_view, write_reuse_view
from dask_sbc.store.folder import Folder
from tests import browser as chromium
from tests import synthetic

browser, page = chromium.browser, chromium.page

RANKS = pd.DataFrame(
    [("<i>copy.mp4", 2, "still.png", 0.2, 10, 20, True, None), ("<i>copy.mp4", 1, "film.mp4", 0.9, 50, 60, False, "x")],
    columns=["query", "rank", "reference", "similarity", "ges_lower", "ges_upper", "mirrored", "reference_class"],
)
SPANS = pd.DataFrame(
    [("<i>copy.mp4", 0.4, 1.6, "film.mp4", 1.6, 2.8, 1234.0, False)],
    columns="query query_start query_end reference reference_start reference_end evidence mirrored".split(),
)
RANKS.attrs["failed"] = SPANS.attrs["failed"] = {}


@pytest.fixture
def items(tmp_path, client):
    film = synthetic.clip(0, frames=80)
    synthetic.write_video(tmp_path / "references/film.mp4", film)
    synthetic.write_image(tmp_path / "references/still.png", synthetic.image(0))
    synthetic.write_video(tmp_path / "queries/<i>copy.mp4", film[30:])
    synthetic.write_image(tmp_path / "queries/lonely.png", synthetic.image(1))
    found = (find_inputs(tmp_path / side, Reading(), Folder.at(tmp_path)) for side in ("queries", "references"))
    return [{source.name: probe(source).item(25) for source in inputs.sources} for inputs in found]


def test_a_query_stands_beside_its_matches(items, tmp_path, page):
    page.goto(Path(write_rank_view(RANKS, *items, tmp_path / "ranks #1.html")).as_uri())
    assert page.locator("h2").inner_text() == "<i>copy.mp4"
    assert page.locator("figcaption strong").all_inner_texts() == ["The query", "1. film.mp4", "2. still.png"]
    page.wait_for_function("document.querySelector('.mirrored img').naturalWidth === 64")
    page.locator(".row", has_text="lonely").click()
    page.get_by_text("Nothing in the reference matches it.").wait_for()


def test_both_sides_of_a_span_are_aligned(items, tmp_path, page):
    page.goto(Path(write_reuse_view(SPANS, *items, tmp_path / "spans.html")).as_uri())
    assert page.locator("h3").inner_text() == "0:00.4 to 0:01.6, from film.mp4"
    copy, source = (span.bounding_box() for span in page.locator("svg .span").all())
    assert (copy["x"], copy["width"]) == pytest.approx((source["x"], source["width"]), abs=0.1)
    posters = [Image.open(tmp_path / video.get_attribute("poster")) for video in page.locator("video").all()]
    assert np.corrcoef(*(np.ravel(poster) for poster in posters))[0, 1] > 0.9
    page.get_by_role("button", name="Play").click()
    page.wait_for_function("[...document.querySelectorAll('video')].every(video => video.currentTime > 0)")


@pytest.mark.parametrize(("write", "table"), [(write_rank_view, RANKS), (write_reuse_view, SPANS)])
def test_no_rows_and_lost_sources_still_give_a_page(items, tmp_path, page, write, table):
    (tmp_path / "references/film.mp4").unlink()
    page.goto(Path(write(table, *items, tmp_path / "view.html")).as_uri())
    assert "film.mp4: has gone" in page.locator(".note").inner_text()
    page.goto(Path(write(table[:0], *items, tmp_path / "view.html")).as_uri())
    assert page.locator(".row").count() == 2


@pytest.mark.parametrize("theirs", ["view.html", "view_files/photo.jpg", "view_files", "view.html/notes.txt"])
def test_what_others_wrote_is_left_alone(items, tmp_path, theirs):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("Mine.")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(SbcError, match="view"):
        write_rank_view(RANKS, *items, tmp_path / "view.html")
    assert (tmp_path / theirs).read_text() == "Mine." and set(tmp_path.rglob("*")) == before
