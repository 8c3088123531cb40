"""A reference's sources that have moved or lie there twice, and later runs that leave an option out."""

import shutil

import numpy as np
import pytest
from PIL import Image

import dask_sbc as sbc
from tests.support import synthetic
from tests.support.parts import part

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture
def good(tmp_path):
    for number in range(8):
        synthetic.write_image(tmp_path / f"good/{number}.png", part(number))
    return tmp_path / "good"


@pytest.mark.parametrize("suffix", [".jpg", " copy.png"])
def test_a_picture_is_held_out_together_with_its_copies(suffix, good, tmp_path):
    plain = sbc.fit(good, tmp_path / "plain").threshold
    for path in list(good.iterdir()):
        copy = good / f"{path.stem}{suffix}"
        Image.open(path).save(copy, quality=95) if suffix == ".jpg" else shutil.copy(path, copy)
    assert 0.8 * plain < sbc.fit(good, tmp_path / "twice").threshold < 1.4 * plain


@pytest.mark.parametrize("append", [False, True])
def test_a_reference_follows_its_moved_sources(append, good, tmp_path):
    state = sbc.fit(good, tmp_path / "ref").state
    results = sbc.score({"part": part(20)}, tmp_path / "ref", tmp_path / "out")
    moved = good.rename(tmp_path / "moved")
    ranks = sbc.rank(moved, tmp_path / "ref", top=1, skip_self=True)
    assert len(ranks) == 8 and (ranks["query"] != ranks.reference).all()
    assert sbc.fit(moved, tmp_path / "ref", append=append).state == state
    assert not sbc.duplicates(tmp_path / "ref").attrs["failed"]
    sbc.write_report(results)
    views = [path.read_text() for path in tmp_path.glob("out/report/*.js")]
    assert any("closest" in view for view in views) and not any("has gone" in view for view in views)


def test_an_append_follows_sources_that_were_renamed(good, tmp_path):
    state = sbc.fit(good, tmp_path / "ref").state
    (tmp_path / "all").mkdir()
    good.rename(tmp_path / "all/monday")
    assert sbc.fit(tmp_path / "all", tmp_path / "ref", append=True).state == state
    assert not sbc.duplicates(tmp_path / "ref").attrs["failed"]


def test_a_mappings_key_is_the_prefix_of_a_list_and_of_a_folder_that_has_grown(good, tmp_path):
    given = {"folder": tmp_path / "lone", "list": [good / "0.png", good / "1.png"], "file": good / "2.png"}
    for seed, name in enumerate("ab", 9):
        synthetic.write_image(tmp_path / f"lone/{name}.png", part(seed))
        corpus = sbc.ingest(given, tmp_path / "corpus")
    assert sorted(corpus) == ["file", "folder/a.png", "folder/b.png", "list/0.png", "list/1.png"]


def test_a_corpus_of_pictures_is_pictures_in_memory_too(good, tmp_path):
    corpus = sbc.ingest(good, tmp_path / "corpus")
    assert sbc.Detector.fit(corpus).threshold == sbc.fit(corpus, tmp_path / "ref").threshold


def test_skip_self_keeps_the_copy_of_a_moved_file(good, tmp_path):
    shutil.copy(good / "7.png", good / "0 first.png")
    sbc.fit(good, tmp_path / "ref")
    ranks = sbc.rank(good.rename(tmp_path / "moved") / "7.png", tmp_path / "ref", top=1, skip_self=True)
    assert ranks.reference.tolist() == ["0 first.png"]


def test_a_reference_that_is_fitted_on_the_way_is_read_as_it_was(tmp_path):
    for folder, numbers in ("good", range(4)), ("new", [9]):
        (tmp_path / folder).mkdir()
        for number in numbers:
            np.save(tmp_path / f"{folder}/{number}.npy", part(number).astype(np.uint16) * 16)
    arguments = tmp_path / "new", tmp_path / "good", tmp_path / "out"
    first = sbc.score(*arguments, value_range=(0, 4095)).summary
    assert sbc.score(*arguments).summary.equals(first)
    assert sbc.score(*arguments, reset=True).summary.reference_state[0] != first.reference_state[0]


