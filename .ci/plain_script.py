"""A user's first script. It has no `__main__` guard, on purpose."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

import dask_sbc as sbc

rng = np.random.default_rng(0)
cloth = gaussian_filter(rng.normal(size=(96, 96)), 1.5) * 200 + 128


def photograph(path: str, marked: bool = False) -> None:
    y, x = rng.integers(8, size=2) * 4
    pixels = cloth[y : y + 64, x : x + 64] + rng.normal(0, 2, (64, 64))
    if marked:
        pixels[20:44, 20:44] = np.indices((24, 24))[0] // 3 % 2 * 255
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


for number in range(12):
    photograph(f"normal/{number}.png")
photograph("new/plain.png")
photograph("new/marked.png", marked=True)

corpus = sbc.ingest("normal", "corpus.zarr")
reference = sbc.fit(corpus, "reference.zarr", false_alarm_rate=0.1)
results = sbc.score("new", reference, "results")
assert results["marked.png"].flagged
assert results["marked.png"].score > results["plain.png"].score
