"""`masks ingest` and `masks extract`."""

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from PIL import Image
from skimage import data

import dask_sbc as sbc
from dask_sbc.flows.masks import collection as mask_collection
from dask_sbc.flows.masks import extract as mask_extract
from dask_sbc.flows.masks import ingest as mask_ingest
from dask_sbc.flows.masks.extract import extract_masks
from dask_sbc.flows.masks.ingest import ingest_masks
from dask_sbc.shapes.grid import centre, stretch
from dask_sbc.store import shapes as masks_store
from dask_sbc.store.arrays import StoredArray
from tests.support import street
from tests.support.kill_points import kill_points
from tests.support.naive_mixture import planted
from tests.support.reading import origins_of

pytestmark = pytest.mark.usefixtures("client")
MASKS = planted(50)[0]
BYTES = MASKS.astype(np.uint8)


def test_every_kind_of_image_gives_the_same_mask(tmp_path):
    mask, palette = BYTES[0], Image.fromarray(BYTES[0] * (1 + BYTES[1]))
    palette.putpalette([0, 0, 90, 128, 0, 0, 0, 128, 0])
    palette.save(tmp_path / "palette.png")
    pictures = {
        "bits": MASKS[0],
        "ones": mask,
        "bytes": mask * 255,
        "deep": mask.astype(np.uint16) * 65535,
        "red": np.dstack([mask * 200, 0 * mask, 0 * mask]),
        "alpha": np.dstack([*BYTES[1:4] * 99, mask * 255]),
    }
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    store = ingest_masks(tmp_path, tmp_path / "masks.zarr")
    assert list(origins_of(store).name) == sorted(f"{name}.png" for name in [*pictures, "palette"])
    assert_array_equal(zarr.open_array(tmp_path / "masks.zarr/masks", mode="r"), MASKS[[0] * 7])
    assert ingest_masks(tmp_path, tmp_path / "masks.zarr").key == store.key


@pytest.mark.parametrize("threshold", [None, 0])
def test_a_palette_is_read_whatever_its_order_and_whichever_colours_are_used(threshold, tmp_path):
    red, white, black = [200, 0, 0], [255] * 3, [0] * 3
    files = {"a": (1 - BYTES[0], red + black), "b": (BYTES[0], white + red), "c": (0 * BYTES[0], white + red)}
    for name, (indices, palette) in files.items():
        (picture := Image.fromarray(indices)).putpalette(palette)
        picture.save(tmp_path / f"{name}.png")
    assert_array_equal(ingest_masks(tmp_path, tmp_path / "out", threshold=threshold)[:], [*MASKS[[0, 0]], 0 * MASKS[0]])


def test_an_axis_of_channels_is_no_side_of_a_mask(tmp_path):
    np.save(file := tmp_path / "masks.npy", MASKS[:3, None])
    assert_array_equal(ingest_masks(file, tmp_path / "out")[:], MASKS[:3])
    for shape in (12, 12, 4), (2, 12, 12, 3):
        np.save(file, np.ones(shape, np.uint8))
        with pytest.raises(sbc.SbcError, match="colour picture"):
            ingest_masks(file, tmp_path / "other")


def test_arrays_keep_their_order_across_jobs_parts_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_ingest, "_READ_PIXELS", 2 * 156)
    monkeypatch.setattr(mask_collection, "_PART_MASKS", 5)
    monkeypatch.setattr(masks_store, "_MOST_ROWS", 7)
    np.save(tmp_path / "a.npy", MASKS[:20].astype(float))
    np.savez_compressed(tmp_path / "b.npz", x=BYTES[20:30], labels=np.arange(9), y=np.asfortranarray(MASKS[30:39]))
    np.save(tmp_path / "c.npy", MASKS[39])
    zarr.create_array(tmp_path / "d.zarr", data=BYTES[40:, ..., None] * 255)
    store = ingest_masks(tmp_path, tmp_path / "out.zarr")
    assert_array_equal(store, MASKS)
    assert list(origins_of(store).name[[19, 20, 38, 39, 49]]) == [
        "a.npy/19",
        "b.npz/x/0",
        "b.npz/y/8",
        "c.npy",
        "d.zarr/9",
    ]


