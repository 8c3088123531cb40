"""A stranger's folders, arrays and names, from end to end."""

import base64
import io
import os
import re

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from PIL import ExifTags, Image

import dask_sbc as sbc
from tests.support import synthetic

PICTURE = synthetic.image(0)
NAMES = ["../../out", "/absolute", "..", "a\\b", "<script>$x$</script>", "two\nlines", "é" * 1024]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit({str(seed): synthetic.image(seed) for seed in range(3)}, tmp_path_factory.mktemp("reference"))


def test_every_form_of_a_picture_gets_its_score_and_every_broken_file_a_row(tmp_path, reference, client):
    folder = tmp_path / "mes photos [2024]"
    for name in "clean.png", "été (1).BMP", os.fsdecode(b"latin-\xe9.png"):
        synthetic.write_image(folder / name, PICTURE)
    turned = Image.fromarray(np.rot90(PICTURE))
    (exif := turned.getexif())[ExifTags.Base.Orientation] = 6
    turned.save(folder / "turned.webp", exif=exif, lossless=True)
    tifffile.imwrite(folder / "deep.tif", PICTURE * np.uint16(257), byteorder=">")
    zarr.create_array(folder / "five.zarr", data=PICTURE.transpose(2, 0, 1)[None, :, None], zarr_format=2)
    (folder / "damaged.zarr").mkdir()
    for name in ".DS_Store", "._clean.png", "Thumbs.db", "notes", "text.png", "damaged.zarr/zarr.json":
        (folder / name).write_text("No picture.")
    (folder / "dangling.png").symlink_to("absent")
    (folder / "loop.png").symlink_to("loop.png")
    os.mkfifo(folder / "pipe.mp4")
    synthetic.write_image(folder / "thin.png", np.zeros((1, 60_000), np.uint8))
    arrays = {
        "dask": da.from_array(PICTURE, 20),
        "floats": PICTURE / 255,
        "named": zarr.create_array({}, data=PICTURE.T, dimension_names=list("cxy")),
    }

    results = sbc.score([folder, arrays], reference, tmp_path / "results")
    assert set(results.failed) == {"text.png", "damaged.zarr", "dangling.png", "loop.png", "thin.png"}
    assert "too large" in results.failed["thin.png"]
    assert len(results) == 9
    for result in results.values():
        np.testing.assert_allclose(result.pes, results["clean.png"].pes, rtol=1e-3, atol=0.1, err_msg=result.name)


def test_a_folder_that_may_not_be_listed_fails_alone(tmp_path, client, monkeypatch):
    for name in "open/a.png", "locked/b.png":
        synthetic.write_image(tmp_path / "in" / name, PICTURE)

    def listdir(path, real=os.listdir):  # permissions do not bind root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    corpus = sbc.ingest(tmp_path / "in", tmp_path / "corpus")
    assert (list(corpus), list(corpus.failed)) == (["open/a.png"], ["locked"])


def test_a_doubt_is_voiced_once(tmp_path, client, caplog):
    sbc.ingest({name: PICTURE * np.uint16(16) for name in "abc"}, tmp_path)
    assert caplog.text.count("--value-range 0 4095") == 1


@pytest.mark.parametrize(
    "sources",
    [da.zeros((20_000, 20_000)), da.zeros((10**8, 8, 8), chunks=-1), {"x" * 1025: PICTURE}],
    ids=["pixels", "frames", "name"],
)
def test_what_is_past_a_limit_is_refused_before_it_is_copied(tmp_path, sources):
    with pytest.raises(sbc.SbcError, match=r"past the limit|1024 characters"):
        sbc.ingest(sources, tmp_path / "corpus")
    assert not list(tmp_path.iterdir())


def test_names_stay_inside_the_output_and_stay_text_in_a_notebook(tmp_path, client):
    inner = tmp_path / "a/b/c"
    corpus = sbc.ingest({name: synthetic.clip(seed, 8) for seed, name in enumerate(NAMES)}, inner / "corpus")
    fitted = sbc.fit(corpus, inner / "reference")
    results = sbc.score(corpus, fitted, inner / "results")
    assert set(results) == set(NAMES)
    parts = {path.relative_to(inner).parts for path in tmp_path.rglob("*") if path.is_file()}
    assert {path[0] for path in parts} == {"corpus", "reference", "results"}
    assert all(re.fullmatch(r"[\w.-]+", part, re.ASCII) and part != "absolute" for path in parts for part in path)

    for shown in corpus, fitted, results, results[NAMES[4]]:
        page = shown._repr_html_()
        assert "<table>" in page and "&lt;script&gt;" in page and "<script>" not in page
    picture = Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', page)[1])))
    assert np.ptp(picture) > 0
