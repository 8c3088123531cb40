"""Full disks, damaged stores and too little memory give a clear error, and never a wrong result."""

import os
import re
import shutil
import subprocess

import dask.config
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc import SbcError
from dask_sbc.engine.loading import index_of
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import fitted_of
from tests.support import stores, synthetic


def lose(path):
    path.unlink()


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def empty(path):
    path.write_bytes(b"")


damages = pytest.mark.parametrize("damage", [lose, flip, empty])


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("material")
    for seed in range(4):
        synthetic.write_video(folder / f"{'normal' if seed < 2 else 'new'}/{seed}.mp4", synthetic.clip(seed, 24, 24))
    with session_client.as_current(), dask.config.set(stores.SMALL):
        sbc.score(folder / "new", sbc.fit(folder / "normal", folder / "reference"), folder / "results")
        sbc.ingest(folder / "new", folder / "corpus")
    return folder


@pytest.fixture
def copy(material, tmp_path, client):
    return lambda store: shutil.copytree(material / store, tmp_path / store)


@pytest.fixture
def expected(material):
    return stores.findings(sbc.open_results(material / "results"))


@damages
@pytest.mark.parametrize("part", ["shards/*/cells/c.*", "shards/*/keys/c.*", "models/*/matrix/c.*", "states/*"])
def test_a_damaged_reference_stops_the_run_and_is_named(material, copy, tmp_path, part, damage):
    damage(min(copy("reference").glob(part)))
    with pytest.raises(SbcError, match=str(tmp_path / "reference")):
        sbc.score(material / "new", tmp_path / "reference", tmp_path / "out")
    assert not list(tmp_path.glob("out/items/*"))


@damages
def test_a_picture_of_a_corpus_is_one_file_whose_damage_is_named(tmp_path, damage):
    picture = synthetic.image(0, 24, 32)
    corpus = sbc.ingest({"a": picture}, tmp_path / "corpus")
    np.testing.assert_array_equal(corpus["a"], picture[None])
    (file,) = tmp_path.glob("corpus/items/*/**/*.*")
    damage(file)
    with pytest.raises(SbcError, match=f"{file}: cannot be read"):
        corpus["a"].compute()


@damages
def test_a_damaged_volume_of_a_corpus_fails_alone(material, copy, tmp_path, expected, damage):
    damage(chunk := min(copy("corpus").glob("items/*/pixels/c.*")))
    results = sbc.score(tmp_path / "corpus", material / "reference", tmp_path / "out")
    name, cause = results.failed.popitem()
    assert cause.startswith(f"{chunk.parent}: cannot be read")
    assert stores.findings(results) == {other: found for other, found in expected.items() if other != name}


@damages
@pytest.mark.parametrize("part", ["pes/c.*", "regions/c.*", "steps/c.*"])
def test_damaged_results_are_an_error_until_scored_again(material, copy, tmp_path, expected, part, damage):
    damage(file := min(copy("results").glob(f"items/*/{part}")))
    with pytest.raises(SbcError, match=f"{file.parent}.*cannot be read"):
        stores.findings(sbc.open_results(tmp_path / "results"))
    again = sbc.score(material / "new", material / "reference", tmp_path / "results", again=True)
    assert stores.findings(again) == expected