def test_a_shape_crops_and_keeps_the_aspect(tmp_path):
    masks = np.zeros((2, 50, 60), bool)
    masks[0, 5:45, 10:30] = True
    np.save(tmp_path / "a.npy", masks)
    store = ingest_masks(tmp_path / "a.npy", tmp_path / "flat", shape=(8, 8))
    assert_array_equal(store, [np.tile([0, 0, 1, 1, 1, 1, 0, 0], (8, 1)), np.zeros((8, 8))])
    assert origins_of(store).loc[0, ["x0", "y0", "x1", "y1"]].tolist() == [10, 5, 30, 45]
    assert ingest_masks(tmp_path / "a.npy", tmp_path / "solid", shape=(2, 8, 8))[...].sum() == 8 * 4
    assert_array_equal(ingest_masks(tmp_path / "a.npy", tmp_path / "whole", volumes=True), masks[None])


def test_resampling_is_by_area_and_loses_no_thin_shape():
    assert_array_equal(stretch(MASKS[0], (24, 39)), MASKS[0].repeat(2, 0).repeat(3, 1))
    assert_array_equal(stretch(MASKS[0], (4, 13)), MASKS[0].reshape(4, 3, 13).sum(axis=1) >= 2)
    assert_array_equal(centre(np.eye(80, dtype=bool), (8, 8)), np.eye(8))


def test_a_bad_file_fails_alone(tmp_path, caplog):
    Image.fromarray(BYTES[0]).save(tmp_path / "good.png")
    Image.fromarray(BYTES[0] * 200 + BYTES[1] * 20).save(tmp_path / "grey.png")
    np.save(tmp_path / "nan.npy", np.where(MASKS, np.nan, 0))
    np.savez(tmp_path / "objects.npz", x=np.empty((2, 2), object))
    (tmp_path / "cut.npz").write_bytes(b"PK")
    store = ingest_masks(tmp_path, tmp_path / "out.zarr")
    assert_array_equal(store, MASKS[:1])
    assert set(store.failed) == {"grey.png", "nan.npy", "objects.npz/x", "cut.npz"}
    assert "grey.png: is no mask" in caplog.text
    assert "--threshold" in store.failed["grey.png"]
    assert_array_equal(ingest_masks(tmp_path / "grey.png", tmp_path / "cut.zarr", threshold=100), MASKS[:1])


def test_a_refused_call_loses_nothing(tmp_path):
    np.save(tmp_path / "a.npy", MASKS)
    ingest_masks(tmp_path, tmp_path / "out.zarr")
    np.save(tmp_path / "b.npy", MASKS[:, :5])
    with pytest.raises(sbc.SbcError, match="--overwrite"):
        ingest_masks(tmp_path, tmp_path / "out.zarr")
    with pytest.raises(sbc.SbcError, match=r"b.npy: is 5x13, and a.npy is 12x13.*--shape"):
        ingest_masks(tmp_path, tmp_path / "out.zarr", overwrite=True)
    assert_array_equal(masks_store.Masks(tmp_path / "out.zarr"), MASKS)
    assert ingest_masks(tmp_path, tmp_path / "out.zarr", shape=(6, 6), overwrite=True).shape == (100, 6, 6)


def test_a_replacement_without_usable_sources_keeps_the_masks_and_their_failures(tmp_path):
    np.save(tmp_path / "a.npy", MASKS)
    np.save(tmp_path / "grey.npy", MASKS * 0.5)
    ingest_masks(tmp_path / "a.npy", tmp_path / "out.zarr")
    with pytest.raises(sbc.SbcError, match=r"grey.npy: is no mask"):
        ingest_masks(tmp_path / "grey.npy", tmp_path / "out.zarr", overwrite=True)
    store = masks_store.Masks(tmp_path / "out.zarr")
    assert_array_equal(store, MASKS)
    assert not store.failed


