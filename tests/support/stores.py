"""Small material that makes many tasks, and what is in the stores that are made from it."""

import json
import re

import numpy as np

from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of
from tests.support import synthetic

COMMANDS = "score", "fit", "ingest"
SMALL = {"sbc.block": [4, 8, 8], "sbc.shard-bytes": "57 kB", "sbc.span-cells": 1, "sbc.tile-cells": 1}
SMALL_TASKS = {f"DASK_SBC__{key[4:].upper().replace('-', '_')}": repr(value) for key, value in SMALL.items()}


def make_material(folder):
    """`normal` and `new` for fit and score, and `long`, which takes ingest several tasks."""
    clips = [synthetic.clip(seed, 24, 24, 48) for seed in range(3)]
    for number in range(2):
        synthetic.write_video(folder / f"normal/{number}.mp4", clips[number], 10)
    synthetic.write_video(folder / "new/a.mp4", np.concatenate([clips[0], clips[2], clips[1]]), 10)
    synthetic.write_video(folder / "new/b.mp4", clips[1][4:], 10)
    synthetic.write_video(folder / "long/a.mp4", np.tile(clips[0], (130, 2, 1, 1)), options={"preset": "ultrafast"})
    return folder


def arguments(command, material, output):
    if command == "score":
        return "score", f"{material}/new", "--reference", f"{material}/reference", "-o", output
    return command, f"{material}/{'normal' if command == 'fit' else 'long'}", "-o", output


def content(store):
    """Every byte of a store but the records of its runs, and the files that killed writers were in the middle of.

    The way from results to their reference depends on where they lie, so that and the checksum over it are left out.
    """
    assert kind_of(Folder.at(store))
    files = {path.relative_to(store): path for path in store.rglob("*") if path.is_file()}
    return {
        str(name): re.sub(rb'"(beside|checksum)": "[^"]*"', b"", path.read_bytes())
        for name, path in files.items()
        if name.parts[0] != "runs" and name.suffix != ".partial"
    }


def findings(results):
    """What was found, without what depends on where the sources lie."""
    assert results and not results.failed
    return {
        name: (
            (result.ges_lower, result.ges_upper, result.score, result.threshold),
            [m.compute(scheduler="sync").tobytes() for m in (result.pes, result.irregularity, result.pieces)],
            result.regions().to_dict("list"),
            result.events.to_dict("list"),
        )
        for name, result in results.items()
    }


def stamps(store, pattern="**/*"):
    """Changes for each file that is written again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in store.glob(pattern) if path.is_file()}


def last_run(store):
    return max((json.loads(path.read_text()) for path in store.glob("runs/*")), key=lambda record: record["started"])
