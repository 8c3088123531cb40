"""Our graph of DINOv2 beside the implementation in `transformers`, and the cost of large pictures."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from safetensors.numpy import load_file
from skimage import data as photographs

import dask_sbc as sbc
from benchmarks import peers
from benchmarks.timing import measure, sbc_command
from dask_sbc.composition.features.network import BLOCKS, Network, dinov2_graph
from datasets import inspection

_4K = 3840, 2160


def graph(_: Path, scratch: Path) -> Iterator[str]:
    weights = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    for height, width in (518, 518), (294, 294), (294, 448):  # the first is the size whose places it has learned
        np.save(scratch / "picture.npy", picture := photographs.retina()[400 : 400 + height, 200 : 200 + width])
        script = Path(__file__).with_name("run_transformers.py")
        measure(peers.python("transformers"), script, scratch / "picture.npy", scratch / "theirs.npy", *BLOCKS)
        theirs = np.load(scratch / "theirs.npy")
        for quantised in False, True:
            ours = Network(dinov2_graph(weights, (height, width), quantised=quantised), "ours").run(picture)
            cosines = (ours.reshape(theirs.shape) * theirs).sum(axis=1) / len(BLOCKS)
            label = f"{width}x{height}, {'quantised' if quantised else 'exact'}"
            yield f"{label}: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}"


def large(data: Path, scratch: Path) -> Iterator[str]:
    """Bottles enlarged to 4K, under fresh noise. One query has a spot of 12 pixels."""
    paths = sorted(inspection.load(data, "bottle").reference.iterdir())[:14]
    for number, path in enumerate(paths):
        picture = Image.open(path).convert("RGB").resize(_4K, Image.Resampling.BICUBIC)
        if is_spotted := number == len(paths) - 1:
            ImageDraw.Draw(picture).ellipse((1900, 1000, 1911, 1011), fill="white")
        noisy = np.asarray(picture) + np.random.default_rng(number).normal(0, 2, (*_4K[::-1], 1))
        target = scratch / ("good" if number < 10 else "new") / f"{'spot' if is_spotted else number}.jpg"
        target.parent.mkdir(exist_ok=True)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(target, quality=95)
    for size in 256, min(_4K):
        reference, results = scratch / f"{size}.zarr", scratch / f"{size}-results"
        fit = sbc_command("fit", scratch / "good", "-o", reference, "--size", size)
        score = sbc_command("score", scratch / "new", "--reference", reference, "-o", results)
        flagged = sbc.open_results(results).summary.query("flagged")["item"].tolist()
        yield f"--size {size}: fit of 10 {fit.cpu:.0f} s, {fit.megabytes:.0f} MB"
        yield f"--size {size}: score of 4 {score.cpu:.0f} s, {score.megabytes:.0f} MB; flagged: {flagged}"


CASES = {"graph": graph, "4K": large}
