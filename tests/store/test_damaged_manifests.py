"""However a manifest is damaged, reading it either works or raises an SbcError of one line."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.flows.masks.ingest import ingest_masks
from dask_sbc.flows.mixture.models import fit_shapes
from dask_sbc.media.source import Hints
from dask_sbc.store.corpus import Corpus, corpus_sources
from dask_sbc.store.folder import Folder
from dask_sbc.store.info import describe
from dask_sbc.store.manifest import _checksum
from dask_sbc.store.shapes import Masks, MixtureOptions
from tests.support import synthetic
from tests.support.reading import open_reference, origins_of

TRIALS = 150
NUMBERS = [0, 1, -1, 3, 1000, 2**31 - 1, 2**63, 10**400, 0.5, 1e-320, 1e308, float("nan"), float("inf")]
TEXTS = ["", "../..", "/", "two\nlines", "\0", "\ud800", "0" * 24, "x" * 5000]
OTHERS = [None, True, [], {}, [[]], {"a": 1}]


def use_corpus(path):
    corpus = Corpus(path)
    return (
        corpus_sources(Folder.at(path), Hints()),
        corpus._repr_html_(),
        [(corpus[n], corpus.timestamps(n)) for n in corpus],
    )


def use_results(path):
    results = sbc.open_results(path)
    items = [(r.frame_scores, r.events, r.regions(), r.irregularity, repr(r)) for r in results.values()]
    return results.summary, results._repr_html_(), items


READERS = {
    "corpus": use_corpus,
    "reference": lambda path: open_reference(path)._repr_html_(),
    "results": use_results,
    "results of format 1": use_results,
    "results of format 2": use_results,
    "masks": lambda path: (Masks(path)[:2], origins_of(Masks(path))),
    "model": lambda path: sbc.WeightedBernoulliMixture.load(path).means_,
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("stores")
    clips = {str(seed): synthetic.clip(seed) for seed in range(2)}
    np.save(folder / "masks.npy", np.random.default_rng(0).random((20, 6, 6)) > 0.5)
    with session_client.as_current():
        reference = sbc.fit(sbc.ingest(clips, folder / "corpus"), folder / "reference")
        sbc.score(np.concatenate([clips["1"], synthetic.clip(5)]), reference, folder / "results")
        ingest_masks([str(folder / "masks.npy")], str(folder / "masks"))
        fit_shapes(str(folder / "masks"), str(folder / "model"), MixtureOptions(2, "uniform", 1, 2, 0.1, 0))
    for version in 1, 2:
        shutil.copytree(
            Path(__file__).parents[1] / f"released/{version}/results-video", folder / f"results of format {version}"
        )
    return folder


def places(node):
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def change_a_value(rng, tree):
    parent, key = rng.choice(list(places(tree)))
    alike = TEXTS if isinstance(parent[key], str) else NUMBERS
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(alike if rng.random() < 0.8 else OTHERS)


def damaged(rng, data):
    """Broken bytes, a changed envelope, or wrong content under a correct checksum."""
    way, at, document = rng.random(), rng.randrange(len(data)), json.loads(data)
    if way < 0.1:
        return rng.choice([data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :], b"[" * 100_000])
    envelope = document["attributes"]["dask_sbc"]
    if way < 0.2:
        envelope[rng.choice(list(envelope))] = rng.choice(NUMBERS + TEXTS + OTHERS)
    else:
        change_a_value(rng, envelope["content"])
        envelope["checksum"] = _checksum(envelope["content"])
    return json.dumps(document).encode()


@pytest.mark.parametrize("kind", READERS)
def test_a_damaged_manifest_gives_values_or_one_line(stores, tmp_path, kind):
    store = shutil.copytree(stores / kind, tmp_path / kind)
    READERS[kind](store)
    manifests, refused = [store / "zarr.json", *sorted(store.glob("states/*.json"))], 0
    for seed in range(TRIALS):
        rng = random.Random(seed)
        whole = (manifest := rng.choice(manifests)).read_bytes()
        manifest.write_bytes(damaged(rng, whole))
        for reader in describe, READERS[kind]:
            try:
                reader(str(store))
            except sbc.SbcError as error:
                assert str(store) in str(error) and len(str(error).splitlines()) == 1, seed
                refused += 1
        manifest.write_bytes(whole)
    assert TRIALS // 2 < refused < 2 * TRIALS


def test_no_store_holds_a_pickle(stores):
    for path in stores.rglob("*.npz"):
        with np.load(path, allow_pickle=False) as tables:
            assert all(table.dtype.kind != "O" for table in tables.values())
    documents = [json.loads(path.read_bytes()) for path in stores.rglob("zarr.json")]
    codecs = [codec for document in documents for codec in document.get("codecs", ())]
    codecs += [inner for codec in codecs for inner in codec.get("configuration", {}).get("codecs", ())]
    assert {codec["name"] for codec in codecs} == {"bytes", "blosc", "crc32c", "sharding_indexed"}
    assert {path.suffix for path in stores.rglob("*")}.isdisjoint({".pkl", ".pickle"})