def test_a_damaged_part_of_an_unfinished_video_is_done_again(material, client, tmp_path, expected, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, dask.config.set(stores.SMALL), pytest.raises(KeyboardInterrupt):
        patch.setattr("dask_sbc.flows.scoring.packing._packing", interrupt)
        sbc.score(material / "new", material / "reference", tmp_path / "out")
    for folder in tmp_path.glob("out/parts/*"):
        empty(min(folder.glob("*.npz"), default=tmp_path / "none"))
    assert stores.findings(sbc.score(material / "new", material / "reference", tmp_path / "out")) == expected


def test_a_damaged_map_does_not_keep_other_items_from_their_events(material, client, tmp_path, caplog):
    normal = {f"{seed}": synthetic.image(0) // 2 + synthetic.image(seed) // 16 for seed in range(1, 5)}
    odd = {name: synthetic.image(seed) for seed, name in enumerate("ab", 8)}
    reference = sbc.fit(normal, tmp_path / "reference")
    for name in odd:  # in packs of their own
        assert sbc.score({name: odd[name]}, reference, tmp_path / "out").summary.flagged.all()
    lose(min(tmp_path.glob("out/items/*/irregularity/c.*")))
    sbc.score(odd, reference, tmp_path / "out", false_alarm_rate=0.5)
    assert caplog.text.count("score it with --again") == 1
    assert sbc.open_results(tmp_path / "out").events.query("current")["item"].nunique() == 1


@pytest.mark.parametrize("file", ["table.npz", "array/zarr.json"])
def test_no_flipped_bit_of_a_header_changes_what_is_read(tmp_path, file):
    folder, values = Folder.at(tmp_path), np.arange(3333, dtype=np.int32)
    folder.write_tables("table.npz", {"values": values})
    save_arrays(folder, {}, array=values)
    whole, refused = folder.read(file), 0
    for place in range(200):
        folder.write(file, whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            (read,) = folder.read_tables(file, "values") if file == "table.npz" else load_arrays(folder, "array")
        except SbcError:
            refused += 1
        else:
            np.testing.assert_array_equal(read, values, strict=True)
    assert refused > 50


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", folder]).returncode
    ):
        pytest.skip("needs the right to mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("pages", [0, 4])
@pytest.mark.parametrize("command", stores.COMMANDS)
def test_a_full_disk_keeps_what_was_committed_and_a_rerun_finishes(material, client, disk, command, pages):
    def run(source, output):
        if command == "score":
            sbc.score(material / source, material / "reference", output)
        elif command == "fit":
            sbc.fit(material / source, output, overwrite=True)
        else:
            sbc.ingest(material / source, output)

    run("normal/0.mp4", disk / "out")
    committed = stores.content(shutil.copytree(disk / "out", disk / "undisturbed"))
    run("new", disk / "undisturbed")
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - pages * os.statvfs(disk).f_bsize))
    with pytest.raises(SbcError, match=f"{disk}/out.*No space left"):
        run("new", disk / "out")
    assert committed.items() <= stores.content(disk / "out").items()
    (disk / "ballast").unlink()
    run("new", disk / "out")
    assert stores.content(disk / "out") == stores.content(disk / "undisturbed")


def test_a_task_that_cannot_fit_is_refused_with_both_numbers(material, client, tmp_path, monkeypatch):
    large = synthetic.write_video(tmp_path / "large.mp4", np.zeros((4, 1080, 1920, 3), np.uint8))
    for worker in client.cluster.scheduler.workers.values():
        monkeypatch.setattr(worker, "memory_limit", worker.nthreads * 16 * 2**20)
    numbers = r"large.mp4: needs [\d.]+ MiB of memory, and the smallest worker has 16.00 MiB"
    with pytest.raises(SbcError, match=numbers):
        sbc.fit(large, tmp_path / "reference")
    results = sbc.score([material / "new", large], material / "reference", tmp_path / "out")
    assert list(results) == ["2.mp4", "3.mp4"]
    assert re.search(numbers, results.failed["large.mp4"])


def test_the_router_does_not_grow_with_the_reference(client, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.composition.reference_index._ROUTER_KEYS", 600)
    with dask.config.set({"sbc.shard-bytes": "18 kB"}):
        reference = sbc.fit({str(seed): synthetic.image(seed) for seed in range(8)}, tmp_path)
    router = index_of(WorkerStore(fitted_of(reference).state.folder), reference.state).router.tree
    assert len(router.keys) <= 600 and set(router.entries[:, 0]) == set(range(8))
