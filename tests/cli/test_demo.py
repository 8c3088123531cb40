"""`demo`, on fewer and shorter clips."""

from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect

from dask_sbc.cli import demo
from dask_sbc.cli.main import main
from tests.support import browser as chromium

browser, page = chromium.browser, chromium.page


def test_the_demo_ends_in_a_report(tmp_path, client, page, monkeypatch):
    shorter = {
        name: (seed, 2, ball and (0.2, 1.8)) for name, (seed, _, ball, *other) in demo._CLIPS.items() if not other
    }
    monkeypatch.setattr(demo, "_CLIPS", {name: shorter[name] for name in shorter if name[-5] not in "34t"})
    outcome = CliRunner().invoke(main, ["demo", "-o", str(tmp_path)])
    assert outcome.exit_code == 0 and "Warning" not in outcome.output
    assert outcome.stdout.endswith(f"{tmp_path}/results/report.html\n")
    assert Image.open(tmp_path / "demo.png").width > 1000
    page.goto((tmp_path / "results/report.html").as_uri() + "#ball.mp4")
    expect(page.locator("main")).to_contain_text("Closest normal footage")