def thermal(number):
    """It is too bright for the warning of 12-bit data."""
    return part(number).astype(np.uint16) * 8 + 7000


def test_16_bit_queries_get_no_range_that_their_reference_lacks(tmp_path):
    reference = sbc.fit({str(n): thermal(n) for n in range(4)}, tmp_path / "ref")
    with pytest.raises(sbc.SbcError, match="was read in all 16 bits"):
        sbc.score(thermal(9), reference, tmp_path / "out", value_range=(7000, 9040))
    with pytest.raises(sbc.SbcError, match="was read in all 16 bits"):
        sbc.fit(thermal(9), reference.url, append=True, value_range=(7000, 9040))
    detector = sbc.Detector(reference)
    assert detector.predict(thermal(9) * 1.0, value_range=(0, 65535)).score == detector.predict(thermal(9)).score


def test_a_corpus_keeps_the_range_of_its_files_and_knows_which_lack_one(tmp_path):
    reference = sbc.fit({str(n): thermal(n) for n in range(4)}, tmp_path / "ref", value_range=(7000, 9040))
    (new := tmp_path / "new").mkdir()
    np.save(new / "first.npy", thermal(8))
    pixels = sbc.ingest(new, tmp_path / "corpus", value_range=(7000, 9040))["first.npy"].compute()
    np.save(new / "second.npy", thermal(9))
    corpus = sbc.ingest(new, tmp_path / "corpus")
    np.testing.assert_array_equal(corpus["first.npy"], pixels)
    results = sbc.score(corpus, reference, tmp_path / "out")
    assert list(results) == ["first.npy"] and "ingest it with that" in results.failed["second.npy"]
    np.save(new / "first.npy", part(8))
    np.testing.assert_array_equal(sbc.ingest(new, corpus.url)["first.npy"][0, ..., 0], part(8))


@pytest.mark.parametrize("suffix", ["npy", "png", "tif"])
def test_16_bit_queries_need_the_range_of_their_reference(suffix, tmp_path):
    reference = sbc.fit({str(n): thermal(n) for n in range(4)}, tmp_path / "ref", value_range=(7000, 9040))
    (new := tmp_path / "new").mkdir()
    query, message = new / f"deep.{suffix}", "was fitted with --value-range 7000 9040"
    np.save(query, thermal(9)) if suffix == "npy" else Image.fromarray(thermal(9)).save(query)
    Image.fromarray(((thermal(9) - 7000) // 8).astype(np.uint8)).save(new / "exported.png")
    first = sbc.score(new, reference, tmp_path / "out")
    assert list(first) == ["exported.png"] and message in first.failed[query.name]
    with pytest.raises(sbc.SbcError, match=message):
        sbc.fit(query, reference.url, append=True)
    with pytest.raises(sbc.SbcError, match=message):
        sbc.Detector(reference).predict(thermal(9))
    second = sbc.score(query, reference, tmp_path / "out", value_range=(7000, 9040))
    assert not second.failed and second[query.name].score == pytest.approx(first["exported.png"].score, abs=0.5)


def test_a_picture_that_was_overwritten_is_not_evaluated(good, tmp_path, caplog):
    brick = synthetic.image(1, *part(0).shape[:2])
    for name in "test/good/a.png", "test/bad/b.png":
        synthetic.write_image(tmp_path / name, brick if "bad" in name else brick[::-1])
    sbc.score(tmp_path / "test", good, tmp_path / "out")
    synthetic.write_image(tmp_path / "test/good/a.png", part(30))
    results = sbc.score(tmp_path / "test", good, tmp_path / "out")
    assert len(results) == 3 and sbc.evaluate(results).labels == {"good/a.png": "good", "bad/b.png": "bad"}
    assert "whose file was overwritten" in caplog.text
