"""Wrong settings and options are refused before anything is written, and no commit makes a store unreadable."""

import json
from datetime import timedelta

import dask.config
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.config import setting
from dask_sbc.flows.masks.extract import extract_masks
from dask_sbc.flows.masks.ingest import ingest_masks
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import _checksum, read_manifest
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.writer import writing
from tests.support import synthetic
from tests.support.reading import open_reference

PICTURES = {str(seed): synthetic.image(seed) for seed in range(3)}
WRONG = {
    "size": ["big", 3, 2.5, 2**40],
    "fps": ["fast", 0, 1e-30, float("nan")],
    "false-alarm-rate": ["2%", 1, 1e-320],
    "block": [32, [32, 128], [0, 8, 8], [4.5, 8, 8], "abc"],
    "shard-bytes": ["large", 0, None],
    "tile-cells": ["many", -1],
    "span-cells": [None],
    "scratch": [5],
    "settle": ["5min", "-1s", "", None],
    "workers": ["two", -1, 1.5],
    "cache": ["half", -1],
    "tune-allocator": ["perhaps"],
    "dashboard-address": ["127.0.0.1:port", "127.0.0.1:99999", 1.5],
    "lease": ["2 moons", 0, float("inf")],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in WRONG.items() for value in values])
def test_a_wrong_setting_is_named_before_anything_is_written(tmp_path, client, name, value):
    with dask.config.set({f"sbc.{name}": value}), pytest.raises(sbc.SbcError, match=f"sbc.{name} .*must be"):
        sbc.ingest(PICTURES, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value", "meaning"),
    [
        ("settle", "5m", 300),
        ("settle", 2, 2),
        ("lease", timedelta(minutes=1), 60),
        ("cache", "2 GB", 2 * 10**9),
        ("shard-bytes", 1e6, 10**6),
        ("tile-cells", 1e6, 10**6),
        ("tune-allocator", 0, False),
        ("dashboard-address", None, None),
        ("dashboard-address", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_settings_take_the_forms_that_dask_does(name, value, meaning):
    with dask.config.set({f"sbc.{name}": value}):
        assert setting(name) == meaning


@pytest.mark.parametrize(
    ("function", "option", "value"),
    [
        (sbc.fit, "false_alarm_rate", 1e-320),
        (sbc.fit, "false_alarm_rate", "0.02"),
        (sbc.fit, "fps", 1e-30),
        (sbc.fit, "fps", "30"),
        (sbc.fit, "source_fps", 1e30),
        (sbc.ingest, "source_fps", 1e-30),
        (sbc.ingest, "size", 2**40),
        (sbc.ingest, "value_range", (0,)),
        (sbc.ingest, "axes", 3),
        (extract_masks, "size", 0),
        (ingest_masks, "threshold", float("nan")),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_written(tmp_path, client, function, option, value):
    np.save(tmp_path / "clip.npy", synthetic.clip(0))
    with pytest.raises(sbc.SbcError, match=f"--{option.replace('_', '-')} (must|needs)"):
        function(tmp_path / "clip.npy", tmp_path / "out", **{option: value})
    assert not (tmp_path / "out").exists()


def test_a_tiny_false_alarm_rate_leaves_a_reference_that_opens(tmp_path, client):
    usual = sbc.fit(PICTURES, tmp_path)
    assert sbc.fit(PICTURES, tmp_path, false_alarm_rate=1e-13).threshold >= usual.threshold
    assert open_reference(tmp_path).false_alarm_rate == 1e-13


def test_a_manifest_that_could_not_be_read_is_not_committed(tmp_path):
    folder = Folder.at(tmp_path)
    with writing(folder, ReferenceManifest()) as writer:
        writer.manifest.learned_items = -1
        with pytest.raises(sbc.SbcError, match=r"is left as it was.*learned_items"):
            writer.commit()
    assert read_manifest(folder, ReferenceManifest) == ReferenceManifest()


@pytest.mark.parametrize("checksum_is_right", [True, False])
def test_overwriting_replaces_a_reference_whose_manifest_is_damaged(tmp_path, client, checksum_is_right):
    fitted = sbc.fit(PICTURES, tmp_path)
    document = json.loads((tmp_path / "zarr.json").read_text())
    envelope = document["attributes"]["dask_sbc"]
    envelope["content"]["learned_items"] = -1
    if checksum_is_right:
        envelope["checksum"] = _checksum(envelope["content"])
    (tmp_path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(sbc.SbcError, match="is damaged"):
        sbc.fit(PICTURES, tmp_path)
    assert sbc.fit(PICTURES, tmp_path, overwrite=True).threshold == fitted.threshold
