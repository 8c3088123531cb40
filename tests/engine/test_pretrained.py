"""The pretrained channel: the real DINOv2, and users' own networks."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import zarr
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file
from scipy import ndimage

import dask_sbc as sbc
from dask_sbc.composition.features.network import Network, dinov2_graph
from dask_sbc.detection.fusion import PictureFusion, PictureScores
from dask_sbc.detection.tails import ExponentialTail
from dask_sbc.store.folder import Folder
from dask_sbc.store.reclaim import reclaim
from tests.conftest import worker_processes
from tests.support import synthetic
from tests.support.parts import good_parts, part

QUERIES = {"good": part(100), "scratched": part(100, scratch=True)}


@pytest.fixture(scope="module")
def weights():
    return Path(hf_hub_download("facebook/dinov2-small", "model.safetensors"))


def write_network(path, after=(), sides=("y", "x"), outputs=("features",), kernel=8, count=24):
    """Random filters of 8 x 8 pixels, and then the nodes `after`."""
    filters = np.random.default_rng(0).normal(0, 0.1, (count, 3, kernel, kernel)).astype(np.float32)
    nodes = [helper.make_node("Conv", ["image", "filters"], ["features"], strides=[8, 8]), *after]
    graph = helper.make_graph(
        nodes,
        "own",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, *sides))],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(filters, "filters")],
    )
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    )
    return path


def test_dinov2_is_kept_in_the_reference_and_gives_the_same_everywhere(weights, tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    shutil.copy(weights, tmp_path / "model")
    by_name = sbc.Detector.fit(good_parts(6), features="dinov2-small")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    with worker_processes(2):
        reference = sbc.fit(good_parts(6), tmp_path / "ref", features=tmp_path / "model")
        shutil.rmtree(tmp_path / "model")
        results = sbc.score(QUERIES, tmp_path / "ref", tmp_path / "results")
    assert results.summary.flagged.tolist() == [False, True] and reference.threshold == by_name.threshold
    for detector in by_name, pickle.loads(pickle.dumps(sbc.Detector(reference))):
        prediction = detector.predict(QUERIES["scratched"])
        np.testing.assert_array_equal(prediction.irregularity, results["scratched"].irregularity)
    assert prediction.score != sbc.Detector.fit(good_parts(6)).predict(QUERIES["scratched"]).score


def test_an_event_that_only_the_network_is_sure_of_has_its_kind():
    fusion = PictureFusion(("composition", "pretrained", "place"), (ExponentialTail(10, 1, 0.5, 3),) * 5, (1, 1, 0))
    flat = np.full((8, 8), 9.0)
    spotted = flat + 30 * (np.indices((8, 8)) == 3).all(axis=0)
    irregularity, causes = fusion.combine([flat], PictureScores([spotted, flat, flat, flat[:1, :1]], None), flat > 0)
    assert irregularity[0, 3, 3] == irregularity.max() == (9 + 39) / 2 and causes[0, 3, 3] == 1


@pytest.mark.parametrize("weights", [(1, 1, 0), (0.5, 1, 0), (0.5, 1, 0.4), (0.5, 1, 0.5)])
def test_a_query_peaks_at_the_score_that_it_would_have_had_as_a_held_out_picture(weights):
    fusion = PictureFusion(("composition", "pretrained", "place"), (ExponentialTail(10, 2, 0.5, 3),) * 5, weights)
    for seed in range(50):
        rng = np.random.default_rng(seed)
        first, *others = rng.uniform(0.2, 3, (5, 1, 1)) * ndimage.gaussian_filter(rng.exponential(8, (16, 16)), 1.5)
        irregularity, _ = fusion.combine([first], PictureScores(others, None), first > 0)
        assert irregularity.max() == fusion.score(np.max([first, *others], axis=(1, 2)))


def test_quantised_weights_give_nearly_the_exact_features(weights):
    picture = synthetic.image(0, 56, 84)
    exact, quick = (Network(dinov2_graph(load_file(weights), (56, 84), quantised=q), "").run(picture) for q in (0, 1))
    assert exact.shape == (4, 6, 384) and 0.98 < (exact * quick).sum(axis=2).mean() < 1


@pytest.mark.parametrize(
    "options", [{}, {"sides": (64, 96)}, {"kernel": 15}, {"count": 400}], ids=["free", "fixed", "a row short", "wide"]
)
def test_a_users_network_finds_what_the_composition_cannot(options, tmp_path):
    """The reference works at 12 pixels, where fine stripes average out. The network sees the source."""
    striped = part(100)
    striped[32:40, 40:56] = striped[32:40, 40:56] + np.tile([-80, -80, 80, 80], 4)
    features = write_network(tmp_path / "own.onnx", **options)
    assert not sbc.Detector.fit(good_parts(12), size=12).predict(striped).flagged
    detector = sbc.Detector.fit(good_parts(12), size=12, features=features)
    assert not detector.predict(QUERIES["good"]).flagged
    assert len(detector.predict(striped).events) == 1


def test_pictures_of_several_aspects_are_fitted_and_scored_with_a_network(tmp_path, client):
    pictures = good_parts(8) | {"wide": np.pad(part(9), [(0, 0), (20, 20)], "edge"), "tall": part(10)[:, 8:-8]}
    for name, picture in pictures.items():
        synthetic.write_image(tmp_path / f"good/{name}.png", picture)
    reference = sbc.fit(
        tmp_path / "good", tmp_path / "ref", features=write_network(tmp_path / "own.onnx", sides=(64, 64))
    )
    results = sbc.score(tmp_path / "good", reference, tmp_path / "results")
    assert len(results) == 10 and results["wide.png"].irregularity.shape == (1, 24, 34)


def test_weights_in_a_second_file_are_kept_in_the_reference(tmp_path, client, monkeypatch):
    (export := tmp_path / "export").mkdir()
    monkeypatch.chdir(export)
    onnx.save(onnx.load(write_network(tmp_path / "whole.onnx")), "own.onnx", save_as_external_data=True)
    reference = sbc.fit(good_parts(12), tmp_path / "ref", features="own.onnx")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(export)
    assert sbc.score(QUERIES, reference, "out").summary.flagged.tolist() == [False, True]


def test_registers_take_part_in_attention_and_are_no_patches(weights):
    plain, picture = load_file(weights), synthetic.image(0, 56, 84)
    registers = {"embeddings.register_tokens": np.random.default_rng(0).normal(0, 1, (1, 4, 384)).astype("f4")}
    without, within = (Network(dinov2_graph(one, (56, 84)), "").run(picture) for one in (plain, plain | registers))
    assert within.shape == without.shape and 0.5 < (within * without).sum(axis=2).mean() < 0.999


def test_a_reference_with_a_network_is_appended_to_reclaimed_and_not_mixed_with_another(tmp_path, client):
    own, other = write_network(tmp_path / "own.onnx"), write_network(tmp_path / "other.onnx", kernel=15)
    first = sbc.fit(good_parts(6), tmp_path / "ref", features=own)
    assert sbc.fit(good_parts(6), tmp_path / "ref", features=own).state == first.state
    for options, cause in ({}, "other settings"), ({"features": other, "append": True}, "this --features"):
        with pytest.raises(sbc.SbcError, match=cause):
            sbc.fit(good_parts(6), tmp_path / "ref", **options)
    own.unlink()
    sbc.fit({"scratched": part(7, scratch=True), "too": part(8, scratch=True)}, tmp_path / "ref", append=True)
    assert reclaim(Folder.at(tmp_path / "ref")) > 0
    assert sbc.Detector(tmp_path / "ref").predict(QUERIES["scratched"]).score < first.threshold * 1.5
    assert len(list((tmp_path / "ref/states").iterdir())) == 2


def then(operator, **attributes):
    return {"after": [helper.make_node(operator, ["features"], ["other"], **attributes)], "outputs": ["other"]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (then("Flatten"), r"must give one grid .* gives the shape \(1, \d+\)"),
        (then("GlobalAveragePool"), r"must give one grid .* gives the shape \(1, 24, 1, 1\)"),
        (then("Relu") | {"outputs": ["features", "other"]}, "must give one grid .* and tensor"),
        (then("Transpose", perm=[0, 2, 3, 1]) | {"sides": (64, 64)}, "are its features last"),
        (then("Log"), "gives NaN"),
    ],
)
def test_a_network_that_breaks_the_contract_is_named(options, cause, tmp_path):
    with pytest.raises(sbc.SbcError, match=f"own.onnx: .*{cause}"):
        sbc.Detector.fit(good_parts(2), features=write_network(tmp_path / "own.onnx", **options))


@pytest.mark.parametrize(
    ("choice", "cause"),
    [("text.onnx", "cannot be loaded as an ONNX graph"), ("dinov2", "no such file"), (".", "as the weights of DINOv2")],
)
def test_what_is_no_network_is_named(choice, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "text.onnx", "model.safetensors":
        Path(name).write_text("text")
    with pytest.raises(sbc.SbcError, match=cause):
        sbc.Detector.fit(good_parts(2), features=choice)


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("dask_sbc.engine.options.find_spec", lambda name: None)
    with pytest.raises(sbc.SbcError, match=r"pip install '\.\[pretrained\]'"):
        sbc.Detector.fit(good_parts(2), features="dinov2-small")


def test_without_a_network_the_error_is_one_line(tmp_path):
    synthetic.write_image(tmp_path / "good.png", part(0))
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "dask_sbc", "fit", "good.png", "-o", "ref", "--features", "dinov2-small"]
    ran = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert ran.returncode == 2 and "Traceback" not in ran.stderr
    assert "dinov2-small: cannot be downloaded from huggingface.co" in ran.stderr.splitlines()[-1]


@pytest.mark.parametrize(("count", "kept"), [(24, 128), (200, 200), (400, 384)])
def test_only_the_features_of_a_wide_network_are_projected(count, kept, tmp_path, client):
    sbc.fit(good_parts(3), tmp_path / "ref", features=write_network(tmp_path / "own.onnx", count=count))
    matrices = [zarr.open_array(path).shape for path in tmp_path.glob("ref/models/*/matrix")]
    assert (max(count, 128), kept) in matrices
