"""Which files a folder gives: through links, and beside exports."""

import os

import pytest
from fsspec.implementations.local import LocalFileSystem

from dask_sbc.media.listing import EXPORT_MARKERS, MEDIA_SUFFIXES, FolderWalker, export_marker, list_entries


def write(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()


def names(location, **options):
    return [entry.name for entry in list_entries(str(location), None, MEDIA_SUFFIXES, **options)]


@pytest.mark.parametrize("pattern", ["", "**/*.png"])
def test_a_loop_is_left_and_a_folder_with_its_parents_inode_is_not(tmp_path, monkeypatch, pattern):
    write(tmp_path, "a.png", "disk/b.png")
    os.symlink(tmp_path, tmp_path / "disk/loop")
    real = LocalFileSystem.info  # the root of every ext4 disk is inode 2
    monkeypatch.setattr(LocalFileSystem, "info", lambda fs, path: real(fs, path) | {"ino": 2})
    assert names(tmp_path / pattern) == ["a.png", "disk/b.png"]


def test_exported_files_are_listed_only_on_request(tmp_path):
    write(tmp_path, "gate/a.png", "gate/A_mask.png", "evidence/day/b_mask.png")
    for folder, name in ("gate", "A_mask.png"), ("evidence/day", "b_mask.png"):
        write(tmp_path / folder / EXPORT_MARKERS, export_marker(name))
    (tmp_path / "empty").mkdir()
    assert names(tmp_path) == ["gate/a.png"] and names(tmp_path / "gate") == ["a.png"]
    assert names(tmp_path / "gate/A_mask.png") == ["A_mask.png"]
    assert names(tmp_path / "gate", with_exports=True) == ["a.png", "A_mask.png"]
    assert FolderWalker(LocalFileSystem()).first_level(str(tmp_path)) == (["empty", "gate"], [])
