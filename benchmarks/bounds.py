"""The bounds add up on real footage, and arrangement counts."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from skimage import data as photographs
from skimage.transform import resize

import dask_sbc as sbc
from dask_sbc.flows.masks.extract import extract_masks
from dask_sbc.flows.mixture.models import fit_shapes
from dask_sbc.store.shapes import MixtureOptions
from datasets import inspection, umn


def identities(data: Path, scratch: Path) -> Iterator[str]:
    footage = umn.load(data, "scene1")
    for result in sbc.score(footage.queries, footage.reference, scratch / "results").values():
        regions = result.regions()
        lower = (regions.les - regions.length).sum() - result.log_n
        upper = np.asarray(result.pes).sum(dtype=np.float64)
        yield f"lower {result.ges_lower:,.1f}; from its {len(regions):,} regions {lower:,.1f}"
        yield f"upper {result.ges_upper:,.1f}; from PES {upper:,.1f}"


def shuffled(picture: np.ndarray, side: int) -> np.ndarray:
    count = len(picture) // side
    squares = picture.reshape(count, side, count, side, -1).swapaxes(1, 2).reshape(count**2, side, side, -1)
    rng = np.random.default_rng(0)
    while True:  # neighbours that stay neighbours would rightly make one region
        order = rng.permutation(count**2).reshape(count, count)
        if not (np.diff(order, axis=0) == count).any() and not (np.diff(order, axis=1) == 1).any():
            break
    return squares[order.ravel()].reshape(count, count, side, side, -1).swapaxes(1, 2).reshape(picture.shape)


def arrangement(_: Path, scratch: Path) -> Iterator[str]:
    for name in ("astronaut", "camera", "coffee", "chelsea"):
        photograph = getattr(photographs, name)()
        side = min(photograph.shape[:2])
        picture = np.rint(resize(photograph[:side, :side], (256, 256)) * 255).astype(np.uint8)
        queries = {str(square): shuffled(picture, square) for square in (256, 64, 16)}
        results = sbc.score(queries, {name: picture}, scratch / name)
        yield f"{name:<10}" + "; ".join(
            f"{square} px: lower {results[square].ges_lower:,.0f}, largest region "
            f"{np.max(results[square].regions().cells.to_numpy(), initial=0) * 16 / int(square) ** 2:.2f} squares"
            for square in queries
        )


def prior(data: Path, scratch: Path) -> Iterator[str]:
    """A prior learned from the regions of some queries, used on the others."""
    hall, bottles = umn.load(data, "scene2"), inspection.load(data, "bottle")
    pictures = sorted(bottles.queries.glob("good/*.png"))
    for name, normal, seen, unseen in (
        ("UMN scene 2", hall.reference, hall.queries[:1], hall.queries[2:]),
        ("bottle", bottles.reference, pictures[:10], pictures[10:]),
    ):
        folder = scratch / name
        reference = sbc.fit(normal, folder / "ref")
        extract_masks(sbc.score(seen, reference, folder / "seen").url, folder / "masks", shape=(16, 16))
        fit_shapes(folder / "masks", folder / "model", MixtureOptions(32, "variance", 1, 100, 1e-3, 0))
        for code, model in ("plain", None), ("prior", folder / "model"):
            results = sbc.score(unseen, reference, folder / code, shape_prior=model)
            regions = pd.concat([result.regions() for result in results.values()])
            yield (
                f"{name:<13}{code}: {regions.length.mean():.0f} shape bits a region, "
                f"{regions.length.sum() / regions.cells.sum():.2f} a cell; lower {results.summary.ges_lower.sum():,.0f}"
            )


CASES = {"identities": identities, "arrangement": arrangement, "prior": prior}
