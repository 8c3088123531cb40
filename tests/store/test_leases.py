"""One writer at a time, also when writers are on other hosts, stall or die."""

import json
import time

import dask.config
import fsspec
import pytest

from dask_sbc import SbcError
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from tests.support.processes import wait_until


def write(path, name):
    with writing(Folder.at(path), ResultsManifest()) as writer:
        writer.manifest.failed[name] = "written"
        writer.commit()


def names(path):
    return set(read_manifest(Folder.at(path), ResultsManifest).failed)


def change_lease(path, **fields):
    (lease,) = path.glob("leases/*")
    lease.write_text(json.dumps(json.loads(lease.read_text()) | fields))


def test_a_writer_on_another_host_holds_the_store_until_its_lease_runs_out(tmp_path):
    with writing(Folder.at(tmp_path), ResultsManifest()):
        change_lease(tmp_path, host="elsewhere", machine="elsewhere 1", pid=77)
        with pytest.raises(SbcError, match="process 77 on elsewhere"):
            write(tmp_path, "early")
        change_lease(tmp_path, expires=time.time() - 1)
        write(tmp_path, "late")
    assert names(tmp_path) == {"late"}


def test_a_writer_that_was_overtaken_cannot_commit_even_when_its_number_is_in_use_again(tmp_path):
    with writing(Folder.at(tmp_path), ResultsManifest()) as stalled:
        change_lease(tmp_path, expires=0)
        write(tmp_path, "second")
        with writing(Folder.at(tmp_path), ResultsManifest()), pytest.raises(SbcError, match="took over"):
            stalled.manifest.failed["stalled"] = "written"
            stalled.commit()
    assert names(tmp_path) == {"second"}


def test_a_lease_that_cannot_be_read_is_not_taken_over(tmp_path):
    (tmp_path / "leases/1").mkdir(parents=True)
    with pytest.raises(SbcError, match="leases/1: cannot be read"):
        write(tmp_path, "intruder")


def test_a_manifest_that_cannot_be_reached_is_not_taken_for_missing(tmp_path):
    (tmp_path / "zarr.json").symlink_to("zarr.json")
    with pytest.raises(SbcError, match="json: cannot be read"):
        write(tmp_path, "anew")


def test_a_lease_that_was_cut_short_needs_no_cleaning(tmp_path):
    Folder.at(tmp_path).write("leases/1", b"")
    write(tmp_path, "next")
    assert names(tmp_path) == {"next"} and not list(tmp_path.glob("leases/*"))


def test_a_file_system_that_drops_the_condition_of_a_write_is_refused(tmp_path, monkeypatch):
    memory = type(fsspec.filesystem("memory"))
    pipe_file = memory.pipe_file
    monkeypatch.setattr(memory, "pipe_file", lambda self, path, value, mode: pipe_file(self, path, value))
    with pytest.raises(SbcError, match="cannot be locked against a second writer"):
        write(f"memory://{tmp_path.name}", "a")


def test_a_lease_is_renewed(tmp_path):
    def expiry():
        return json.loads((tmp_path / "leases/1").read_text())["expires"]

    with dask.config.set({"sbc.lease": "0.2s"}), writing(Folder.at(tmp_path), ResultsManifest()):
        first = expiry()
        assert wait_until(lambda: expiry() > first)