def test_a_replacement_that_is_killed_at_any_point_leaves_the_old_masks_or_the_new(tmp_path, monkeypatch):
    monkeypatch.setattr(masks_store, "_MOST_ROWS", 20)
    np.save(tmp_path / "old.npy", MASKS)
    np.save(tmp_path / "new.npy", ~MASKS)
    np.save(tmp_path / "grey.npy", MASKS * 0.5)
    ingest_masks([tmp_path / "old.npy", tmp_path / "grey.npy"], tmp_path / "out.zarr")
    with kill_points(tmp_path / "out.zarr") as copies:
        ingest_masks(tmp_path / "new.npy", tmp_path / "out.zarr", overwrite=True)
    found = set()
    for copy in copies:
        store = masks_store.Masks(copy)
        (source,) = set(origins_of(store).source)
        assert_array_equal(store, np.load(tmp_path / source))
        assert list(store.failed) == ["grey.npy"] * (source == "old.npy")
        found.add(source)
        if not (copy / "masks/zarr.json").exists():
            ingest_masks(tmp_path / "new.npy", copy)
            assert_array_equal(zarr.open_array(copy / "masks", mode="r"), ~MASKS)
    assert found == {"old.npy", "new.npy"}


def test_an_interrupted_run_reads_again_only_what_failed(tmp_path, monkeypatch):
    for number in range(5):
        Image.fromarray(BYTES[number]).save(tmp_path / f"{number}.png")
    read_pages, asked = mask_ingest.read_pages, []

    def fail_once(url, threshold):
        asked.append(name := url.rpartition("/")[2])
        if name == "2.png" and asked.count(name) == 1:
            raise sbc.SbcError(f"{url}: cannot be read")
        return read_pages(url, threshold)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(mask_ingest, "read_pages", fail_once)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoredArray, "write_metadata", interrupt)
        ingest_masks(tmp_path, tmp_path / "out.zarr")
    store = ingest_masks(tmp_path, tmp_path / "out.zarr")
    assert_array_equal(store, MASKS[:5])
    assert asked == [f"{number}.png" for number in (0, 1, 2, 3, 4, 2)]
    assert not store.failed and not (tmp_path / "out.zarr/parts").exists()


def test_no_masks_is_an_error(tmp_path):
    np.savez(tmp_path / "labels.npz", labels=np.arange(4))
    with pytest.raises(sbc.SbcError, match="holds no masks"):
        ingest_masks(tmp_path / "labels.npz", tmp_path / "out.zarr")
    with pytest.raises(sbc.SbcError, match="no blobs were found"):
        extract_masks(np.zeros((5, 20, 20), np.uint8), tmp_path / "out.zarr")


def test_blobs_keep_their_frame_box_and_aspect(tmp_path):
    clip = np.full((20, 60, 120), 40, np.uint8)
    for frame in range(20):
        clip[frame, 20:44, 8 + 5 * frame : 18 + 5 * frame] = 220
    store = extract_masks({"clip": clip}, tmp_path / "out.zarr", shape=(16, 16), every=2)
    origins = origins_of(store)
    assert list(origins.frame) == list(range(0, 20, 2))
    assert set(origins.source) == {"clip"}
    assert_array_equal(origins.x0, 8 + 5 * origins.frame)
    assert_array_equal(origins.y1, 44)
    assert_array_equal(store[...].any(axis=2).sum(axis=1), 16)
    assert_array_equal(store[...].any(axis=1).sum(axis=1), 7)


