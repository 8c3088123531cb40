"""Playing and copying in Firefox, which Playwright cannot drive as it is installed."""

import os
import shutil
import subprocess

import pytest

import dask_sbc as sbc
from tests.support import inspected
from tests.support.processes import free_port, listens, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:::moz.*", "ignore:::marionette.*")


@pytest.fixture
def firefox(tmp_path):
    if (program := shutil.which("firefox-esr") or shutil.which("firefox")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("this test needs Firefox on PATH")
    from marionette_driver.marionette import Marionette

    port, profile = free_port(), tmp_path / "profile"
    profile.mkdir()
    (profile / "user.js").write_text(f'user_pref("marionette.port", {port}); user_pref("network.dns.disabled", true);')
    with subprocess.Popen([program, "--headless", "--marionette", "--profile", profile]) as process:
        try:
            wait_until(lambda: listens(port) or process.poll() is not None)
            (driver := Marionette(port=port)).start_session()
            driver.timeout.implicit = 15
            yield driver
            driver.delete_session()
        finally:
            process.terminate()


def test_an_event_plays_and_its_command_is_copied(firefox, tmp_path, client):
    results = sbc.score(inspected.write_clips(tmp_path / "new"), inspected.fit_walkers(tmp_path), tmp_path / "out")
    firefox.navigate(f"file://{sbc.write_report(results)}")

    def click(path):
        firefox.find_element("xpath", path).click()

    click("//button[.='Play']")
    wait_until(
        lambda: firefox.execute_script("return [0, 1].every(n => document.querySelectorAll('video')[n].played.length)")
    )
    assert firefox.execute_script("return document.querySelector('video').videoWidth") > 0
    click("//label[@class='tick']/input")
    click("//button[.='Copy']")
    (search := firefox.find_element("id", "search")).send_keys("\ue009v")  # Control
    assert search.get_property("value").startswith(f"dask-sbc accept {results.url} {results.events.id[0]}")
