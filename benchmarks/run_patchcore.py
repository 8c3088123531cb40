"""Run in anomalib's environment: `run_patchcore.py fit|score BANK.npy IMAGE...` prints CPU seconds as JSON.

The backbone is timm's ResNet-50, at 256 x 256. The coreset is 1% of the patches, chosen greedily on anomalib's random
projection, but by matrix-vector products, which are faster than its own loop. Imports are not timed.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from anomalib.models.components.dimensionality_reduction import SparseRandomProjection
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image


def tensor(path: Path) -> torch.Tensor:
    pixels = np.asarray(Image.open(path).convert("RGB").resize((256, 256)), np.float32) / 255
    return torch.from_numpy((pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])).permute(
        2, 0, 1
    )[None]


def coreset(patches: torch.Tensor, share: float) -> torch.Tensor:
    points = SparseRandomProjection(eps=0.9).fit(patches).transform(patches)
    norms, chosen = (points**2).sum(dim=1), [0]
    nearest = torch.full_like(norms, torch.inf)
    while len(chosen) < share * len(points):
        nearest = torch.minimum(nearest, norms + norms[chosen[-1]] - 2 * (points @ points[chosen[-1]]))
        chosen.append(int(nearest.argmax()))
    return patches[chosen]


def fit(model: PatchcoreModel, bank: str, paths: list[Path]) -> dict[str, float]:
    began = time.process_time()
    model.training = True  # gives the patches, and leaves the backbone's normalisation fixed
    patches = torch.vstack([model(tensor(path)) for path in paths])
    model.embedding_store.clear()
    embedded = time.process_time()
    np.save(bank, coreset(patches, 0.01).numpy())
    return {"fit": time.process_time() - began, "coreset": time.process_time() - embedded}


def score(model: PatchcoreModel, bank: str, paths: list[Path]) -> dict[str, float]:
    model.memory_bank = torch.from_numpy(np.load(bank))
    model(tensor(paths[0]))  # the first call is slower
    began = time.process_time()
    for path in paths:
        model(tensor(path))
    return {"image": (time.process_time() - began) / len(paths)}


torch.set_num_threads(1)
torch.set_grad_enabled(False)
step, patchcore = {"fit": fit, "score": score}[sys.argv[1]], PatchcoreModel(["layer2", "layer3"], backbone="resnet50")
print(json.dumps(step(patchcore.eval(), sys.argv[2], [Path(name) for name in sys.argv[3:]])))