def test_a_shaking_camera_gives_no_blobs_of_its_own(tmp_path):
    walker = street.Thing(40, 10, 20.0, 0, size=(18, 12), look=1)
    clip = street.street(0, 4, walker, wind=False, offset=street.shaking(0, 1.5))[:, :62]
    clip = street.filmed(clip)
    origins = origins_of(extract_masks({"clip": clip}, tmp_path / "out", threshold=20))
    assert origins.frame.is_unique and len(origins) > 30 and (abs(origins.x0 - 10 - 2 * origins.frame) < 7).all()


@pytest.mark.parametrize("shape", [(3, 4, 4), (3, 5, 40), (9, 13, 7)])
def test_a_tiny_clip_has_a_background_too(tmp_path, shape):
    clip = np.random.default_rng(0).integers(100, 110, shape, dtype=np.uint8)[..., None].repeat(3, -1)
    with pytest.raises(sbc.SbcError, match="no blobs were found"):
        extract_masks({"clip": clip}, tmp_path / "out", axes="tyxc")


def test_regions_are_stretched_from_their_boxes(tmp_path, monkeypatch):
    clip = np.stack([data.camera()[100 + t : 148 + t, 200:264] for t in range(140)])
    results = sbc.score({"clip": np.roll(clip, 24, axis=2)}, {"clip": clip}, tmp_path / "results", source_fps=10)
    regions, pieces = results["clip"].regions(), np.asarray(results["clip"].pieces)
    assert set(regions.window) == {0, 1}  # the second also holds the last six steps
    boxes = []
    for region in regions.itertuples():
        cells = np.split(pieces, [32])[region.window] == region.piece
        boxes.append(cells[tuple(slice(where.min(), where.max() + 1) for where in np.nonzero(cells))])
    solid = extract_masks(results, tmp_path / "solid", shape=(4, 8, 8))
    assert_array_equal(solid, [stretch(box, (4, 8, 8)) for box in boxes])
    assert_array_equal(origins_of(solid)[["frame", "x0", "y1"]], regions[["start_frame", "x0", "y1"]])
    flat = extract_masks(tmp_path / "results", tmp_path / "flat", shape=(8, 8))
    assert_array_equal(flat, [stretch(cells, (8, 8)) for box in boxes for cells in box])
    monkeypatch.setattr(mask_extract, "MASKS_PER_WINDOW", 2)
    assert len(extract_masks(results, tmp_path / "few")) == 2 * regions.window.nunique()


def test_regions_are_taken_from_the_windows_that_were_kept(tmp_path):
    calm = np.stack([np.roll(data.camera()[100:148, 200:264], t, axis=1) for t in range(640)])
    clip = calm.copy()
    clip[300:330, 8:40, 16:48] = np.random.default_rng(0).integers(0, 256, (30, 32, 32))
    reference = sbc.fit({"calm": calm[:128]}, tmp_path / "ref", source_fps=10)
    names = {}
    for keep in "all", "events":
        results = sbc.score({"clip": clip}, reference, tmp_path / keep, source_fps=10, keep=keep, threshold=20)
        names[keep] = set(origins_of(extract_masks(results, tmp_path / f"{keep}.zarr", shape=(4, 8, 8)))["name"])
    assert set() < names["events"] < names["all"]


def test_one_mask_in_odd_forms_equals_its_twin(tmp_path):
    mask = np.tri(9, 12, dtype=bool)
    np.save(tmp_path / "channel.npy", mask[..., None])
    tifffile.imwrite(tmp_path / "float.tif", mask * np.float32(255), byteorder=">", compression="zlib")
    Image.fromarray(mask.astype(np.uint8)).save(tmp_path / "ones.png")
    assert_array_equal(ingest_masks(tmp_path, tmp_path / "masks", threshold=128)[:], [mask] * 3)
    np.save(tmp_path / "colour.npy", np.dstack([mask] * 3))
    with pytest.raises(sbc.SbcError, match="colour picture"):
        ingest_masks(tmp_path / "colour.npy", tmp_path / "other")
