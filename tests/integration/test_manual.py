"""The manual's examples run, and its links and function names lead somewhere."""

import pkgutil
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from dask_sbc.cli.main import main
from dask_sbc.media import courtyard
from tests.support import synthetic

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def footage(seed, ball=None):
    return np.stack(list(courtyard.frames(seed, 3, ball)))[:, ::3, ::4]


@pytest.fixture
def material(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["normal/a", "normal/b", "more-normal/c"]):
        synthetic.write_video(tmp_path / f"{name}.mp4", footage(seed))
    synthetic.write_video(tmp_path / "new/ball.mp4", footage(5, (1, 2.5)))
    synthetic.write_image(tmp_path / "mask.png", np.pad(np.full((8, 16), 255, np.uint8), [(0, 40), (0, 48)]))
    for seed, name in enumerate(["good/a", "good/b", "batch/c"]):
        synthetic.write_image(tmp_path / f"{name}.png", synthetic.image(seed))
    for seed in range(20):
        synthetic.write_image(tmp_path / f"silhouettes/{seed}.png", synthetic.image(seed)[..., 0] > 128)
    for seed, name in enumerate(["test/good/a", "test/crack/a"]):
        synthetic.write_image(tmp_path / f"{name}.png", synthetic.image(5 * seed))
    synthetic.write_image(tmp_path / "ground_truth/crack/a_mask.png", synthetic.image(0)[..., 0] > 128)
    return {"masks": np.random.default_rng(0).random((5, 48, 48)) > 0.5}


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{p}.md" for p in ("footage", "arrays", "inspection", "evaluating", "archive", "shapes"))],
)
def test_the_examples_run(page, material):
    ran = 0
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        if language == "python":
            exec(block, material)
            ran += 1
        for words in (shlex.split(line, comments=True) for line in block.splitlines() if line.startswith("dask-sbc ")):
            outcome = CliRunner().invoke(main, words[1:], catch_exceptions=False)
            assert outcome.exit_code == 0, outcome.output
            ran += 1
    assert ran >= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", ["method", "shapes", "counting"])
def test_equations_point_to_functions_that_exist(page):
    """Every dotted name counts, so that one whose module has moved fails and is not passed over."""
    names = re.findall(r"`(\w+(?:\.\w+)+)`", (ROOT / f"docs/{page}.md").read_text())
    assert len(names) > 5
    for name in names:
        if not name.endswith((".csv", ".png", ".html")):
            pkgutil.resolve_name(f"dask_sbc.{name}")
