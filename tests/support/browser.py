"""Headless Chromium for tests of pages. A test module takes both fixtures, `browser` and `page`, by name."""

import os
import shutil
from urllib.parse import urlsplit

import pytest

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """It ends with the module: Playwright keeps an event loop running in this thread, which others must not inherit."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("browser tests need Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A tab that fails its test if a script raises, or if anything is asked of another machine."""
    faults = []

    def refuse(route):
        faults.append(f"asked for {route.request.url}")
        route.abort()

    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        context.route(lambda url: urlsplit(url).hostname not in (None, "127.0.0.1", "localhost"), refuse)
        tab = context.new_page()
        tab.set_default_timeout(15_000)
        tab.on("pageerror", lambda error: faults.append(str(error)))
        yield tab
    assert not faults
